"""The native backend on a CPU: the primitives on our compiled kernels, with their gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.ops import cpu, fused
from unified.ops.switches import refuse_second_derivatives

aggregate = partial(fused.aggregate, cpu)
attend = partial(fused.attend, cpu)
edge_dot = partial(fused.edge_dot, cpu)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    sums = _AddEnds.apply(edges, _as_one_head(src), _as_one_head(dst))
    return sums.view(len(edges.sources), *src.shape[1:])


def at_sources(edges: Adjacency, x: Tensor) -> Tensor:
    return _Gather.apply(edges, x, True)


def at_targets(edges: Adjacency, x: Tensor) -> Tensor:
    return _Gather.apply(edges, x, False)


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    return _Softmax.apply(edges.offsets, scores)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    return _Maximum.apply(edges, x)


def _sum_by_end(edges: Adjacency, rows: Tensor, by_source: bool) -> Tensor:
    """Sums a row for each edge into a row for each source, or for each destination."""
    if by_source:
        offsets, _, edge_ids = fused.reversed_edges(cpu, edges)
    else:
        offsets, edge_ids = edges.offsets, edges.by_edge.sources
    return cpu.sum_rows(offsets, edge_ids, _as_one_head(rows), None, fused.UNSCALED, 1)


def _as_one_head(x: Tensor) -> Tensor:
    return x.reshape(len(x), 1, x.shape[1:].numel())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, x: Tensor, by_source: bool) -> Tensor:
        ctx.edges, ctx.by_source, ctx.shape = edges, by_source, x.shape
        return cpu.take(x, edges.sources if by_source else edges.targets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        refuse_second_derivatives()
        return None, _sum_by_end(ctx.edges, grad, ctx.by_source).view(ctx.shape), None


class _AddEnds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
        ctx.edges = edges
        return cpu.add_ends(edges.offsets, edges.sources, src, dst)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        refuse_second_derivatives()
        grad = grad.contiguous()
        return None, _sum_by_end(ctx.edges, grad, True), _sum_by_end(ctx.edges, grad, False)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offsets: Tensor, scores: Tensor) -> Tensor:
        attention = cpu.softmax(offsets, scores)
        ctx.save_for_backward(offsets, attention)
        return attention

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        refuse_second_derivatives()
        offsets, attention = ctx.saved_tensors
        return None, cpu.softmax_backward(offsets, attention, grad)


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, x: Tensor) -> Tensor:
        out, ctx.argmax = cpu.maximum(edges.offsets, edges.sources, x)
        ctx.num_src = len(x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        refuse_second_derivatives()
        return None, cpu.maximum_backward(ctx.argmax, grad, ctx.num_src)
