"""The graph primitives. Fillings touch edges only through these, so every layer runs on every backend."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph.adjacency import Adjacency
from unified.graph.pieces import current_piece
from unified.ops import native, portable
from unified.ops.rows import Rows, dense
from unified.ops.score import Score
from unified.ops.switches import planning

Backend = Literal["auto", "dgl", "native", "triton"]
_requested: Backend = "auto"


def aggregate(
    edges: Adjacency,
    x: Tensor | Rows,
    weight: Tensor | None = None,
    dst_scale: Tensor | None = None,
    src_scale: Tensor | None = None,
    own: Tensor | None = None,
) -> Tensor:
    """out[i] = own[i] * x[i] + dst_scale[i] * (sum over the edges e from j to i of weight[e] * src_scale[j] * x[j]).

    `x` is [sources, ...] with `weight` [edges], or [sources, heads or 1, width] with `weight` [edges, heads].
    Sums are taken in float32 or wider.
    """
    _check_sources(edges, x)
    count, by_head = len(edges.sources), len(x.shape) == 3 and weight is not None and weight.ndim == 2
    heads = weight.shape[1] if weight is not None and by_head and x.shape[1] == 1 else x.shape[1]
    _check_shape("weight", weight, (count, heads) if by_head else (count,))
    _check_shape("dst_scale", dst_scale, (edges.num_dst,))
    _check_shape("src_scale", src_scale, (edges.num_src,))
    _check_shape("own", own, (min(edges.num_dst, edges.num_src),))
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight, dst_scale, src_scale, own = _as(dtype, weight, dst_scale, src_scale, own)
    wide = x if x.dtype == dtype and not (isinstance(x, Rows) and x.is_half) else dense(x).to(dtype)
    summed, piece = partial(_backend(edges).aggregate, edges, wide, weight), current_piece()
    if piece is None:
        return summed((dst_scale, src_scale, own)).to(x.dtype)
    return piece.sum(partial(summed, (dst_scale, src_scale, None if piece.index else own))).to(x.dtype)


def attend(edges: Adjacency, score: Score, values: Tensor, rate: float = 0.0) -> Tensor:
    """Each destination's mean of [sources, heads or 1, width] under the softmax of the scores, with dropout on that."""
    backend, count, heads = _backend(edges), len(edges.sources), score.heads
    if not (planning() and hasattr(backend, "attend")) or current_piece():
        return aggregate(edges, values, torch.nn.functional.dropout(edge_softmax(edges, scores(edges, score)), rate))
    width = 0 if score.dst is None else score.dst.shape[-1]
    _check_shape("the values", values, (edges.num_src, 1 if values.shape[1] == 1 else heads, values.shape[-1]))
    _check_shape("the score's src", score.src, (edges.num_src, heads, width))
    _check_shape("the score's dst", score.dst, (edges.num_dst, heads, width))
    _check_shape("the score's vectors", score.vectors, (heads, width))
    _check_shape("the score's bias", score.bias, (count, heads))
    if (score.src is None) != (score.dst is None) or (score.src is None and score.vectors is not None):
        raise LayerError("a score has both ends or neither, and `vectors` only with them")
    wide, *parts = _as(torch.promote_types(values.dtype, torch.float32), values, *score[:4])
    kept = torch.nn.functional.dropout(wide.new_ones(count, heads), rate) if rate else None
    return backend.attend(edges, Score(*parts, slope=float(score.slope)), wide, kept).to(values.dtype)  # type: ignore[misc]


def scores(edges: Adjacency, score: Score) -> Tensor:
    """Written out, as [edges, heads]."""
    if score.src is None or score.dst is None:
        assert score.bias is not None
        return score.bias
    if score.vectors is None:
        found = edge_dot(edges, score.src, score.dst)
    else:
        both = edge_score(edges, score.src, score.dst)
        found = (torch.nn.functional.leaky_relu(both, score.slope) * score.vectors).sum(2)
    return found if score.bias is None else found + score.bias


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    """src[j] + dst[i] for each edge from j to i."""
    _check_sources(edges, src)
    _check_shape("dst", dst, (edges.num_dst, *dst.shape[1:]))
    alike = src.shape[1:] == dst.shape[1:] and src.dtype == dst.dtype and src.element_size() >= 4
    return (_backend(edges) if alike else portable).edge_score(edges, src, dst)


def at_sources(edges: Adjacency, x: Tensor) -> Tensor:
    """A row of `x` for each edge."""
    if _gathers(edges, x, edges.num_src):
        return native.at_sources(edges, x)
    return x.index_select(0, edges.sources)


