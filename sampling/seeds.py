"""Plans global batches as a pure function of (seed, step), before any rank comes into it."""

from collections.abc import Callable

import numpy as np
import torch

from sampling.kernels import shuffled
from sampling.shards import ShardedGraph, offsets_of


class NodeSet:
    """Some nodes of one type. A host knows its own, and of the others only how many each part has."""

    def __init__(self, graph: ShardedGraph, node_type: str, member: Callable[[int], np.ndarray]) -> None:
        """`member` gives the mask over a part's nodes. Collective."""
        self.node_type, self._ranks = node_type, graph.ranks
        bounds = graph.manifest.node_type(node_type).bounds
        found = [bounds[part] + np.flatnonzero(member(part)) for part in graph.parts]
        self.on_host = np.concatenate([np.empty(0, np.int64), *found])
        self._own_starts = np.searchsorted(self.on_host, bounds)
        counts = np.diff(self._own_starts) * (graph.ranks.local_rank == 0)
        self._starts = offsets_of(graph.ranks.main.sum(torch.from_numpy(counts)).numpy())

    def __len__(self) -> int:
        return int(self._starts[-1])

    def share(self, first: int, last: int, key: int) -> np.ndarray:
        """This rank's nodes among positions `first` to `last` of the whole set, shuffled by `key`."""
        # Sorted, so that a rank gets nodes that lie close together, and share neighbours.
        members = np.sort(shuffled(first, last, len(self), key))
        parts = np.searchsorted(self._starts, members, side="right") - 1
        places = members - self._starts[parts] + self._own_starts[parts]
        return self._ranks.share(self.on_host[places[places < self._own_starts[parts + 1]]])
