"""Compiled loops of dropout(function(products + addends + bias)), on blocks of rows that stay in the cache.

A product is a row of integers: the address of x, the bytes from one of its rows to the next, and its width; the
address of the weights' panels; the first and the number of the result's columns; and that of x's gradient, or 0.
"""

import numpy as np

from partition.caching import compiled
from partition.mixing import random_bits
from unified.ops.compiled import pointer, prefetch_row
from unified.ops.cpu.attention import exp32
from unified.ops.cpu.lanes import lanes_for, load, splat, store
from unified.ops.cpu.processor import HAS_AVX512

NONE, RELU, ELU = range(3)
PANEL = 64 if HAS_AVX512 else 16
"""Weights are [panels, depth, PANEL]. Six rows by one panel fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16."""
_ROWS, _DEPTH = 96, 256
_LANES = lanes_for(np.dtype(np.float32), PANEL)


@compiled
def _multiply(
    a: tuple[int, int, int], b: tuple[int, int, int], c: tuple[int, int], rows: int, depth: int, columns: int, add: bool
) -> None:
    """C = A B, or C += A B. Each is an address and the bytes between its rows.

    A also has the bytes between its columns, and B between its panels. The last rows are repeated to make up six.
    """
    lanes, like = _LANES, _LANES[0]
    for begin in range(0, depth, _DEPTH):
        for column in range(0, columns, PANEL):
            count, columns_to_add = columns - column, columns - column if add or begin else 0
            for r0 in range(0, rows, 6):
                r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
                r4, r5 = min(r0 + 4, rows - 1), min(r0 + 5, rows - 1)
                left, right, at = a[0] + begin * a[2], b[0] + begin * b[1] + column // PANEL * b[2], c[0] + 4 * column
                s0 = s1 = s2 = s3 = s4 = s5 = splat(lanes, 0)
                for _ in range(min(_DEPTH, depth - begin)):
                    w = load(lanes, right, PANEL)
                    s0 = s0 + splat(lanes, pointer(left + r0 * a[1], like)[0]) * w
                    s1 = s1 + splat(lanes, pointer(left + r1 * a[1], like)[0]) * w
                    s2 = s2 + splat(lanes, pointer(left + r2 * a[1], like)[0]) * w
                    s3 = s3 + splat(lanes, pointer(left + r3 * a[1], like)[0]) * w
                    s4 = s4 + splat(lanes, pointer(left + r4 * a[1], like)[0]) * w
                    s5 = s5 + splat(lanes, pointer(left + r5 * a[1], like)[0]) * w
                    left, right = left + a[2], right + b[1]
                if columns_to_add:
                    s0, s1 = (
                        s0 + load(lanes, at + r0 * c[1], columns_to_add),
                        s1 + load(lanes, at + r1 * c[1], columns_to_add),
                    )
                    s2, s3 = (
                        s2 + load(lanes, at + r2 * c[1], columns_to_add),
                        s3 + load(lanes, at + r3 * c[1], columns_to_add),
                    )
                    s4, s5 = (
                        s4 + load(lanes, at + r4 * c[1], columns_to_add),
                        s5 + load(lanes, at + r5 * c[1], columns_to_add),
                    )
                store(at + r0 * c[1], s0, count)
                store(at + r1 * c[1], s1, count)
                store(at + r2 * c[1], s2, count)
                store(at + r3 * c[1], s3, count)
                store(at + r4 * c[1], s4, count)
                store(at + r5 * c[1], s5, count)


