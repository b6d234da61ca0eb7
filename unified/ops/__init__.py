"""The graph primitives. Fillings touch edges only through these, so every layer runs on every backend.

Throughout, e is an edge from the source j to the destination i, and k is a head. Tensors with a row for each edge
follow the order of `edges.sources`, and reductions pass over the edges that `edges.mask` hides. Here the arguments are
checked and widened; `backends` chooses what computes.
"""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unified.errors import LayerError
from unified.graph.adjacency import GATE, Adjacency
from unified.graph.pieces import current_piece
from unified.ops import portable
from unified.ops.backends import backend_module, choose_kernels, reads_in_place
from unified.ops.checks import KernelCheck, check_kernels
from unified.ops.portable import scaled, wide_dtype
from unified.ops.rows import Rows, dense
from unified.ops.score import Score
from unified.ops.switches import Backend, planning, use_backend

__all__ = [
    "Backend",
    "KernelCheck",
    "aggregate",
    "at_sources",
    "at_targets",
    "attend",
    "check_kernels",
    "choose_kernels",
    "edge_dot",
    "edge_score",
    "edge_softmax",
    "maximum",
    "reads_in_place",
    "scores",
    "use_backend",
]

_HIDDEN_SCORE = -1e30  # It is finite, since a destination may have only hidden edges.


def aggregate(
    edges: Adjacency,
    x: Tensor | Rows,
    weight: Tensor | None = None,
    dst_scale: Tensor | None = None,
    src_scale: Tensor | None = None,
    own: Tensor | None = None,
) -> Tensor:
    """Sums the rows of each destination's sources, as a sparse matrix product does.

        out[i] = dst_scale[i] * (sum over e of weight[e] * src_scale[j] * x[j]) + own[i] * x[i]

    Args:
        edges: The relation to sum over.
        x: The sources' rows, [num_src, ...]. With a weight for each head, [num_src, heads or 1, width].
        weight: [num_edges], or [num_edges, heads]. Left out, it is 1, as are the two scales.
        dst_scale: [num_dst].
        src_scale: [num_src].
        own: The weight of a self-loop that `edges` does not hold, [num_dst]. Destinations lead the sources.

    Returns:
        [num_dst, ...] in the dtype of `x`. The sums themselves are taken in float32 or wider.
    """
    _check_sources(edges, x)
    weight_shape: tuple[int, ...] = (len(edges.sources),)
    if weight is not None and weight.ndim == 2 and len(x.shape) == 3:
        heads = weight.shape[1] if x.shape[1] == 1 else x.shape[1]
        weight_shape = (len(edges.sources), heads)
    _check_shape("weight", weight, weight_shape)
    _check_shape("dst_scale", dst_scale, (edges.num_dst,))
    _check_shape("src_scale", src_scale, (edges.num_src,))
    _check_shape("own", own, (min(edges.num_dst, edges.num_src),))

    backend = backend_module(edges, "aggregate_by_head" if weight_shape[1:] > (1,) else "aggregate")
    if edges.mask is not None:
        weight = edges.mask if weight is None else scaled(weight, edges.mask)
    if GATE in edges.data:
        weight = edges.data[GATE] if weight is None else scaled(weight, edges.data[GATE])
    weight, dst_scale, src_scale, own = _cast(wide_dtype(x), weight, dst_scale, src_scale, own)
    is_readable = x.dtype == _readable_dtype(backend, x) and not (isinstance(x, Rows) and x.is_half)
    rows = x if is_readable else dense(x).to(_readable_dtype(backend, x))
    sum_with_scales = partial(backend.aggregate, edges, rows, weight)
    piece = current_piece()
    if piece is None:
        return sum_with_scales((dst_scale, src_scale, own)).to(x.dtype)
    # A hub's edges come in pieces, and only the first adds the self-loop.
    scales = (dst_scale, src_scale, own if piece.index == 0 else None)
    return piece.sum(partial(sum_with_scales, scales)).to(x.dtype)


