"""Compiled loops over edges. An empty array stands for an absent factor."""

from typing import Any

import numpy as np

from partition.caching import compiled
from unified.ops.compiled import pointer, prefetch, prefetch_row
from unified.ops.cpu.lanes import load, span, splat, store, total

Located = tuple[int, int, int]
"""Rows of heads. First the address of row 0 and the bytes from row to row or, where those are -1, the address of a
table of the rows' addresses. Then the bytes from head to head: 0 if all heads are the same."""
Lanes = tuple[Any, ...]

_AHEAD = 16


@compiled(inline="always")
def address(rows: Located, j: int) -> int:
    return rows[0] + j * rows[1] if rows[1] >= 0 else pointer(rows[0], rows[0])[j]


@compiled(inline="always")
def ahead(rows: Located, sources: np.ndarray, edge: int) -> int:
    """The address of a row that will soon be read."""
    return address(rows, sources[np.uint64(min(edge + _AHEAD, len(sources) - 1))])


@compiled
def aggregate(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    rows: Located,
    weight: np.ndarray,
    dst_scale: np.ndarray,
    src_scale: np.ndarray,
    own: np.ndarray,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """`out` is [destinations, heads or 1, width], and `weight` is [edges, heads]."""
    _, heads, width = out.shape
    size, one, start = out.itemsize, out.dtype.type(1), np.int64(out.ctypes.data)
    merged, weighted, scaled = weight.shape[1] // heads, len(weight) > 0, len(src_scale) > 0
    row_bytes = width * size + (weight.shape[1] - 1) * rows[2]
    for i in range(first, last):
        begin, end = np.uint64(offsets[i]), np.uint64(offsets[i + 1])
        for head in range(heads):
            for column in range(0, width, span(lanes)):
                count, skip = min(width - column, span(lanes)), head * rows[2] + column * size
                found = splat(lanes, 0)
                # The first pass asks for short rows whole, and each pass for its own part of long ones.
                fresh = (
                    row_bytes * (head + column == 0) if row_bytes <= 512 else count * size * (head == 0 or rows[2] > 0)
                )
                for edge in range(begin, end):
                    j = np.uint64(sources[edge])
                    if fresh:
                        coming = ahead(rows, sources, np.int64(edge)) + skip
                        for k in range(1 if row_bytes <= 512 else merged):
                            prefetch_row(coming + k * rows[2], fresh)
                    at, scale = address(rows, np.int64(j)) + skip, src_scale[j] if scaled else one
                    if merged == 1:
                        factor = scale * weight[edge, np.uint64(head)] if weighted else scale
                        found = found + splat(lanes, factor) * load(lanes, at, count)
                        continue
                    for k in range(merged):
                        found = found + splat(lanes, scale * weight[edge, k]) * load(lanes, at + k * rows[2], count)
                if len(dst_scale):
                    found = found * splat(lanes, dst_scale[i])
                for k in range(merged if i < len(own) else 0):
                    at = address(rows, np.int64(i)) + skip + k * rows[2]
                    found = found + splat(lanes, own[i]) * load(lanes, at, count)
                store(start + ((i * heads + head) * width + column) * size, found, count)


@compiled
def edge_dot(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    src: Located,
    dst: Located,
    width: int,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """out[e, k] = src[j, k] . dst[i, k] for each edge e from j to i."""
    heads, size = out.shape[1], out.itemsize
    for i in range(first, last):
        near = address(dst, np.int64(i))
        for edge in range(offsets[i], offsets[i + 1]):
            far, coming = address(src, sources[edge]), ahead(src, sources, edge)
            for head in range(heads):
                found = splat(lanes, 0)
                if head == 0 or src[2]:
                    prefetch_row(coming + head * src[2], width * size)
                for column in range(0, width, span(lanes)):
                    left = load(lanes, far + head * src[2] + column * size, width - column)
                    found = found + left * load(lanes, near + head * dst[2] + column * size, width - column)
                out[edge, head] = total(found)


@compiled
def edge_sum(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    src: Located,
    dst: Located,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """out[e] = src[j] + dst[i] for each edge e from j to i."""
    width, size, start = out.shape[1], out.itemsize, np.int64(out.ctypes.data)
    for i in range(first, last):
        near = address(dst, np.int64(i))
        for edge in range(offsets[i], offsets[i + 1]):
            far = address(src, sources[edge])
            prefetch_row(ahead(src, sources, edge), width * size)
            for column in range(0, width, span(lanes)):
                count, skip = width - column, column * size
                both = load(lanes, far + skip, count) + load(lanes, near + skip, count)
                store(start + edge * width * size + skip, both, count)


@compiled
def take(first: int, last: int, order: np.ndarray, rows: Located, out: np.ndarray, lanes: Lanes) -> None:
    width, size, start = out.shape[1], out.itemsize, np.int64(out.ctypes.data)
    for i in range(first, last):
        prefetch_row(ahead(rows, order, i), width * size)
        for column in range(0, width, span(lanes)):
            row = load(lanes, address(rows, order[i]) + column * size, width - column)
            store(start + (i * width + column) * size, row, width - column)


@compiled
def maximum(
    first: int, last: int, offsets: np.ndarray, sources: np.ndarray, x: np.ndarray, out: np.ndarray, winners: np.ndarray
) -> None:
    """Each column's greatest value, and its source; 0 and -1 without in-edges. NaN wins, so that it passes through."""
    for i in range(first, last):
        best, own = out[i], winners[i]
        best[:], own[:] = -np.inf if offsets[i] < offsets[i + 1] else 0, -1
        for edge in range(offsets[i], offsets[i + 1]):
            prefetch_row(ahead((np.int64(x.ctypes.data), x.strides[0], 0), sources, edge), x.strides[0])
            j = np.int32(sources[edge])
            row = x[j]
            for column in range(len(best)):
                value, highest, winner = row[column], best[column], own[column]
                better = (value > highest) | (value != value)
                own[column], best[column] = j if better else winner, value if better else highest


@compiled
def maximum_backward(first: int, last: int, winners: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
    """Threads divide the columns, 32 at a time, so that no two add to one entry."""
    for i in range(len(winners)):
        for column in range(32 * first, min(32 * last, grad.shape[1])):
            if winners[i, column] >= 0:
                out[winners[i, column], column] += grad[i, column]


@compiled
def transpose(offsets: np.ndarray, sources: np.ndarray, num_src: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reversed edges' offsets and sources, and where each came from."""
    new_offsets = np.zeros(num_src + 2, np.int64)
    for j in sources:
        new_offsets[np.uint64(j + 2)] += 1
    for j in range(num_src):
        new_offsets[j + 2] += new_offsets[j + 1]
    cursor, new_sources, origin = new_offsets[1:], np.empty_like(sources), np.empty_like(sources)
    for i in range(len(offsets) - 1):
        for edge in range(offsets[i], offsets[i + 1]):
            coming = 8 * cursor[np.uint64(sources[np.uint64(min(edge + _AHEAD, len(sources) - 1))])]
            prefetch(np.int64(new_sources.ctypes.data) + coming)
            prefetch(np.int64(origin.ctypes.data) + coming)
            j = np.uint64(sources[edge])
            slot = np.uint64(cursor[j])
            cursor[j], new_sources[slot], origin[slot] = slot + np.uint64(1), i, edge
    return new_offsets[:-1], new_sources, origin
