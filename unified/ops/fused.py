"""The primitives and their gradients, on a module of kernels: `cpu` or `gpu`. None makes a row of features for an edge.

Rows are [count, heads, width]. Where sources have one head, it serves them all. The kernels are:

- `sum_rows`: `ops.aggregate`, with the destinations' scales, the sources' scales and the self-loops' weights. If it is
  asked for one head of the weights' several, it adds them up.
- `dot`: `ops.edge_dot`.
- `attend`: `ops.attend`. It also returns the attention weights, before and after dropout.
- `softmax_backward`: the gradient of the scores, from that of their softmax.
- `slopes`: a destination's sum of its edges' gradients, each times leaky_relu's slope at the sum of its ends.
- `take`: gathers rows.
- `transpose`: the reversed edges' offsets and sources, and the id that each edge had before.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops.portable import add_self_loops, scaled
from unified.ops.rows import Rows, dense
from unified.ops.score import Score
from unified.ops.switches import refuse_second_derivatives

UNSCALED = None, None, None


def aggregate(
    kernels: ModuleType, edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, scales: Sequence[Tensor | None]
) -> Tensor:
    dst_scale, src_scale, self_weight = scales
    if any(scale is not None and scale.requires_grad for scale in scales):  # The kernels take scales as constants.
        x = dense(x)
        total = aggregate(kernels, edges, scaled(x, src_scale), weight, UNSCALED)
        return add_self_loops(scaled(total, dst_scale), x, self_weight)
    if weight is not None and weight.requires_grad:
        x = dense(x)
    if weight is not None and weight.ndim == 2:
        return _Aggregate.apply(kernels, edges, x, weight, *scales)
    one_head = x if isinstance(x, Rows) else x.reshape(len(x), 1, x.shape[1:].numel())
    total = _Aggregate.apply(kernels, edges, one_head, None if weight is None else weight[:, None], *scales)
    return total.view(edges.num_dst, *x.shape[1:])


def attend(kernels: ModuleType, edges: Adjacency, score: Score, values: Tensor, dropout_mask: Tensor | None) -> Tensor:
    return _Attend.apply(kernels, edges, dropout_mask, values, *score)


def edge_dot(kernels: ModuleType, edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return _EdgeDot.apply(kernels, edges, src, dst)


def reversed_edges(kernels: ModuleType, edges: Adjacency) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the offsets and the sources of the transposed relation, and each of its edges' id in `edges`."""
    return edges.cached("transpose", lambda: kernels.transpose(edges.offsets, edges.sources, edges.num_src))


def _sum_to_sources(
    kernels: ModuleType, edges: Adjacency, x: Tensor, weight: Tensor | None, heads: int, scales: Any = UNSCALED
) -> Tensor:
    """Aggregates the destinations' rows along the reversed edges."""
    offsets, sources, edge_ids = reversed_edges(kernels, edges)
    weight = None if weight is None else kernels.take(weight, edge_ids)
    return kernels.sum_rows(offsets, sources, x, weight, scales, heads)


def _dot_backward(kernels: ModuleType, edges: Adjacency, src: Tensor, dst: Tensor, grad: Tensor) -> tuple[Any, Tensor]:
    dst_grad = kernels.sum_rows(edges.offsets, edges.sources, src, grad, UNSCALED, dst.shape[1])
    src_grad = _sum_to_sources(kernels, edges, dst, grad, src.shape[1]) if src.requires_grad else None
    return src_grad, dst_grad


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
        ctx.kernels, ctx.edges = kernels, edges
        ctx.save_for_backward(src, dst)
        return kernels.dot(edges.offsets, edges.sources, src, dst)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        src, dst = ctx.saved_tensors
        return None, None, *_dot_backward(ctx.kernels, ctx.edges, src, dst, grad)


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, edges: Adjacency, x: Tensor | Rows, weight: Tensor | None, *scales: Any
    ) -> Tensor:
        ctx.kernels, ctx.edges = kernels, edges
        ctx.x_shape = x.shape
        weight_needs_grad = ctx.needs_input_grad[3]
        ctx.save_for_backward(x if weight_needs_grad else None, weight, *scales)
        heads = 1 if weight is None else weight.shape[1]
        return kernels.sum_rows(edges.offsets, edges.sources, x, weight, scales, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        kernels, edges = ctx.kernels, ctx.edges
        x, weight, dst_scale, src_scale, self_weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad = ctx.needs_input_grad[2:4]
        x_grad = weight_grad = None
        if x_needs_grad:
            x_grad = _sum_to_sources(kernels, edges, grad, weight, ctx.x_shape[1], (src_scale, dst_scale, self_weight))
        if weight_needs_grad:
            weight_grad = kernels.dot(edges.offsets, edges.sources, x, grad)
            weight_grad = scaled(weight_grad, None if src_scale is None else src_scale[edges.sources])
            weight_grad = scaled(weight_grad, None if dst_scale is None else dst_scale[edges.targets])
        return None, None, x_grad, weight_grad, *UNSCALED


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, edges: Adjacency, dropout_mask: Tensor | None, values: Tensor, *score_fields: Any
    ) -> Tensor:
        score = Score(*score_fields)
        out, attention, after_dropout = kernels.attend(edges.offsets, edges.sources, score, dropout_mask, values)
        ctx.kernels, ctx.edges = kernels, edges
        ctx.slope = score.slope
        ctx.save_for_backward(values, attention, after_dropout, dropout_mask, score.src, score.dst, score.vectors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        kernels, edges = ctx.kernels, ctx.edges
        values, attention, after_dropout, dropout_mask, src, dst, vectors = ctx.saved_tensors
        values_need_grad, _, _, vectors_need_grad, bias_needs_grad = ctx.needs_input_grad[3:8]
        grad = grad.contiguous()
        values_grad = src_grad = dst_grad = vectors_grad = None

        if values_need_grad:
            values_grad = _sum_to_sources(kernels, edges, grad, after_dropout, values.shape[1])
        attention_grad = kernels.dot(edges.offsets, edges.sources, values, grad)
        if dropout_mask is not None:
            attention_grad = attention_grad * dropout_mask
        scores_grad = kernels.softmax_backward(edges.offsets, attention, attention_grad)

        if vectors is not None:
            offsets, sources, edge_ids = reversed_edges(kernels, edges)
            src_slopes = kernels.slopes(offsets, sources, dst, src, kernels.take(scores_grad, edge_ids), ctx.slope)
            dst_slopes = kernels.slopes(edges.offsets, edges.sources, src, dst, scores_grad, ctx.slope)
            if vectors_need_grad:  # leaky_relu(x) is x times its slope, and x is the sum of the ends.
                vectors_grad = (src_slopes * src).sum(0) + (dst_slopes * dst).sum(0)
            src_grad = src_slopes.mul_(vectors)
            dst_grad = dst_slopes.mul_(vectors)
        elif src is not None:
            src_grad, dst_grad = _dot_backward(kernels, edges, src, dst, scores_grad)
        bias_grad = scores_grad if bias_needs_grad else None
        return None, None, None, values_grad, src_grad, dst_grad, vectors_grad, bias_grad, None
