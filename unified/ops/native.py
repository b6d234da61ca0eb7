"""The native backend on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified.graph.adjacency import Adjacency
from unified.ops import cpu, fused

aggregate, attend, edge_dot = (partial(f, cpu) for f in (fused.aggregate, fused.attend, fused.EdgeDot.apply))


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    ends = (end.reshape(len(end), 1, end.shape[1:].numel()) for end in (src, dst))
    return _AddEnds.apply(edges, *ends).view(len(edges.sources), *src.shape[1:])


def at_sources(edges: Adjacency, x: Tensor) -> Tensor:
    return _AtEnd.apply(edges, x, True)


def at_targets(edges: Adjacency, x: Tensor) -> Tensor:
    return _AtEnd.apply(edges, x, False)


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    return _Softmax.apply(edges.offsets, scores)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    return _Maximum.apply(edges, x)


def _sum_by_end(edges: Adjacency, rows: Tensor, by_source: bool) -> Tensor:
    """Of a row for each edge."""
    offsets, *_, order = fused.reversed_edges(cpu, edges) if by_source else (edges.offsets, edges.by_edge.sources)
    return cpu.sum_rows(offsets, order, rows.reshape(len(rows), 1, rows.shape[1:].numel()), None, (None,) * 3, 1)


class _AtEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, x: Tensor, by_source: bool) -> Tensor:
        ctx.edges, ctx.by_source, ctx.shape = edges, by_source, x.shape
        return cpu.take(x, edges.sources if by_source else edges.targets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _sum_by_end(ctx.edges, grad, ctx.by_source).view(ctx.shape), None


class _AddEnds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
        ctx.edges = edges
        return cpu.add_ends(edges.offsets, edges.sources, src, dst)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        grad = grad.contiguous()
        return None, _sum_by_end(ctx.edges, grad, True), _sum_by_end(ctx.edges, grad, False)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offsets: Tensor, scores: Tensor) -> Tensor:
        shares = cpu.softmax(offsets, scores)
        ctx.save_for_backward(offsets, shares)
        return shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        offsets, shares = ctx.saved_tensors
        return None, cpu.softmax_backward(offsets, shares, grad)


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Adjacency, x: Tensor) -> Tensor:
        out, ctx.winners = cpu.maximum(edges.offsets, edges.sources, x)
        ctx.rows = len(x)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, cpu.maximum_backward(ctx.winners, grad, ctx.rows)
