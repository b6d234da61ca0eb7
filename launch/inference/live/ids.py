"""Finds the store's numbers for a few of the user's ids, with no pass over them all."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.hashing import hash_ids
from partition.ingest.arrow import to_mask
from sampling.data.shards import ShardedGraph
from sampling.spans import expand_ranges


class IdIndex:
    """The ids of one node type, all of which must be on this host. It holds 12 bytes for each."""

    def __init__(self, graph: ShardedGraph, ntype: str) -> None:
        self._graph = graph
        self._table = graph.nodes(ntype)
        hashes = np.concatenate([hash_ids(graph.store.table(part, *self._table)["id"], 0) for part in graph.parts])
        self._nodes = hashes.argsort().astype(np.int32)
        self._sorted_hashes = hashes[self._nodes]

    def find_nodes(self, ids: Sequence[str] | pa.Array) -> np.ndarray:
        """Returns the number of the node whose id has each of these texts, or -1 where there is none."""
        texts = ids.cast(pa.large_string()) if isinstance(ids, pa.Array) else pa.array(ids, pa.large_string())
        hashes = hash_ids(texts, 0)
        starts = self._sorted_hashes.searchsorted(hashes)
        counts = self._sorted_hashes.searchsorted(hashes, "right") - starts
        candidates = self._nodes[expand_ranges(starts, counts)]
        nodes = np.full(len(texts), -1)
        if len(candidates):
            asked = np.arange(len(texts)).repeat(counts)
            distinct, places = np.unique(candidates, return_inverse=True)
            stored = self._graph.user_ids(self._table, distinct).cast(pa.large_string()).take(places)
            matches = to_mask(pc.equal(stored, texts.take(asked)))
            nodes[asked[matches]] = candidates[matches]
        return nodes
