"""Record batches that do not fit in memory: joining them into one, and bringing their rows into a known order.

A column holds numbers, vectors, text or sparse rows, and no nulls.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from partition.arrays import to_arrow, to_numpy
from partition.external.sparse import SparseSpill
from partition.external.spill import Ids, Spill
from partition.external.workspace import Workspace
from partition.sparse import SparseRows

_Job = TypeVar("_Job")
_POSITION = "position of the row"  # No column of a store has this name.


class BatchSpill:
    """A record batch in scratch files, which grows by rows. Its bytes do not depend on how they were appended."""

    def __init__(self, work: Workspace, empty: pa.RecordBatch) -> None:
        """`empty` has the columns, and no rows."""
        self._columns = {name: _create_spill(work, empty[name]) for name in empty.schema.names}

    def append(self, batch: pa.RecordBatch) -> None:
        for name, spill in self._columns.items() if len(batch) else ():
            if isinstance(spill, Spill):
                spill.append(to_numpy(batch[name]))
            elif isinstance(spill, Ids):
                spill.append(batch[name])
            else:
                spill.append(SparseRows.from_arrow(batch[name]))

    def mapped(self) -> pa.RecordBatch:
        return pa.record_batch({name: map_column(spill) for name, spill in self._columns.items()})

    def remove(self) -> None:
        for spill in self._columns.values():
            spill.remove()


def map_column(spill: Spill | Ids | SparseSpill) -> pa.Array:
    """Maps any column of scratch files as an Arrow array."""
    if isinstance(spill, Spill):
        return to_arrow(spill.mapped())
    return spill.mapped() if isinstance(spill, Ids) else spill.mapped().to_arrow()


def _create_spill(work: Workspace, empty: pa.Array) -> Spill | Ids | SparseSpill:
    if pa.types.is_large_string(empty.type):
        return work.ids(text=True)
    if pa.types.is_large_list(empty.type):
        rows = SparseRows.from_arrow(empty)
        return SparseSpill.create(work, rows.indices.dtype.str, rows.values.dtype.str)
    values = to_numpy(empty)
    return work.spill(values.dtype.str).model_copy(update={"shape": values.shape[1:]})


def _measure_rows(batch: pa.RecordBatch) -> np.ndarray:
    """Returns about how many bytes each row takes."""
    sizes = np.zeros(len(batch), np.int64)
    for column in batch.columns:
        if pa.types.is_large_string(column.type) or pa.types.is_large_list(column.type):
            offsets = np.frombuffer(column.buffers()[1], np.int64, len(batch) + 1, 8 * column.offset)
            sizes += 8 + np.diff(offsets) * (1 if pa.types.is_large_string(column.type) else 8)
        else:
            sizes += column.nbytes // len(batch)
    return sizes


class RowShuffle:
    """Sends rows to the ranks of their parts, and gives each part's back in the order of their positions.

    Each chunk is sorted before it is sent. So a part's file holds sorted runs, and is read without a seek for each row.
    """

    def __init__(self, work: Workspace, empty: pa.RecordBatch, bounds: np.ndarray, ranks: np.ndarray) -> None:
        """Part p has the positions from `bounds[p]` up to `bounds[p + 1]`, and goes to `ranks[p]`, or nowhere if -1."""
        self._work = work
        self._schema = empty.schema.append(pa.field(_POSITION, pa.int64()))
        self._bounds = bounds
        self._ranks = ranks
        self.parts: list[int] = np.flatnonzero(ranks == work.team.rank).tolist()
        """Those of this rank."""
        self._files = {part: work.spill() for part in self.parts}
        self._run_starts = {part: [0] for part in self.parts}

    def send(
        self, description: str, jobs: Sequence[_Job], read: Callable[[_Job], tuple[np.ndarray, pa.RecordBatch]]
    ) -> None:
        """Sends the rows that `read(job)` gives, with their positions. It runs on several threads. Collective."""
        team = self._work.team

        def sort_chunk(job: _Job) -> list[tuple[int, pa.RecordBatch]]:
            positions, batch = read(job)
            order = positions.argsort()
            batch = batch.append_column(_POSITION, pa.array(positions)).take(order)
            cuts = np.searchsorted(positions[order], self._bounds)
            parts = np.flatnonzero((np.diff(cuts) > 0) & (self._ranks >= 0)).tolist()
            return [(part, batch[cuts[part] : cuts[part + 1]]) for part in parts]

        with self._work.watch(description) as report_progress:
            for done, runs in enumerate(team.in_step(self._work.map(sort_chunk, jobs)), 1):
                outgoing = []
                for part, run in runs or []:
                    if self._ranks[part] == team.rank:
                        self._store(part, _serialize(run))
                    else:
                        outgoing.append((part, run))
                if team.size > 1:
                    self._exchange(sorted(outgoing, key=lambda entry: self._ranks[entry[0]]))
                report_progress(min(done / max(len(jobs), 1), 1))

    def _exchange(self, outgoing: list[tuple[int, pa.RecordBatch]]) -> None:
        """Sends runs, which are in the order of their parts' ranks, and stores those that come."""
        team = self._work.team
        parts = np.array([part for part, _ in outgoing], np.int64)

        def sum_by_rank(counts: Sequence[int] | np.ndarray) -> np.ndarray:
            return np.bincount(self._ranks[parts], np.array(counts, float), team.size).astype(np.int64)

        sending = sum_by_rank([run.nbytes for _, run in outgoing])
        num_rounds = team.count_rounds(sending, 2 * self._work.budget.chunk_bytes)
        for turn in range(num_rounds):
            pieces = [run[len(run) * turn // num_rounds : len(run) * (turn + 1) // num_rounds] for _, run in outgoing]
            messages = [_serialize(piece) for piece in pieces]
            sizes = np.array([len(message) for message in messages], np.int64)
            headers, _ = team.exchange(np.stack([parts, sizes], 1), sum_by_rank(np.ones(len(parts))))
            content, _ = team.exchange(np.concatenate([np.empty(0, np.uint8), *messages]), sum_by_rank(sizes))
            for part, size in headers.tolist():
                self._store(part, content[:size])
                content = content[size:]

    def _store(self, part: int, message: np.ndarray) -> None:
        self._run_starts[part].append(len(self._files[part].append(message)))

    def receive(self, part: int) -> Iterator[pa.RecordBatch]:
        """Yields the rows of one of this rank's parts, in order and a chunk at a time, and removes its file."""
        content = pa.py_buffer(self._files[part].mapped())
        runs = [
            pa.ipc.read_record_batch(content[start:end], self._schema)
            for start, end in pairwise(self._run_starts[part])
        ]
        runs = [run for run in runs if len(run)]
        positions = [to_numpy(run[_POSITION]) for run in runs]
        first, last = self._bounds[part : part + 2]
        bytes_before = np.zeros(last - first + 1, np.int64)
        for run, run_positions in zip(runs, positions, strict=True):
            bytes_before[run_positions - first + 1] = _measure_rows(run)
        np.cumsum(bytes_before, out=bytes_before)
        cuts = np.searchsorted(bytes_before, np.arange(0, bytes_before[-1], self._work.budget.chunk_bytes), "right")

        def merge_runs(span: tuple[int, int]) -> pa.RecordBatch:
            extents = [np.searchsorted(run_positions, span) for run_positions in positions]
            batch = pa.concat_batches([run[low:high] for run, (low, high) in zip(runs, extents, strict=True)])
            return batch.drop_columns([_POSITION]).take(to_numpy(batch[_POSITION]).argsort(kind="stable"))

        yield from self._work.map(merge_runs, pairwise([*np.unique(first + cuts - 1).tolist(), last]))
        self._files.pop(part).remove()


def _serialize(batch: pa.RecordBatch) -> np.ndarray:
    return np.frombuffer(batch.serialize(), np.uint8)
