"""Finds the user's edge behind each message of some receptive fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.analysis.attribution.examples import Node, format_time, read_user_id
from launch.analysis.attribution.fields import EVENT_TIME, ReceptiveField
from partition.store.manifest import EXPANDER
from sampling.data.shards import ShardedGraph
from sampling.data.times import to_real_times
from unified import Adjacency

_NO_TIME = np.iinfo(np.int64).min


class UserEdges:
    """Numbers the distinct edges, each of which may carry a message at every hop, in both directions.

    An added reverse is the edge that it reverses. Parallel edges are one, unless they have different times. The store
    does not record which way round an undirected edge was listed, so that points towards a seed. An expander's edges
    are not the user's, and have no number.
    """

    def __init__(self, store: ShardedGraph, fields: Sequence[ReceptiveField]) -> None:
        self._store = store
        messages = {}
        for depth in range(1, 1 + max(len(field.blocks) for field in fields)):
            for field in fields:
                for key, edges in field.blocks[-depth].relations.items():
                    if key[1] != EXPANDER:
                        messages[edges] = self._list_messages(key, edges, field)

        rows = np.concatenate([np.empty((0, 4), np.int64), *messages.values()])
        keys = rows.copy()
        if store.manifest.undirected:
            keys[:, 1:3].sort(axis=1)
        _, first, numbers = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        self.rows = rows[first]
        """[edges, 4]: each one's relation, source, destination and ordered time."""
        by_relation = torch.from_numpy(numbers.ravel()).split([len(own) for own in messages.values()])
        self.numbers: dict[Adjacency, Tensor] = dict(zip(messages, by_relation, strict=True))
        """For each relation of each block, the number of the edge behind each message."""

    def __len__(self) -> int:
        return len(self.rows)

    def _list_messages(self, key: tuple[str, str, str], edges: Adjacency, field: ReceptiveField) -> np.ndarray:
        manifest = self._store.manifest
        index = [relation.key for relation in manifest.relations].index(key)
        src = field.nodes[key[0]][edges.sources.numpy()]
        dst = field.nodes[key[2]][edges.targets.numpy()]
        if manifest.relations[index].reverse_of:
            original = manifest.transpose_of(index)
            assert original is not None
            index = original
            src, dst = dst, src
        times = edges.data[EVENT_TIME].numpy() if EVENT_TIME in edges.data else np.full(len(src), _NO_TIME)
        return np.stack([np.full(len(src), index), src, dst, times], 1)

    def get_ends(self, number: int) -> tuple[Node, Node]:
        index, src, dst, _ = self.rows[number].tolist()
        relation = self._store.manifest.relations[index]
        return (relation.src_type, src), (relation.dst_type, dst)

    def number_ends(self) -> np.ndarray:
        """Returns [edges, 2]: the ends in a numbering that runs through all the node types."""
        offsets = self._store.type_offsets
        by_relation = [[offsets[own.src_type], offsets[own.dst_type]] for own in self._store.manifest.relations]
        return self.rows[:, 1:3] + np.array(by_relation)[self.rows[:, 0]]

    def describe(self, number: int) -> dict[str, Any]:
        """Returns an edge in the user's terms."""
        store = self._store
        relation = store.manifest.relations[self.rows[number, 0]]
        src, dst = (read_user_id(store, store.nodes(ntype), node) for ntype, node in self.get_ends(number))
        time = self.rows[number, 3:]
        stored_time = time if store.has_integer_times else to_real_times(store, time)
        return {
            "src": src,
            "dst": dst,
            "relation": relation.name,
            "src_type": relation.src_type,
            "dst_type": relation.dst_type,
            "time": None if time[0] == _NO_TIME else format_time(stored_time, store.manifest),
        }
