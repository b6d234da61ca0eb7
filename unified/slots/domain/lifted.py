"""Domains that lift a whole plain graph to other rows: pairs, rooted subgraphs and directed edges."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from unified import ops
from unified.errors import LayerError
from unified.graph import NODE, PLAIN, Graph, RelationKey, Schema
from unified.graph.adjacency import Adjacency, expand_runs, offsets_of
from unified.graph.segments import Segments
from unified.ops.rows import dense
from unified.slots import geometry
from unified.slots.domain.nodes import Domain
from unified.slots.filling import Shape, States
from unified.slots.registry import Count, Length, filling

MAX_PAIRED_NODES = 512
MAX_ROWS = 20_000_000


def require_few(count: int | Tensor, what: str) -> None:
    if count > MAX_ROWS:
        raise LayerError(f"lifting these graphs would make over {MAX_ROWS:,} {what}; it is meant for small graphs")


def simple_edges(graph: Graph) -> Adjacency:
    """Returns the graph without directions, loops, parallel edges or data. A node's neighbours rise in order."""
    edges = graph.edges
    count = max(graph.edges.num_dst, 1)
    u = edges.sources[edges.sources != edges.targets]
    v = edges.targets[edges.sources != edges.targets]
    pairs = torch.cat([u * count + v, v * count + u]).unique()
    return Adjacency.of(pairs % count, pairs // count, edges.num_dst, edges.num_dst)


class Lifting(Domain):
    """A domain whose rows are made from a whole plain graph. A subclass gives `make_rows`.

    `lower` gives each node shares of the rows that hold it, so that a sum over the nodes is the sum over the rows.
    """

    lifts = True
    on_blocks = False
    outputs = 1
    """How many such sums a node gets, side by side."""

    def __init__(self, shape: Shape) -> None:
        self._require_plain(shape.schema)
        super().__init__(shape)
        self.edge_width = shape.schema.edge_width
        self.schema = Schema(dimensions=shape.schema.dimensions)

    def lift(self, graph: Graph, x: States | Tensor) -> tuple[Graph, States]:
        self._require_plain(graph.schema)
        graph.require_whole("a higher-order domain")
        return self.make_rows(graph, x if isinstance(x, Tensor) else dense(x[graph.ntype]))

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        """Returns the lifted graph, as `assemble` makes it, and its rows' features, given the nodes' features."""
        raise NotImplementedError

    def assemble(
        self,
        graph: Graph,
        anchors: dict[str, Tensor],
        relations: dict[RelationKey, Adjacency],
        to_nodes: list[tuple[str, Tensor, Tensor, Tensor | None]],
        **lifted: Any,
    ) -> Graph:
        """Makes the lifted graph.

        Args:
            graph: The graph that is lifted.
            anchors: For each type of row, and each row, any node of the small graph that the row belongs to.
            relations: The edges between the rows.
            to_nodes: For each of the `outputs`, a type of row, some rows, the node that each is added to, and its
                factor there.
            lifted: Anything else, which fillings find in `graph.lifted`.
        """
        counts = {ntype: len(nodes) for ntype, nodes in anchors.items()}
        segments = graph.segments(graph.ntype)
        batch = {}
        if segments.sizes is not None:
            for ntype, nodes in anchors.items():
                batch[ntype] = Segments(torch.bincount(segments.index[nodes], minlength=len(segments.sizes)))
        lowering = [
            (ntype, Adjacency.of(rows, nodes, counts[ntype], graph.edges.num_dst, weight=shares))
            for ntype, rows, nodes, shares in to_nodes
        ]
        lifted |= {"by": type(self), "lowering": lowering, "ntype": graph.ntype}
        return Graph(counts, counts, relations, batch=batch, lifted=lifted)

    def output_width(self, state: int, width: int) -> int:
        return self.outputs * state

    def lower(self, graph: Graph, h: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = [ops.aggregate(edges, h[ntype], edges.data.get("weight")) for ntype, edges in graph.lifted["lowering"]]
        return {graph.lifted["ntype"]: torch.cat(parts, 1)}


def _arange(like: Tensor, count: int | None = None) -> Tensor:
    return torch.arange(len(like) if count is None else count, device=like.device)


def _pair_numbers(segments: Segments, i: Tensor, j: Tensor) -> Tensor:
    """Returns the positions of (i, j) among `segments.all_pairs()`."""
    assert segments.sizes is not None
    return offsets_of(segments.sizes[segments.index])[i] + j - offsets_of(segments.sizes)[segments.index[j]]


@filling("domain", "ordered_pairs")
class OrderedPairs(Lifting):
    """Every (i, j) of a graph, starting from [x_i if i = j, whether i = j, the edges from j to i, their features].

    With `features: second` every pair starts from x_j, and with `both` from [x_i, x_j]. Node i gets the state of (i, i)
    beside the sum of the other (i, j) or, with `average`, that sum over the size of the graph.
    """

    outputs = 2
    has_edges = False
    offers = frozenset({"ordered_pairs"})

    def __init__(
        self, shape: Shape, *, features: Literal["diagonal", "second", "both"] = "diagonal", average: bool = False
    ) -> None:
        super().__init__(shape)
        self.features = features
        self.average = average

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: (2 if self.features == "both" else 1) * sum(widths.values()) + 2 + self.edge_width}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        segments = graph.small_graphs(MAX_PAIRED_NODES, "the domain `ordered_pairs`")
        edges = graph.edges
        assert segments.sizes is not None
        require_few(segments.sizes.square().sum(), "pairs")
        i, j = segments.all_pairs()
        data = [x.new_ones(len(edges.sources), 1)]
        if self.edge_width:
            data.append(edges.data.get("feat", edges.weights()).reshape(len(edges.sources), self.edge_width).to(x))
        linked = x.new_zeros(len(i), 1 + self.edge_width)
        linked = linked.index_add(0, _pair_numbers(segments, edges.targets, edges.sources), torch.cat(data, 1))
        same = i == j
        rows = _arange(i)
        ends = [x[i], x[j]] if self.features == "both" else [x[j]]
        if self.features == "diagonal":
            ends = [ends[0] * same[:, None]]
        start = torch.cat([*ends, same[:, None].to(x), linked], 1)
        shares = 1 / segments.sizes[segments.index[i[~same]]].to(x) if self.average else None
        to_nodes: list[Any] = [(NODE, rows[same], i[same], None), (NODE, rows[~same], i[~same], shares)]
        none = Adjacency.of(i[:0], i[:0], len(i), len(i))
        pairs = {"ends": (i, j), "row_of": partial(_pair_numbers, segments), "segments": segments, "edges": edges}
        lifted = self.assemble(graph, {NODE: i}, {PLAIN: none}, to_nodes, sizes=segments.sizes.tolist(), **pairs)
        return lifted, {NODE: start}


@filling("domain", "pairs")
class Pairs(Lifting):
    """Every {u, v} of a graph, starting from [x_u + x_v, x_u * x_v, whether they are joined].

    {u, v} and {u, w} are neighbours where v and w are. A node gets half the sum of its pairs' states or, with
    `average`, that over the size of the graph.
    """

    def __init__(self, shape: Shape, *, average: bool = False) -> None:
        super().__init__(shape)
        self.average = average

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: 2 * sum(widths.values()) + 1}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        segments = graph.small_graphs(MAX_PAIRED_NODES, "the domain `pairs`")
        edges = simple_edges(graph)
        assert segments.sizes is not None
        require_few((segments.sizes[segments.index] * (1 + edges.offsets.diff())).sum(), "links between pairs")
        i, j = segments.all_pairs()
        places = (i < j).cumsum(0) - 1

        def row(u: Tensor, v: Tensor) -> Tensor:
            return places[_pair_numbers(segments, u.minimum(v), u.maximum(v))]

        pair, edge = expand_runs(edges.offsets[j], edges.offsets.diff()[j] * (i != j))
        keep = edges.sources[edge] != i[pair]
        pair = pair[keep]
        other = edges.sources[edge][keep]
        u = i[i < j]
        v = j[i < j]
        links = Adjacency.of(row(i[pair], other), row(i[pair], j[pair]), len(u), len(u))
        joined = x.new_zeros(len(u), 1).index_fill(0, row(edges.sources, edges.targets), 1)
        shares = 0.5 / segments.sizes[segments.index[u]].to(x) if self.average else x.new_full((len(u),), 0.5)
        halves = (NODE, _arange(u).repeat(2), torch.cat([u, v]), shares.repeat(2))
        features = torch.cat([x[u] + x[v], x[u] * x[v], joined], 1)
        return self.assemble(graph, {NODE: u}, {PLAIN: links}, [halves]), {NODE: features}


