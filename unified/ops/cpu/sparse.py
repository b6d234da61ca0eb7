"""Compiled loops over edges. An empty array stands for an absent factor.

Each kernel computes the rows from `first` to `last`, which `in_parallel` hands out to threads. Destination i has the
edges from `offsets[i]` to `offsets[i + 1]`, whose sources j are in `sources`. Indices are cast to unsigned so that
Numba adds no check for negative ones.
"""

from typing import Any

import numpy as np

from partition.caching import compiled
from unified.ops.compiled import keep_alive, pointer, prefetch, prefetch_row
from unified.ops.cpu.lanes import load, prefetch_vector, span, splat, store, total

Located = tuple[int, int, int]
"""Where a [rows, heads, width] tensor lies: (the address of row 0, bytes from row to row, bytes from head to head).

If the second is -1, the first is the address of a table of the rows' addresses. The third is 0 if one head serves all.
"""
Lanes = tuple[Any, ...]

_AHEAD = 16  # How many edges ahead to prefetch a source's row.
_GROUP = 16  # How many edges are summed at once.


@compiled(internal=True)
def address(rows: Located, j: int) -> int:
    """Returns the address of row j."""
    return rows[0] + j * rows[1] if rows[1] >= 0 else pointer(rows[0], rows[0])[j]


@compiled(internal=True)
def ahead(rows: Located, sources: np.ndarray, edge: int) -> int:
    """Returns the address of a row that will soon be read."""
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
    self_weight: np.ndarray,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """Computes `ops.aggregate`. `out` is [destinations, heads or 1, width], and `weight` is [edges, heads].

    Where `out` has one head and `weight` has several, they are added up. A group of edges is summed in registers, for
    one strip of columns after another, so a wide row is read whole while it is in the fastest cache. The last strip
    overlaps the one before, since a vector that is only partly read is slow.
    """
    _, heads, width = out.shape
    itemsize = out.itemsize
    out_address = np.int64(out.ctypes.data)
    weight_heads = weight.shape[1]
    heads_per_output = weight_heads // heads
    row_bytes = (weight_heads - 1) * rows[2] + width * itemsize
    strip = span(lanes) if span(lanes) > 4 else min(width, 4)  # A row must fill any longer vector.

    # Each edge of a group has the address of its source's row, that of a row to prefetch, and its source's scale.
    scratch = np.empty(3 * _GROUP + heads * (width + span(lanes)), np.int64)
    scratch_address = np.int64(scratch.ctypes.data)
    starts = pointer(scratch_address, scratch)
    upcoming = pointer(scratch_address + 8 * _GROUP, scratch)
    scales = pointer(scratch_address + 16 * _GROUP, out)
    weights = pointer(np.int64(weight.ctypes.data), out)
    for i in range(first, last):
        begin, end = offsets[i], offsets[i + 1]
        for group in range(begin, max(end, begin + 1), _GROUP):
            num_edges = min(_GROUP, end - group)
            for k in range(num_edges):
                j = sources[np.uint64(group + k)]
                starts[k] = address(rows, j)
                upcoming[k] = ahead(rows, sources, group + k)
                scales[k] = src_scale[np.uint64(j)] if len(src_scale) else np.float32(1)
                prefetch(upcoming[k] + row_bytes - 1)

            partial_sum = scratch_address + 24 * _GROUP
            for output in range(heads):
                for column in range(0, width, span(lanes)):
                    at = min(column, width - strip) * itemsize
                    acc = splat(lanes, 0) if group == begin else load(lanes, partial_sum, span(lanes))
                    for head in range(output, output + heads_per_output):
                        offset = head * rows[2] + at
                        for k in range(num_edges):
                            prefetch_vector(lanes, upcoming[k] + offset)
                            factor = scales[k]
                            if len(weight):
                                factor *= weights[(group + k) * weight_heads + head]
                            acc = acc + splat(lanes, factor) * load(lanes, starts[k] + offset, strip)
                    if group + _GROUP < end:
                        store(partial_sum, acc, span(lanes))
                    else:
                        if len(dst_scale):
                            acc = acc * splat(lanes, dst_scale[np.uint64(i)])
                        for head in range(output, output + heads_per_output if i < len(self_weight) else 0):
                            own = load(lanes, address(rows, i) + head * rows[2] + at, strip)
                            acc = acc + splat(lanes, self_weight[np.uint64(i)]) * own
                        store(out_address + (i * heads + output) * width * itemsize + at, acc, strip)
                    partial_sum += span(lanes) * itemsize
    keep_alive(scratch)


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
    heads, itemsize = out.shape[1], out.itemsize
    for i in range(first, last):
        dst_row = address(dst, np.int64(i))
        for edge in range(offsets[i], offsets[i + 1]):
            src_row, next_row = address(src, sources[edge]), ahead(src, sources, edge)
            for head in range(heads):
                acc = splat(lanes, 0)
                if head == 0 or src[2]:
                    prefetch_row(next_row + head * src[2], width * itemsize)
                for column in range(0, width, span(lanes)):
                    left = load(lanes, src_row + head * src[2] + column * itemsize, width - column)
                    acc = acc + left * load(lanes, dst_row + head * dst[2] + column * itemsize, width - column)
                out[edge, head] = total(acc)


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
    width, itemsize, out_address = out.shape[1], out.itemsize, np.int64(out.ctypes.data)
    for i in range(first, last):
        dst_row = address(dst, np.int64(i))
        for edge in range(offsets[i], offsets[i + 1]):
            src_row = address(src, sources[edge])
            prefetch_row(ahead(src, sources, edge), width * itemsize)
            for column in range(0, width, span(lanes)):
                count, byte_offset = width - column, column * itemsize
                end_sum = load(lanes, src_row + byte_offset, count) + load(lanes, dst_row + byte_offset, count)
                store(out_address + edge * width * itemsize + byte_offset, end_sum, count)


