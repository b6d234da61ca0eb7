"""The rows that belong to a split, from which global batches are planned before any rank comes into it."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch

from sampling.data.column import Column, TransformedColumn, concatenate_columns
from sampling.data.scratch import HostFile
from sampling.data.shards import ShardedGraph, Table
from sampling.distributed.ranks import Ranks
from sampling.kernels import permutation_slice
from sampling.spans import find_segment, isin_sorted, offsets_of, slice_between

_ROWS_AT_ONCE = 1 << 18


class SplitIndex:
    """A subset of the rows of some tables, such as the training nodes, or the test edges of two relations.

    An example's *number* is its row plus its table's offset. Its *position* is its index in the sorted subset, over
    all hosts. A host lists its own examples on disk, and only counts those of the others. Building it is collective.
    """

    def __init__(
        self, graph: ShardedGraph, tables: list[Table], is_member: Callable[[Table, np.ndarray], np.ndarray]
    ) -> None:
        """`is_member` takes a table and some consecutive local rows, and returns a mask of those in the subset."""
        ranks = graph.ranks
        self.tables = tables
        self.table_offsets = offsets_of(np.array([graph.schema(table).count for table in tables]))
        """The number of each table's first row."""
        file = HostFile(ranks)
        with ranks.fail_together():
            if ranks.local_rank == 0:
                num_written = 0
                for offset, table in zip(self.table_offsets, tables, strict=False):
                    for rows in _iterate_local_rows(graph, table):
                        numbers = offset + rows[is_member(table, rows)]
                        file.write(num_written, numbers)
                        num_written += numbers.nbytes
        self.local_ids = file.finish(np.int64)
        """The sorted numbers of this host's examples."""

        # A shard is one part of one table, and so lies on one host.
        shard_starts = [
            offset + np.array(graph.schema(table).bounds[:-1])
            for offset, table in zip(self.table_offsets, tables, strict=False)
        ]
        shard_bounds = np.concatenate([*shard_starts, self.table_offsets[-1:]])
        self._local_shard_offsets = np.searchsorted(self.local_ids, shard_bounds)
        counts = np.diff(self._local_shard_offsets)
        if ranks.local_rank != 0:  # Each host counts once.
            counts[:] = 0
        self._shard_positions = offsets_of(ranks.main.sum(torch.from_numpy(counts)).numpy())
        self.table_positions = self._shard_positions[:: graph.manifest.parts]
        """The position of each table's first example."""

    def __len__(self) -> int:
        return int(self._shard_positions[-1])

    def take_local(self, positions: np.ndarray) -> np.ndarray:
        """Returns the numbers of the examples at these positions, leaving out those of other hosts."""
        shards = find_segment(self._shard_positions, positions)
        indices = positions - self._shard_positions[shards] + self._local_shard_offsets[shards]
        is_local = indices < self._local_shard_offsets[shards + 1]
        return self.local_ids[indices[is_local]]

    def take_shuffled(self, first: int, last: int, key: int) -> np.ndarray:
        """Shuffles the whole subset by `key`, and returns this host's examples among entries `first` to `last`."""
        # Sorted, so that a rank gets nodes that lie close together, and share neighbours.
        return self.take_local(np.sort(permutation_slice(first, last, len(self), key)))

    def intersect(self, numbers: np.ndarray) -> np.ndarray:
        """Returns those of the numbers that are examples of this host."""
        return numbers[isin_sorted(numbers, self.local_ids)]

    def iterate_chunks(self, ranks: Ranks, size: int) -> Iterator[tuple[Table, np.ndarray]]:
        """Yields this rank's share of the examples, as some rows of one table at a time."""
        numbers = ranks.local_slice(self.local_ids)
        cuts = np.searchsorted(numbers, self.table_offsets).tolist()
        for table, offset, (first, last) in zip(self.tables, self.table_offsets, pairwise(cuts), strict=False):
            for start in range(first, last, size):
                yield table, numbers[start : min(start + size, last)] - offset

    def select_table(self, numbers: np.ndarray, table: Table) -> np.ndarray:
        """Returns the rows of those of some sorted numbers that are of one table."""
        position = self.tables.index(table)
        first, last = self.table_offsets[position : position + 2]
        return slice_between(numbers, first, last) - first

    def by_table(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Turns sorted numbers into the rows of each table."""
        pieces = np.split(numbers, np.searchsorted(numbers, self.table_offsets[1:-1]))
        return [piece - offset for piece, offset in zip(pieces, self.table_offsets, strict=False)]


class JoinedColumn:
    """One column of some tables, whose rows are numbered through, as the examples of a `SplitIndex` are."""

    def __init__(self, graph: ShardedGraph, tables: list[Table], name: str) -> None:
        self._columns = columns = [graph.column(table, name) for table in tables]
        self._offsets = offsets_of(np.array([column.bounds[-1] for column in columns]))
        self._element = np.result_type(*{column.element for column in columns})
        self._joined = columns[0] if len(columns) == 1 else None
        self._transform: Callable[[np.ndarray], np.ndarray] | None = None
        kinds = {(type(each), each.shape, each.element, getattr(each, "transform", None)) for each in columns}
        if self._joined is None and len(kinds) == 1 and type(columns[0]) in (Column, TransformedColumn):
            self._joined = concatenate_columns(columns)
            self._transform = getattr(columns[0], "transform", None)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """Returns a copy of some local rows. Only columns that differ in kind take a call each."""
        if self._joined is not None:
            rows = self._joined.take(numbers)
            return rows if self._transform is None else self._transform(rows).astype(self._element, copy=False)
        rows = np.empty((len(numbers), *self._columns[0].shape), self._element)
        for table, places in group_positions(find_segment(self._offsets, numbers)):
            rows[places] = self._columns[table].take(numbers[places] - self._offsets[table])
        return rows


def group_positions(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct key, and the rising positions that have it."""
    order = keys.argsort(kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


def _iterate_local_rows(graph: ShardedGraph, table: Table) -> Iterator[np.ndarray]:
    """The rows of adjacent parts come together, so that a small table takes one turn."""
    bounds = graph.schema(table).bounds
    runs: list[range] = []
    for part in graph.parts:
        first = runs.pop().start if runs and runs[-1].stop == bounds[part] else bounds[part]
        runs.append(range(first, bounds[part + 1]))
    for run in runs:
        for first in run[::_ROWS_AT_ONCE]:
            yield np.arange(first, min(first + _ROWS_AT_ONCE, run.stop))
