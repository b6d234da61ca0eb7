"""The user's list of nodes, or table of pairs, in the store's numbers."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.arrays import common_type
from partition.config import TableConfig
from partition.ingest.request import read_like_store
from partition.store.manifest import Features, Manifest
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.ranks import JobError, Ranks
from sampling.spans import find_segment, offsets_of


def read_request(
    key: str, config: TableConfig, features: Features | None, manifest: Manifest, ranks: Ranks
) -> tuple[pa.Table, str]:
    """Returns the table that `read_like_store` gives, and a digest of it. Only rank 0 need see the file. Collective."""
    sink = pa.BufferOutputStream()
    with ranks.fail_together():
        if ranks.rank == 0:
            table = read_like_store(key, config, features, manifest)
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
    content = ranks.main.broadcast(sink.getvalue().to_pybytes())
    return pa.ipc.open_stream(content).read_all(), hashlib.sha256(content).hexdigest()[:32]


def numbers_of(graph: ShardedGraph, kind: str, ids: pa.ChunkedArray, source: str) -> np.ndarray:
    """Each id's node. Any that the store lacks is an error. Collective."""
    about, parts = graph.manifest.node_type(kind), graph.ranks.local_slice(np.array(graph.parts, np.int64)).tolist()
    own = [graph.store.table(part, *graph.nodes(kind))["id"] for part in parts]
    given, found = ids.combine_chunks().dictionary_encode(), np.empty((0, 2), np.int64)
    if own:
        common = common_type(own[0].type, given.dictionary.type)
        places = pc.index_in(pa.chunked_array(own).cast(common), given.dictionary.cast(common)).fill_null(-1).to_numpy()
        rows, starts = np.flatnonzero(places >= 0), offsets_of(np.array(list(map(len, own))))
        nodes = rows + (np.take(about.bounds, parts) - starts[:-1])[find_segment(starts, rows)]
        found = np.stack([places[rows], nodes], 1)
    numbers = np.full(len(given.dictionary), -1)
    for places, nodes in (rows.T for rows in graph.ranks.main.gather(found)):
        numbers[places] = nodes
    if len(unknown := np.flatnonzero(numbers < 0)):
        first = ", ".join(f"{name!r:.80}" for name in given.dictionary.take(unknown[:5]).to_pylist())
        raise JobError(f"{source} has {len(unknown):,} ids that are not among the store's {kind!r} nodes: {first}")
    return numbers[given.indices.to_numpy()] if len(given) else EMPTY
