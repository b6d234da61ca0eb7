"""Domains that give a Transformer its tokens: nodes with a graph token, nodes and edges, or nodes all joined."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unified.graph import NODE, PLAIN, Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.indexing import sum_by_index
from unified.graph.matrices import MAX_NODES, compute_lowest_eigenpairs
from unified.slots.domain.lifted import MAX_PAIRED_NODES, Lifting, require_few
from unified.slots.filling import Shape, States
from unified.slots.pairs import AllPairs, compute_walk_probabilities, measure_path_lengths
from unified.slots.registry import Count, filling


class Tokens(Lifting):
    """A domain whose rows are a Transformer's tokens, and whose batch norms still span the ranks."""

    offers = frozenset({"tokens"})

    def lift(self, graph: Graph, x: States | Tensor) -> tuple[Graph, States]:
        lifted, rows = super().lift(graph, x)
        return replace(lifted, population=replace(graph.population, rows=None, numbers=None)), rows

    def read_edge_features(self, edges: Adjacency, like: Tensor) -> Tensor:
        """Returns [edges, self.edge_width], which may have no columns."""
        if not self.edge_width:
            return like.new_zeros(len(edges.sources), 0)
        return edges.data.get("feat", edges.weights()).reshape(len(edges.sources), self.edge_width).to(like)


@filling("domain", "nodes_and_graph_token")
class NodesAndGraphToken(Tokens):
    """The nodes, and a token for each graph, which has no edges. A row starts from [x, whether it is the token].

    A node's embedding is its own state and an equal share of the token's, side by side.
    """

    outputs = 2
    offers = frozenset({"tokens", "graph_token", "positions"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.schema = replace(self.schema, edge_width=self.edge_width)

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: sum(widths.values()) + 1}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        edges = graph.edges
        layout = _TokenLayout(graph, graph.edges.sources[:0])
        rows = layout.node_rows

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(layout.count, *values.shape[1:]).index_copy(0, rows, values)

        # The rows keep their order, and so do the edges. What is derived from those is kept with the graph's own.
        structure = edges.cached(
            "with graph tokens",
            lambda: Adjacency.of(rows[edges.sources], rows[edges.targets], layout.count, layout.count),
        )
        links = replace(structure, in_degree=spread(edges.in_degree), data=edges.data)
        links.derived = structure.derived
        lifted = self.assemble(graph, {NODE: layout.anchors}, {PLAIN: links}, layout.lower(x), is_token=layout.is_token)
        lifted = replace(lifted, undirected=graph.undirected)
        if graph.pos is not None:  # The token lies at its graph's centre, and so moves with the graph.
            segments = graph.segments(graph.ntype)
            centres = segments.sum(graph.pos) / segments.sum(torch.ones_like(graph.pos)).clamp(min=1)
            lifted.pos = segments.spread(centres).expand_as(graph.pos)[layout.anchors].index_copy(0, rows, graph.pos)
        return lifted, {NODE: torch.cat([spread(x), layout.is_token[:, None].to(x)], 1)}


@filling("domain", "node_and_edge_tokens")
class NodeAndEdgeTokens(Tokens):
    """A token for each node, for each directed edge and for each graph. An edge's is joined to those of its ends.

    A token starts from its node's or its edge's features, the identifiers of its two ends, and its kind. A node's
    identifier is its entries in the first `identifiers` eigenvectors of L_sym. Its embedding is its own state and an
    equal share of the graph token's, side by side.
    """

    outputs = 2

    def __init__(self, shape: Shape, *, identifiers: Count = 16) -> None:
        super().__init__(shape)
        self.identifiers = identifiers
        self.schema = Schema()

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: sum(widths.values()) + self.edge_width + 2 * self.identifiers + 3}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        edges = graph.edges
        layout = _TokenLayout(graph, edges.targets)
        ids = compute_lowest_eigenpairs(graph, self.identifiers, "the domain `node_and_edge_tokens`")[1].to(x)
        contents = torch.block_diag(x, self.read_edge_features(edges, x))
        ends = torch.cat([ids.repeat(1, 2), torch.cat([ids[edges.sources], ids[edges.targets]], 1)])
        kinds = torch.block_diag(x.new_ones(len(x), 1), x.new_ones(len(edges.sources), 1))
        described = torch.cat([contents, ends, kinds], 1)
        features = described.new_zeros(layout.count, described.shape[1])
        features = features.index_copy(0, torch.cat([layout.node_rows, layout.other_rows]), described)
        end_rows = layout.node_rows[torch.cat([edges.sources, edges.targets])]
        edge_rows = layout.other_rows.repeat(2)
        links = Adjacency.of(
            torch.cat([end_rows, edge_rows]), torch.cat([edge_rows, end_rows]), layout.count, layout.count
        )
        lifted = self.assemble(graph, {NODE: layout.anchors}, {PLAIN: links}, layout.lower(x), is_token=layout.is_token)
        return lifted, {NODE: torch.cat([features, layout.is_token[:, None].to(x)], 1)}


