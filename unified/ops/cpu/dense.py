"""Compiled loops of dropout(function(products + addends + bias)), on blocks of rows that stay in the cache.

Matrices are float32, and are given by their addresses, with 0 for one that is absent. Each kernel works on the rows
from `first` to `last`, in a `scratch` of zeros that has the size which `count_scratch` gives.

A product is a row of integers: the address of x, the bytes from one of its rows to the next, and its width; the
address of the weights' panels, and a panel's width; the first and the number of the result's columns; and the
addresses of x's gradient and of the weights' gradient, the latter counted from the start of `sums`.
"""

import numpy as np

from partition.caching import compiled
from partition.mixing import random_bits
from unified.ops.compiled import pointer, prefetch_row
from unified.ops.cpu.exponential import exp32
from unified.ops.cpu.lanes import load, nonzero_bits
from unified.ops.cpu.processor import PANEL
from unified.ops.cpu.tiles import LANES_64, LINE_BYTES, WIDE_STRIP, add_sparse_product, copy_rows, multiply

NONE, RELU, ELU = range(3)
Epilogue = tuple[int, int, int, np.float32]
"""The function; the dropout's key; the least of a value's 16 random bits that keep it; and a kept value's factor."""

_ROWS = 96
_SPARSE_ROWS = 64  # one for each bit of a mask
_STRIP_BYTES = 4 * _SPARSE_ROWS * WIDE_STRIP
_ZERO = np.float32(0)
_ONE = np.float32(1)