@compiled
def _allocate_block(width: int) -> np.ndarray:
    """Allocates a block of rows: aligned, with room for a last panel, and an odd number of cache lines apart."""
    stride = ((width + PANEL + 15) // 16 | 1) * 16
    buffer = np.zeros(_ROWS * stride + 16, np.float32)
    skip = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[skip : skip + _ROWS * stride].reshape(_ROWS, stride)


@compiled(inline="always")
def _draw_mask(words: np.ndarray, key: int, row: int) -> None:
    """Fills `words` with the random bits of one row's dropout mask."""
    for word in range(len(words)):
        words[word] = random_bits(key, row * len(words) + word)


@compiled(inline="always")
def _prefetch_inputs(products: np.ndarray, row: int) -> None:
    """Prefetches one row of each product's x."""
    for p in range(len(products)):
        prefetch_row(products[p, 0] + row * products[p, 1], 4 * products[p, 2])


@compiled(fastmath={"contract"})
def forward(
    first: int,
    last: int,
    products: np.ndarray,
    addend: np.ndarray,
    other: np.ndarray,
    bias: np.ndarray,
    function: int,
    key: int,
    drop_below: int,
    keep_scale: np.float32,
    out: np.ndarray,
) -> None:
    """Each value has 16 random bits, and is dropped if they are less than `drop_below`."""
    width, zero = out.shape[1], np.float32(0)
    words, block, zeros = np.zeros((width + 3) // 4, np.uint64), _allocate_block(width), np.zeros(width, np.float32)
    random_values, threshold, block_address = words.view(np.uint16), np.uint16(drop_below), np.int64(block.ctypes.data)
    for begin in range(first, last, _ROWS):
        rows, covered = min(_ROWS, last - begin), 0
        for p in range(len(products)):  # The first ones cover the columns, and the rest add to them.
            x, row_bytes, depth, weights, column, columns, _ = products[p]
            a, b = (x + begin * row_bytes, row_bytes, 4), (weights, 4 * PANEL, 4 * PANEL * depth)
            _multiply(a, b, (block_address + 4 * column, block.strides[0]), rows, depth, columns, column < covered)
            covered = max(covered, column + columns)
        for i in range(begin, begin + rows):
            _prefetch_inputs(products, i + _ROWS)
            if drop_below:
                _draw_mask(words, key, i)
            product_row, result = block[i - begin], out[i]
            left, right = addend[i] if len(addend) else zeros, other[i] if len(other) else zeros
            if function == ELU:
                for at in range(width):
                    value = product_row[at] + left[at] + right[at] + bias[at]
                    value = exp32(min(value, zero)) - np.float32(1) if value < zero else value
                    result[at] = value * (keep_scale if random_values[at] >= threshold else zero)
                continue
            floor = zero if function == RELU else np.float32(-np.inf)
            for at in range(width):
                value = product_row[at] + left[at] + right[at] + bias[at]
                # Written so that NaN passes through, as it does in torch.
                result[at] = (floor if value < floor else value) * (
                    keep_scale if random_values[at] >= threshold else zero
                )


@compiled(fastmath={"contract"})
def backward(
    first: int,
    last: int,
    products: np.ndarray,
    grad: np.ndarray,
    out: np.ndarray,
    function: int,
    key: int,
    drop_below: int,
    keep_scale: np.float32,
    addend_grad: np.ndarray,
) -> np.ndarray:
    """Fills the gradients of each x, and of the addends. Here the panels are of the transposed weights.

    Returns the gradients of the bias and of each product's [width of x, columns], in one row. No mask was kept: a
    positive result of relu was neither clipped nor dropped, and otherwise the mask is drawn again.
    """
    width, zero = grad.shape[1], np.float32(0)
    words, block, block_bias_grad = (
        np.zeros((width + 3) // 4, np.uint64),
        _allocate_block(width),
        np.zeros(width, np.float32),
    )
    random_values, threshold, block_address = words.view(np.uint16), np.uint16(drop_below), np.int64(block.ctypes.data)
    length = width
    for p in range(len(products)):
        length += products[p, 2] * products[p, 5]
    parameter_grads, bias_grad = np.zeros(length, np.float32), np.zeros(width)
    for begin in range(first, last, _ROWS):
        rows = min(_ROWS, last - begin)
        for i in range(begin, begin + rows):
            _prefetch_inputs(products, i)
            if drop_below and function != RELU:
                _draw_mask(words, key, i)
            grad_row, result = grad[i], block[i - begin]
            out_row = grad_row if function == NONE else out[i]
            if function == RELU:
                for at in range(width):
                    result[at] = grad_row[at] * (keep_scale if out_row[at] > zero else zero)
            else:
                is_elu = np.float32(function == ELU)
                for at in range(width):
                    slope = keep_scale + out_row[at] if is_elu * out_row[at] < zero else keep_scale
                    result[at] = grad_row[at] * (slope if random_values[at] >= threshold else zero)
            for at in range(width):
                block_bias_grad[at] += result[at]
            if len(addend_grad):
                copy = addend_grad[i]
                for at in range(width):
                    copy[at] = result[at]
        for at in range(width):
            bias_grad[at], block_bias_grad[at] = bias_grad[at] + block_bias_grad[at], zero
        target = np.int64(parameter_grads.ctypes.data) + 4 * width
        for p in range(len(products)):
            x, row_bytes, depth, weights, column, columns, x_grad = products[p]
            block_columns = block_address + 4 * column, block.strides[0]
            for strip in range(0, depth, _ROWS):  # A strip of x's columns stays in the cache for all the panels.
                x_transposed = x + begin * row_bytes + 4 * strip, 4, row_bytes
                weight_grad = target + 4 * strip * columns, 4 * columns
                strip_width = min(_ROWS, depth - strip)
                _multiply(x_transposed, (*block_columns, 4 * PANEL), weight_grad, strip_width, rows, columns, True)
            if x_grad:
                b = weights, 4 * PANEL, 4 * PANEL * columns
                _multiply((*block_columns, 4), b, (x_grad + begin * row_bytes, row_bytes), rows, columns, depth, False)
            target += 4 * depth * columns
    for at in range(width):
        parameter_grads[at] = bias_grad[at]
    return parameter_grads
