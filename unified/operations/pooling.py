"""From many layers to one state, from nodes to graphs, and from a graph to a smaller one."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph import Graph
from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.segments import Segments
from unified.slots.maps import glorot

Jumping = Literal["last", "concat", "sum", "mean", "max"]
Pooling = Literal["none", "sum", "mean", "max", "attention"]


def jump(how: Jumping, states: Sequence[Tensor]) -> Tensor:
    if how == "last":
        return states[-1]
    if how == "concat":
        return torch.cat(list(states), 1)
    return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[how](torch.stack(list(states)), 0)  # type: ignore[operator]


class Pool(nn.Module):
    """[nodes, width] to [graphs, width]. `attention` weighs the nodes by a softmax of a linear score."""

    def __init__(self, how: Pooling, width: int) -> None:
        super().__init__()
        self.how, self.score = how, glorot(width, 1) if how == "attention" else None

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        if self.how in ("sum", "max"):
            return segments.sum(x) if self.how == "sum" else segments.max(x)
        scores = x.new_zeros(len(x), 1) if self.score is None else self.score(x)
        weights = (scores - segments.spread(segments.max(scores.detach()))).exp()
        return segments.sum(weights * x) / segments.sum(weights).clamp(min=1)  # The greatest weight is 1.


class TopK(nn.Module):
    """Keeps the `share` of each graph's nodes that lie furthest along a learned direction, gated by tanh of that."""

    def __init__(self, width: int, share: float = 0.5) -> None:
        super().__init__()
        self.share, self.direction = share, nn.Parameter(torch.randn(width))

    def forward(self, graph: Graph, x: Tensor) -> tuple[Graph, Tensor]:
        segments, edges, scores = (
            graph.small_graphs(len(x), "top-k pooling"),
            graph.edges,
            x @ self.direction / self.direction.norm(),
        )
        assert segments.sizes is not None
        order, index = scores.argsort(descending=True, stable=True), segments.index
        order = order[index[order].argsort(stable=True)]
        rank = torch.arange(len(x), device=x.device) - offsets_of(segments.sizes)[index]
        kept, sizes = (
            order[rank < (self.share * segments.sizes).ceil()[index]],
            (self.share * segments.sizes).ceil().long(),
        )
        new = order.new_full((len(x),), -1).index_put((kept,), torch.arange(len(kept), device=x.device))
        src, dst = new[edges.sources], new[edges.targets]
        inside = (src >= 0) & (dst >= 0)
        data = {name: values[inside] for name, values in edges.data.items()}
        smaller = Adjacency.of(src[inside], dst[inside], len(kept), len(kept), **data)
        return _coarser(graph, smaller, sizes, None if graph.pos is None else graph.pos[kept]), x[kept] * scores[
            kept, None
        ].tanh()


class DenseAssignment(nn.Module):
    """Shares each graph's nodes among `clusters` by a softmax S of their states: X' = S^T X and A' = S^T A S."""

    def __init__(self, width: int, clusters: int) -> None:
        super().__init__()
        self.assign = glorot(width, clusters, bias=True)

    def forward(self, graph: Graph, x: Tensor) -> tuple[Graph, Tensor]:
        segments, shares = graph.segments(graph.kind), self.assign(x).softmax(1)[:, None]
        weights = segments.outer(shares, ops.aggregate(graph.edges, shares, graph.edges.data.get("weight")))
        sizes = torch.full((len(weights),), shares.shape[2], device=x.device)
        (dst, src), count = Segments(sizes).all_pairs(), int(sizes.sum())
        edges = Adjacency.of(src, dst, count, count, weight=weights.flatten())
        return _coarser(graph, edges, sizes, None), segments.outer(shares, x[:, None]).flatten(0, 2)


def _coarser(graph: Graph, edges: Adjacency, sizes: Tensor, pos: Tensor | None) -> Graph:
    counts = {graph.kind: edges.num_dst}
    return Graph(counts, counts, {next(iter(graph.relations)): edges}, pos=pos, batch={graph.kind: Segments(sizes)})
