"""The primitives in plain torch: `backend=torch`, and the native backend off the CPU.

They run on any device and have derivatives of every order, at the cost of a row of features for each edge.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops.rows import Rows, dense


def scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    """Multiplies `x` by a factor whose shape is that of its leading dimensions. None stands for 1."""
    return x if factor is None else x * factor.reshape(*factor.shape, *[1] * (x.ndim - factor.ndim))


def segment_sum(edges: Adjacency, values: Tensor) -> Tensor:
    """Sums a row for each edge into a row for each destination."""
    return values.new_zeros(edges.num_dst, *values.shape[1:]).index_add(0, edges.targets, values)


def aggregate(edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, scales: Sequence[Tensor | None]) -> Tensor:
    dst_scale, src_scale, self_weight = scales
    x = dense(x)
    messages = scaled(scaled(x, src_scale).index_select(0, edges.sources), weight)
    return add_self_loops(scaled(segment_sum(edges, messages), dst_scale), x, self_weight)


def add_self_loops(total: Tensor, x: Tensor, self_weight: Tensor | None) -> Tensor:
    """Adds self_weight[i] * x[i] to each destination's total."""
    return total if self_weight is None else total + scaled(x[: len(self_weight)], self_weight)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return src.index_select(0, edges.sources) + dst.index_select(0, edges.targets)


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    index = edges.targets[:, None].expand_as(scores)
    highest = scores.new_full((edges.num_dst, scores.shape[1]), -torch.inf)
    highest.scatter_reduce_(0, index, scores.detach(), "amax")
    exponentials = (scores - highest.index_select(0, edges.targets)).exp()
    return exponentials / segment_sum(edges, exponentials).index_select(0, edges.targets)


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return (src.index_select(0, edges.sources) * dst.index_select(0, edges.targets)).sum(2)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    index = edges.targets[:, None].expand(-1, x.shape[1])
    # From below every value, since a starting value that ties would take a share of the gradient.
    highest = x.new_full((edges.num_dst, x.shape[1]), -torch.inf)
    return zero_without_in_edges(edges, highest.scatter_reduce(0, index, x.index_select(0, edges.sources), "amax"))


def zero_without_in_edges(edges: Adjacency, x: Tensor) -> Tensor:
    return x.masked_fill((edges.offsets.diff() == 0)[:, None], 0)
