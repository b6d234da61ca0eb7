"""The compiled kernels of `unified.ops.grouped`, for float32. A run of a few rows costs no call from Python.

One thread takes all of a run, so the results do not depend on the number of threads.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from partition.caching import compiled
from unified.ops.compiled import in_parallel, pointer
from unified.ops.cpu.processor import PANEL
from unified.ops.cpu.tiles import copy_rows, multiply
from unified.ops.rows import allocate_aligned
from unified.ops.switches import refuse_second_derivatives

_ROWS = 96
_ZERO = np.float32(0)


class GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, offsets: np.ndarray) -> Tensor:
        x = x.contiguous()
        ctx.offsets = offsets
        ctx.save_for_backward(x, weights)
        return _multiply(x, weights, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, weights = ctx.saved_tensors
        grad = grad.contiguous()
        x_grad = _multiply(grad, weights.mT, ctx.offsets) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return x_grad, None, None
        if weights.stride(3) > weights.stride(2):  # In the weights' own layout, autograd need not copy the gradient.
            return x_grad, _sum_outer_products(grad, x, ctx.offsets).mT, None
        return x_grad, _sum_outer_products(x, grad, ctx.offsets), None


def _multiply(x: Tensor, weights: Tensor, offsets: np.ndarray) -> Tensor:
    _, heads, depth, columns = weights.shape
    out = x.new_empty(len(x), heads, columns)
    located = weights.data_ptr(), *(4 * stride for stride in weights.stride())
    _over_runs(_multiply_runs, offsets, (heads, depth, columns), x.data_ptr(), located, out.data_ptr())
    return out


def _sum_outer_products(left: Tensor, right: Tensor, offsets: np.ndarray) -> Tensor:
    sizes = left.shape[1], left.shape[2], right.shape[2]
    out = left.new_empty(len(offsets) - 1, *sizes)
    _over_runs(_sum_outer_runs, offsets, sizes, left.data_ptr(), right.data_ptr(), out.data_ptr())
    return out


def _over_runs(kernel: Any, offsets: np.ndarray, sizes: tuple[int, int, int], *addresses: Any) -> None:
    heads, depth, columns = sizes

    def compute_runs(first: int, last: int) -> None:
        scratch = allocate_aligned(4 * max(depth, _ROWS) * (columns + PANEL))
        scratch.fill(0)
        kernel(first, last, offsets, sizes, scratch.ctypes.data, *addresses)

    in_parallel(compute_runs, offsets, cost=1 + heads * depth * columns // 512)


@compiled(internal=True, forceinline=False)
def _pack(matrix: tuple[int, int, int], rows: int, columns: int, scratch: int) -> tuple[int, int, int]:
    """Copies a matrix into panels, and returns them as `multiply` takes its B. `matrix` is as that takes its A."""
    address, row_bytes, column_bytes = matrix
    for column in range(0, columns, PANEL):
        count = min(PANEL, columns - column)
        panel = scratch + 4 * column * rows
        if column_bytes == 4:
            copy_rows((address + 4 * column, row_bytes), (panel, 4 * PANEL), rows, count)
            continue
        for row in range(rows):
            target = pointer(panel + 4 * PANEL * row, _ZERO)
            for at in range(count):
                target[at] = pointer(address + row * row_bytes + (column + at) * column_bytes, _ZERO)[0]
    return scratch, 4 * PANEL, 4 * PANEL * rows


@compiled(fastmath={"contract"})
def _multiply_runs(
    first: int,
    last: int,
    offsets: np.ndarray,
    sizes: tuple[int, int, int],
    scratch: int,
    x: int,
    weights: tuple[int, int, int, int, int],
    out: int,
) -> None:
    """out[i, k] = x[i, k] weights[the run of i, k]. `weights` is an address, and its four strides in bytes."""
    heads, depth, columns = sizes
    for run in range(first, last):
        start, stop = offsets[run], offsets[run + 1]
        for head in range(heads if start < stop else 0):
            matrix = weights[0] + run * weights[1] + head * weights[2], weights[3], weights[4]
            panels = _pack(matrix, depth, columns, scratch)
            for row in range(start, stop, _ROWS):
                at = 4 * (row * heads + head)
                inputs = x + at * depth, 4 * heads * depth, 4
                results = out + at * columns, 4 * heads * columns
                multiply(inputs, panels, results, min(_ROWS, stop - row), depth, columns, False)


@compiled(fastmath={"contract"})
def _sum_outer_runs(
    first: int,
    last: int,
    offsets: np.ndarray,
    sizes: tuple[int, int, int],
    scratch: int,
    left: int,
    right: int,
    out: int,
) -> None:
    """out[run, k] = the sum over the run's rows i of the outer product of left[i, k] and right[i, k]."""
    heads, depth, columns = sizes
    for run in range(first, last):
        start, stop = offsets[run], offsets[run + 1]
        for head in range(heads):
            result = out + 4 * (run * heads + head) * depth * columns
            values = pointer(result, _ZERO)
            for entry in range(depth * columns if start == stop else 0):
                values[entry] = _ZERO
            for row in range(start, stop, _ROWS):
                at = 4 * (row * heads + head)
                count = min(_ROWS, stop - row)
                panels = _pack((right + at * columns, 4 * heads * columns, 4), count, columns, scratch)
                transposed = left + at * depth, 4, 4 * heads * depth
                multiply(transposed, panels, (result, 4 * columns), depth, count, columns, row > start)
