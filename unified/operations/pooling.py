"""From many layers to one state, from nodes to graphs, and from a graph to a smaller one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from unified import ops
from unified.graph import Graph, Schema
from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.losses import add_loss
from unified.graph.segments import Segments
from unified.slots.maps import glorot
from unified.slots.registry import Count, Registry

Jumping = Literal["last", "concat", "sum", "mean", "max"]
Pooling = Literal["none", "sum", "mean", "max", "attention", "gru_attention"]
_LossWeight = Annotated[float, Field(ge=0)]


def combine_states(how: Jumping, states: Sequence[Tensor]) -> Tensor:
    """Makes one state of several that each have the same rows."""
    if how == "last":
        return states[-1]
    if how == "concat":
        return torch.cat(list(states), 1)
    stacked = torch.stack(list(states))
    if how == "max":
        return stacked.amax(0)
    return stacked.sum(0) if how == "sum" else stacked.mean(0)


class Pool(nn.Module):
    """Maps [nodes, width] to [graphs, width]. `attention` weighs the nodes by a softmax of a linear score."""

    def __init__(self, how: Pooling, width: int) -> None:
        super().__init__()
        self.how = how
        self.score = glorot(width, 1) if how == "attention" else None
        self.recurrent = GRUAttention(width) if how == "gru_attention" else None

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        if self.recurrent is not None:
            return self.recurrent(x, segments)
        if self.how in ("sum", "max"):
            return segments.sum(x) if self.how == "sum" else segments.max(x)
        scores = x.new_zeros(len(x), 1) if self.score is None else self.score(x)
        return _attend_to_nodes(scores, x, segments)


def _attend_to_nodes(scores: Tensor, x: Tensor, segments: Segments) -> Tensor:
    """Returns each graph's mean of `x` under a softmax of its nodes' `scores`, [nodes, 1]."""
    weights = (scores - segments.spread(segments.max(scores.detach()))).exp()
    return segments.sum(weights * x) / segments.sum(weights).clamp(min=1)  # The greatest weight is 1.


class GRUAttention(nn.Module):
    """Attentive FP's readout: a graph's state starts as its nodes' sum, and a GRU refines it by attending to them."""

    def __init__(self, width: int, steps: int = 2) -> None:
        super().__init__()
        self.steps = steps
        self.map = glorot(width, width)
        self.of_node = glorot(width, 1)
        self.of_graph = glorot(width, 1)
        self.cell = nn.GRUCell(width, width)

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        state = segments.sum(x).relu()
        messages = self.map(x)
        node_scores = self.of_node(messages)
        for _ in range(self.steps):
            scores = nn.functional.leaky_relu(node_scores + segments.spread(self.of_graph(self.map(state))))
            context = nn.functional.elu(_attend_to_nodes(scores, messages, segments))
            state = self.cell(context, state).relu()
        return state


@dataclass
class Coarsened:
    """A smaller graph, and the way back."""

    graph: Graph
    x: Tensor
    """The states of its nodes."""
    unpool: Callable[[Tensor], Tensor]
    """Maps any rows for its nodes to rows for the nodes of the graph that it was made from."""


class Coarsening(nn.Module):
    """Pools each whole graph of a batch into a smaller one, between two stages. A subclass gives `coarsen`.

    It is built with the `width` of the states. Keyword-only arguments are its options.
    """

    def __init__(self, width: int) -> None:
        super().__init__()

    def schema_after(self, schema: Schema) -> Schema:
        """Returns the schema of the smaller graph, which has just the first relation."""
        return replace(schema, relations=schema.relations[:1])

    def coarsen(self, graph: Graph, x: Tensor) -> Coarsened:
        """`x` has the nodes' states, [nodes, width]."""
        raise NotImplementedError

    def forward(self, graph: Graph, x: Tensor) -> tuple[Graph, Tensor]:
        coarsened = self.coarsen(graph, x)
        return coarsened.graph, coarsened.x


COARSENINGS = Registry("a pooling step", Coarsening)


@COARSENINGS.register("top_k")
class TopK(Coarsening):
    """Keeps the `share` of each graph's nodes that lie furthest along a learned direction, gated by tanh of that."""

    def __init__(self, width: int, share: Annotated[float, Field(gt=0, le=1)] = 0.5) -> None:
        super().__init__(width)
        self.share = share
        self.direction = nn.Parameter(torch.randn(width))

    def coarsen(self, graph: Graph, x: Tensor) -> Coarsened:
        segments = graph.small_graphs(len(x), "top-k pooling")
        assert segments.sizes is not None
        scores = x @ self.direction / self.direction.norm()
        order = scores.argsort(descending=True, stable=True)
        order = order[segments.index[order].argsort(stable=True)]  # by graph, and then by falling score
        rank = torch.arange(len(x), device=x.device) - offsets_of(segments.sizes)[segments.index]
        sizes = (self.share * segments.sizes).ceil().long()
        kept = order[rank < sizes[segments.index]]

        new_numbers = order.new_full((len(x),), -1).index_put((kept,), torch.arange(len(kept), device=x.device))
        src = new_numbers[graph.edges.sources]
        dst = new_numbers[graph.edges.targets]
        inside = (src >= 0) & (dst >= 0)
        data = {name: values[inside] for name, values in graph.edges.data.items()}
        edges = Adjacency.of(src[inside], dst[inside], len(kept), len(kept), **data)

        def unpool(rows: Tensor) -> Tensor:
            return rows.new_zeros(len(x), rows.shape[1]).index_copy(0, kept, rows)

        smaller = _smaller_graph(graph, edges, sizes, None if graph.pos is None else graph.pos[kept])
        return Coarsened(smaller, x[kept] * scores[kept, None].tanh(), unpool)


