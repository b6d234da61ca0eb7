"""The native backend: compiled kernels on a CPU, and plain torch on other devices."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified.adjacency import Adjacency
from unified.ops import kernels, portable
from unified.ops.compiled import in_parallel
from unified.ops.portable import edge_score, scaled
from unified.ops.rows import Rows, dense, row_addresses

__all__ = ["aggregate", "edge_dot", "edge_score", "edge_softmax", "maximum"]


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


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    return _EdgeDot.apply(edges, src, dst) if src.device.type == "cpu" else portable.edge_dot(edges, src, dst)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    return _Maximum.apply(edges, x) if x.device.type == "cpu" else portable.maximum(edges, x)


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


def _sum_back(
    edges: Adjacency, x: Tensor, weight: Tensor | None, src_scale: Tensor | None, dst_scale: Tensor | None
) -> Tensor:
    """`_sum` from the destinations to the sources."""
    structure = (_array(edges.offsets), _array(edges.sources), edges.num_src)
    offsets, sources, origin = edges.cached("transpose", lambda: kernels.transpose(*structure))
    weight = None if weight is None else weight.index_select(0, torch.from_numpy(origin))
    return _sum(offsets, sources, x, weight, src_scale, dst_scale)


def _dot(edges: Adjacency, src: Tensor, dst: Tensor, heads: int) -> Tensor:
    out, offsets = src.new_empty(len(edges.sources), heads), _array(edges.offsets)
    ends = _by_head(src, heads), _by_head(dst, heads)
    in_parallel(kernels.edge_dot, offsets, offsets, _array(edges.sources), *ends, out.numpy(), cost=4)
    return out


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(src, dst)
        return _dot(edges, src, dst, src.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        edges, (src, dst) = ctx.edges, ctx.saved_tensors
        forth = _sum(_array(edges.offsets), _array(edges.sources), src, grad, None, None)
        return None, _sum_back(edges, dst, grad, None, None), forth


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
        x_grad = weight_grad = None
        if ctx.needs_input_grad[1]:
            x_grad = _sum_back(edges, grad, weight, src_scale, dst_scale)
        if ctx.needs_input_grad[2]:
            weight_grad = _dot(edges, scaled(x, src_scale), scaled(grad, dst_scale), weight.shape[1])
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


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, x: Tensor) -> Tensor:
        out, offsets = x.new_empty(edges.num_dst, x.shape[1]), _array(edges.offsets)
        ctx.winners, ctx.shape = np.empty(out.shape, np.int32), x.shape
        arrays = (offsets, _array(edges.sources), _array(x), out.numpy(), ctx.winners)
        in_parallel(kernels.maximum, offsets, *arrays, cost=1 + x.shape[1] // 16)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        out = grad.new_zeros(ctx.shape)
        in_parallel(kernels.maximum_backward, grad.shape[1], ctx.winners, _array(grad), out.numpy(), cost=len(grad))
        return None, out