@compiled
def take(first: int, last: int, order: np.ndarray, rows: Located, out: np.ndarray, lanes: Lanes) -> None:
    """out[i] = rows[order[i]]."""
    width, itemsize, out_address = out.shape[1], out.itemsize, np.int64(out.ctypes.data)
    for i in range(first, last):
        prefetch_row(ahead(rows, order, i), width * itemsize)
        for column in range(0, width, span(lanes)):
            row = load(lanes, address(rows, order[i]) + column * itemsize, width - column)
            store(out_address + (i * width + column) * itemsize, row, width - column)


@compiled
def maximum(
    first: int, last: int, offsets: np.ndarray, sources: np.ndarray, x: np.ndarray, out: np.ndarray, argmax: np.ndarray
) -> None:
    """Finds each column's greatest value and its source; 0 and -1 without in-edges. NaN wins, and so passes through."""
    for i in range(first, last):
        best, best_source = out[i], argmax[i]
        best[:], best_source[:] = -np.inf if offsets[i] < offsets[i + 1] else 0, -1
        for edge in range(offsets[i], offsets[i + 1]):
            prefetch_row(ahead((np.int64(x.ctypes.data), x.strides[0], 0), sources, edge), x.strides[0])
            j = np.int32(sources[edge])
            row = x[j]
            for column in range(len(best)):
                value, highest, source = row[column], best[column], best_source[column]
                better = (value > highest) | (value != value)
                best_source[column], best[column] = j if better else source, value if better else highest


@compiled
def maximum_backward(first: int, last: int, argmax: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
    """Threads divide the columns, 32 at a time, so that no two add to one entry."""
    for i in range(len(argmax)):
        for column in range(32 * first, min(32 * last, grad.shape[1])):
            if argmax[i, column] >= 0:
                out[argmax[i, column], column] += grad[i, column]


@compiled
def transpose(offsets: np.ndarray, sources: np.ndarray, num_src: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the reversed edges' offsets and sources, and the id that each edge had before. It is a counting sort."""
    new_offsets = np.zeros(num_src + 2, np.int64)
    for j in sources:
        new_offsets[np.uint64(j + 2)] += 1
    for j in range(num_src):
        new_offsets[j + 2] += new_offsets[j + 1]
    cursor, new_sources, edge_ids = new_offsets[1:], np.empty_like(sources), np.empty_like(sources)
    for i in range(len(offsets) - 1):
        for edge in range(offsets[i], offsets[i + 1]):
            next_slot_offset = 8 * cursor[np.uint64(sources[np.uint64(min(edge + _AHEAD, len(sources) - 1))])]
            prefetch(np.int64(new_sources.ctypes.data) + next_slot_offset)
            prefetch(np.int64(edge_ids.ctypes.data) + next_slot_offset)
            j = np.uint64(sources[edge])
            slot = np.uint64(cursor[j])
            cursor[j], new_sources[slot], edge_ids[slot] = slot + np.uint64(1), i, edge
    return new_offsets[:-1], new_sources, edge_ids
