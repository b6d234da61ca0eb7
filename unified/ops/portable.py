"""The primitives in plain torch, for any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops.rows import Rows, dense


def scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    """Multiplies along the leading dimensions."""
    return x if factor is None else x * factor.reshape(*factor.shape, *[1] * (x.ndim - factor.ndim))


def segment_sum(edges: Adjacency, values: Tensor) -> Tensor:
    return values.new_zeros(edges.num_dst, *values.shape[1:]).index_add(0, edges.targets, values)


def aggregate(edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, scales: Sequence[Tensor | None]) -> Tensor:
    x, (dst_scale, src_scale, own) = dense(x), scales
    messages = scaled(scaled(x, src_scale).index_select(0, edges.sources), weight)
    return with_own(scaled(segment_sum(edges, messages), dst_scale), x, own)


def with_own(total: Tensor, x: Tensor, own: Tensor | None) -> Tensor:
    return total if own is None else total + scaled(x[: len(own)], own)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return src.index_select(0, edges.sources) + dst.index_select(0, edges.targets)


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    index = edges.targets[:, None].expand_as(scores)
    highest = scores.new_full((edges.num_dst, scores.shape[1]), -torch.inf)
    highest.scatter_reduce_(0, index, scores.detach(), "amax")
    powers = (scores - highest.index_select(0, edges.targets)).exp()
    return powers / segment_sum(edges, powers).index_select(0, edges.targets)


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return (src.index_select(0, edges.sources) * dst.index_select(0, edges.targets)).sum(2)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    index = edges.targets[:, None].expand(-1, x.shape[1])
    # From below every value, since a starting value that ties would take a share of the gradient.
    highest = x.new_full((edges.num_dst, x.shape[1]), -torch.inf)
    return zero_if_unheard(edges, highest.scatter_reduce(0, index, x.index_select(0, edges.sources), "amax"))


def zero_if_unheard(edges: Adjacency, x: Tensor) -> Tensor:
    return x.masked_fill((edges.offsets.diff() == 0)[:, None], 0)
