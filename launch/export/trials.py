"""Random graphs to trace a model on, and others to check its file on. A trace can silently fix a size."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from launch.export.module import ExportedModel
from launch.export.ports import Port
from launch.export.tracing import NotExportable
from launch.models.layouts import build_layout
from partition.store.manifest import CODE_BASE, EXPANDER
from unified.scaling import Scaler

TOLERANCE = 1e-4
"""Of the largest value of an output, or of 1 if that is more."""
_SQUARED_LENGTH = 8  # Wide features are mostly zeros, and a model has never met a row of many ones.
_ONLY_FATAL_LOGS = 4


class Trial(NamedTuple):
    """The size of a random graph. Each further node type or relation has `step` more than the one before."""

    description: str
    num_nodes: int
    num_edges: int
    step: int = 0


TRACED = Trial("the traced graph", 1009, 3001, step=2)
"""No two of its sizes are equal, and none is a likely width, so that the trace takes none for another."""
CHECKED = (
    Trial("a graph with a hub, self-loops, repeated edges and isolated nodes", 150, 800, step=3),
    Trial("a graph with fewer edges than nodes", 31, 12, step=1),
    Trial("a graph without edges", 4, 0),
    Trial("a graph of one node", 1, 1),
)


def check_file(content: bytes, module: ExportedModel) -> float:
    """Compares the file in onnxruntime with the model on its usual kernels. Returns the largest relative difference."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_LOGS
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no other base class.
        raise NotExportable(f"onnxruntime cannot load its file ({error!s:.300})") from error
    return max(_compare(session, module, trial) for trial in CHECKED)


def _compare(session: onnxruntime.InferenceSession, module: ExportedModel, trial: Trial) -> float:
    tensors = draw_inputs(module, trial)
    with torch.no_grad():
        expected = [output.numpy() for output in module(*tensors)]
    feed = {port.name: _to_user_input(module, port, rows) for port, rows in zip(module.inputs, tensors, strict=True)}
    try:
        results = session.run(None, feed)
    except Exception as error:
        raise NotExportable(f"its file fails in onnxruntime on {trial.description} ({error!s:.300})") from error
    largest = 0.0
    for port, result, wanted in zip(module.outputs, results, expected, strict=True):
        difference = np.inf
        if result.shape == wanted.shape:
            difference = np.abs(result - wanted).max(initial=0) / np.abs(wanted).max(initial=1)
        if not difference <= TOLERANCE:  # NaN fails too.
            raise NotExportable(
                f"on {trial.description}, its file's `{port.name}` differs from the model's by {difference:.1e}, "
                f"and the limit is {TOLERANCE:.0e}"
            )
        largest = max(largest, float(difference))
    return largest


def _to_user_input(module: ExportedModel, port: Port, values: Tensor) -> np.ndarray:
    """Turns the rows of a learned table into the user's ids, and row 0 into an id that it lacks."""
    if port.role != "id":
        return values.numpy()
    ids = module.saved.learned[port.table[0]].ids
    unknown: Any = "\x00" if port.dtype == "string" else np.iinfo(np.int64).min
    chosen = [ids[row - 1].as_py() if row else unknown for row in values.tolist()]
    return np.array(chosen, object if port.dtype == "string" else np.int64)


def draw_inputs(module: ExportedModel, trial: Trial) -> list[Tensor]:
    """Returns a tensor for each of the module's inputs."""
    rng = np.random.default_rng(trial.num_nodes)
    ntypes = module.model.schema.node_types
    counts = {ntype: trial.num_nodes + trial.step * number for number, ntype in enumerate(ntypes)}
    indices = [port for port in module.inputs if port.role in ("edge_index", "pairs")]
    tensors = {}
    for number, port in enumerate(indices):
        index, edge_ids = _draw_edges(module, port, counts, trial.num_edges + trial.step * number, rng)
        tensors[port.name] = index
        for column in module.inputs:
            if column is not port and column.shape[0] == port.shape[1]:
                tensors[column.name] = _draw_rows(module, column, len(edge_ids), rng)[edge_ids]
    for port in module.inputs:
        if port.name not in tensors:
            tensors[port.name] = _draw_rows(module, port, counts[port.table[0]] if port.table else 1, rng)
    dtypes = {port.name: torch.float32 if port.dtype == "float32" else torch.long for port in module.inputs}
    return [torch.tensor(np.ascontiguousarray(tensors[name]), dtype=dtype) for name, dtype in dtypes.items()]


def _draw_edges(
    module: ExportedModel, port: Port, counts: Mapping[str, int], num_edges: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an edge_index in no order, and a number for each edge, which it shares with its mirror image."""
    src_type, name, dst_type = port.table
    reached = [max(1, counts[ntype] * 9 // 10) for ntype in (src_type, dst_type)]
    index = np.stack([rng.integers(count, size=num_edges) for count in reached])
    few = num_edges // 12
    index[1, :few] = 0
    index[:, few : 2 * few] = index[:, few : 2 * few].min(0)
    index[:, 2 * few : 3 * few] = index[:, 3 * few : 4 * few]
    edge_ids = np.arange(num_edges)
    if port.role == "edge_index" and (module.saved.manifest.undirected or name == EXPANDER):
        mirrored = np.flatnonzero(index[0] != index[1])
        index = np.concatenate([index, index[::-1, mirrored]], 1)
        edge_ids = np.concatenate([edge_ids, mirrored])
    order = rng.permutation(len(edge_ids))
    return index[:, order], edge_ids[order]


def _draw_rows(module: ExportedModel, port: Port, count: int, rng: np.random.Generator) -> np.ndarray:
    shape = (count, *map(int, port.shape[1:]))
    if port.role == "id":
        return rng.integers(len(module.saved.learned[port.table[0]].rows), size=shape)
    if port.role == "known_labels":
        return rng.integers(-1, module.saved.target.width if len(shape) == 1 else 2, size=shape)
    if port.role == "edge_weight":
        return rng.uniform(0.2, 2, shape)
    if port.role == "pos":
        return rng.normal(size=shape)
    return np.ones(shape) if port.features is None else _draw_features(module, port, count, rng)


def _draw_features(module: ExportedModel, port: Port, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns rows that any scaler maps to about unit size, with valid codes of categories and flags."""
    width = int(port.shape[1])
    rows = rng.normal(size=(count, width)) * min(1, _SQUARED_LENGTH / width) ** 0.5
    if isinstance(scaler := module.find_scaler(port), Scaler):
        rows = rows * scaler.spread[:width].numpy() + scaler.shift[:width].numpy()
        if scaler.knee is not None:
            knee = scaler.knee[:width].numpy()
            rows[:, knee != 0] = knee[knee != 0] * np.sinh(rows[:, knee != 0])
    layout = build_layout(port.features)
    for code in layout.categories:
        digits = np.divmod(rng.integers(code.num_codes, size=count), CODE_BASE)
        rows[:, code.position : code.position + 2] = np.stack(digits, 1)
    for positions in layout.flagged:
        is_missing = rng.random(count) < 0.2
        rows[is_missing, positions.start : positions.stop] = 0
        rows[:, positions.stop] = is_missing
    return rows
