"""Gives a graph the labels of `task.labels`. Only rank 0 need see the table, and no rank holds all of it."""

import hashlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from launch.errors import ConfigError
from launch.tasks.base import TASKS
from launch.tasks.config import TaskConfig
from partition.arrays import to_numpy
from partition.store.manifest import Schema
from sampling.data.ids import find_nodes
from sampling.data.label_table import LabelledManifest, LabelTableBuilder
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks

_CHUNK_COPIES = 16  # that a rank may hold while it finds a chunk's nodes and sorts it


def with_label_table(graph: ShardedGraph, config: TaskConfig, memory: int) -> ShardedGraph:
    """Returns the view of the store that has the task's own labels, or the graph itself if there are none. Collective.

    `memory` is the bytes that a host may use.
    """
    table = getattr(config, "labels", None)
    if table is None or isinstance(graph.manifest, LabelledManifest):
        return graph
    if config.name and "labels" not in TASKS[config.name].Config.model_fields:
        return graph  # `resolve_task` refuses the key.
    from partition.ingest.label_table import KEY, LabelTableReader  # Most runs need no reader of tables.

    ranks = graph.ranks
    reader = None
    with ranks.fail_together():
        ntype = _choose_node_type(getattr(config, "node_type", None), graph.ntypes)
        if ranks.rank == 0:
            reader = LabelTableReader(table, graph.manifest)
    builder = LabelTableBuilder(graph, ntype, memory)
    hashes: dict[str, Any] = {}
    chunks = reader.read(memory // (_CHUNK_COPIES * ranks.local_size)) if reader else iter([])
    for chunk in _broadcast_chunks(chunks, ranks):
        nodes = find_nodes(graph, ntype, chunk["id"], KEY)
        columns = {name: to_numpy(chunk[name].combine_chunks()) for name in chunk.column_names if name != "id"}
        builder.add(nodes, columns)
        for name, values in {"node": nodes, **columns}.items():  # Column by column, so that chunking changes nothing.
            hashes.setdefault(name, hashlib.sha256()).update(values.tobytes())
    schema = Schema.model_validate(ranks.main.gather_json(reader and reader.describe().model_dump())[0])
    digest = hashlib.sha256(b"".join(column.digest() for column in hashes.values()) + repr(schema.classes).encode())
    return builder.finish(schema, digest.hexdigest()[:32])


def _choose_node_type(given: str | None, ntypes: list[str]) -> str:
    if given is None and len(ntypes) == 1:
        return ntypes[0]
    if given is None or given not in ntypes:
        raise ConfigError(f"set task.node_type to the type whose ids task.labels has: one of {', '.join(ntypes)}")
    return given


def _broadcast_chunks(chunks: Iterator[pa.Table], ranks: Ranks) -> Iterator[pa.Table]:
    """Yields rank 0's chunks on every rank."""
    while True:
        sink = pa.BufferOutputStream()
        with ranks.fail_together():
            if (chunk := next(chunks, None)) is not None:
                with pa.ipc.new_stream(sink, chunk.schema) as writer:
                    writer.write_table(chunk)
        content = ranks.main.broadcast(sink.getvalue().to_pybytes())
        if not content:
            return
        yield pa.ipc.open_stream(content).read_all()