@filling("domain", "rooted_subgraphs")
class RootedSubgraphs(Lifting):
    """A copy of each node within `radius` of each root, joined as the nodes are, starting from [x, its `mark`].

    The mark says whether it is the `root`, or is its `distance` from the root as a one-hot vector, or is `none`. A node
    gets the `mean` of its own subgraph's states, or that of the `root` alone.
    """

    offers = frozenset({"subgraph_copies"})

    def __init__(
        self,
        shape: Shape,
        *,
        radius: Count = 2,
        mark: Literal["root", "distance", "none"] = "root",
        readout: Literal["mean", "root"] = "mean",
    ) -> None:
        super().__init__(shape)
        self.radius = radius
        self.mark_width = {"root": 1, "distance": radius + 1, "none": 0}[mark]
        self.readout = readout
        self.schema = replace(self.schema, edge_width=self.edge_width)

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: sum(widths.values()) + self.mark_width}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        edges = graph.edges
        count = max(len(x), 1)

        def in_edges_of(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """For each in-edge of each copy: the copy, the edge, and the key that its source's copy would have."""
            lengths = edges.offsets.diff()[keys % count]
            require_few(lengths.sum(), "edges of subgraphs")
            copy, edge = expand_runs(edges.offsets[keys % count], lengths)
            return copy, edge, keys[copy] // count * count + edges.sources[edge]

        keys = _arange(x) * (count + 1)  # root * count + node
        nearer = []
        for _ in range(self.radius):
            nearer.append(keys)
            keys = torch.cat([keys, in_edges_of(keys)[2]]).unique()
        distances = torch.stack([~torch.isin(keys, reached) for reached in nearer]).sum(0)
        copy, edge, wanted = in_edges_of(keys)
        roots = keys // count
        nodes = keys % count
        inside = torch.isin(wanted, keys)
        data = {name: values[edge[inside]] for name, values in edges.data.items()}
        links = Adjacency.of(torch.searchsorted(keys, wanted[inside]), copy[inside], len(keys), len(keys), **data)
        copies = Adjacency.of(_arange(keys), nodes, len(keys), len(x))
        root_rows = torch.searchsorted(keys, nearer[0])
        to_nodes: tuple[str, Tensor, Tensor, Tensor | None] = (NODE, root_rows, _arange(x), None)
        if self.readout == "mean":
            to_nodes = (NODE, _arange(keys), roots, 1 / torch.bincount(roots)[roots].to(x))
        about = {"copies": copies, "edges": edges, "nodes": nodes, "roots": roots, "root_rows": root_rows}
        marks = distances[:, None] == _arange(x, self.mark_width)
        lifted = self.assemble(graph, {NODE: roots}, {PLAIN: links}, [to_nodes], **about)
        return lifted, {NODE: torch.cat([x[nodes], marks.to(x)], 1)}


@filling("domain", "directed_edges")
class DirectedEdges(Lifting):
    """Every edge j -> i, starting from [x_i, x_j, sines of its length]. It receives from each k -> j where k is not i.

    A node gets its in-edges' sum, faded to nothing at the `cutoff`.
    """

    needs = frozenset({"positions"})
    offers = frozenset({"edge_directions"})

    def __init__(self, shape: Shape, *, radial: Count = 6, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        self.radial = radial
        self.cutoff = cutoff

    def input_widths(self, widths: dict[str, int]) -> dict[str, int]:
        return {NODE: 2 * sum(widths.values()) + self.radial}

    def make_rows(self, graph: Graph, x: Tensor) -> tuple[Graph, States]:
        edges = graph.edges
        pos = graph.positions()
        j = edges.sources
        i = edges.targets
        require_few(edges.offsets.diff()[j].sum(), "angles")
        later, earlier = edges.walks_after(edges)
        turning = j[earlier] != i[later]
        gaps = (pos[i] - pos[j]).to(x)
        reach = geometry.lengths(gaps) / self.cutoff
        fade = geometry.envelope(reach)
        links = Adjacency.of(earlier[turning], later[turning], len(j), len(j))
        lifted = self.assemble(graph, {NODE: i}, {PLAIN: links}, [(NODE, _arange(i), i, fade)], gaps=gaps)
        return lifted, {NODE: torch.cat([x[i], x[j], fade[:, None] * geometry.sines(reach, self.radial, 1)], 1)}