@COARSENINGS.register("dense_assignment")
class DenseAssignment(Coarsening):
    """Shares each graph's nodes among `clusters` by a softmax S of their states: X' = S^T X and A' = S^T A S.

    It adds DiffPool's losses, each a mean over the graphs: `link_loss` times |A - S S^T| / n^2, in Frobenius's norm,
    and `entropy_loss` times the mean entropy of the rows of S.
    """

    def __init__(
        self, width: int, clusters: Count = 8, *, link_loss: _LossWeight = 1.0, entropy_loss: _LossWeight = 0.1
    ) -> None:
        super().__init__(width)
        self.link_loss = link_loss
        self.entropy_loss = entropy_loss
        self.assign = glorot(width, clusters, bias=True)

    def schema_after(self, schema: Schema) -> Schema:
        """Clusters have no positions, and their edges have only weights."""
        return replace(super().schema_after(schema), edge_width=1, dimensions=0)

    def coarsen(self, graph: Graph, x: Tensor) -> Coarsened:
        segments = graph.small_graphs(len(x), "dense assignment")
        logits = self.assign(x).to(torch.promote_types(x.dtype, torch.float32))
        shares = logits.softmax(1)[:, None]
        with torch.autocast(x.device.type, enabled=False):
            adjacency = segments.outer(shares, ops.aggregate(graph.edges, shares, graph.edges.data.get("weight")))
            states = segments.outer(shares, x[:, None].to(shares))[:, 0]
            self._add_losses(graph, segments, logits, adjacency[:, 0])
        num_graphs, clusters = states.shape[:2]
        sizes = torch.full((num_graphs,), clusters, device=x.device)
        dst, src = Segments(sizes).all_pairs()
        edges = Adjacency.of(src, dst, num_graphs * clusters, num_graphs * clusters, weight=adjacency.flatten())

        def unpool(rows: Tensor) -> Tensor:
            return (shares.to(rows) @ segments.spread(rows.unflatten(0, (num_graphs, clusters))))[:, 0]

        return Coarsened(_smaller_graph(graph, edges, sizes, None), states.flatten(0, 1), unpool)

    def _add_losses(self, graph: Graph, segments: Segments, logits: Tensor, pooled_adjacency: Tensor) -> None:
        assert segments.sizes is not None
        has_nodes = segments.sizes > 0  # A rank that has no graphs in a step is given an empty one.
        sizes = segments.sizes[has_nodes]
        shares = logits.softmax(1)
        if self.link_loss:
            # |A - S S^T|^2 = |A|^2 - 2 tr(S^T A S) + |S^T S|^2, so no matrix over all pairs of nodes is formed.
            overlap = segments.outer(shares[:, None], shares[:, None]).square().sum((1, 2, 3))
            trace = pooled_adjacency.diagonal(dim1=1, dim2=2).sum(1)
            square = segments.sum(_squared_row_norms(graph.edges).to(shares)) - 2 * trace + overlap
            add_loss("link", self.link_loss * square[has_nodes].clamp(min=1e-12).sqrt() / sizes**2)
        if self.entropy_loss:
            entropy = segments.sum(-(shares * logits.log_softmax(1)).sum(1))
            add_loss("entropy", self.entropy_loss * entropy[has_nodes] / sizes)


def _squared_row_norms(edges: Adjacency) -> Tensor:
    """Returns the sum of A[i, j]^2 for each i, where parallel edges add up to one entry."""
    pairs, index = (edges.targets * edges.num_src + edges.sources).unique(return_inverse=True)
    weights = edges.weights()
    entries = weights.new_zeros(len(pairs)).index_add(0, index, weights)
    return weights.new_zeros(edges.num_dst).index_add(0, pairs // max(edges.num_src, 1), entries.square())


def _smaller_graph(graph: Graph, edges: Adjacency, sizes: Tensor, pos: Tensor | None) -> Graph:
    counts = {graph.ntype: edges.num_dst}
    relations = {next(iter(graph.relations)): edges}
    population = replace(graph.population, numbers=None)  # The new nodes have no numbers in the store.
    return Graph(counts, counts, relations, population, pos=pos, batch={graph.ntype: Segments(sizes)})
