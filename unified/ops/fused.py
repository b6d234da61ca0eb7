"""The primitives and their gradients, on a module of kernels: `cpu` or `gpu`. None makes a row of features for an edge.

Rows are [count, heads, width]. Where sources have one head, it serves them all. The kernels are:

- `sum_rows`: `ops.aggregate`, with the scales of the destinations, the sources and the own rows. If it is asked for
  one head of the weights' several, it adds them up.
- `dot`: `ops.edge_dot`.
- `attend`: `ops.attend`; also the softmax, before and after dropout.
- `softmax_backward`, and `slopes`: a destination's sum of its edges' gradients, times leaky_relu's slope at their ends.
- `take`: some rows.
- `transpose`: the reversed edges' offsets and sources, and where each came from.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified.graph.adjacency import Adjacency
from unified.ops.portable import scaled, with_own
from unified.ops.rows import Rows, dense
from unified.ops.score import Score

_UNSCALED = None, None, None


def aggregate(
    kernels: ModuleType, edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, scales: Sequence[Tensor | None]
) -> Tensor:
    dst_scale, src_scale, own = scales
    if any(scale is not None and scale.requires_grad for scale in scales):
        total = scaled(aggregate(kernels, edges, scaled(dense(x), src_scale), weight, _UNSCALED), dst_scale)
        return with_own(total, dense(x), own)
    x = dense(x) if weight is not None and weight.requires_grad else x
    if weight is not None and weight.ndim == 2:
        return _Aggregate.apply(kernels, edges, x, weight, *scales)
    rows = x if isinstance(x, Rows) else x.reshape(len(x), 1, x.shape[1:].numel())
    total = _Aggregate.apply(kernels, edges, rows, None if weight is None else weight[:, None], *scales)
    return total.view(edges.num_dst, *x.shape[1:])


def attend(kernels: ModuleType, edges: Adjacency, score: Score, values: Tensor, kept: Tensor | None) -> Tensor:
    return _Attend.apply(kernels, edges, kept, values, *score)


def reversed_edges(kernels: ModuleType, edges: Adjacency) -> tuple[Tensor, Tensor, Tensor]:
    return edges.cached("transpose", lambda: kernels.transpose(edges.offsets, edges.sources, edges.num_src))


def _sum_back(
    kernels: ModuleType, edges: Adjacency, x: Tensor, weight: Tensor | None, heads: int, scales: Any = _UNSCALED
) -> Tensor:
    """From the destinations to the sources."""
    offsets, sources, origin = reversed_edges(kernels, edges)
    weight = None if weight is None else kernels.take(weight, origin)
    return kernels.sum_rows(offsets, sources, x, weight, scales, heads)


def _dot_backward(kernels: ModuleType, edges: Adjacency, src: Tensor, dst: Tensor, grad: Tensor) -> tuple[Any, Tensor]:
    forth = kernels.sum_rows(edges.offsets, edges.sources, src, grad, _UNSCALED, dst.shape[1])
    return _sum_back(kernels, edges, dst, grad, src.shape[1]) if src.requires_grad else None, forth


class EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
        ctx.on = kernels, edges
        ctx.save_for_backward(src, dst)
        return kernels.dot(edges.offsets, edges.sources, src, dst)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, edges), (src, dst) = ctx.on, ctx.saved_tensors
        return None, None, *_dot_backward(kernels, edges, src, dst, grad)


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, *scales: Any
    ) -> Tensor:
        ctx.on, ctx.shape = (kernels, edges), x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weight, *scales)
        heads = 1 if weight is None else weight.shape[1]
        return kernels.sum_rows(edges.offsets, edges.sources, x, weight, scales, heads)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, edges), (x, weight, dst_scale, src_scale, own) = ctx.on, ctx.saved_tensors
        x_grad = weight_grad = None
        if ctx.needs_input_grad[2]:
            x_grad = _sum_back(kernels, edges, grad, weight, ctx.shape[1], (src_scale, dst_scale, own))
        if ctx.needs_input_grad[3]:
            weight_grad = kernels.dot(edges.offsets, edges.sources, x, grad)
            weight_grad = scaled(weight_grad, None if src_scale is None else src_scale[edges.sources])
            weight_grad = scaled(weight_grad, None if dst_scale is None else dst_scale[edges.targets])
        return None, None, x_grad, weight_grad, *_UNSCALED


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, edges: Adjacency, kept: Tensor | None, values: Tensor, *parts: Any
    ) -> Tensor:
        score = Score(*parts)
        out, shares, weights = kernels.attend(edges.offsets, edges.sources, score, kept, values)
        ctx.on, ctx.slope = (kernels, edges), score.slope
        ctx.save_for_backward(values, shares, weights, kept, score.src, score.dst, score.vectors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, edges), (values, shares, weights, kept, src, dst, vectors) = ctx.on, ctx.saved_tensors
        grad, wanted = grad.contiguous(), ctx.needs_input_grad
        of_values = _sum_back(kernels, edges, grad, weights, values.shape[1]) if wanted[3] else None
        of_shares = kernels.dot(edges.offsets, edges.sources, values, grad)
        of_scores = kernels.softmax_backward(edges.offsets, shares, of_shares if kept is None else of_shares * kept)
        of_src = of_dst = of_vectors = None
        if vectors is not None:
            offsets, sources, origin = reversed_edges(kernels, edges)
            back = kernels.slopes(offsets, sources, dst, src, kernels.take(of_scores, origin), ctx.slope)
            forth = kernels.slopes(edges.offsets, edges.sources, src, dst, of_scores, ctx.slope)
            # leaky_relu(x) is x times its slope, and x is the sum of the ends.
            of_vectors = (back * src).sum(0) + (forth * dst).sum(0) if wanted[6] else None
            of_src, of_dst = back.mul_(vectors), forth.mul_(vectors)
        elif src is not None:
            of_src, of_dst = _dot_backward(kernels, edges, src, dst, of_scores)
        return None, None, None, of_values, of_src, of_dst, of_vectors, of_scores if wanted[7] else None, None
