"""Sorts records that do not fit in memory: sorted runs go to disk, and come back a range of keys at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from partition.external.workspace import Workspace

Records = tuple[np.ndarray, np.ndarray]
"""Non-negative 64-bit keys, and a row of bytes for each. The rows may have no width."""

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_SAMPLES_PER_CUT = 8


def _sort_in_memory(keys: np.ndarray, rows: np.ndarray) -> Records:
    if not rows.shape[1]:
        keys.sort()
        return keys, rows
    order = keys.argsort()
    return keys[order], rows.take(order, 0)


def sort(
    work: Workspace,
    description: str,
    jobs: Sequence[_Job],
    make_records: Callable[[_Job], Records],
    finish: Callable[[np.ndarray, np.ndarray], _Result],
) -> Iterator[_Result]:
    """Yields `finish(keys, rows)` for successive chunks of all the records that `make_records(job)` gives.

    The chunks come in order of key, and keys that differ only in their lowest bit stay in one chunk. Both functions
    run on several threads.
    """
    if len(jobs) <= 1:
        yield from (finish(*_sort_in_memory(*make_records(job))) for job in jobs)
        return
    keys = work.spill()
    rows = work.spill()
    run_starts = [0]
    samples = []
    sample_step = 1
    chunk_rows = 1
    with work.watch(description) as report_progress:
        for run_keys, run_rows in work.map(lambda job: _sort_in_memory(*make_records(job)), jobs):
            chunk_rows = max(work.budget.chunk_bytes // (8 + run_rows.shape[1]), 1)
            sample_step = max(chunk_rows // (_SAMPLES_PER_CUT * len(jobs)), 1)
            samples.append(run_keys[::sample_step].copy())
            run_starts.append(len(keys.append(run_keys)))
            rows.append(run_rows)
            report_progress(len(samples) / len(jobs) / 2)
        samples_per_chunk = max(chunk_rows // sample_step, 1)
        cuts = np.unique(np.sort(np.concatenate(samples))[::samples_per_chunk] & ~1).tolist()

        def merge_runs(key_range: tuple[int, int]) -> _Result:
            # The samples bracket the range in each run, so that no run is searched on disk.
            extents = []
            for (start, end), sample in zip(pairwise(run_starts), samples, strict=True):
                low, high = np.searchsorted(sample, key_range).tolist()
                extents.append((start + max(low - 1, 0) * sample_step, min(start + high * sample_step, end)))
            count = sum(last - first for first, last in extents)
            if count > 2 * chunk_rows + _SAMPLES_PER_CUT * len(jobs):
                work.budget.require(4 * count * (8 + rows.row_bytes), f"an edge that is repeated {count:,} times")
            merged_keys = np.empty(count, np.int64)
            merged_rows = np.empty((count, *rows.shape), np.uint8)
            num_merged = 0
            for first, last in extents:
                extent_keys = keys.read(first, last)
                low, high = np.searchsorted(extent_keys, key_range).tolist()
                target = slice(num_merged, num_merged + high - low)
                merged_keys[target] = extent_keys[low:high]
                merged_rows[target] = rows.read(first + low, first + high)
                num_merged += high - low
            return finish(*_sort_in_memory(merged_keys[:num_merged], merged_rows[:num_merged]))

        for done, result in enumerate(work.map(merge_runs, pairwise([*cuts, 2**63 - 1])), 1):
            yield result
            report_progress(0.5 + done / len(cuts) / 2)
    keys.remove()
    rows.remove()


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Returns each row as its bytes: uint8 of shape [rows, bytes in a row]."""
    width = values.itemsize * int(np.prod(values.shape[1:]))
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(len(values), width)


def from_bytes(rows: np.ndarray, dtype: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Undoes `as_bytes`. `shape` is that of one row."""
    return np.ascontiguousarray(rows).reshape(-1).view(dtype).reshape(len(rows), *shape)
