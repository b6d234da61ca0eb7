"""A table's encoded columns in scratch files."""

from collections.abc import Mapping

import numpy as np

from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.ingest.agreement import find_first
from partition.ingest.times import choose_no_time


class ColumnWriter:
    """Appends batches to a scratch file for each of their columns."""

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._columns: dict[str, Spill] = {}

    def append(self, batch: Mapping[str, np.ndarray]) -> None:
        for name, values in batch.items():
            if name not in self._columns:
                self._columns[name] = self._work.spill()
            self._columns[name].append(values)

    def finish(self) -> dict[str, Spill]:
        """Returns the columns. A rank that had no batch gets empty ones like the others'. Collective."""
        forms = [(name, column.dtype, column.shape) for name, column in self._columns.items()]
        for name, dtype, shape in find_first(self._work.team, forms or None) or []:
            if name not in self._columns:
                self.append({name: np.empty((0, *shape), dtype)})
        return self._columns


def renumber(work: Workspace, numbers: Spill, new_numbers: np.ndarray) -> Spill:
    """Returns a column with each number n replaced by `new_numbers[n]`, and removes the old one."""
    result = work.spill().append(new_numbers[:0])
    for chunk in work.map(lambda span: new_numbers.take(numbers.read(*span)), work.spans(len(numbers), 16)):
        result.append(chunk)
    numbers.remove()
    return result


def measure_time_ranges(
    work: Workspace, times: Spill, codes: Spill | None = None, num_codes: int = 1
) -> list[tuple[float, float] | None]:
    """Returns the first and the last time of each code's rows over all ranks, or None for no time. Collective."""
    dtype = np.dtype(times.dtype)
    no_time = choose_no_time(dtype)
    firsts = np.full(num_codes, np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)
    lasts = np.full(num_codes, no_time)
    for span in work.spans(len(times), 24):
        chunk = times.read(*span)
        if codes is None:
            firsts[0] = chunk.min(initial=firsts[0], where=chunk != no_time)
            lasts[0] = chunk.max(initial=lasts[0])
        else:  # Edges always have a time.
            chunk_codes = codes.read(*span)
            np.minimum.at(firsts, chunk_codes, chunk)
            np.maximum.at(lasts, chunk_codes, chunk)
    firsts = work.team.reduce(np.minimum, firsts)
    lasts = work.team.reduce(np.maximum, lasts)
    return [None if last == no_time else (first.item(), last.item()) for first, last in zip(firsts, lasts, strict=True)]
