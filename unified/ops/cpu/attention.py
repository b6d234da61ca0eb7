"""Compiled loops of local attention: scores, their softmax over in-edges, and the weighted sum."""

import numpy as np

from partition.caching import compiled
from unified.ops.compiled import prefetch_row
from unified.ops.cpu.exponential import exp32
from unified.ops.cpu.lanes import if_positive, load, span, splat, store, total
from unified.ops.cpu.sparse import Lanes, Located, address, aggregate, ahead, edge_dot

_EDGES_AT_ONCE = 512
NO_ENDS, DOT, ADDITIVE = range(3)


@compiled(fastmath={"contract"})
def softmax(first: int, last: int, offsets: np.ndarray, scores: np.ndarray, out: np.ndarray, lanes: Lanes) -> None:
    """Computes the softmax over each destination's edges, with the heads as lanes. `out` may be `scores`."""
    heads, itemsize = out.shape[1], out.itemsize
    scores_address, out_address, row_bytes = np.int64(scores.ctypes.data), np.int64(out.ctypes.data), heads * itemsize
    while first < last:
        stop = _next_stop(offsets, first, last)
        for i in range(first, stop):
            for head in range(0, heads, span(lanes)):
                highest, positions = (
                    splat(lanes, -np.inf),
                    range(offsets[i] * row_bytes + head * itemsize, offsets[i + 1] * row_bytes, row_bytes),
                )
                for at in positions:
                    score = load(lanes, scores_address + at, heads - head)
                    highest = if_positive(score - highest, score, highest)
                for at in positions:
                    store(out_address + at, load(lanes, scores_address + at, heads - head) - highest, heads - head)
        exponentials = out[offsets[first] : offsets[stop]].reshape(-1)
        for at in range(len(exponentials)):
            exponentials[at] = exp32(np.float32(exponentials[at])) if itemsize == 4 else np.exp(exponentials[at])
        for i in range(first, stop):
            for head in range(0, heads, span(lanes)):
                positions = range(
                    out_address + offsets[i] * row_bytes + head * itemsize,
                    out_address + offsets[i + 1] * row_bytes,
                    row_bytes,
                )
                acc = compensation = splat(lanes, 0)
                for at in positions:  # Kahan's sum, since a hub has a million terms.
                    term = load(lanes, at, heads - head) - compensation
                    acc, compensation = acc + term, ((acc + term) - acc) - term
                factor = splat(lanes, 1) / acc
                for at in positions:
                    store(at, load(lanes, at, heads - head) * factor, heads - head)
        first = stop


@compiled
def _next_stop(offsets: np.ndarray, first: int, last: int) -> int:
    """Returns the end of a run of destinations whose edges' values stay in the cache."""
    stop = first + 1
    while stop < last and offsets[stop] - offsets[first] < _EDGES_AT_ONCE:
        stop += 1
    return stop


