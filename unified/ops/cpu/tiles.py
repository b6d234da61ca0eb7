"""The innermost loops of the matrix products, on float32 matrices that are given by address and lie in the cache."""

import numpy as np

from partition.caching import compiled
from unified.ops.compiled import pointer, prefetch
from unified.ops.cpu.lanes import lanes_for, load, lowest_bit, splat, store
from unified.ops.cpu.processor import PANEL

NARROW_STRIP = 64
WIDE_STRIP = 104
"""The widths of a sparse product's strips. A row of the wide one fills 13 of AVX2's 16 registers."""
LINE_BYTES = 64

_DEPTH = 256  # This many rows of a panel stay in the fastest cache.
_PANEL_LANES = lanes_for(np.dtype(np.float32), PANEL)
LANES_64 = (np.float32(0),) * 16
_LANES_32 = LANES_64[:8]
_LANES_8 = LANES_64[:2]


@compiled(internal=True, forceinline=False)
def multiply(
    a: tuple[int, int, int], b: tuple[int, int, int], c: tuple[int, int], rows: int, depth: int, columns: int, add: bool
) -> None:
    """C = A B, or C += A B. Each is an address and the bytes between its rows.

    A also has the bytes between its columns, and B between its panels. The last rows are repeated to make up six.
    """
    lanes = _PANEL_LANES
    like = lanes[0]
    last = rows - 1
    for begin in range(0, depth, _DEPTH):
        for column in range(0, columns, PANEL):
            count = columns - column
            at = c[0] + 4 * column
            for r0 in range(0, rows, 6):
                r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
                r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
                left = a[0] + begin * a[2]
                right = b[0] + begin * b[1] + column // PANEL * b[2]
                s0 = s1 = s2 = s3 = s4 = s5 = splat(lanes, 0)
                for _ in range(min(_DEPTH, depth - begin)):
                    w = load(lanes, right, PANEL)
                    s0 = s0 + splat(lanes, pointer(left + r0 * a[1], like)[0]) * w
                    s1 = s1 + splat(lanes, pointer(left + r1 * a[1], like)[0]) * w
                    s2 = s2 + splat(lanes, pointer(left + r2 * a[1], like)[0]) * w
                    s3 = s3 + splat(lanes, pointer(left + r3 * a[1], like)[0]) * w
                    s4 = s4 + splat(lanes, pointer(left + r4 * a[1], like)[0]) * w
                    s5 = s5 + splat(lanes, pointer(left + r5 * a[1], like)[0]) * w
                    left += a[2]
                    right += b[1]
                if add or begin:
                    s0 = s0 + load(lanes, at + r0 * c[1], count)
                    s1 = s1 + load(lanes, at + r1 * c[1], count)
                    s2 = s2 + load(lanes, at + r2 * c[1], count)
                    s3 = s3 + load(lanes, at + r3 * c[1], count)
                    s4 = s4 + load(lanes, at + r4 * c[1], count)
                    s5 = s5 + load(lanes, at + r5 * c[1], count)
                store(at + r0 * c[1], s0, count)
                store(at + r1 * c[1], s1, count)
                store(at + r2 * c[1], s2, count)
                store(at + r3 * c[1], s3, count)
                store(at + r4 * c[1], s4, count)
                store(at + r5 * c[1], s5, count)


@compiled(internal=True, forceinline=False)
def add_sparse_product(
    a: tuple[int, int, int], masks: int, b: int, c: int, rows: int, strip: int, upcoming: tuple[int, int]
) -> None:
    """C += A B, for an A of at most 64 columns that is mostly zeros. A row of C stays in the registers.

    Args:
        a: A's address, and the bytes between its rows and between its columns.
        masks: The address of a 64-bit integer for each row of A, which has a bit for each value that is not zero.
        b: The address of B, whose rows have `strip` values and no gaps.
        c: The same for C.
        rows: How many rows A and C have.
        strip: `NARROW_STRIP` or `WIDE_STRIP`.
        upcoming: Unless they are 0, two addresses from which 64 values are prefetched with each row.
    """
    like = LANES_64[0]
    for row in range(rows):
        if upcoming[0]:
            for line in range(4 * row, 4 * row + 4):
                prefetch(upcoming[0] + LINE_BYTES * line)
                prefetch(upcoming[1] + LINE_BYTES * line)
        bits = pointer(masks, masks)[row]
        values = a[0] + row * a[1]
        at = c + 4 * strip * row
        head = load(LANES_64, at, 64)
        if strip == NARROW_STRIP:
            while bits:
                k = lowest_bit(bits)
                bits &= bits - 1
                value = pointer(values + k * a[2], like)[0]
                head = head + splat(LANES_64, value) * load(LANES_64, b + 4 * NARROW_STRIP * k, 64)
        else:  # A vector's length must be a power of two, so a wide strip is three of them.
            middle = load(_LANES_32, at + 4 * 64, 32)
            tail = load(_LANES_8, at + 4 * 96, 8)
            while bits:
                k = lowest_bit(bits)
                bits &= bits - 1
                value = pointer(values + k * a[2], like)[0]
                right = b + 4 * WIDE_STRIP * k
                head = head + splat(LANES_64, value) * load(LANES_64, right, 64)
                middle = middle + splat(_LANES_32, value) * load(_LANES_32, right + 4 * 64, 32)
                tail = tail + splat(_LANES_8, value) * load(_LANES_8, right + 4 * 96, 8)
            store(at + 4 * 64, middle, 32)
            store(at + 4 * 96, tail, 8)
        store(at, head, 64)


@compiled(internal=True)
def copy_rows(source: tuple[int, int], target: tuple[int, int], rows: int, count: int) -> None:
    """Copies the first `count` values of some rows. Each matrix is an address and the bytes between its rows."""
    like = LANES_64[0]
    for row in range(rows):
        values = source[0] + row * source[1]
        copies = target[0] + row * target[1]
        for at in range(0, count - 7, 8):
            store(copies + 4 * at, load(_LANES_8, values + 4 * at, 8), 8)
        for at in range(count & -8, count):
            pointer(copies, like)[at] = pointer(values, like)[at]
