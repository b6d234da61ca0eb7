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

NONE, RELU, ELU = range(3)
PANEL = 64
"""Weights are [panels, depth, PANEL]. Six rows by one panel fill 24 of AVX-512's 32 registers."""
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
            count, known = columns - column, columns - column if add or begin else 0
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
                if known:
                    s0, s1 = s0 + load(lanes, at + r0 * c[1], known), s1 + load(lanes, at + r1 * c[1], known)
                    s2, s3 = s2 + load(lanes, at + r2 * c[1], known), s3 + load(lanes, at + r3 * c[1], known)
                    s4, s5 = s4 + load(lanes, at + r4 * c[1], known), s5 + load(lanes, at + r5 * c[1], known)
                store(at + r0 * c[1], s0, count)
                store(at + r1 * c[1], s1, count)
                store(at + r2 * c[1], s2, count)
                store(at + r3 * c[1], s3, count)
                store(at + r4 * c[1], s4, count)
                store(at + r5 * c[1], s5, count)


@compiled
def _block(width: int) -> np.ndarray:
    """Aligned, with room for a last panel, and with rows an odd number of cache lines apart."""
    step = ((width + PANEL + 15) // 16 | 1) * 16
    room = np.zeros(_ROWS * step + 16, np.float32)
    skip = -np.int64(room.ctypes.data) % 64 // 4
    return room[skip : skip + _ROWS * step].reshape(_ROWS, step)


@compiled(inline="always")
def _draw(words: np.ndarray, key: int, row: int) -> None:
    for word in range(len(words)):
        words[word] = random_bits(key, row * len(words) + word)


@compiled(inline="always")
def _ask_for(products: np.ndarray, row: int) -> None:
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
    dropped: int,
    scale: np.float32,
    out: np.ndarray,
) -> None:
    """Each value has 16 random bits, and is dropped if they are less than `dropped`."""
    width, zero = out.shape[1], np.float32(0)
    words, block, zeros = np.zeros((width + 3) // 4, np.uint64), _block(width), np.zeros(width, np.float32)
    chances, threshold, sums = words.view(np.uint16), np.uint16(dropped), np.int64(block.ctypes.data)
    for begin in range(first, last, _ROWS):
        rows, covered = min(_ROWS, last - begin), 0
        for p in range(len(products)):  # The first ones cover the columns, and the rest add to them.
            x, step, depth, weights, column, columns, _ = products[p]
            a, b = (x + begin * step, step, 4), (weights, 4 * PANEL, 4 * PANEL * depth)
            _multiply(a, b, (sums + 4 * column, block.strides[0]), rows, depth, columns, column < covered)
            covered = max(covered, column + columns)
        for i in range(begin, begin + rows):
            _ask_for(products, i + _ROWS)
            if dropped:
                _draw(words, key, i)
            found, result = block[i - begin], out[i]
            left, right = addend[i] if len(addend) else zeros, other[i] if len(other) else zeros
            if function == ELU:
                for at in range(width):
                    value = found[at] + left[at] + right[at] + bias[at]
                    value = exp32(min(value, zero)) - np.float32(1) if value < zero else value
                    result[at] = value * (scale if chances[at] >= threshold else zero)
                continue
            least = zero if function == RELU else np.float32(-np.inf)
            for at in range(width):
                value = found[at] + left[at] + right[at] + bias[at]
                # Written so that NaN passes through, as it does in torch.
                result[at] = (least if value < least else value) * (scale if chances[at] >= threshold else zero)


@compiled(fastmath={"contract"})
def backward(
    first: int,
    last: int,
    products: np.ndarray,
    grad: np.ndarray,
    out: np.ndarray,
    function: int,
    key: int,
    dropped: int,
    scale: np.float32,
    passed: np.ndarray,
) -> np.ndarray:
    """Fills the gradients of each x, and `passed` with the addends'. Here the panels are of the transposed weights.

    Returns the gradients of the bias and of each product's [width of x, columns], in one row. No mask was kept: a
    positive result of relu was neither clipped nor dropped, and otherwise the mask is drawn again.
    """
    width, zero = grad.shape[1], np.float32(0)
    words, block, sums = np.zeros((width + 3) // 4, np.uint64), _block(width), np.zeros(width, np.float32)
    chances, threshold, start = words.view(np.uint16), np.uint16(dropped), np.int64(block.ctypes.data)
    length = width
    for p in range(len(products)):
        length += products[p, 2] * products[p, 5]
    found, of_bias = np.zeros(length, np.float32), np.zeros(width)
    for begin in range(first, last, _ROWS):
        rows = min(_ROWS, last - begin)
        for i in range(begin, begin + rows):
            _ask_for(products, i)
            if dropped and function != RELU:
                _draw(words, key, i)
            incoming, result = grad[i], block[i - begin]
            given = incoming if function == NONE else out[i]
            if function == RELU:
                for at in range(width):
                    result[at] = incoming[at] * (scale if given[at] > zero else zero)
            else:
                bend = np.float32(function == ELU)
                for at in range(width):
                    slope = scale + given[at] if bend * given[at] < zero else scale
                    result[at] = incoming[at] * (slope if chances[at] >= threshold else zero)
            for at in range(width):
                sums[at] += result[at]
            if len(passed):
                copy = passed[i]
                for at in range(width):
                    copy[at] = result[at]
        for at in range(width):
            of_bias[at], sums[at] = of_bias[at] + sums[at], zero
        target = np.int64(found.ctypes.data) + 4 * width
        for p in range(len(products)):
            x, step, depth, weights, column, columns, x_grad = products[p]
            own = start + 4 * column, block.strides[0]
            _multiply((x + begin * step, 4, step), (*own, 4 * PANEL), (target, 4 * columns), depth, rows, columns, True)
            if x_grad:
                b = weights, 4 * PANEL, 4 * PANEL * columns
                _multiply((*own, 4), b, (x_grad + begin * step, step), rows, columns, depth, False)
            target += 4 * depth * columns
    for at in range(width):
        found[at] = of_bias[at]
    return found
