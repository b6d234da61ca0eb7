"""Starts the Triton kernels on tensors. `unified.ops.fused` has their gradients and says what each computes."""

from typing import Any

import torch
import triton
from torch import Tensor

from unified.ops.gpu import kernels
from unified.ops.rows import Rows, dense
from unified.ops.score import Score

_EDGES = 16
_MOST_COLUMNS = 128
_WARPS = 2


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: int) -> None:
    """Starts a kernel on contiguous tensors, unless its grid is empty."""
    if all(grid):
        arguments = (arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)
        kernel[grid](*arguments, EDGES=_EDGES, **constants, num_warps=_WARPS)


def _columns(width: int) -> int:
    return min(triton.next_power_of_2(max(width, 1)), _MOST_COLUMNS)


def _grid(out: Tensor) -> tuple[int, int, int]:
    return len(out), out.shape[1], triton.cdiv(out.shape[2], _columns(out.shape[2]))


def sum_rows(
    offsets: Tensor,
    sources: Tensor,
    x: Tensor | Rows,
    weight: Tensor | None,
    scales: tuple[Tensor | None, ...],
    heads: int,
) -> Tensor:
    x = dense(x)[:, None] if isinstance(x, Rows) else x
    out = x.new_empty(len(offsets) - 1, heads, x.shape[2])
    self_weight = scales[2]
    sizes = 0 if self_weight is None else len(self_weight), x.shape[1], heads, x.shape[2]
    constants = {"MERGED": 1 if weight is None else weight.shape[1] // heads, "COLUMNS": _columns(x.shape[2])}
    launch(kernels.sum_rows, _grid(out), offsets, sources, x, weight, *scales, out, *sizes, **constants)
    return out


def dot(offsets: Tensor, sources: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    num_dst, heads, width = dst.shape
    out = src.new_empty(len(sources), heads)
    arguments = offsets, sources, src, dst, out, src.shape[1], heads
    launch(kernels.dot, (num_dst, heads), *arguments, WIDTH=width, COLUMNS=_columns(width))
    return out


def take(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(0, order)


def attend(
    offsets: Tensor, sources: Tensor, score: Score, dropout_mask: Tensor | None, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    heads = score.heads
    width = values.shape[2]
    score_width = 0 if score.dst is None else score.dst.shape[2]
    out = values.new_empty(len(offsets) - 1, heads, width)
    scores, attention = values.new_empty(2, len(sources), heads)
    scoring = score.src, score.dst, score.vectors, values.new_full((1,), score.slope), score.bias
    arguments = offsets, sources, *scoring, dropout_mask, values, scores, attention, out, values.shape[1], heads
    sizes = {"SCORE_WIDTH": score_width, "SCORE_COLUMNS": _columns(score_width), "COLUMNS": _columns(width)}
    launch(kernels.attend, (len(out), heads), *arguments, WIDTH=width, **sizes)
    return out, attention, attention if dropout_mask is None else attention * dropout_mask


def softmax_backward(offsets: Tensor, attention: Tensor, grad: Tensor) -> Tensor:
    out = attention.new_empty(attention.shape)
    heads = attention.shape[1]
    launch(kernels.softmax_backward, (len(offsets) - 1, heads), offsets, attention, grad, out, heads)
    return out


def slopes(offsets: Tensor, sources: Tensor, src: Tensor, dst: Tensor, grad: Tensor, slope: float) -> Tensor:
    out = dst.new_empty(dst.shape)
    arguments = offsets, sources, src, dst, grad, dst.new_full((1,), slope), out, *dst.shape[1:]
    launch(kernels.slopes, _grid(out), *arguments, COLUMNS=_columns(dst.shape[2]))
    return out


def transpose(offsets: Tensor, sources: Tensor, num_src: int) -> tuple[Tensor, ...]:
    """Sorts stably, so that gradients are summed in one order."""
    ordered, edge_ids = sources.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(num_src + 1, device=sources.device))
    return starts, torch.searchsorted(offsets, edge_ids, right=True) - 1, edge_ids
