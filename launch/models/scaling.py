"""Fits a run's scalers to its training rows, and applies those of edges and graphs to the store as it is read.

The scalers of nodes are part of the model. The features of edges and graphs are read in many places, so they are
scaled by a view of the store instead. Every rank must call a function that is marked as collective.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from launch.models.layouts import build_layout
from launch.tasks.data import TaskData
from partition.store.manifest import Features, Manifest, Relation
from sampling.data.column import TransformedColumn
from sampling.data.shards import GRAPHS, ShardedGraph, Table
from sampling.data.times import LATEST, ordered_times
from sampling.spans import expand_spans
from unified.scaling import Scaler

_VALUES_AT_ONCE = 1 << 22


def fit_node_scalers(scalers: Mapping[str, Scaler], data: TaskData) -> None:
    """Fits the scaler of each node type that has features. Collective."""
    for ntype, scaler in scalers.items():
        if data.graph.manifest.node_type(ntype).features:
            scaler.fit(partial(_summarize_node_inputs, data, ntype, len(scaler.shift)))


def _summarize_node_inputs(data: TaskData, ntype: str, width: int, summarize: Callable[[Tensor], Tensor]) -> Tensor:
    """Any learnable embeddings, which follow the features, count as zeros. So no scaler changes them."""

    def summarize_padded(rows: Tensor) -> Tensor:
        return summarize(nn.functional.pad(rows, (0, width - rows.shape[1])))

    return _summarize_training_rows(data, [data.graph.nodes(ntype)], summarize_padded)


def fit_table_scalers(data: TaskData, reads_edge_features: bool) -> nn.ModuleDict:
    """Returns the `auto` scalers of the edges' and graphs' features that the run reads. Collective."""
    scalers = nn.ModuleDict()
    for key, tables in _group_tables(data.graph.manifest).items():
        if set(tables) & set(data.tables) or (reads_edge_features and tables != [GRAPHS]):
            originals = [table for table in tables if not _is_reverse(data.graph, table)]
            scaler = _build_table_scaler(data.graph.schema(tables[0]).features)
            scaler.fit(partial(_summarize_training_rows, data, originals))
            scalers[key] = scaler
    return scalers


def _build_table_scaler(features: Features | None) -> Scaler:
    return Scaler("auto", features.width if features else 0, build_layout(features))


def _is_reverse(graph: ShardedGraph, table: Table) -> bool:
    schema = graph.schema(table)
    return isinstance(schema, Relation) and bool(schema.reverse_of)


def restore_table_scalers(state: Mapping[str, Tensor]) -> nn.ModuleDict:
    """Returns the scalers whose state a checkpoint holds."""
    scalers = nn.ModuleDict({name.partition(".")[0]: Scaler("auto", len(values)) for name, values in state.items()})
    for key, scaler in scalers.items():
        scaler.flag_of = state.get(f"{key}.flag_of")  # type: ignore[assignment]
    scalers.load_state_dict(state)
    return scalers


def with_scaled_features(graph: ShardedGraph, scalers: nn.ModuleDict) -> ShardedGraph:
    """Returns a view whose edges and graphs have scaled features. It follows any later change of the scalers."""
    columns = {}
    for key, tables in _group_tables(graph.manifest).items():
        if key not in scalers:
            continue
        scale = partial(_apply, scalers[key])  # Columns that share one function can be read in one call.
        for table in tables:
            columns[table, "feat"] = TransformedColumn(graph.column(table, "feat"), scale)
    return graph.with_columns(columns) if columns else graph


def scale_edge_features(rows: np.ndarray, features: Features, scalers: nn.ModuleDict) -> np.ndarray:
    """Scales the features of edges that come from a request, and not from the store."""
    scaler = find_table_scaler("edges", features, scalers)
    return rows if scaler is None else _apply(scaler, rows)


def find_table_scaler(role: str, features: Features, scalers: nn.ModuleDict) -> nn.Module | None:
    """Returns the scaler of the `edges` or the `graphs` that have these features, if the run has one."""
    key = _name_scaler(role, features)
    return scalers[key] if key in scalers else None  # noqa: SIM401  (A ModuleDict has no `get`.)


def _apply(scaler: nn.Module, rows: np.ndarray) -> np.ndarray:
    return scaler(torch.tensor(rows, dtype=torch.float32)).numpy()


def _group_tables(manifest: Manifest) -> dict[str, list[Table]]:
    """Relations with the same feature columns share a scaler, as they may share the weights that read them."""
    tables: list[Table] = [("edges", index) for index in range(len(manifest.relations))]
    if manifest.graphs:
        tables.append(GRAPHS)
    groups: dict[str, list[Table]] = {}
    for table in tables:
        if features := manifest.table(*table).features:
            groups.setdefault(_name_scaler(table[0], features), []).append(table)
    return groups


def _name_scaler(role: str, features: Features) -> str:
    columns = json.dumps([(encoding.column, encoding.width) for encoding in features.encodings])
    return f"{role}-{hashlib.sha256(columns.encode()).hexdigest()[:16]}"


def _summarize_training_rows(data: TaskData, tables: list[Table], summarize: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `summarize` to the training rows in chunks, and returns all ranks' summaries, stacked. Collective."""
    graph = data.graph
    width = graph.column(tables[0], "feat").shape[0]
    last_time = _find_last_training_time(data)
    summaries = [summarize(torch.empty(0, width)).numpy()]
    for table in tables:
        for rows in _list_training_rows(data, table, max(1, _VALUES_AT_ONCE // width)):
            if data.timed and "time" in graph.schema(table).columns:
                rows = rows[ordered_times(graph, graph.column(table, "time").take(rows)) <= last_time]
            summaries.append(summarize(torch.from_numpy(graph.column(table, "feat").take(rows))).numpy())
    return torch.from_numpy(np.concatenate(graph.ranks.main.gather(np.stack(summaries))))


def _find_last_training_time(data: TaskData) -> int:
    """Whatever is later must not shape the model, not even through a mean. Collective."""
    if not data.timed:
        return LATEST
    examples, ranks = data.examples["train"], data.graph.ranks
    local_ids = ranks.local_slice(examples.index.local_ids)
    chunks = np.array_split(local_ids, 1 + len(local_ids) // _VALUES_AT_ONCE)
    times = (ordered_times(data.graph, examples.read("time", chunk)) for chunk in chunks)
    return ranks.main.max(max(int(chunk.max(initial=-LATEST)) for chunk in times))


def _list_training_rows(data: TaskData, table: Table, size: int) -> Iterator[np.ndarray]:
    """Yields this rank's share in chunks: the training examples, or the nodes of the training graphs, or all rows."""
    graph, ranks = data.graph, data.graph.ranks
    index = data.examples["train"].index
    if table in index.tables:
        rows = index.select_table(ranks.local_slice(index.local_ids), table)
    elif index.tables == [GRAPHS] and table[0] == "nodes":
        rows = expand_spans(graph.graph_node_spans(graph.schema(table).name, ranks.local_slice(index.local_ids)))
    else:
        bounds = graph.schema(table).bounds
        runs = [range(bounds[part], bounds[part + 1]) for part in graph.parts]
        chunks = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        yield from (np.arange(chunk.start, chunk.stop) for chunk in chunks[ranks.local_rank :: ranks.local_size])
        return
    yield from (rows[start : start + size] for start in range(0, len(rows), size))