@compiled
def softmax_backward(
    first: int, last: int, offsets: np.ndarray, attention: np.ndarray, grad: np.ndarray, out: np.ndarray, lanes: Lanes
) -> None:
    """out[e] = attention[e] * (grad[e] - the sum of attention * grad over the edges into e's destination)."""
    heads, itemsize = out.shape[1], out.itemsize
    attention_address, grad_address, out_address = (
        np.int64(attention.ctypes.data),
        np.int64(grad.ctypes.data),
        np.int64(out.ctypes.data),
    )
    for i in range(first, last):
        for head in range(0, heads, span(lanes)):
            positions = range(
                (offsets[i] * heads + head) * itemsize, offsets[i + 1] * heads * itemsize, heads * itemsize
            )
            mean, count = splat(lanes, 0), heads - head
            for at in positions:
                mean = mean + load(lanes, attention_address + at, count) * load(lanes, grad_address + at, count)
            for at in positions:
                store(
                    out_address + at,
                    load(lanes, attention_address + at, count) * (load(lanes, grad_address + at, count) - mean),
                    count,
                )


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
    (heads, width), itemsize, negative_slope = vectors.shape, out.itemsize, splat(lanes, slope)
    runs, length = (1, heads) if width == 1 else (heads, width)
    vectors_address, out_address = np.int64(vectors.ctypes.data), np.int64(out.ctypes.data)
    for i in range(first, last):
        dst_row = address(dst, np.int64(i))
        for edge in range(offsets[i], offsets[i + 1]):
            src_row = address(src, sources[edge])
            prefetch_row(ahead(src, sources, edge), heads * width * itemsize)
            for run in range(runs):
                acc = splat(lanes, 0)
                for column in range(0, length, span(lanes)):
                    byte_offset, count = (run * length + column) * itemsize, length - column
                    end_sum = load(lanes, src_row + byte_offset, count) + load(lanes, dst_row + byte_offset, count)
                    terms = load(lanes, vectors_address + byte_offset, count) * if_positive(
                        end_sum, end_sum, negative_slope * end_sum
                    )
                    acc = acc + terms
                    if width == 1:
                        store(out_address + edge * heads * itemsize + byte_offset, terms, count)
                if width > 1:
                    out[edge, run] = total(acc)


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
    (_, heads, width), itemsize, negative_slope = out.shape, out.itemsize, splat(lanes, slope)
    runs, length = (1, heads) if width == 1 else (heads, width)
    grad_address, out_address = np.int64(grad.ctypes.data), np.int64(out.ctypes.data)
    for i in range(first, last):
        for run in range(runs):
            for column in range(0, length, span(lanes)):
                byte_offset, count = (run * length + column) * itemsize, min(length - column, span(lanes))
                acc, dst_row = splat(lanes, 0), load(lanes, address(dst, np.int64(i)) + byte_offset, count)
                for edge in range(offsets[i], offsets[i + 1]):
                    prefetch_row(ahead(src, sources, edge) + byte_offset, count * itemsize)
                    end_sum = load(lanes, address(src, sources[edge]) + byte_offset, count) + dst_row
                    at = grad_address + edge * heads * itemsize + byte_offset
                    factor = load(lanes, at, count) if width == 1 else splat(lanes, grad[edge, run])
                    acc = acc + if_positive(end_sum, factor, negative_slope * factor)
                store(out_address + i * heads * width * itemsize + byte_offset, acc, count)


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
    dropout_mask: np.ndarray,
    values: Located,
    attention: np.ndarray,
    after_dropout: np.ndarray,
    out: np.ndarray,
    lanes: Lanes,
) -> None:
    """Computes `ops.attend`, and keeps the attention weights for the backward pass.

    Without a dropout mask, `attention` and `after_dropout` are the same array.
    """
    narrow_lanes, absent = (lanes[0],), np.empty(0, out.dtype)
    while first < last:
        stop = _next_stop(offsets, first, last)
        begin, end = offsets[first], offsets[stop]
        if form == DOT:
            edge_dot(first, stop, offsets, sources, src, dst, vectors.shape[1], attention, lanes)
        elif form == ADDITIVE and vectors.shape[1] == 1:
            _additive_scores(first, stop, offsets, sources, src, dst, vectors, slope, attention, narrow_lanes)
        elif form == ADDITIVE:
            _additive_scores(first, stop, offsets, sources, src, dst, vectors, slope, attention, lanes)
        scores, run_bias = attention[begin:end].reshape(-1), bias[begin:end].reshape(-1)
        for at in range(len(run_bias) if form != NO_ENDS else 0):
            scores[at] += run_bias[at]
        softmax(first, stop, offsets, bias if form == NO_ENDS else attention, attention, narrow_lanes)
        run_mask, run_after_dropout = dropout_mask[begin:end].reshape(-1), after_dropout[begin:end].reshape(-1)
        for at in range(len(run_mask)):
            run_after_dropout[at] = scores[at] * run_mask[at]
        aggregate(first, stop, offsets, sources, values, after_dropout, absent, absent, absent, out, lanes)
        first = stop
