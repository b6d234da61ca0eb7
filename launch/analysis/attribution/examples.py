"""Reads `explain.ids` or `explain.pairs`, as `ugnn infer` reads its tables."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from launch.config.analysis import ExplainConfig
from launch.errors import ConfigError
from launch.inference.pairs import PairWriter
from launch.inference.trained import TrainedModel
from launch.models.scaling import scale_edge_features
from partition.arrays import common_type, to_numpy
from partition.config import EdgeTableConfig, NodeTableConfig, TableConfig
from partition.errors import DataError
from partition.ingest.request import read_like_store
from partition.store.manifest import Features, Manifest
from sampling.batch import Batch, Pairs
from sampling.data.ids import find_nodes
from sampling.data.shards import EMPTY, GRAPHS, ShardedGraph, Table
from sampling.data.times import to_user_times
from sampling.distributed.ranks import JobError
from sampling.examples.base import sum_graph_features

_MOST_EXAMPLES = 1000

Node = tuple[str, int]
"""A node's type, and the store's number for it."""


@dataclass
class Example:
    """One prediction to explain: that of a node, of a pair of nodes, or of a graph of a set."""

    names: dict[str, Any]
    """What the output calls it: its `id`, and any `type`, `src`, `dst`, `relation` and `time`."""
    batch: Batch
    """What the head reads besides the embeddings."""
    seeds: list[Node] = field(default_factory=list)
    graph: int | None = None
    time: np.ndarray | None = None
    """The time that the user gave, as an array of one."""


def read_examples(trained: TrainedModel, options: ExplainConfig) -> list[Example]:
    """Call it before any view of the store is built, since held-out pairs decide what that hides."""
    if options.pairs is not None:
        return _read_pairs(trained, options)
    assert options.ids is not None
    store = trained.visibility.store
    given = {"id": options.ids} if isinstance(options.ids, list) else options.ids
    with _open_table("explain.ids", given, NodeTableConfig, options.time) as config:
        request = _read_request("explain.ids", config, None, trained, options.time)
        if trained.task.level == "graph":
            return [_build_graph_example(trained, number) for number in _find_graphs(store, request["id"])]
        ntype = store.ntypes[0] if len(store.ntypes) == 1 else str(trained.task.config.node_type)
        nodes = find_nodes(store, ntype, request["id"], config.origin)

    examples = []
    for row, node in enumerate(nodes.tolist()):
        time = _get_time(request, row)
        names = {"id": read_user_id(store, store.nodes(ntype), node), "type": ntype} | _name_time(time, store.manifest)
        examples.append(Example(names, Batch(np.array([node]), {}), [(ntype, node)], time=time))
    return examples


def read_user_id(store: ShardedGraph, table: Table, row: int) -> Any:
    return store.user_ids(table, np.array([row]))[0].as_py()


def format_time(time: np.ndarray, manifest: Manifest) -> Any:
    """Returns an array's one stored time as JSON gives it: a date in ISO 8601, or the user's own number."""
    value = to_user_times(time, manifest)[0].as_py()
    return value.isoformat() if isinstance(value, datetime) else value


def _read_pairs(trained: TrainedModel, options: ExplainConfig) -> list[Example]:
    store = trained.visibility.store
    target = trained.meta.target
    is_edge_task = trained.task.level == "edge"
    features = target.features if is_edge_task else None
    given: Any = options.pairs
    if isinstance(given, list):
        given = _tabulate_pairs(given, features)
    with _open_table("explain.pairs", given, EdgeTableConfig, options.time) as config:
        request = _read_request("explain.pairs", config, features, trained, options.time)
        pairs = PairWriter(trained, request, config)

    examples = []
    for row in range(len(request)):
        type_ids, nodes = pairs.type_ids[:, row].tolist(), pairs.nodes[:, row].tolist()
        seeds = [(store.ntypes[type_id], node) for type_id, node in zip(type_ids, nodes, strict=True)]
        (src_type, _), (dst_type, _) = seeds
        src, dst = (read_user_id(store, store.nodes(ntype), node) for ntype, node in seeds)
        names = {"id": [src, dst], "src": src, "dst": dst, "src_type": src_type, "dst_type": dst_type}
        if is_edge_task:
            names["relation"] = store.schema(trained.task.tables(store.manifest)[pairs.relations[row]]).name
        time = _get_time(request, row)

        ends = Pairs(torch.from_numpy(pairs.relations[row : row + 1]), torch.tensor([[0], [1]]))
        if target.pair_width:
            src_node, dst_node = pairs.nodes[:, row : row + 1]
            ends.history = torch.from_numpy(trained.describe_pairs((src_type, dst_type), src_node, dst_node, time))
        batch = Batch(EMPTY, {}, pairs=[ends])
        if features:
            values = to_numpy(request["feat"][row : row + 1].combine_chunks())
            batch.example_features = torch.tensor(scale_edge_features(values, features, trained.table_scalers))
        examples.append(Example(names | _name_time(time, store.manifest), batch, seeds, time=time))
    return examples


def _tabulate_pairs(pairs: list[list[str]], features: Features | None) -> dict[str, list[str]]:
    if {len(pair) for pair in pairs} not in ({2}, {3}):
        raise ConfigError("explain.pairs takes a list of [src, dst], or a list of [src, dst, relation], or a table")
    if features:
        names = ", ".join(encoding.column for encoding in features.encodings)
        raise ConfigError(
            f"the run reads a pair's own columns ({names:.500}), so explain.pairs must be a table of them"
        )
    return dict(zip(("src", "dst", "relation"), map(list, zip(*pairs, strict=True)), strict=False))


@contextmanager
def _open_table(key: str, given: dict[str, list[str]] | TableConfig, section: Any, time: str | None) -> Iterator[Any]:
    """Yields the keys of a table. Columns that were listed become a file, so that one reader takes ids and times."""
    if not isinstance(given, dict):
        if time is not None:
            raise ConfigError(f"explain.time is for a list; give the table of {key} a `time` column")
        yield given
        return

    count = len(next(iter(given.values())))
    if not count:
        raise ConfigError(f"{key} is empty")
    columns = given if time is None else given | {"time": [time] * count}
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder) / "request.parquet")
        pq.write_table(pa.table(columns), file)
        try:
            yield section(path=file, **{name: name for name in columns})
        except (DataError, JobError) as error:
            raise ConfigError(str(error).replace(file, key)) from error


def _read_request(
    key: str, config: TableConfig, features: Features | None, trained: TrainedModel, time: str | None
) -> pa.Table:
    """Returns the table, which has a `time` only if the run answers as of one."""
    request = read_like_store(key, config, features, trained.visibility.store.manifest)
    if len(request) > _MOST_EXAMPLES:
        raise ConfigError(f"{key} takes at most {_MOST_EXAMPLES:,} rows, and has {len(request):,}")
    if "time" in request.column_names and trained.visibility.reads_given_times:
        return request
    if time is not None:
        raise ConfigError("explain.time is set, and this run's predictions do not depend on a time")
    return request.select([name for name in request.column_names if name != "time"])


def _get_time(request: pa.Table, row: int) -> np.ndarray | None:
    return request["time"][row : row + 1].to_numpy() if "time" in request.column_names else None


def _name_time(time: np.ndarray | None, manifest: Manifest) -> dict[str, Any]:
    return {} if time is None else {"time": format_time(time, manifest)}


def _find_graphs(store: ShardedGraph, ids: pa.ChunkedArray) -> list[int]:
    stored = pa.chunked_array([store.store.table(part, *GRAPHS)["id"] for part in store.parts])
    id_type = common_type(stored.type, ids.type)
    numbers = pc.index_in(ids.cast(id_type), stored.cast(id_type).combine_chunks()).to_pylist()
    if None in numbers:
        unknown = ids[numbers.index(None)].as_py()
        raise ConfigError(f"the run predicts graphs, and {unknown!r:.80} of explain.ids is not among the store's")
    return numbers


def _build_graph_example(trained: TrainedModel, number: int) -> Example:
    graph = trained.graph
    rows = np.array([number])
    batch = Batch(rows, {})
    if trained.meta.target.features:
        batch.example_features = torch.from_numpy(graph.column(GRAPHS, "feat").take(rows))
    if trained.meta.target.summed:
        batch.feature_sums = sum_graph_features(graph, rows)
    return Example({"id": read_user_id(graph, GRAPHS, number)}, batch, graph=number)