class _TokenLayout:
    """Numbers the rows graph by graph: the nodes, then any other tokens, and last the graph token.

    Args:
        graph: The graph that is lifted.
        other_anchors: For each other token, a node of its graph.
    """

    def __init__(self, graph: Graph, other_anchors: Tensor) -> None:
        segments = graph.small_graphs(MAX_NODES, "a domain with a graph token")
        assert segments.sizes is not None
        self.graph_sizes = segments.sizes[segments.index]
        self.nodes = torch.arange(len(self.graph_sizes), device=other_anchors.device)
        has_nodes = segments.sizes > 0
        last_nodes = segments.sizes.cumsum(0)[has_nodes] - 1
        anchors = torch.cat([self.nodes, other_anchors, last_nodes])
        order = segments.index[anchors].argsort(stable=True)
        self.anchors = anchors[order]
        self.count = len(anchors)
        rows = order.argsort().split([len(self.nodes), len(other_anchors), len(last_nodes)])
        self.node_rows, self.other_rows, token_rows = rows
        self.is_token = order >= self.count - len(last_nodes)
        self.token_of_node = token_rows.repeat_interleave(segments.sizes[has_nodes])

    def lower(self, like: Tensor) -> list[Any]:
        """Returns what `Lifting.assemble` takes as `to_nodes`."""
        shares = 1 / self.graph_sizes.to(like.dtype)
        return [(NODE, self.node_rows, self.nodes, None), (NODE, self.token_of_node, self.nodes, shares)]


@filling("domain", "joined_nodes")
class JoinedNodes(Tokens):
    """The nodes, with an edge from each to each of its graph, so that every ordered pair can have a state.

    That edge's features are the number of the graph's own edges from j to i, the sum of their features, and an
    `encoding`: the `path_length` up to `steps`, one-hot, or the probability of a `random_walk` of 0 to `steps` steps.
    """

    global_support = True

    def __init__(
        self, shape: Shape, *, encoding: Literal["path_length", "random_walk"] = "path_length", steps: Count = 8
    ) -> None:
        super().__init__(shape)
        self.encoding = encoding
        self.steps = steps
        added_width = 0 if shape.schema.has_edge_states else steps + 2 + (encoding == "path_length")
        self.schema = Schema(edge_width=self.edge_width + added_width)

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: sum(widths.values())}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        edges = graph.edges
        what = "the domain `joined_nodes`"
        require_few(graph.small_graphs(MAX_PAIRED_NODES, what).host_sizes.square().sum(), "pairs")
        pairs = AllPairs.of(graph, what)
        counted = nn.functional.pad(self.read_edge_features(edges, x), (1, 0), value=1)
        linked = sum_by_index(counted, pairs.number_edges(edges), len(pairs.has_token))
        if self.encoding == "path_length":
            encoded = nn.functional.one_hot(measure_path_lengths(pairs, edges, self.steps), self.steps + 2)
        else:
            encoded = compute_walk_probabilities(pairs, edges, self.steps + 1)
        links = pairs.edges.with_features(torch.cat([linked, encoded.to(x)], 1))
        nodes = torch.arange(len(x), device=x.device)
        to_nodes: list[Any] = [(NODE, nodes, nodes, None)]
        return self.assemble(graph, {NODE: nodes}, {PLAIN: links}, to_nodes, degrees=edges.counts), {NODE: x}
