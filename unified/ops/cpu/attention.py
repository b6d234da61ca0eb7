"""Compiled loops of local attention: scores, their softmax over in-edges, and the weighted sum."""

import numpy as np

from partition.caching import compiled
from unified.ops.compiled import prefetch_row
from unified.ops.cpu.lanes import if_positive, load, span, splat, store, total
from unified.ops.cpu.sparse import Lanes, Located, address, aggregate, ahead, edge_dot

_EDGES_AT_ONCE = 512
NO_ENDS, DOT, ADDITIVE = range(3)


@compiled(inline="always", fastmath={"contract"})
def exp32(x: np.float32) -> np.float32:
    """For x up to 0, within 2e-7 of the result, in steps that vectorise. NaN passes through."""
    f = np.float32
    whole = np.rint((x if x > f(-88) else f(-88)) * f(1.442695041))
    r = (f(-88) if x < f(-88) else x) - whole * f(0.693359375) + whole * f(2.12194440e-4)
    series = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
    series = f(1) + r * (f(1) + r * (f(0.5) + r * (f(1 / 6) + r * series)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@compiled(fastmath={"contract"})
def softmax(first: int, last: int, offsets: np.ndarray, scores: np.ndarray, out: np.ndarray, lanes: Lanes) -> None:
    """`out` may be `scores`."""
    heads, size = out.shape[1], out.itemsize
    given, result, step = np.int64(scores.ctypes.data), np.int64(out.ctypes.data), heads * size
    while first < last:
        stop = _next_stop(offsets, first, last)
        for i in range(first, stop):
            for head in range(0, heads, span(lanes)):
                highest, places = (
                    splat(lanes, -np.inf),
                    range(offsets[i] * step + head * size, offsets[i + 1] * step, step),
                )
                for at in places:
                    score = load(lanes, given + at, heads - head)
                    highest = if_positive(score - highest, score, highest)
                for at in places:
                    store(result + at, load(lanes, given + at, heads - head) - highest, heads - head)
        powers = out[offsets[first] : offsets[stop]].reshape(-1)
        for at in range(len(powers)):
            powers[at] = exp32(np.float32(powers[at])) if size == 4 else np.exp(powers[at])
        for i in range(first, stop):
            for head in range(0, heads, span(lanes)):
                places = range(result + offsets[i] * step + head * size, result + offsets[i + 1] * step, step)
                found = lost = splat(lanes, 0)
                for at in places:  # Kahan's sum, since a hub has a million terms.
                    term = load(lanes, at, heads - head) - lost
                    found, lost = found + term, ((found + term) - found) - term
                factor = splat(lanes, 1) / found
                for at in places:
                    store(at, load(lanes, at, heads - head) * factor, heads - head)
        first = stop


@compiled
def _next_stop(offsets: np.ndarray, first: int, last: int) -> int:
    """The end of a run of destinations whose edges' values stay in the cache."""
    stop = first + 1
    while stop < last and offsets[stop] - offsets[first] < _EDGES_AT_ONCE:
        stop += 1
    return stop


@compiled
def softmax_backward(
    first: int, last: int, offsets: np.ndarray, shares: np.ndarray, grad: np.ndarray, out: np.ndarray, lanes: Lanes
) -> None:
    heads, size = out.shape[1], out.itemsize
    given, incoming, result = np.int64(shares.ctypes.data), np.int64(grad.ctypes.data), np.int64(out.ctypes.data)
    for i in range(first, last):
        for head in range(0, heads, span(lanes)):
            places = range((offsets[i] * heads + head) * size, offsets[i + 1] * heads * size, heads * size)
            mean, count = splat(lanes, 0), heads - head
            for at in places:
                mean = mean + load(lanes, given + at, count) * load(lanes, incoming + at, count)
            for at in places:
                store(result + at, load(lanes, given + at, count) * (load(lanes, incoming + at, count) - mean), count)


@compiled
def _additive_scores(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    src: Located,
    dst: Located,
    vectors: np.ndarray,
    slope: float,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """out[e, k] = vectors[k] . leaky_relu(src[j, k] + dst[i, k]). At width 1, the lanes are the heads."""
    (heads, width), size, leak = vectors.shape, out.itemsize, splat(lanes, slope)
    runs, length = (1, heads) if width == 1 else (heads, width)
    factors, start = np.int64(vectors.ctypes.data), np.int64(out.ctypes.data)
    for i in range(first, last):
        near = address(dst, np.int64(i))
        for edge in range(offsets[i], offsets[i + 1]):
            far = address(src, sources[edge])
            prefetch_row(ahead(src, sources, edge), heads * width * size)
            for run in range(runs):
                found = splat(lanes, 0)
                for column in range(0, length, span(lanes)):
                    skip, count = (run * length + column) * size, length - column
                    both = load(lanes, far + skip, count) + load(lanes, near + skip, count)
                    terms = load(lanes, factors + skip, count) * if_positive(both, both, leak * both)
                    found = found + terms
                    if width == 1:
                        store(start + edge * heads * size + skip, terms, count)
                if width > 1:
                    out[edge, run] = total(found)


@compiled
def slopes(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    src: Located,
    dst: Located,
    grad: np.ndarray,
    slope: float,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """out[i, k] = the sum over i's edges of grad[e, k] * the slope of leaky_relu at src[j, k] + dst[i, k]."""
    (_, heads, width), size, leak = out.shape, out.itemsize, splat(lanes, slope)
    runs, length = (1, heads) if width == 1 else (heads, width)
    incoming, start = np.int64(grad.ctypes.data), np.int64(out.ctypes.data)
    for i in range(first, last):
        for run in range(runs):
            for column in range(0, length, span(lanes)):
                skip, count = (run * length + column) * size, min(length - column, span(lanes))
                found, near = splat(lanes, 0), load(lanes, address(dst, np.int64(i)) + skip, count)
                for edge in range(offsets[i], offsets[i + 1]):
                    prefetch_row(ahead(src, sources, edge) + skip, count * size)
                    both = load(lanes, address(src, sources[edge]) + skip, count) + near
                    at = incoming + edge * heads * size + skip
                    factor = load(lanes, at, count) if width == 1 else splat(lanes, grad[edge, run])
                    found = found + if_positive(both, factor, leak * factor)
                store(start + i * heads * width * size + skip, found, count)


@compiled
def attend(
    first: int,
    last: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    form: int,
    src: Located,
    dst: Located,
    vectors: np.ndarray,
    slope: float,
    bias: np.ndarray,
    kept: np.ndarray,
    values: Located,
    shares: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """Fills `shares` with the softmax, and `weights`, which is the same array unless some are `kept`."""
    narrow, absent = (lanes[0],), np.empty(0, out.dtype)
    while first < last:
        stop = _next_stop(offsets, first, last)
        begin, end = offsets[first], offsets[stop]
        if form == DOT:
            edge_dot(first, stop, offsets, sources, src, dst, vectors.shape[1], shares, lanes)
        elif form == ADDITIVE and vectors.shape[1] == 1:
            _additive_scores(first, stop, offsets, sources, src, dst, vectors, slope, shares, narrow)
        elif form == ADDITIVE:
            _additive_scores(first, stop, offsets, sources, src, dst, vectors, slope, shares, lanes)
        scores, added = shares[begin:end].reshape(-1), bias[begin:end].reshape(-1)
        for at in range(len(added) if form != NO_ENDS else 0):
            scores[at] += added[at]
        softmax(first, stop, offsets, bias if form == NO_ENDS else shares, shares, narrow)
        factors, result = kept[begin:end].reshape(-1), weights[begin:end].reshape(-1)
        for at in range(len(factors)):
            result[at] = scores[at] * factors[at]
        aggregate(first, stop, offsets, sources, values, weights, absent, absent, absent, out, lanes)
        first = stop
