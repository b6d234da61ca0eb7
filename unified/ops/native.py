"""The native backend: compiled kernels on a CPU, and plain torch on other devices."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified.graph import Adjacency
from unified.ops import kernels, portable
from unified.ops.compiled import in_parallel
from unified.ops.portable import edge_score, scaled
from unified.ops.rows import Rows, dense, row_addresses

__all__ = ["aggregate", "edge_score", "edge_softmax"]


def aggregate(
    edges: Adjacency,
    x: Tensor | Rows,
    weight: Tensor | None,
    dst_scale: Tensor | None,
    src_scale: Tensor | None,
) -> Tensor:
    if x.device.type != "cpu":
        return portable.aggregate(edges, dense(x), weight, dst_scale, src_scale)
    if any(scale is not None and scale.requires_grad for scale in (dst_scale, src_scale)):
        return scaled(aggregate(edges, scaled(dense(x), src_scale), weight, None, None), dst_scale)
    if weight is not None:
        weight = weight[:, None] if weight.ndim == 1 else weight
        x = dense(x) if weight.requires_grad else x
    return _Aggregate.apply(edges, x, weight, dst_scale, src_scale)


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    if scores.device.type != "cpu":
        return portable.edge_softmax(edges, scores)
    return _Softmax.apply(_array(edges.offsets), scores)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _by_head(x: Tensor, heads: int) -> np.ndarray:
    return _array(x).reshape(len(x), heads, math.prod(x.shape[1:]) // heads)


def _sum(
    offsets: np.ndarray,
    sources: np.ndarray,
    x: Tensor | Rows,
    weight: Tensor | None,
    dst_scale: Tensor | None,
    src_scale: Tensor | None,
) -> Tensor:
    out = torch.empty(len(offsets) - 1, *x.shape[1:], dtype=x.dtype)
    absent = out.new_empty(0)
    weight = absent[:, None] if weight is None else weight
    factors = [_array(absent if factor is None else factor) for factor in (weight, dst_scale, src_scale)]
    rows = x if isinstance(x, Rows) else _array(x)
    addresses = rows.addresses if isinstance(rows, Rows) else row_addresses(rows)
    result = _by_head(out, weight.shape[1])
    in_parallel(kernels.aggregate, offsets, offsets, sources, addresses, *factors, result, cost=1 + x.shape[-1] // 16)
    return out


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        edges: Adjacency,
        x: Tensor | Rows,
        weight: Tensor | None,
        dst_scale: Tensor | None,
        src_scale: Tensor | None,
    ) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight, dst_scale, src_scale)
        return _sum(_array(edges.offsets), _array(edges.sources), x, weight, dst_scale, src_scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        edges, (x, weight, dst_scale, src_scale) = ctx.edges, ctx.saved_tensors
        offsets, sources = _array(edges.offsets), _array(edges.sources)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[1]:
            if "transpose" not in edges.derived:
                edges.derived["transpose"] = kernels.transpose(offsets, sources, edges.num_src)
            back_offsets, back_sources, origin = edges.derived["transpose"]
            back_weight = None if weight is None else weight.index_select(0, torch.from_numpy(origin))
            x_grad = _sum(back_offsets, back_sources, grad, back_weight, src_scale, dst_scale)
        if ctx.needs_input_grad[2]:
            weight_grad = weight.new_empty(weight.shape)
            ends = (_by_head(end, weight.shape[1]) for end in (scaled(x, src_scale), scaled(grad, dst_scale)))
            in_parallel(kernels.edge_dot, offsets, offsets, sources, *ends, weight_grad.numpy(), cost=4)
        return None, x_grad, weight_grad, None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offsets: np.ndarray, scores: Tensor) -> Tensor:
        shares = scores.new_empty(scores.shape)
        in_parallel(kernels.shift, offsets, offsets, _array(scores), shares.numpy())
        in_parallel(kernels.normalize, offsets, offsets, shares.exp_().numpy())  # Torch's exp is vectorised.
        ctx.offsets = offsets
        ctx.save_for_backward(shares)
        return shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (shares,), out = ctx.saved_tensors, grad.new_empty(grad.shape)
        in_parallel(kernels.softmax_backward, ctx.offsets, ctx.offsets, _array(shares), _array(grad), out.numpy())
        return None, out
