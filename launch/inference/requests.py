"""The user's list of nodes, or table of pairs, in the store's numbers."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from launch.errors import ConfigError
from partition.arrays import common_type, to_arrow
from partition.budget import Budget
from partition.config import DataConfig, EdgeTableConfig, TableConfig
from partition.ingest.encoders import Relations
from partition.ingest.rows import RowReader
from partition.ingest.sources import Source
from partition.manifest import Features, Schema
from partition.workspace import Workspace
from sampling.column import part_of
from sampling.ranks import JobError, Ranks
from sampling.runs import offsets_of
from sampling.shards import NONE, ShardedGraph

MOST_ROWS = 100_000_000


def read_request(key: str, config: TableConfig, features: Features | None, ranks: Ranks) -> tuple[pa.Table, str]:
    """Its ids, and any relations and features, with a digest of them. Only rank 0 need see the file. Collective."""
    sink = pa.BufferOutputStream()
    with ranks.together():
        if ranks.rank == 0:
            table = _read(key, config, features)
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
    content = ranks.main.broadcast(sink.getvalue().to_pybytes())
    return pa.ipc.open_stream(content).read_all(), hashlib.sha256(content).hexdigest()[:32]


def _read(key: str, config: TableConfig, features: Features | None) -> pa.Table:
    unread: dict[str, Any] = {"label": [""], "split": "", "time": "", **({} if features else {"features": []})}
    unread |= {"weight": ""} if isinstance(config, EdgeTableConfig) else {"graph": "", "pos": ""}
    source = Source.open(key, config.model_copy(update=unread))
    if not 0 < (count := sum(table.rows for table in source.tables)) <= MOST_ROWS:
        raise ConfigError(f"{key} takes 1 to {MOST_ROWS:,} rows, and {config.path} has {count:,}")
    work = Workspace(Path(tempfile.gettempdir()), Budget(2**62))
    reader = RowReader(work, source, DataConfig(), Schema(features=features))
    batches = [rows.columns for rows in reader.read()]
    reader.like = None  # Its own message would speak of data.like.
    if features and (difference := features.difference(reader.describe([]).features or Features(encodings=[]))):
        raise ConfigError(f"{key} must have the features that the run's edges had, but {difference}")
    columns = {}
    for name in batches[0].keys() & {"id", "src", "dst"}:
        given = [batch[name] for batch in batches]
        columns[name] = pa.concat_arrays([ids.cast(common_type(*(own.type for own in given))) for ids in given])
    if features:
        columns["feat"] = to_arrow(np.concatenate([batch["feat"] for batch in batches]))
    if isinstance(names := reader.encoders.get("relation"), Relations):
        codes = np.concatenate([batch["relation"] for batch in batches])
        columns["relation"] = pa.DictionaryArray.from_arrays(codes, list(map(str, names.vocabulary.words)))
    return pa.table(dict(sorted(columns.items())))


def numbers_of(graph: ShardedGraph, kind: str, ids: pa.ChunkedArray, source: str) -> np.ndarray:
    """Each id's node. Any that the store lacks is an error. Collective."""
    about, parts = graph.manifest.node_type(kind), graph.ranks.share(np.array(graph.parts, np.int64)).tolist()
    own = [graph.store.table(part, *graph.nodes(kind))["id"] for part in parts]
    given, found = ids.combine_chunks().dictionary_encode(), np.empty((0, 2), np.int64)
    if own:
        common = common_type(own[0].type, given.dictionary.type)
        places = pc.index_in(pa.chunked_array(own).cast(common), given.dictionary.cast(common)).fill_null(-1).to_numpy()
        rows, starts = np.flatnonzero(places >= 0), offsets_of(np.array(list(map(len, own))))
        nodes = rows + (np.take(about.bounds, parts) - starts[:-1])[part_of(starts, rows)]
        found = np.stack([places[rows], nodes], 1)
    numbers = np.full(len(given.dictionary), -1)
    for places, nodes in (rows.T for rows in graph.ranks.main.gather(found)):
        numbers[places] = nodes
    if len(unknown := np.flatnonzero(numbers < 0)):
        first = ", ".join(f"{name!r:.80}" for name in given.dictionary.take(unknown[:5]).to_pylist())
        raise JobError(f"{source} has {len(unknown):,} ids that are not among the store's {kind!r} nodes: {first}")
    return numbers[given.indices.to_numpy()] if len(given) else NONE