def attend(edges: Adjacency, score: Score, values: Tensor, rate: float = 0.0) -> Tensor:
    """Attends over each destination's in-edges. Fused kernels do so without a row of features for each edge.

        out[i, k] = sum over e of dropout(edge_softmax(scores))[e, k] * values[j, k]

    Args:
        edges: The relation to attend over.
        score: How an edge is scored.
        values: [num_src, heads or 1, width].
        rate: The probability of dropping an attention weight.

    Returns:
        [num_dst, heads, width].
    """
    backend = backend_module(edges, "attend")
    if not (planning() and hasattr(backend, "attend")) or current_piece():
        attention = edge_softmax(edges, scores(edges, score))
        return aggregate(edges, values, functional.dropout(attention, rate))

    num_edges = len(edges.sources)
    heads = score.heads
    score_width = 0 if score.dst is None else score.dst.shape[-1]
    _check_shape("the values", values, (edges.num_src, 1 if values.shape[1] == 1 else heads, values.shape[-1]))
    _check_shape("the score's src", score.src, (edges.num_src, heads, score_width))
    _check_shape("the score's dst", score.dst, (edges.num_dst, heads, score_width))
    _check_shape("the score's vectors", score.vectors, (heads, score_width))
    _check_shape("the score's bias", score.bias, (num_edges, heads))
    if (score.src is None) != (score.dst is None) or (score.src is None and score.vectors is not None):
        raise LayerError("a score has both ends or neither, and `vectors` only with them")

    wide = wide_dtype(values)
    src, dst, rows = (_as_readable(backend, tensor, wide) for tensor in (score.src, score.dst, values))
    vectors, bias = _cast(wide, score.vectors, score.bias)
    dropout_mask = functional.dropout(values.new_ones(num_edges, heads, dtype=wide), rate) if rate else None
    out = backend.attend(edges, Score(src, dst, vectors, bias, float(score.slope)), rows, dropout_mask)
    return out.to(values.dtype)


def scores(edges: Adjacency, score: Score) -> Tensor:
    """Computes the attention logits that a `Score` describes, as [num_edges, heads]."""
    if score.src is None or score.dst is None:
        assert score.bias is not None
        return score.bias
    if score.vectors is None:
        logits = edge_dot(edges, score.src, score.dst)
    else:
        activated = functional.leaky_relu(edge_score(edges, score.src, score.dst), score.slope)
        logits = (activated * score.vectors).sum(2)
    return logits if score.bias is None else logits + score.bias


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    """Adds the rows of each edge's two ends: out[e] = src[j] + dst[i].

    `src` is [num_src, ...] and `dst` is [num_dst, ...], with rows that broadcast. The result is [num_edges, ...].
    """
    _check_sources(edges, src)
    _check_shape("dst", dst, (edges.num_dst, *dst.shape[1:]))
    backend = backend_module(edges, "edge_score")
    suits_kernels = src.shape[1:] == dst.shape[1:] and src.dtype == dst.dtype == _readable_dtype(backend, src)
    return (backend if suits_kernels else portable).edge_score(edges, src, dst)


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    """Takes the dot product of each edge's two ends: out[e, k] = src[j, k] . dst[i, k].

    `src` is [num_src, heads or 1, width] and `dst` is [num_dst, heads, width]. The result is [num_edges, heads], in
    float32 or wider.
    """
    _check_sources(edges, src)
    if src.ndim != 3 or dst.shape != (edges.num_dst, *(dst if src.shape[1] == 1 else src).shape[1:2], src.shape[2]):
        raise LayerError(
            f"the ends have the shapes {tuple(src.shape)} and {tuple(dst.shape)}, not (rows, heads, width)"
        )
    backend = backend_module(edges, "edge_dot")
    wide = wide_dtype(src)
    return backend.edge_dot(edges, _as_readable(backend, src, wide), _as_readable(backend, dst, wide))


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    """Normalises scores over each destination's in-edges: out[e, k] = exp(scores[e, k]) / the sum of those into i.

    `scores` and the result are [num_edges, heads]. The result is in float32 or wider.
    """
    if scores.ndim != 2 or len(scores) != len(edges.sources):
        raise LayerError(f"scores have the shape {tuple(scores.shape)}, not ({len(edges.sources)}, heads)")
    scores = scores.to(wide_dtype(scores))
    if piece := current_piece():
        return piece.softmax(scores).to(scores.dtype)
    backend = backend_module(edges, "edge_softmax")
    if edges.mask is None:
        return backend.edge_softmax(edges, scores)
    visible_scores = torch.where(edges.mask[:, None], scores, _HIDDEN_SCORE)
    return scaled(backend.edge_softmax(edges, visible_scores), edges.mask)


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    """Takes the elementwise maximum over each destination's sources: out[i] = max over e of x[j].

    `x` is [num_src, ...], and the result is [num_dst, ...]. A destination with no in-edges gets 0.
    """
    _check_sources(edges, x)
    if GATE in edges.data:
        return maximum(replace(edges.by_edge, data={}), scaled(at_sources(edges, x), edges.data[GATE]))
    backend = backend_module(edges, "maximum")
    rows = _as_readable(backend, x.flatten(1), wide_dtype(x))
    compute = partial(backend.maximum if edges.mask is None else partial(_maximum_of_visible, backend), edges, rows)
    piece = current_piece()
    out = piece.maximum(compute, not len(edges.sources)) if piece else compute()
    return out.to(x.dtype).reshape(edges.num_dst, *x.shape[1:])


