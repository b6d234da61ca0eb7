"""Triton kernels. A program serves one destination and one head, and takes its edges EDGES at a time.

Tensors are contiguous, and an absent one is None. Positions are counted in 64 bits.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(sources: tl.tensor, start: tl.tensor, end: tl.tensor, EDGES: tl.constexpr) -> tl.tensor:
    """Returns the next EDGES edge ids, which of them lie before `end`, and their sources."""
    edges = start + tl.arange(0, EDGES)
    in_range = edges < end
    return edges, in_range, tl.load(sources + edges, in_range, 0)


@triton.jit
def _rows(
    x: tl.tensor,
    rows: tl.tensor,
    in_range: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Loads [edges, columns] of one head, or of the only head that `x` has."""
    positions = (rows[:, None] * heads + head % heads) * width + columns[None, :]
    return tl.load(x + positions, in_range[:, None] & (columns < width)[None, :], 0.0)


@triton.jit
def sum_rows(
    offsets: tl.tensor,
    sources: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dst_scale: tl.tensor,
    src_scale: tl.tensor,
    self_weight: tl.tensor,
    out: tl.tensor,
    num_self_loops: tl.tensor,
    x_heads: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    MERGED: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes `ops.aggregate`. Each output head adds up MERGED heads of the weights."""
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    acc = tl.zeros((EDGES, COLUMNS), out.dtype.element_ty)
    while start < end:
        edges, in_range, j = _tile(sources, start, end, EDGES)
        for k in range(MERGED):
            rows = _rows(x, j, in_range, head + k, x_heads, columns, width)
            if weight is not None:
                rows *= tl.load(weight + edges * heads * MERGED + head + k, in_range, 0.0)[:, None]
            if src_scale is not None:
                rows *= tl.load(src_scale + j, in_range, 0.0)[:, None]
            acc += rows
        start += EDGES
    total = tl.sum(acc, 0)
    if dst_scale is not None:
        total *= tl.load(dst_scale + i)
    if self_weight is not None:
        for k in range(MERGED):
            positions = (i * x_heads + (head + k) % x_heads) * width + columns
            total += tl.load(self_weight + i, i < num_self_loops, 0.0) * tl.load(
                x + positions, (columns < width) & (i < num_self_loops), 0.0
            )
    tl.store(out + (i * heads + head) * width + columns, total, columns < width)


@triton.jit
def _scores(
    src: tl.tensor,
    dst: tl.tensor,
    vectors: tl.tensor,
    slope: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    in_range: tl.tensor,
    src_heads: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns a tile's attention logits, as `Score` defines them, without the bias."""
    head, acc = tl.program_id(1), tl.zeros((EDGES, COLUMNS), dst.dtype.element_ty)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        src_row = _rows(src, j, in_range, head, src_heads, columns, WIDTH)
        dst_row = tl.load(dst + (i * heads + head) * WIDTH + columns, columns < WIDTH, 0.0)[None, :]
        if vectors is None:
            acc += src_row * dst_row
        else:
            end_sum, factors = src_row + dst_row, tl.load(vectors + head * WIDTH + columns, columns < WIDTH, 0.0)
            acc += tl.where(end_sum > 0, end_sum, tl.load(slope) * end_sum) * factors[None, :]
    return tl.sum(acc, 1)


@triton.jit
def dot(
    offsets: tl.tensor,
    sources: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    out: tl.tensor,
    src_heads: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[e, k] = src[j, k] . dst[i, k] for each edge e from j to i."""
    i = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    while start < end:
        edges, in_range, j = _tile(sources, start, end, EDGES)
        acc = _scores(src, dst, None, None, i, j, in_range, src_heads, heads, WIDTH, EDGES, COLUMNS)
        tl.store(out + edges * heads + tl.program_id(1), acc, in_range)
        start += EDGES


@triton.jit
def attend(
    offsets: tl.tensor,
    sources: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    vectors: tl.tensor,
    slope: tl.tensor,
    bias: tl.tensor,
    dropout_mask: tl.tensor,
    values: tl.tensor,
    scores: tl.tensor,
    attention: tl.tensor,
    out: tl.tensor,
    value_heads: tl.tensor,
    heads: tl.tensor,
    SCORE_WIDTH: tl.constexpr,
    SCORE_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One pass finds the scores, with their running maximum and sum, and the next the softmax and the result."""
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    element: tl.constexpr = out.dtype.element_ty
    begin, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    start, highest, denominator = begin, tl.full((), -1e38, element), tl.zeros((), element)
    while start < end:
        edges, in_range, j = _tile(sources, start, end, EDGES)
        score = tl.zeros((EDGES,), element)
        if dst is not None:
            score += _scores(src, dst, vectors, slope, i, j, in_range, heads, heads, SCORE_WIDTH, EDGES, SCORE_COLUMNS)
        if bias is not None:
            score += tl.load(bias + edges * heads + head, in_range, 0.0)
        tl.store(scores + edges * heads + head, score, in_range)
        score = tl.where(in_range, score, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(score, 0))
        denominator = denominator * tl.exp(highest - new_highest) + tl.sum(tl.exp(score - new_highest), 0)
        highest, start = new_highest, start + EDGES
    tl.debug_barrier()  # Other threads than wrote them may read the scores.
    for first in range(0, WIDTH, COLUMNS):
        start, columns, acc = begin, first + tl.arange(0, COLUMNS), tl.zeros((EDGES, COLUMNS), element)
        while start < end:
            edges, in_range, j = _tile(sources, start, end, EDGES)
            weight = tl.exp(tl.load(scores + edges * heads + head, in_range, float("-inf")) - highest) / denominator
            tl.store(attention + edges * heads + head, weight, in_range)
            if dropout_mask is not None:
                weight *= tl.load(dropout_mask + edges * heads + head, in_range, 0.0)
            acc += weight[:, None] * _rows(values, j, in_range, head, value_heads, columns, WIDTH)
            start += EDGES
        tl.store(out + (i * heads + head) * WIDTH + columns, tl.sum(acc, 0), columns < WIDTH)


@triton.jit
def softmax_backward(
    offsets: tl.tensor, attention: tl.tensor, grad: tl.tensor, out: tl.tensor, heads: tl.tensor, EDGES: tl.constexpr
) -> None:
    """out[e] = attention[e] * (grad[e] - the sum of attention * grad over the edges into e's destination)."""
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    begin, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    start, acc = begin, tl.zeros((EDGES,), out.dtype.element_ty)
    while start < end:
        edges = start + tl.arange(0, EDGES)
        positions, in_range = edges * heads + head, edges < end
        acc += tl.load(attention + positions, in_range, 0.0) * tl.load(grad + positions, in_range, 0.0)
        start += EDGES
    start, mean = begin, tl.sum(acc, 0)
    while start < end:
        edges = start + tl.arange(0, EDGES)
        positions, in_range = edges * heads + head, edges < end
        tl.store(
            out + positions,
            tl.load(attention + positions, in_range, 0.0) * (tl.load(grad + positions, in_range, 0.0) - mean),
            in_range,
        )
        start += EDGES


@triton.jit
def slopes(
    offsets: tl.tensor,
    sources: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    grad: tl.tensor,
    slope: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[i, k] = the sum over i's edges of grad[e, k] * the slope of leaky_relu at src[j, k] + dst[i, k]."""
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end, positions = tl.load(offsets + i), tl.load(offsets + i + 1), (i * heads + head) * width + columns
    dst_row, acc = tl.load(dst + positions, columns < width, 0.0), tl.zeros((EDGES, COLUMNS), out.dtype.element_ty)
    while start < end:
        edges, in_range, j = _tile(sources, start, end, EDGES)
        end_sum = _rows(src, j, in_range, head, heads, columns, width) + dst_row[None, :]
        factor = tl.load(grad + edges * heads + head, in_range, 0.0)[:, None]
        acc += tl.where(end_sum > 0, factor, tl.load(slope) * factor)
        start += EDGES
    tl.store(out + positions, tl.sum(acc, 0), columns < width)
