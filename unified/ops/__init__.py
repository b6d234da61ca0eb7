"""The graph primitives. Fillings touch edges only through these, so every layer runs on every backend."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from unified.adjacency import Adjacency
from unified.errors import LayerError
from unified.ops import native
from unified.ops.rows import Rows, dense
from unified.pieces import current_piece

Backend = Literal["auto", "dgl", "native"]
_requested: Backend = "auto"


def aggregate(
    edges: Adjacency,
    x: Tensor | Rows,
    weight: Tensor | None = None,
    dst_scale: Tensor | None = None,
    src_scale: Tensor | None = None,
) -> Tensor:
    """out[i] = dst_scale[i] * (sum over the edges e from j to i of weight[e] * src_scale[j] * x[j]).

    `x` is [sources, ...] with `weight` [edges], or [sources, heads, width] with `weight` [edges, heads].
    Sums are taken in float32 or wider.
    """
    _check_sources(edges, x)
    # The kernels do not check bounds.
    expected: dict[str, tuple[Tensor | None, list[tuple[int, ...]]]] = {
        "weight": (weight, [(len(edges.sources),), (len(edges.sources), x.shape[1])][: len(x.shape) - 1]),
        "dst_scale": (dst_scale, [(edges.num_dst,)]),
        "src_scale": (src_scale, [(edges.num_src,)]),
    }
    for name, (factor, shapes) in expected.items():
        if factor is not None and factor.shape not in shapes:
            raise LayerError(f"{name} has the shape {tuple(factor.shape)}, not {' or '.join(map(str, shapes))}")
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight, dst_scale, src_scale = (t if t is None else t.to(dtype) for t in (weight, dst_scale, src_scale))
    wide = x if x.dtype == dtype and not (isinstance(x, Rows) and x.is_half) else dense(x).to(dtype)
    own = partial(_backend(edges).aggregate, edges, wide, weight, dst_scale, src_scale)
    return (piece.sum(own) if (piece := current_piece()) else own()).to(x.dtype)


def edge_score(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    """src[j] + dst[i] for each edge from j to i."""
    return _backend(edges).edge_score(edges, src, dst)


def edge_dot(edges: Adjacency, src: Tensor, dst: Tensor) -> Tensor:
    """src[j, k] . dst[i, k] for each edge from j to i, as [edges, heads], in float32 or wider."""
    _check_sources(edges, src)
    if src.ndim != 3 or dst.shape != (edges.num_dst, *src.shape[1:]):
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
    # With no edges there is nothing to compute, and DGL's kernels do not take every empty shape.
    if choose_backend(edges.offsets.device)[0] == "native" or not len(edges.sources):
        return native
    return importlib.import_module("unified.ops.on_dgl")


@cache
def _choose(requested: Backend, device: str) -> tuple[Backend, str]:
    if requested == "native":
        return "native", "as asked"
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
