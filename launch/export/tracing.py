"""Traces the unchanged layers with `torch.export`, on a graph whose numbers of nodes and edges are symbols.

They run as the equation is written, on the primitives in plain torch, so nothing here knows any architecture.
"""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from launch.export.module import ExportedModel
from launch.export.translations import OPSET, TRANSLATIONS
from unified import ops
from unified.ops.switches import unplanned
from unified.slots.registry import FILLINGS

_LEAST_TRACED = 2  # torch assumes this size of every axis. Smaller ones are left to the check.
_MOST_NODES = 2**31 - 2  # Edges are sorted by 32-bit keys up to here.


class NotExportable(Exception):
    """Says why no file can stand for a model."""


def trace(module: ExportedModel, example: Sequence[Tensor]) -> onnx.ModelProto:
    """Returns the module as ONNX, under torch's names for its inputs and outputs."""
    dynamic_axes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if isinstance(size, str)}
        for port in module.inputs
    )
    with _quietly():
        try:
            with unplanned(), ops.use_backend("torch"), torch.no_grad(), _symbolic_lengths(module):
                program = torch.export.export(module, tuple(example), dynamic_shapes=(dynamic_axes,), strict=False)
        except Exception as error:  # A filling's code can fail in any way on tensors without values.
            raise NotExportable(_explain_failed_trace(error)) from error
        _refuse_bounded_sizes(program)
        try:
            converted = torch.onnx.export(
                program, custom_translation_table=TRANSLATIONS, opset_version=OPSET, optimize=False, verbose=False
            )
        except torch.onnx.OnnxExporterError as error:
            raise NotExportable(f"torch cannot translate it to ONNX ({_describe_cause(error)})") from error
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        _prepare_node(node)
    return converted.model_proto


def _prepare_node(node: ir.Node) -> None:
    """Fits one of torch's nodes to onnxruntime, and drops its stack trace, which has this machine's paths."""
    if node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") != "none":
        raise NotExportable("it sums by `index_put`, whose terms onnxruntime's threads can lose; use `index_add`")
    # onnxruntime logs a warning for each CastLike of a constant.
    if node.op_type == "CastLike" and (like := node.inputs[1]) is not None and like.dtype is not None:
        node.op_type = "Cast"
        node.attributes["to"] = ir.AttrInt64("to", like.dtype)
        node.resize_inputs(1)
    node.metadata_props.clear()


def _get_length(sized: Any) -> Any:
    return sized.__len__()


@contextmanager
def _symbolic_lengths(module: nn.Module) -> Iterator[None]:
    """Lets `len(x)` give a symbol in the layers' code, plugins included.

    Python's own `len` turns its result into an int, which would fix the size for good.
    """
    names = {name for name in sys.modules if name.startswith(("unified.", "launch.tasks."))}
    names |= {cls.__module__ for part in module.modules() for cls in type(part).__mro__}
    with ExitStack() as stack:
        for name in names:
            if name in sys.modules and "len" not in (namespace := vars(sys.modules[name])):
                namespace["len"] = _get_length
                stack.callback(namespace.pop, "len")
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Holds back torch's notes to its own developers, which on a failure include the whole traced program."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _refuse_bounded_sizes(program: torch.export.ExportedProgram) -> None:
    """Where code has compared a size with a number, the trace holds only the branch that the example took."""
    for node in program.graph.find_nodes(op="placeholder"):
        for size in node.meta["val"].shape:
            bounds = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            if bounds is not None and (bounds.lower > _LEAST_TRACED or bounds.upper < _MOST_NODES):
                limit = bounds.lower if bounds.lower > _LEAST_TRACED else bounds.upper
                raise NotExportable(f"it computes in another way once a number of nodes or edges passes {limit}")


def _explain_failed_trace(error: Exception) -> str:
    """Names the innermost filling that was running, and the cause."""
    names = {cls: f"its {slot} `{name}`" for slot, classes in FILLINGS.items() for name, cls in classes.items()}
    running = [type(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    culprit = next((names[cls] for cls in reversed(running) if cls in names), "it")
    if isinstance(error, GuardOnDataDependentSymNode):
        return f"{culprit} chooses its steps by the graph's content, and a file has fixed steps"
    return f"{culprit} cannot be traced for graphs of any size ({_describe_cause(error)})"


def _describe_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:200]
