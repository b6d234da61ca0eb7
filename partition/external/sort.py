"""Sorts records that do not fit in memory, on any number of ranks.

A rank sorts a chunk at a time, and sends each record to the rank that its key belongs to. There the sorted runs go to
disk, and come back a range of keys at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Generic, TypeVar

import numpy as np

from partition.external.routing import KeyRange, KeyShares, Records, route_run
from partition.external.workspace import Workspace

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_SAMPLES_PER_CUT = 8
_ROUND_BYTES = 1 << 23  # The allocator reuses buffers this small, where larger ones would each be new pages.
_MOST_SEPARATE_PIECES = 4  # Those of more ranks are sorted into one run, or a merge would have too many to read.


@dataclass
class ExternalSort(Generic[_Job, _Result]):
    """One sort. `make_records` and `finish` run on several threads."""

    work: Workspace
    description: str
    row_bytes: int
    shares: KeyShares
    make_records: Callable[[_Job], Records]
    finish: Callable[[np.ndarray, np.ndarray], _Result]
    """Is given the keys and the rows of a sorted chunk."""

    def run(self, jobs: Sequence[_Job]) -> Iterator[tuple[int, _Result]]:
        """Sorts the records of every rank's jobs, and yields each chunk's segment and what `finish` made of it.

        The chunks come in order of key, and at least one for each segment. Keys that differ only in their lowest bit
        stay in one chunk. Asking for the first is a collective, and asking for the others is not.
        """
        team = self.work.team
        num_jobs = team.sum(len(jobs))
        if num_jobs <= 1:
            yield from self._finish_in_memory(list(self._make_runs(jobs, lambda share: None)))
            return
        chunk_rows = max(self.work.budget.chunk_bytes // (8 + self.row_bytes), 1)
        num_runs = num_jobs  # about how many hold any one key
        if team.size > _MOST_SEPARATE_PIECES:
            num_runs = 2 * -(-num_jobs // max(team.sum(bool(self.shares.segments)), 1))
        sample_step = max(chunk_rows // (_SAMPLES_PER_CUT * num_runs), 1)
        stored = {number: _Runs(self.work, chunk_rows, sample_step) for number in self.shares.segments}
        with self.work.watch(self.description) as report_progress:
            self._store(self._make_runs(jobs, report_progress), stored)
            yield from self._merge(stored, report_progress)

    def _store(self, runs: Iterable[Records], stored: dict[int, "_Runs"]) -> None:
        for run in runs:
            for number, records in self._split_by_segment(*run):
                stored[number].append(*records)

    def _make_empty_records(self) -> Records:
        return np.empty(0, np.int64), np.empty((0, self.row_bytes), np.uint8)

    def _make_runs(self, jobs: Sequence[_Job], report_progress: Callable[[float], None]) -> Iterator[Records]:
        """Yields sorted runs, which together have all of this rank's keys."""
        work = self.work

        def sort_jobs() -> Iterator[Records]:
            for done, run in enumerate(work.map(lambda job: _sort_in_memory(*self.make_records(job)), jobs), 1):
                yield run
                report_progress(done / len(jobs) / 2)

        if work.team.size == 1:
            return sort_jobs()
        round_bytes = min(work.budget.chunk_bytes, _ROUND_BYTES)
        rounds = (
            pieces
            for run in work.team.in_step(sort_jobs())
            for pieces in route_run(work.team, self.shares, run or self._make_empty_records(), round_bytes)
        )
        return chain.from_iterable(rounds) if work.team.size <= _MOST_SEPARATE_PIECES else work.map(_join_runs, rounds)

    def _split_by_segment(self, keys: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, Records]]:
        for number, key_range in self.shares.segments.items():
            first, last = np.searchsorted(keys, key_range)
            yield number, (keys[first:last], rows[first:last])

    def _finish_in_memory(self, runs: list[Records]) -> Iterator[tuple[int, _Result]]:
        run = runs[0] if len(runs) == 1 else _join_runs([self._make_empty_records(), *runs])
        for number, records in self._split_by_segment(*run):
            yield number, self.finish(*records)

    def _merge(
        self, stored: dict[int, "_Runs"], report_progress: Callable[[float], None]
    ) -> Iterator[tuple[int, _Result]]:
        segments = self.shares.segments
        chunks = [(number, keys) for number, runs in stored.items() for keys in runs.cut(segments[number])]

        def merge_chunk(chunk: tuple[int, KeyRange]) -> _Result:
            number, key_range = chunk
            return self.finish(*_sort_in_memory(*stored[number].read(key_range, self.row_bytes)))

        for done, result in enumerate(self.work.map(merge_chunk, chunks)):
            number, (_, end) = chunks[done]
            if end == segments[number][1]:
                stored.pop(number).remove()
            yield number, result
            report_progress(0.5 + (done + 1) / len(chunks) / 2)


