"""Triton kernels. A program serves one destination and one head, and takes its edges EDGES at a time.

Tensors are contiguous, and an absent one is None. Places are counted in 64 bits.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(sources: tl.tensor, start: tl.tensor, end: tl.tensor, EDGES: tl.constexpr) -> tl.tensor:
    edges = start + tl.arange(0, EDGES)
    real = edges < end
    return edges, real, tl.load(sources + edges, real, 0)


@triton.jit
def _rows(
    x: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """[edges, columns] of one head. If `x` has only one, of that."""
    places = (rows[:, None] * heads + head % heads) * width + columns[None, :]
    return tl.load(x + places, real[:, None] & (columns < width)[None, :], 0.0)


@triton.jit
def sum_rows(
    offsets: tl.tensor,
    sources: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dst_scale: tl.tensor,
    src_scale: tl.tensor,
    own: tl.tensor,
    out: tl.tensor,
    owned: tl.tensor,
    x_heads: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    MERGED: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    found = tl.zeros((EDGES, COLUMNS), out.dtype.element_ty)
    while start < end:
        edges, real, j = _tile(sources, start, end, EDGES)
        for k in range(MERGED):
            rows = _rows(x, j, real, head + k, x_heads, columns, width)
            if weight is not None:
                rows *= tl.load(weight + edges * heads * MERGED + head + k, real, 0.0)[:, None]
            if src_scale is not None:
                rows *= tl.load(src_scale + j, real, 0.0)[:, None]
            found += rows
        start += EDGES
    total = tl.sum(found, 0)
    if dst_scale is not None:
        total *= tl.load(dst_scale + i)
    if own is not None:
        for k in range(MERGED):
            places = (i * x_heads + (head + k) % x_heads) * width + columns
            total += tl.load(own + i, i < owned, 0.0) * tl.load(x + places, (columns < width) & (i < owned), 0.0)
    tl.store(out + (i * heads + head) * width + columns, total, columns < width)


@triton.jit
def _scores(
    src: tl.tensor,
    dst: tl.tensor,
    vectors: tl.tensor,
    slope: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    real: tl.tensor,
    src_heads: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    head, found = tl.program_id(1), tl.zeros((EDGES, COLUMNS), dst.dtype.element_ty)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        far = _rows(src, j, real, head, src_heads, columns, WIDTH)
        near = tl.load(dst + (i * heads + head) * WIDTH + columns, columns < WIDTH, 0.0)[None, :]
        if vectors is None:
            found += far * near
        else:
            both, factors = far + near, tl.load(vectors + head * WIDTH + columns, columns < WIDTH, 0.0)
            found += tl.where(both > 0, both, tl.load(slope) * both) * factors[None, :]
    return tl.sum(found, 1)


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
    i = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    while start < end:
        edges, real, j = _tile(sources, start, end, EDGES)
        found = _scores(src, dst, None, None, i, j, real, src_heads, heads, WIDTH, EDGES, COLUMNS)
        tl.store(out + edges * heads + tl.program_id(1), found, real)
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
    kept: tl.tensor,
    values: tl.tensor,
    scores: tl.tensor,
    shares: tl.tensor,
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
    start, highest, mass = begin, tl.full((), -1e38, element), tl.zeros((), element)
    while start < end:
        edges, real, j = _tile(sources, start, end, EDGES)
        score = tl.zeros((EDGES,), element)
        if dst is not None:
            score += _scores(src, dst, vectors, slope, i, j, real, heads, heads, SCORE_WIDTH, EDGES, SCORE_COLUMNS)
        if bias is not None:
            score += tl.load(bias + edges * heads + head, real, 0.0)
        tl.store(scores + edges * heads + head, score, real)
        score = tl.where(real, score, float("-inf"))
        higher = tl.maximum(highest, tl.max(score, 0))
        mass = mass * tl.exp(highest - higher) + tl.sum(tl.exp(score - higher), 0)
        highest, start = higher, start + EDGES
    tl.debug_barrier()  # Other threads than wrote them may read the scores.
    for first in range(0, WIDTH, COLUMNS):
        start, columns, found = begin, first + tl.arange(0, COLUMNS), tl.zeros((EDGES, COLUMNS), element)
        while start < end:
            edges, real, j = _tile(sources, start, end, EDGES)
            share = tl.exp(tl.load(scores + edges * heads + head, real, float("-inf")) - highest) / mass
            tl.store(shares + edges * heads + head, share, real)
            if kept is not None:
                share *= tl.load(kept + edges * heads + head, real, 0.0)
            found += share[:, None] * _rows(values, j, real, head, value_heads, columns, WIDTH)
            start += EDGES
        tl.store(out + (i * heads + head) * WIDTH + columns, tl.sum(found, 0), columns < WIDTH)


@triton.jit
def softmax_backward(
    offsets: tl.tensor, shares: tl.tensor, grad: tl.tensor, out: tl.tensor, heads: tl.tensor, EDGES: tl.constexpr
) -> None:
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    begin, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    start, found = begin, tl.zeros((EDGES,), out.dtype.element_ty)
    while start < end:
        edges = start + tl.arange(0, EDGES)
        places, real = edges * heads + head, edges < end
        found += tl.load(shares + places, real, 0.0) * tl.load(grad + places, real, 0.0)
        start += EDGES
    start, mean = begin, tl.sum(found, 0)
    while start < end:
        edges = start + tl.arange(0, EDGES)
        places, real = edges * heads + head, edges < end
        tl.store(out + places, tl.load(shares + places, real, 0.0) * (tl.load(grad + places, real, 0.0) - mean), real)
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
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end, places = tl.load(offsets + i), tl.load(offsets + i + 1), (i * heads + head) * width + columns
    near, found = tl.load(dst + places, columns < width, 0.0), tl.zeros((EDGES, COLUMNS), out.dtype.element_ty)
    while start < end:
        edges, real, j = _tile(sources, start, end, EDGES)
        both = _rows(src, j, real, head, heads, columns, width) + near[None, :]
        factor = tl.load(grad + edges * heads + head, real, 0.0)[:, None]
        found += tl.where(both > 0, factor, tl.load(slope) * factor)
        start += EDGES
    tl.store(out + places, tl.sum(found, 0), columns < width)
