"""Encodes numbers, vectors and durations, and the fact that one is missing."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import Fill
from partition.errors import DataError
from partition.external.team import Team
from partition.ingest.agreement import find_last
from partition.ingest.arrow import is_list, is_text, to_mask
from partition.ingest.cells import Cells
from partition.ingest.encoders import FeatureEncoder
from partition.ingest.missing import drop_missing
from partition.store.manifest import Encoding

CLOCK = r"^(?P<sign>[-+]?)(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):)?(?P<seconds>\d+(?:\.\d+)?)$"
"""A duration or a time of day, as in 1:34:50.6 or 1:26.572. A plain number counts seconds."""
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class NumberEncoder(FeatureEncoder):
    """Reads numbers or vectors. With a number or the mean as its fill, the longest vector sets the width.

    Otherwise the usual length does, and a missing value becomes 0 with a 1 in one further feature, its *flag*. A
    column gets the flag if its fill is `flag`, or if it has no fill, holds single numbers and lacks any.
    """

    def __init__(self, fill: Fill | None, like: Encoding | None = None) -> None:
        self._like = like
        self._has_flag = bool(like.missing_flag) if like else fill == "flag"
        self._fill = None if fill == "flag" or self._has_flag else fill
        self._where = ""
        self._fill_values = None if like is None or like.fill is None else np.array(like.fill, np.float32)
        self._needs_fill_values = self._fill is not None and self._fill_values is None
        self._looks_for_gaps = False
        self._lengths: Counter[int] = Counter()
        self._sums_and_counts = np.zeros((2, 0))
        self.surveys = self._needs_fill_values

    def peek(self, *cells: Cells) -> None:
        lengths = cells[0].measure_lengths()
        if self._like is None and self._fill is None and not self._has_flag:
            # Vectors are most of a large graph's bytes, and are not read twice on the chance that one is missing.
            self._looks_for_gaps = not is_list(cells[0].values) and lengths.max(initial=0) <= 1
        self.surveys |= self._looks_for_gaps or (self._like is None and self._has_flag and not lengths.any())

    def survey(self, *cells: Cells) -> None:
        self._where = cells[0].where
        self._lengths.update(dict(zip(*np.unique_counts(cells[0].measure_lengths()), strict=True)))
        if self._looks_for_gaps and not self._has_flag:
            self._has_flag = bool(np.isnan(cells[0].to_matrix()).all(1).any())
        if self._needs_fill_values and self._fill == "mean":
            matrix = cells[0].to_matrix()
            finite = np.isfinite(matrix)
            self._widen_sums(matrix.shape[1])
            self._sums_and_counts[:, : matrix.shape[1]] += matrix.sum(0, np.float64, where=finite), finite.sum(0)

    def _widen_sums(self, width: int) -> None:
        num_missing = max(width - self._sums_and_counts.shape[1], 0)
        self._sums_and_counts = np.pad(self._sums_and_counts, [(0, 0), (0, num_missing)])

    def merge(self, team: Team) -> None:
        self._where = find_last(team, self._where)
        self._has_flag = team.any(self._has_flag)
        counted = team.gather_json([(int(length), int(count)) for length, count in self._lengths.items()])
        self._lengths = sum((Counter(dict(lengths)) for lengths in counted), Counter[int]())
        if self._fill == "mean":
            self._widen_sums(team.max(self._sums_and_counts.shape[1]))
            self._sums_and_counts = team.reduce(np.add, self._sums_and_counts)

    def settle(self) -> None:
        lengths = {length: count for length, count in self._lengths.items() if length}
        if self._needs_fill_values:
            length = max(lengths, default=1)
        else:
            length = max(lengths, key=lambda length: (lengths[length], length), default=1)
        self.width = self._like.width if self._like else int(length) + self._has_flag
        if self._needs_fill_values and self._fill != "mean":
            self._fill_values = np.array([self._fill], np.float32)
        elif self._needs_fill_values:
            if self._sums_and_counts.shape[1] < self.width or not self._sums_and_counts[1].all():
                raise DataError(f"{self._where} has no value to take the mean of; give `fill` a number")
            self._fill_values = (self._sums_and_counts[0] / self._sums_and_counts[1]).astype(np.float32)[: self.width]

    def encode(self, *cells: Cells) -> np.ndarray:
        matrix = cells[0].to_matrix(self.width - self._has_flag)
        if self._has_flag:
            is_missing = np.isnan(matrix).all(1, keepdims=True)
            matrix = np.hstack([np.where(is_missing, np.float32(0), matrix), is_missing])
        finite = np.isfinite(matrix)
        if finite.all():
            return matrix
        if self._fill_values is None:
            self._refuse_gaps(cells[0], finite)
        return np.where(finite, matrix, self._fill_values)  # type: ignore[arg-type]

    def _refuse_gaps(self, cells: Cells, finite: np.ndarray) -> None:
        advice = "; `fill: 0` or `fill: mean` says what to put in its place"
        length = self.width - self._has_flag
        lengths = cells.measure_lengths()
        cells.refuse((lengths > 0) & (lengths < length), f"the other vectors have {length} values{advice}")
        if self._like is None and not self._has_flag and not self._looks_for_gaps:
            cells.refuse(~finite.any(1), f"only finite numbers can be used{advice}, and `fill: flag` marks it")
        cells.refuse(~finite.all(1), f"only finite numbers can be used{advice}")

    def describe(self, column: str) -> Encoding:
        return Encoding(
            column=column,
            width=self.width,
            fill=None if self._fill_values is None else self._fill_values.tolist(),
            missing_flag=self._has_flag or None,
        )


class PositionEncoder(NumberEncoder):
    """Reads nodes' positions, which are vectors with no fill and no flag."""

    def __init__(self) -> None:
        super().__init__(None)

    def peek(self, *cells: Cells) -> None:
        """The first rows tell all."""

    def survey(self, *cells: Cells) -> None:
        try:
            super().survey(*cells)
        except DataError:
            raise DataError(f'{cells[0].where} does not hold positions; `pos: ""` ignores it') from None

    def _refuse_gaps(self, cells: Cells, finite: np.ndarray) -> None:
        cells.refuse(~finite.all(1), f'a position is {self.width} finite numbers (`pos: ""` ignores the column)')


