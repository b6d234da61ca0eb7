"""Compiled CPU loops of the native backend. An empty array stands for an absent factor."""

import numpy as np
from numba import njit

from unified.ops.compiled import pointer
from unified.ops.rows import prefetch_row

_AHEAD = 8
_REORDER = {"reassoc", "contract"}  # Lets sums vectorise, and leaves NaN and infinity alone.


@njit(cache=True, nogil=True, fastmath=_REORDER)
def aggregate(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    addresses: np.ndarray,
    weight: np.ndarray,
    dst_scale: np.ndarray,
    src_scale: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out` is [destinations, heads, width], `weight` is [edges, heads], and `addresses` locates the sources."""
    _, heads, width = out.shape
    one, end = out.dtype.type(1), offsets[last] - 1
    plain = heads == 1 and not len(weight) and not len(src_scale)
    for i in range(first, last):
        out[i], begin = 0, offsets[i]
        while plain and begin + 4 <= offsets[i + 1]:  # Four at a time, so that the total is seldom read and written.
            for edge in range(begin, begin + 4):
                prefetch_row(addresses[sources[min(edge + 2 * _AHEAD, end)]], width * out.itemsize)
            a, b = pointer(addresses[sources[begin]], out), pointer(addresses[sources[begin + 1]], out)
            c, d = pointer(addresses[sources[begin + 2]], out), pointer(addresses[sources[begin + 3]], out)
            scale, total, begin = dst_scale[i] if len(dst_scale) else one, out[i, 0], begin + 4
            for column in range(width):
                total[column] += scale * ((a[column] + b[column]) + (c[column] + d[column]))
        for edge in range(begin, offsets[i + 1]):
            prefetch_row(addresses[sources[min(edge + _AHEAD, end)]], heads * width * out.itemsize)
            j = sources[edge]
            scale = (dst_scale[i] if len(dst_scale) else one) * (src_scale[j] if len(src_scale) else one)
            for head in range(heads):
                factor = scale * weight[edge, head] if len(weight) else scale
                row, total = pointer(addresses[j] + head * width * out.itemsize, out), out[i, head]
                for column in range(width):
                    total[column] += factor * row[column]


@njit(cache=True, nogil=True, fastmath=_REORDER)
def edge_dot(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    src: np.ndarray,
    dst: np.ndarray,
    out: np.ndarray,
) -> None:
    """out[e, k] = src[j, k] . dst[i, k] for each edge e from j to i."""
    _, heads, width = dst.shape
    for i in range(first, last):
        for edge in range(offsets[i], offsets[i + 1]):
            for head in range(heads):
                left, right, total = src[sources[edge], head], dst[i, head], out.dtype.type(0)
                for column in range(width):
                    total += left[column] * right[column]
                out[edge, head] = total


@njit(cache=True, nogil=True, error_model="numpy")
def shift(first: int, last: int, offsets: np.ndarray, scores: np.ndarray, out: np.ndarray) -> None:
    """Takes each destination's highest score from its scores."""
    for i in range(first, last):
        own, result = scores[offsets[i] : offsets[i + 1]], out[offsets[i] : offsets[i + 1]]
        for head in range(scores.shape[1]):
            highest = scores.dtype.type(-np.inf)
            for edge in range(len(own)):
                highest = own[edge, head] if own[edge, head] > highest else highest
            for edge in range(len(own)):
                result[edge, head] = own[edge, head] - highest


@njit(cache=True, nogil=True, error_model="numpy")
def normalize(first: int, last: int, offsets: np.ndarray, values: np.ndarray) -> None:
    """Makes each destination's values add up to one."""
    for i in range(first, last):
        own = values[offsets[i] : offsets[i + 1]]
        for head in range(values.shape[1]):
            total = 0.0
            for edge in range(len(own)):
                total += own[edge, head]
            factor = values.dtype.type(1 / total)
            for edge in range(len(own)):
                own[edge, head] *= factor


@njit(cache=True, nogil=True)
def softmax_backward(
    first: int, last: int, offsets: np.ndarray, shares: np.ndarray, grad: np.ndarray, out: np.ndarray
) -> None:
    for i in range(first, last):
        for head in range(shares.shape[1]):
            mean = 0.0
            for edge in range(offsets[i], offsets[i + 1]):
                mean += shares[edge, head] * grad[edge, head]
            for edge in range(offsets[i], offsets[i + 1]):
                out[edge, head] = shares[edge, head] * (grad[edge, head] - mean)


@njit(cache=True, nogil=True)
def maximum(
    first: int, last: int, offsets: np.ndarray, sources: np.ndarray, x: np.ndarray, out: np.ndarray, winners: np.ndarray
) -> None:
    """Each column's greatest value, and its source; 0 and -1 without in-edges. NaN wins, so that it passes through."""
    for i in range(first, last):
        best, own = out[i], winners[i]
        best[:], own[:] = -np.inf if offsets[i] < offsets[i + 1] else 0, -1
        for edge in range(offsets[i], offsets[i + 1]):
            prefetch_row(
                np.int64(x.ctypes.data) + sources[min(edge + _AHEAD, len(sources) - 1)] * x.strides[0], x.strides[0]
            )
            j = np.int32(sources[edge])
            row = x[j]
            for column in range(len(best)):
                value, highest, winner = row[column], best[column], own[column]
                better = (value > highest) | (value != value)
                own[column], best[column] = j if better else winner, value if better else highest


@njit(cache=True, nogil=True)
def maximum_backward(first: int, last: int, winners: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
    """Threads divide the columns, so that no two add to one entry."""
    for i in range(len(winners)):
        for column in range(first, last):
            if winners[i, column] >= 0:
                out[winners[i, column], column] += grad[i, column]


@njit(cache=True, nogil=True)
def transpose(offsets: np.ndarray, sources: np.ndarray, num_src: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reversed edges' offsets and sources, and where each came from."""
    new_offsets = np.zeros(num_src + 1, np.int64)
    for j in sources:
        new_offsets[j + 1] += 1
    new_offsets = np.cumsum(new_offsets)
    cursor = new_offsets[:-1].copy()
    new_sources, origin = np.empty_like(sources), np.empty_like(sources)
    for i in range(len(offsets) - 1):
        for edge in range(offsets[i], offsets[i + 1]):
            slot = cursor[sources[edge]]
            cursor[sources[edge]] += 1
            new_sources[slot], origin[slot] = i, edge
    return new_offsets, new_sources, origin
