"""Sets of examples, from which global batches are planned before any rank comes into it."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from sampling.data.scratch import HostFile
from sampling.data.shards import ShardedGraph, Table
from sampling.kernels import permutation_slice
from sampling.spans import find_segment, isin_sorted, offsets_of

_ROWS_AT_ONCE = 1 << 21


class SplitIndex:
    """Some rows of some tables, which are numbered through. A host lists its own on disk, and counts the others'."""

    def __init__(
        self, graph: ShardedGraph, tables: list[Table], member: Callable[[Table, np.ndarray], np.ndarray]
    ) -> None:
        """`member` gives the mask over a run of a part's rows. Collective."""
        self.tables, ranks = tables, graph.ranks
        self.firsts = offsets_of(np.array([graph.schema(table).count for table in tables]))
        """The number of each table's first row."""
        cells = [first + np.array(graph.schema(t).bounds[:-1]) for first, t in zip(self.firsts, tables, strict=False)]
        file, written = HostFile(ranks), 0
        with ranks.fail_together():
            for first, table in zip(self.firsts, tables if ranks.local_rank == 0 else [], strict=False):
                for rows in _runs(graph, table):
                    file.write(written, found := first + rows[member(table, rows)])
                    written += found.nbytes
        self.local_ids = file.finish(np.int64)
        self._own_starts = np.searchsorted(self.local_ids, np.concatenate([*cells, self.firsts[-1:]]))
        counts = np.diff(self._own_starts) * (ranks.local_rank == 0)
        self._starts = offsets_of(ranks.main.sum(torch.from_numpy(counts)).numpy())
        self.starts = self._starts[:: graph.manifest.parts]
        """The position of each table's first member."""

    def __len__(self) -> int:
        return int(self._starts[-1])

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these positions in the whole set are on this host, and the numbers of those."""
        cells = find_segment(self._starts, positions)
        places = positions - self._starts[cells] + self._own_starts[cells]
        here = places < self._own_starts[cells + 1]
        return here, self.local_ids[places[here]]

    def shuffled(self, first: int, last: int, key: int) -> np.ndarray:
        """This host's members among positions `first` to `last` of the whole set, shuffled by `key`."""
        # Sorted, so that a rank gets nodes that lie close together, and share neighbours.
        return self.at(np.sort(permutation_slice(first, last, len(self), key)))[1]

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """Those of the rows that are members on this host."""
        return numbers[isin_sorted(numbers, self.local_ids)]

    def by_table(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Rising numbers as rows of each table."""
        runs = np.split(numbers, np.searchsorted(numbers, self.firsts[1:-1]))
        return [run - first for run, first in zip(runs, self.firsts, strict=False)]


def _runs(graph: ShardedGraph, table: Table) -> Iterator[np.ndarray]:
    bounds = graph.schema(table).bounds
    for part in graph.parts:
        for first in range(bounds[part], bounds[part + 1], _ROWS_AT_ONCE):
            yield np.arange(first, min(first + _ROWS_AT_ONCE, bounds[part + 1]))