class _Runs:
    """The sorted runs of one segment, on disk, and in memory a sample of each one's keys."""

    def __init__(self, work: Workspace, chunk_rows: int, sample_step: int) -> None:
        self._budget = work.budget
        self._chunk_rows = chunk_rows
        self._sample_step = sample_step
        self._keys = work.spill()
        self._rows = work.spill()
        self._starts = [0]
        self._samples: list[np.ndarray] = []

    def append(self, keys: np.ndarray, rows: np.ndarray) -> None:
        if len(keys):
            self._samples.append(keys[:: self._sample_step].copy())
            self._starts.append(len(self._keys.append(keys)))
        if rows.size:
            self._rows.append(rows)

    def cut(self, segment: KeyRange) -> list[KeyRange]:
        """Cuts the segment into ranges that each hold about a chunk."""
        samples = np.sort(np.concatenate([np.empty(0, np.int64), *self._samples]))
        step = max(self._chunk_rows // self._sample_step, 1)
        cuts = np.unique(np.r_[segment[0], samples[step::step] & ~1])
        return list(pairwise([*cuts.tolist(), segment[1]]))

    def read(self, key_range: KeyRange, row_bytes: int) -> Records:
        """Returns the records of a range, run after run."""
        extents = list(self._bracket(key_range))
        count = sum(last - first for first, last in extents)
        if count > 2 * self._chunk_rows + _SAMPLES_PER_CUT * len(extents):
            self._budget.require(4 * count * (8 + row_bytes), f"an edge that is repeated {count:,} times")
        keys = np.empty(count, np.int64)
        rows = np.empty((count, row_bytes), np.uint8)
        num_read = 0
        for first, last in extents:
            extent_keys = self._keys.read(first, last)
            low, high = np.searchsorted(extent_keys, key_range).tolist()
            target = slice(num_read, num_read + high - low)
            keys[target] = extent_keys[low:high]
            if row_bytes:
                rows[target] = self._rows.read(first + low, first + high)
            num_read += high - low
        return keys[:num_read], rows[:num_read]

    def _bracket(self, key_range: KeyRange) -> Iterable[tuple[int, int]]:
        """Yields rows of each run among which the range lies. The samples tell, so no run is searched on disk."""
        step = self._sample_step
        for (start, end), sample in zip(pairwise(self._starts), self._samples, strict=True):
            low, high = np.searchsorted(sample, key_range).tolist()
            if high:  # Otherwise the run starts after the range.
                yield start + max(low - 1, 0) * step, min(start + high * step, end)

    def remove(self) -> None:
        self._keys.remove()
        self._rows.remove()


def _sort_in_memory(keys: np.ndarray, rows: np.ndarray) -> Records:
    if not rows.shape[1]:
        keys.sort()
        return keys, rows
    order = keys.argsort()
    return keys[order], rows.take(order, 0)


def _join_runs(runs: list[Records]) -> Records:
    keys, rows = zip(*runs, strict=True)
    return _sort_in_memory(np.concatenate(keys), np.concatenate(rows))


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Returns each row as its bytes: uint8 of shape [rows, bytes in a row]."""
    width = values.itemsize * int(np.prod(values.shape[1:]))
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(len(values), width)


def from_bytes(rows: np.ndarray, dtype: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Undoes `as_bytes`. `shape` is that of one row."""
    return np.ascontiguousarray(rows).reshape(-1).view(dtype).reshape(len(rows), *shape)