def at_targets(edges: Adjacency, x: Tensor) -> Tensor:
    if _gathers(edges, x, edges.num_dst):
        return native.at_targets(edges, x)
    return x.index_select(0, edges.targets)


def _gathers(edges: Adjacency, x: Tensor, rows: int) -> bool:
    """Whether our kernels can sum its gradient. Torch's do so one edge at a time."""
    return x.requires_grad and len(x) == rows and x.element_size() >= 4 and _backend(edges) is native


def _as(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None else tensor.to(dtype) for tensor in tensors]


def _check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """The kernels do not check bounds."""
    if tensor is not None and tensor.shape != shape:
        raise LayerError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    """src[j, k] . dst[i, k] for each edge from j to i, as [edges, heads], in float32 or wider.

    The sources may have one head for all.
    """
    _check_sources(edges, src)
    if src.ndim != 3 or dst.shape != (edges.num_dst, *(dst if src.shape[1] == 1 else src).shape[1:2], src.shape[2]):
        raise LayerError(
            f"the ends have the shapes {tuple(src.shape)} and {tuple(dst.shape)}, not (rows, heads, width)"
        )
    dtype = torch.promote_types(src.dtype, torch.float32)
    return _backend(edges).edge_dot(edges, src.to(dtype), dst.to(dtype))


def maximum(edges: Adjacency, x: Tensor) -> Tensor:
    """For each destination, the greatest of its sources' values in each column; 0 where it has none."""
    _check_sources(edges, x)
    rows = x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))
    own = partial(_backend(edges).maximum, edges, rows)
    found = piece.maximum(own, not len(edges.sources)) if (piece := current_piece()) else own()
    return found.to(x.dtype).reshape(edges.num_dst, *x.shape[1:])


def _check_sources(edges: Adjacency, x: Tensor | Rows) -> None:
    if len(x) != edges.num_src:
        raise LayerError(f"the graph has {edges.num_src} source nodes, but {len(x)} rows were given")


def edge_softmax(edges: Adjacency, scores: Tensor) -> Tensor:
    """The softmax of [edges, heads] scores over each destination's in-edges, in float32 or wider."""
    if scores.ndim != 2 or len(scores) != len(edges.sources):
        raise LayerError(f"scores have the shape {tuple(scores.shape)}, not ({len(edges.sources)}, heads)")
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if piece := current_piece():
        return piece.softmax(scores).to(scores.dtype)
    return _backend(edges).edge_softmax(edges, scores)


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    global _requested
    before, _requested = _requested, name
    try:
        yield
    finally:
        _requested = before


def choose_backend(device: torch.device) -> tuple[Backend, str]:
    """The backend that runs the primitives on this device, and why."""
    return _choose(_requested, device.type)


def reads_in_place(device: torch.device) -> bool:
    """Whether `aggregate` can sum `Rows` on this device without copying them."""
    return device.type == "cpu" and choose_backend(device)[0] == "native"


def _backend(edges: Adjacency) -> ModuleType:
    device = edges.offsets.device
    # With no edges there is nothing to compute, and DGL's kernels do not take every empty shape.
    if (name := choose_backend(device)[0]) == "native" or not len(edges.sources):
        return native if device.type == "cpu" else portable
    return importlib.import_module(f"unified.ops.on_{name}")


@cache
def _choose(requested: Backend, device: str) -> tuple[Backend, str]:
    if requested == "triton" and not importlib.util.find_spec("triton"):
        raise LayerError("backend=triton, but Triton is not installed; it comes with torch's builds for CUDA")
    if requested == "triton" and device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise LayerError(f"backend=triton needs a CUDA device, and this runs on the {device}")
    if requested in ("native", "triton"):
        return requested, "as asked"
    obstacle = None if importlib.util.find_spec("dgl") else "DGL is not installed"
    if requested == "auto" and device == "cpu":
        return "native", obstacle or "on a CPU it is faster than DGL"
    if obstacle := obstacle or _try_dgl(device):
        if requested == "dgl":
            raise LayerError(f"backend=dgl, but {obstacle}; backend=native runs every layer without it")
        return "native", obstacle
    return "dgl", "as asked" if requested == "dgl" else f"it has fused kernels for {device}"


def _try_dgl(device: str) -> str | None:
    os.environ.setdefault("DGLBACKEND", "pytorch")  # Or DGL prints a notice and writes to ~/.dgl.
    try:
        importlib.import_module("dgl").graph(([0], [0])).to(device)
    except Exception as error:  # A mismatched build can fail in any way.
        return f"the installed DGL does not run on {device} ({str(error).splitlines()[0]})"
    return None