def _maximum_of_visible(backend: ModuleType, edges: Adjacency, x: Tensor) -> Tensor:
    """Gives the hidden edges a source of their own, which lies below every value."""
    assert edges.mask is not None
    redirected = replace(edges, sources=edges.sources.masked_fill(~edges.mask, len(x)), num_src=len(x) + 1, mask=None)
    highest = backend.maximum(redirected, functional.pad(x, (0, 0, 0, 1), value=-torch.inf))
    return highest.masked_fill(edges.sampled_in_degree[:, None] == 0, 0)


def at_sources(edges: Adjacency, x: Tensor) -> Tensor:
    """Gathers each edge's source row: out[e] = x[j], from [num_src, ...] to [num_edges, ...]."""
    return _gather(edges, x, by_source=True)


def at_targets(edges: Adjacency, x: Tensor) -> Tensor:
    """Gathers each edge's destination row: out[e] = x[i], from [num_dst, ...] to [num_edges, ...]."""
    return _gather(edges, x, by_source=False)


def _gather(edges: Adjacency, x: Tensor, by_source: bool) -> Tensor:
    """The gradient is that of one end of `edge_score`, so it has the same kernels. Torch's take an edge at a time."""
    backend = backend_module(edges, "edge_score") if x.requires_grad else portable
    has_all_rows = len(x) == (edges.num_src if by_source else edges.num_dst)
    suits_kernels = has_all_rows and x.dtype == _readable_dtype(backend, x)
    return (backend if suits_kernels else portable).gather(edges, x, by_source)


def _readable_dtype(backend: ModuleType, x: Tensor | Rows) -> torch.dtype:
    """Returns the dtype in which a backend takes `x`. The parts of a hub's sum must not be rounded."""
    reads_half = getattr(backend, "READS_HALF", False) and not current_piece()
    return x.dtype if reads_half and x.dtype in (torch.bfloat16, torch.float16) else wide_dtype(x)


def _as_readable(backend: ModuleType, x: Tensor | None, wide: torch.dtype) -> Any:
    """Returns `x` as it is if the backend can sum it in the dtype `wide`, and otherwise in that dtype."""
    return None if x is None else x.to(_readable_dtype(backend, x) if wide_dtype(x) == wide else wide)


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None else tensor.to(dtype) for tensor in tensors]


def _check_sources(edges: Adjacency, x: Tensor | Rows) -> None:
    if len(x) != edges.num_src:
        raise LayerError(f"the graph has {edges.num_src} source nodes, but {len(x)} rows were given")


def _check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Refuses any other shape, because the kernels do not check bounds."""
    if tensor is not None and tensor.shape != shape:
        raise LayerError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")