class DurationEncoder(NumberEncoder):
    """Reads durations and times of day as seconds."""

    def peek(self, *cells: Cells) -> None:
        super().peek(_convert_to_seconds(cells[0]))

    def survey(self, *cells: Cells) -> None:
        super().survey(_convert_to_seconds(cells[0]))

    def encode(self, *cells: Cells) -> np.ndarray:
        return super().encode(_convert_to_seconds(cells[0]))

    def describe(self, column: str) -> Encoding:
        return super().describe(column).model_copy(update={"encode": "duration"})


def _convert_to_seconds(cells: Cells) -> Cells:
    values = drop_missing(cells.values, keep_places=True)
    if pa.types.is_duration(values.type) or pa.types.is_time(values.type):
        counts = values.cast(pa.int32() if pa.types.is_time32(values.type) else pa.int64())
        return replace(cells, values=pc.divide(counts.cast(pa.float64(), safe=False), _PER_SECOND[values.type.unit]))
    if not is_text(values):
        return cells
    is_filled = to_mask(values.is_valid())
    cells.refuse(
        is_filled & ~to_mask(pc.match_substring_regex(values, CLOCK)),
        "a duration is written as 1:34:50.6 or 1:26.5; mend the cell, or list it under `missing` if it means no value",
    )
    parts = pc.extract_regex(values.fill_null("0"), CLOCK)
    seconds = np.zeros(len(values))
    for name in ("hours", "minutes", "seconds"):
        seconds = 60 * seconds + pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()).to_numpy()
    seconds[to_mask(pc.equal(parts.field("sign"), "-"))] *= -1
    return replace(cells, values=pa.array(seconds, mask=~is_filled))
