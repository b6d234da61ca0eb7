"""Gives a traced model the names, the lookup of ids and the metadata with which users meet it."""

import json
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from launch.export.module import ExportedModel
from launch.export.ports import Port
from launch.export.saved import LearnedTable, SavedModel
from launch.tasks.heads import LabelHead

_ML_DOMAIN = "ai.onnx.ml"


def finish_file(model: onnx.ModelProto, module: ExportedModel, checkpoint: str) -> None:
    """Changes the traced `model` in place. `checkpoint` is the digest of the weights' file."""
    graph = model.graph
    _prefix_names(graph)
    first_nodes = []
    for port, traced in zip(module.inputs, graph.input, strict=True):
        if port.role == "id":
            first_nodes.append(_build_id_lookup(port, module.saved.learned[port.table[0]], traced.name))
        else:
            first_nodes.append(helper.make_node("Identity", [port.name], [traced.name]))
        if port.optional:  # In ONNX, an initializer with an input's name is its default.
            empty = np.zeros([0 if isinstance(size, str) else size for size in port.shape], port.dtype)
            graph.initializer.append(numpy_helper.from_array(empty, port.name))
    for node in first_nodes:
        graph.node.insert(0, node)
    for port, traced in zip(module.outputs, graph.output, strict=True):
        graph.node.append(helper.make_node("Identity", [traced.name], [port.name]))
    for field in ("input", "output", "value_info", "metadata_props"):
        graph.ClearField(field)
    graph.input.extend(map(_declare, module.inputs))
    graph.output.extend(map(_declare, module.outputs))
    if module.saved.learned:
        model.opset_import.append(helper.make_opsetid(_ML_DOMAIN, 2))
    metadata = _describe(module) | {"checkpoint": checkpoint}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})


def _prefix_names(graph: onnx.GraphProto) -> None:
    """Keeps torch's names apart from ours. It calls a value after its operator, which may be `embedding`."""
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = f"/{value.name}"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and f"/{name}" for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _prefix_names(attribute.g)


def _declare(port: Port) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(object if port.dtype == "string" else port.dtype))
    return helper.make_tensor_value_info(port.name, dtype, port.shape, port.meaning)


def _build_id_lookup(port: Port, table: LearnedTable, rows_name: str) -> onnx.NodeProto:
    """Returns the node that maps the user's ids to the rows of their embeddings."""
    attributes: dict[str, Any] = {
        f"keys_{port.dtype}s": table.ids.to_pylist(),
        "values_int64s": range(1, len(table.ids) + 1),
        "default_int64": 0,
    }
    return helper.make_node("LabelEncoder", [port.name], [rows_name], domain=_ML_DOMAIN, **attributes)


def _describe(module: ExportedModel) -> dict[str, Any]:
    saved = module.saved
    metadata: dict[str, Any] = {
        "model": saved.name,
        "task": saved.task.name,
        "inputs": {port.name: port.describe() for port in module.inputs},
        "outputs": {port.name: port.describe() for port in module.outputs},
    }
    if isinstance(saved.head, LabelHead) and saved.target.kind in ("class", "multi"):
        metadata |= {"classes": saved.target.classes, "thresholds": _find_thresholds(saved)}
    return metadata


def _find_thresholds(saved: SavedModel) -> list[float]:
    """Class weights are costs of errors. The calibration's bias takes them out of the logits, but not of decisions."""
    assert isinstance(saved.head, LabelHead)
    objective = saved.head.objective
    if objective.calibration is None or objective.class_weights is None:
        return torch.zeros(saved.target.width).tolist()
    return objective.calibration.bias.tolist()