def find_block_stride(width: int) -> int:
    """Returns the bytes between a block's rows: room for a last panel, and an odd number of cache lines."""
    return ((width + PANEL + 15) // 16 | 1) * LINE_BYTES


def count_scratch(width: int) -> int:
    """Returns the bytes of a block, two more rows, a strip and its masks."""
    return (_ROWS + 2) * find_block_stride(width) + _STRIP_BYTES + 8 * max(width, _SPARSE_ROWS)


@compiled(internal=True)
def _draw_mask(target: int, key: int, row: int, width: int) -> None:
    """Writes the random bits of one row's dropout mask."""
    num_words = (width + 3) // 4
    words = pointer(target, np.uint64(0))
    for word in range(num_words):
        words[word] = random_bits(key, row * num_words + word)


@compiled(internal=True)
def _prefetch_inputs(products: np.ndarray, row: int) -> None:
    """Prefetches one row of each product's x."""
    for p in range(len(products)):
        prefetch_row(products[p, 0] + row * products[p, 1], 4 * products[p, 2])


@compiled(fastmath={"contract"})
def forward(
    first: int,
    last: int,
    scratch: int,
    stride: int,
    width: int,
    products: np.ndarray,
    epilogue: Epilogue,
    addend: int,
    other_addend: int,
    bias: int,
    out: int,
) -> None:
    """Fills `out`. The first products cover the columns, and the rest add to them."""
    function, key, drop_below, keep_scale = epilogue
    zeros = scratch + _ROWS * stride
    mask = zeros + stride
    random_values = pointer(mask, np.uint16(0))
    threshold = np.uint16(drop_below)
    biases = pointer(bias, _ZERO)
    floor = _ZERO if function == RELU else np.float32(-np.inf)
    for begin in range(first, last, _ROWS):
        rows = min(_ROWS, last - begin)
        covered = 0
        for p in range(len(products)):
            row_bytes, depth, column, columns = products[p, 1], products[p, 2], products[p, 5], products[p, 6]
            x = products[p, 0] + begin * row_bytes, row_bytes, 4
            weights = products[p, 3], 4 * PANEL, 4 * PANEL * depth
            multiply(x, weights, (scratch + 4 * column, stride), rows, depth, columns, column < covered)
            covered = max(covered, column + columns)
        for i in range(begin, begin + rows):
            _prefetch_inputs(products, i + _ROWS)
            if drop_below:
                _draw_mask(mask, key, i, width)
            product = pointer(scratch + (i - begin) * stride, _ZERO)
            left = pointer(addend + 4 * width * i if addend else zeros, _ZERO)
            right = pointer(other_addend + 4 * width * i if other_addend else zeros, _ZERO)
            result = pointer(out + 4 * width * i, _ZERO)
            if function == ELU:
                for at in range(width):
                    value = product[at] + left[at] + right[at] + biases[at]
                    value = exp32(min(value, _ZERO)) - _ONE if value < _ZERO else value
                    result[at] = value * (keep_scale if random_values[at] >= threshold else _ZERO)
            else:
                for at in range(width):
                    value = product[at] + left[at] + right[at] + biases[at]
                    value = floor if value < floor else value  # NaN passes through, as it does in torch.
                    result[at] = value * (keep_scale if random_values[at] >= threshold else _ZERO)


@compiled(internal=True, forceinline=False, fastmath={"contract"})
def _undo_epilogue(
    first: int,
    last: int,
    scratch: int,
    stride: int,
    width: int,
    products: np.ndarray,
    epilogue: Epilogue,
    grad: int,
    out: int,
    addend_grad: int,
    bias_grad: int,
) -> None:
    """Fills the block with the gradient of the sum of all the terms, and passes that on to the addends and the bias.

    No mask was kept. A positive result of relu was neither clipped nor dropped, and otherwise the mask is drawn again.
    """
    function, key, drop_below, keep_scale = epilogue
    block_sums = pointer(scratch + _ROWS * stride, _ZERO)
    mask = scratch + (_ROWS + 1) * stride
    random_values = pointer(mask, np.uint16(0))
    threshold = np.uint16(drop_below)
    is_elu = np.float32(function == ELU)
    for i in range(first, last):
        _prefetch_inputs(products, i)
        grads = pointer(grad + 4 * width * i, _ZERO)
        outputs = pointer(out + 4 * width * i, _ZERO)
        result = pointer(scratch + (i - first) * stride, _ZERO)
        if function == RELU:
            for at in range(width):
                result[at] = grads[at] * (keep_scale if outputs[at] > _ZERO else _ZERO)
        else:
            if drop_below:
                _draw_mask(mask, key, i, width)
            for at in range(width):
                slope = keep_scale + outputs[at] if is_elu * outputs[at] < _ZERO else keep_scale
                result[at] = grads[at] * (slope if random_values[at] >= threshold else _ZERO)
        for at in range(width):
            block_sums[at] += result[at]
    if addend_grad:
        copy_rows((scratch, stride), (addend_grad + 4 * width * first, 4 * width), last - first, width)
    bias_grads = pointer(bias_grad, 0.0)
    for at in range(width):
        bias_grads[at] += block_sums[at]
        block_sums[at] = _ZERO


@compiled
def backward(
    first: int,
    last: int,
    scratch: int,
    stride: int,
    width: int,
    products: np.ndarray,
    epilogue: Epilogue,
    grad: int,
    out: int,
    addend_grad: int,
    bias_grad: int,
    sums: int,
) -> None:
    """Fills the gradients of each x and of the addends. Here the panels are of the transposed weights.

    It adds to the gradient of the bias, which is float64, and to those of the weights, each [width of x, columns].
    """
    for begin in range(first, last, _ROWS):
        rows = min(_ROWS, last - begin)
        _undo_epilogue(
            begin, begin + rows, scratch, stride, width, products, epilogue, grad, out, addend_grad, bias_grad
        )
        for p in range(len(products)):
            row_bytes, depth, columns, x_grad = products[p, 1], products[p, 2], products[p, 6], products[p, 7]
            block = scratch + 4 * products[p, 5]
            for strip in range(0, depth, _ROWS):  # A strip of x's columns stays in the cache for all the panels.
                x_transposed = products[p, 0] + begin * row_bytes + 4 * strip, 4, row_bytes
                weight_grad = sums + products[p, 8] + 4 * strip * columns, 4 * columns
                count = min(_ROWS, depth - strip)
                multiply(x_transposed, (block, stride, 4 * PANEL), weight_grad, count, rows, columns, True)
            if x_grad:
                weights = products[p, 3], 4 * PANEL, 4 * PANEL * columns
                result = x_grad + begin * row_bytes, row_bytes
                multiply((block, stride, 4), weights, result, rows, columns, depth, False)


@compiled
def backward_sparse(
    first: int,
    last: int,
    scratch: int,
    stride: int,
    width: int,
    products: np.ndarray,
    epilogue: Epilogue,
    grad: int,
    out: int,
    addend_grad: int,
    bias_grad: int,
    sums: int,
) -> None:
    """As `backward`, but it passes over the values that relu has clipped or dropout has dropped.

    The panels are strips, and so are the weights' gradients: each is [strips, columns, width of a strip].
    """
    strip_rows = scratch + (_ROWS + 2) * stride
    masks = strip_rows + _STRIP_BYTES
    bits = pointer(masks, masks)
    for begin in range(first, last, _SPARSE_ROWS):
        end = min(begin + _SPARSE_ROWS, last)
        rows = end - begin
        _undo_epilogue(begin, end, scratch, stride, width, products, epilogue, grad, out, addend_grad, bias_grad)

        # The weights' gradient is the transposed block times x, so each column of the block gets a mask.
        for at in range(width):
            bits[at] = 0
        for i in range(rows):
            values = pointer(scratch + i * stride, _ZERO)
            for at in range(width):
                bits[at] |= 1 << i if values[at] != _ZERO else 0
        prefetched = 0
        for p in range(len(products)):
            row_bytes, depth, strip = products[p, 1], products[p, 2], products[p, 4]
            column, columns = products[p, 5], products[p, 6]
            for start in range(0, depth, strip):
                x = products[p, 0] + begin * row_bytes + 4 * start, row_bytes
                copy_rows(x, (strip_rows, 4 * strip), rows, min(strip, depth - start))
                weight_grad = sums + products[p, 8] + 4 * start * columns
                ahead = 4 * (width * end + _SPARSE_ROWS * column)  # The next block's rows arrive meanwhile.
                upcoming = (grad + ahead, out + ahead) if column >= prefetched else (0, 0)
                prefetched = max(prefetched, column + columns)
                transposed = scratch + 4 * column, 4, stride
                add_sparse_product(transposed, masks + 8 * column, strip_rows, weight_grad, columns, strip, upcoming)

        # That of x is the block times the weights, 64 of its columns at a time, so each row gets a mask.
        for p in range(len(products)):
            row_bytes, depth, strip = products[p, 1], products[p, 2], products[p, 4]
            columns, x_grad = products[p, 6], products[p, 7]
            for start in range(0, depth if x_grad else 0, strip):
                for at in range(rows * strip):
                    pointer(strip_rows, _ZERO)[at] = _ZERO
                for column in range(0, columns, 64):
                    block = scratch + 4 * (products[p, 5] + column)
                    for i in range(rows):
                        bits[i] = nonzero_bits(load(LANES_64, block + i * stride, min(64, columns - column)))
                    weights = products[p, 3] + 4 * (start * columns + column * strip)
                    add_sparse_product((block, stride, 4), masks, weights, strip_rows, rows, strip, (0, 0))
                result = x_grad + begin * row_bytes + 4 * start, row_bytes
                copy_rows((strip_rows, 4 * strip), result, rows, min(strip, depth - start))
