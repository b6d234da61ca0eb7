"""ONNX for the torch operators that graphs are built and summed with, where torch's own translation will not do."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18 as op

OPSET = 18


def _fill(shape: Any, value: int) -> Any:
    return op.Expand(op.Constant(value_int=value), shape)


def index_add(self: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    """torch gives a ScatterND, whose threads in onnxruntime lose terms where an index repeats."""
    rank = len(source.shape)
    other_axes = [axis for axis in range(rank) if axis != dim % rank]
    if other_axes:
        index = op.Expand(op.Unsqueeze(index, other_axes), op.Shape(source))
    if alpha != 1:
        source = op.Mul(source, op.CastLike(alpha, source))
    return op.ScatterElements(self, index, source, axis=dim, reduction="add")


def repeat_interleave(repeats: Any, output_size: Any = None) -> Any:
    """Marks where each run ends, and counts the marks. torch gives a matrix of nodes by edges."""
    total = op.ReduceSum(repeats, keepdims=True)
    zeros = _fill(op.Add(total, [1]), 0)
    marks = op.ScatterElements(zeros, op.CumSum(repeats, 0), _fill(op.Shape(repeats), 1), reduction="add")
    return op.Slice(op.CumSum(marks, 0), [0], total)


def sort(self: Any, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """TopK keeps equal values in their order, so it is a stable sort."""
    axis = dim % len(self.shape)
    return op.TopK(self, op.Shape(self, start=axis, end=axis + 1), axis=axis, largest=descending, sorted=True)


def searchsorted(
    sorted_sequence: Any, self: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Any:
    """Sorts two vectors together, and counts the entries of `sorted_sequence` that come before each of `self`."""
    if len(sorted_sequence.shape) != 1 or len(self.shape) != 1 or sorter is not None or out_int32:
        raise NotImplementedError("searchsorted is translated only for two vectors, with no sorter")
    right = right or side == "right"
    parts = [sorted_sequence, self] if right else [self, sorted_sequence]
    merged = op.Concat(*parts, axis=0)
    _, order = op.TopK(merged, op.Shape(merged), largest=False, sorted=True)
    boundary = op.Shape(parts[0])
    is_entry = op.Less(order, boundary) if right else op.GreaterOrEqual(order, boundary)
    entries_before = op.CumSum(op.Cast(is_entry, to=TensorProto.INT64), 0)
    counts = op.ScatterElements(order, order, entries_before)
    return op.Slice(counts, boundary, op.Shape(merged)) if right else op.Slice(counts, [0], boundary)


def prod(inp: Any, dims: Any, output_dtype: Any = None) -> Any:
    """torch decomposes `cumprod` into this, and has no translation of it."""
    return op.ReduceProd(inp, list(dims), keepdims=False)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.index_add.default: index_add,
    torch.ops.aten.repeat_interleave.Tensor: repeat_interleave,
    torch.ops.aten.searchsorted.Tensor: searchsorted,
    torch.ops.aten.sort.stable: sort,
    torch.ops.prims.prod.default: prod,
}
