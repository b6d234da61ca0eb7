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


def _in_order(keys: np.ndarray, rows: np.ndarray) -> Records:
    if not rows.shape[1]:
        keys.sort()
        return keys, rows
    order = keys.argsort()
    return keys[order], rows.take(order, 0)


def sort(
    work: Workspace,
    description: str,
    jobs: Sequence[_Job],
    make: Callable[[_Job], Records],
    finish: Callable[[np.ndarray, np.ndarray], _Result],
) -> Iterator[_Result]:
    """Yields `finish(keys, rows)` for successive chunks of all the records that `make(job)` gives, in order of key.

    Keys that differ only in their lowest bit stay in one chunk. Both functions run on several threads.
    """
    if len(jobs) <= 1:
        yield from (finish(*_in_order(*make(job))) for job in jobs)
        return
    keys, rows = work.spill(), work.spill()
    starts, samples, step, chunk = [0], [], 1, 1
    with work.watch(description) as tell:
        for run_keys, run_rows in work.map(lambda job: _in_order(*make(job)), jobs):
            chunk = max(work.budget.chunk_bytes // (8 + run_rows.shape[1]), 1)
            step = max(chunk // (_SAMPLES_PER_CUT * len(jobs)), 1)
            samples.append(run_keys[::step].copy())
            starts.append(len(keys.append(run_keys)))
            rows.append(run_rows)
            tell(len(samples) / len(jobs) / 2)
        cuts = np.unique(np.sort(np.concatenate(samples))[:: max(chunk // step, 1)] & ~1).tolist()

        def merge(span: tuple[int, int]) -> _Result:
            # The samples bracket the range in each run, so that no run is searched on disk.
            extents = [
                (start + max(low - 1, 0) * step, min(start + high * step, end))
                for (start, end), sample in zip(pairwise(starts), samples, strict=True)
                for low, high in [np.searchsorted(sample, span).tolist()]
            ]
            count = sum(last - first for first, last in extents)
            if count > 2 * chunk + _SAMPLES_PER_CUT * len(jobs):
                work.budget.require(4 * count * (8 + rows.row_bytes), f"an edge that is repeated {count:,} times")
            found, at = (np.empty(count, np.int64), np.empty((count, *rows.shape), np.uint8)), 0
            for first, last in extents:
                near = keys.read(first, last)
                low, high = np.searchsorted(near, span).tolist()
                found[0][at : at + high - low] = near[low:high]
                found[1][at : at + high - low] = rows.read(first + low, first + high)
                at += high - low
            return finish(*_in_order(found[0][:at], found[1][:at]))

        for done, result in enumerate(work.map(merge, pairwise([*cuts, 2**63 - 1])), 1):
            yield result
            tell(0.5 + done / len(cuts) / 2)
    keys.remove()
    rows.remove()


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Each row as its bytes."""
    width = values.itemsize * int(np.prod(values.shape[1:]))
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(len(values), width)


def from_bytes(rows: np.ndarray, dtype: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    return np.ascontiguousarray(rows).reshape(-1).view(dtype).reshape(len(rows), *shape)
