"""P: where information goes. These are the operators that live on a graph's edges."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph import Graph
from unified.ops.portable import scaled
from unified.ops.rows import Rows
from unified.slots.registry import Rate, filling


@dataclass(frozen=True)
class Shape:
    """What an operator is built for."""

    state: int
    channels: int
    message: int


class Propagation(nn.Module):
    """Applies P_k to messages [sources, channels, width], giving [destinations, channels, width].

    With `share`, each P_k is multiplied by share / channels, so that together they weigh `share` in a sum.
    """

    hops = 1
    fixed = False
    """P depends on the graph alone. It then takes values of any shape, and `Rows`."""
    source_degrees = False
    """It reads the degrees of sources as well as of destinations."""
    global_support = False
    """It sums over the whole graph, through `summarize`."""

    def __init__(self, shape: Shape, *, share: float | None = None) -> None:
        super().__init__()
        self.coefficient = None if share is None else share / shape.channels

    def forward(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        result = self.propagate(graph, h, values)
        return result if self.coefficient is None else self.coefficient * result

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        raise NotImplementedError

    def summarize(self, h: Tensor, values: Tensor) -> Tensor:
        """Sums over these rows, such that the sums of two sets of rows add up to those of their union."""
        raise NotImplementedError


def _inverse(degree: Tensor) -> Tensor:
    """Isolated nodes contribute 0."""
    return (degree > 0) / torch.where(degree > 0, degree, 1)


def _boosted(scale: Tensor, boost: Tensor | None) -> Tensor:
    return scale if boost is None else scale * boost


def _precise(degree: Tensor, values: Tensor | Rows) -> Tensor:
    return degree.to(torch.promote_types(degree.dtype, values.dtype))


@filling("propagation", "identity")
class Identity(Propagation):
    """P = I: no edges are read."""

    hops = 0
    fixed = True

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        return values[: graph.edges.num_dst]


@filling("propagation", "adjacency")
class Sum(Propagation):
    """P = A."""

    fixed = True

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        edges = graph.edges
        return ops.aggregate(edges, values, edges.data.get("weight"), edges.boost)


@filling("propagation", "mean")
class Mean(Propagation):
    """P = D^-1 A."""

    fixed = True

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        edges = graph.edges
        scale = _inverse(_precise(edges.in_degree[: edges.num_dst], values))
        return ops.aggregate(edges, values, edges.data.get("weight"), _boosted(scale, edges.boost))


@filling("propagation", "symmetric")
class Symmetric(Propagation):
    """P = D^-1/2 A D^-1/2, with in-degrees on both sides, after adding the self-loops that are missing."""

    fixed = True
    source_degrees = True

    def __init__(self, shape: Shape, *, self_loops: bool = True, share: float | None = None) -> None:
        super().__init__(shape, share=share)
        self.self_loops = self_loops

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        edges, count = graph.edges, graph.edges.num_dst
        if len(edges.in_degree) != edges.num_src:
            raise LayerError("symmetric propagation needs its sources' degrees, and this block was sampled without")
        added = ~edges.looped & self.self_loops
        degree = _precise(edges.in_degree, values) + added
        scale = (degree > 0) * torch.where(degree > 0, degree, 1).rsqrt()
        result = ops.aggregate(edges, values, edges.data.get("weight"), _boosted(scale[:count], edges.boost), scale)
        if not self.self_loops:
            return result
        # Added loops are never sampled, so they get no boost.
        return result + scaled(values[:count], (added[:count] * _inverse(degree[:count])).to(result.dtype))


@filling("propagation", "attention")
class Attention(Propagation):
    """P_k[i, j] = softmax over j of leaky_relu(a_k . m_j + b_k . m_i), where m is the message.

    Edge weights are not read.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        self_loops: bool = True,
        slope: float = 0.2,
        dropout: Rate = 0.0,
        share: float | None = None,
    ) -> None:
        super().__init__(shape, share=share)
        self.self_loops, self.slope, self.dropout = self_loops, slope, nn.Dropout(dropout)
        self.src = nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape.channels, shape.message)))
        self.dst = nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape.channels, shape.message)))

    def propagate(self, graph: Graph, h: Tensor | Rows, values: Tensor | Rows) -> Tensor:
        assert isinstance(values, Tensor)
        edges = graph.edges.with_loops if self.self_loops else graph.edges
        rows = values.flatten(1)
        # One thin product for all heads, and no second array the size of the messages.
        src, dst = rows @ torch.block_diag(*self.src).T, rows[: edges.num_dst] @ torch.block_diag(*self.dst).T
        scores = nn.functional.leaky_relu(ops.edge_score(edges, src, dst), self.slope)
        return ops.aggregate(edges, values, self.dropout(ops.edge_softmax(edges, scores)))
