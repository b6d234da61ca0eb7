"""Sorts records that do not fit in memory, on any number of ranks.

Each record goes to the rank that its key belongs to. There, sorted runs go to disk, and come back a range of keys at a
time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from partition.caching import compiled
from partition.external.workspace import Workspace

Records = tuple[np.ndarray, np.ndarray]
"""Non-negative 64-bit keys, and a row of bytes for each. The rows may have no width."""

KeyRange = tuple[int, int]
"""The keys from one even number up to another."""

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_SAMPLES_PER_CUT = 8


@dataclass
class KeyShares:
    """Which keys each rank gets."""

    segments: dict[int, KeyRange]
    """This rank's keys lie in these ranges, which have numbers. A segment's files go as soon as it has been merged."""
    find_ranks: Callable[[np.ndarray], np.ndarray]
    """Returns each key's rank, as int32, or -1 for a key that no rank wants."""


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
        num_receivers = max(team.sum(bool(self.shares.segments)), 1)
        if team.size == 1:
            runs = self.work.map(lambda job: _sort_in_memory(*self.make_records(job)), jobs)
        else:
            runs = self.work.map(lambda records: _sort_in_memory(*records), self._exchange_records(jobs))
        if num_jobs <= 1:
            yield from self._finish_in_memory(list(runs))
            return
        chunk_rows = max(self.work.budget.chunk_bytes // (8 + self.row_bytes), 1)
        num_runs = -(-num_jobs // num_receivers)
        sample_step = max(chunk_rows // (_SAMPLES_PER_CUT * num_runs), 1)
        stored = {number: _Runs(self.work, chunk_rows, sample_step) for number in self.shares.segments}
        with self.work.watch(self.description) as report_progress:
            for done, run in enumerate(runs, 1):
                for number, records in self._split_by_segment(*run):
                    stored[number].append(*records)
                report_progress(min(done / num_runs, 1) / 2)
            run = records = self._make_empty_records()  # Frees the last run.
            yield from self._merge(stored, report_progress)

    def _make_empty_records(self) -> Records:
        return np.empty(0, np.int64), np.empty((0, self.row_bytes), np.uint8)

    def _exchange_records(self, jobs: Sequence[_Job]) -> Iterator[Records]:
        """Sends each record to its rank, and yields about a chunk at a time of those that come to this one."""
        team = self.work.team
        nothing = (*self._make_empty_records(), np.zeros(team.size, np.int64))
        for grouped in team.in_step(self.work.map(self._group_by_rank, jobs)):
            keys, rows, counts = grouped or nothing
            num_rounds = team.count_rounds(counts * (8 + self.row_bytes), 2 * self.work.budget.chunk_bytes)
            for turn in range(num_rounds):
                sending = counts * (turn + 1) // num_rounds - counts * turn // num_rounds
                starts = counts.cumsum() - counts + counts * turn // num_rounds
                pieces = [slice(start, start + count) for start, count in zip(starts, sending, strict=True)]
                outgoing = [keys, rows]
                if num_rounds > 1:
                    outgoing = [np.concatenate([values[piece] for piece in pieces]) for values in outgoing]
                yield team.exchange(outgoing[0], sending)[0], team.exchange(outgoing[1], sending)[0]

    def _group_by_rank(self, job: _Job) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a job's wanted keys and rows, those of rank 0 first, and how many go to each rank."""
        keys, rows = self.make_records(job)
        grouped = np.empty_like(keys)
        order = np.empty(len(keys) if self.row_bytes else 0, np.int64)
        counts = _group_keys(keys, self.shares.find_ranks(keys), self.work.team.size, grouped, order)
        count = counts.sum()
        return grouped[:count], rows.take(order[:count], 0) if self.row_bytes else rows[:count], counts

    def _split_by_segment(self, keys: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, Records]]:
        for number, key_range in self.shares.segments.items():
            first, last = np.searchsorted(keys, key_range)
            yield number, (keys[first:last], rows[first:last])

    def _finish_in_memory(self, runs: list[Records]) -> Iterator[tuple[int, _Result]]:
        run = runs[0] if runs else self._make_empty_records()
        if len(runs) > 1:  # A job may arrive in several rounds.
            run = _sort_in_memory(*map(np.concatenate, zip(*runs, strict=True)))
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


@compiled
def _group_keys(
    keys: np.ndarray, ranks: np.ndarray, num_ranks: int, grouped: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Copies the keys to `grouped`, rank after rank, and returns each rank's count. `order` gets any old places."""
    counts = np.zeros(num_ranks + 1, np.int64)  # The last is for the rank -1.
    for rank in ranks:
        counts[rank] += 1
    next_place = np.cumsum(counts) - counts
    for row in range(len(keys)):
        place = np.uint64(next_place[ranks[row]])
        next_place[ranks[row]] += 1
        grouped[place] = keys[row]
        if len(order):
            order[place] = row
    return counts[:num_ranks]


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Returns each row as its bytes: uint8 of shape [rows, bytes in a row]."""
    width = values.itemsize * int(np.prod(values.shape[1:]))
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(len(values), width)


def from_bytes(rows: np.ndarray, dtype: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Undoes `as_bytes`. `shape` is that of one row."""
    return np.ascontiguousarray(rows).reshape(-1).view(dtype).reshape(len(rows), *shape)
