"""Labels: one class, a set of classes, or numbers."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.arrays import to_arrow
from partition.errors import DataError
from partition.ingest.cells import Cells, is_list, is_text, to_mask
from partition.ingest.encoders import Encoder, items
from partition.ingest.vocabulary import Vocabulary
from partition.manifest import UNLABELLED, Schema

MAX_CLASSES = 1 << 17


class Labels(Encoder):
    """Several columns, or lists of one length, are one flag for each class if they hold only 0 and 1."""

    surveys = True
    kind: Literal["class", "multi", "number"] | None = None

    def __init__(self, separator: str | None, like: Schema | None) -> None:
        self._separator, self._like = separator, like if like and like.label else None
        self._vocabulary, self._where = Vocabulary(MAX_CLASSES), ""
        self._lengths: set[int | None] = set()  # None for a value that is no list
        self._columns: list[str] = []
        self._floats = self._flags = False
        self.classes: list = []

    def _values(self, cells: tuple[Cells, ...]) -> pa.Array:
        if len(cells) > 1:
            return to_arrow(np.hstack([column.matrix(1) for column in cells]))
        values = cells[0].values
        bracketed = (
            is_text(values) and cells[0].table.is_text and pc.match_substring_regex(values, r"^\[.*\]$").true_count
        )
        return cells[0].lists(self._separator) if self._separator or bracketed else cells[0].with_decimal_points()

    def survey(self, *cells: Cells) -> None:
        self._where, self._columns = cells[0].where, [column.name for column in cells]
        cells[0].one_line()
        values = self._values(cells)
        if is_list(values):
            self._lengths.update(pc.list_value_length(values).drop_null().unique().to_pylist())
            values = values.flatten()
            self._floats |= pa.types.is_floating(values.type)
        elif values.null_count < len(values):
            self._lengths.add(None)
        self._vocabulary.add(cells[0], values)

    def settle(self) -> None:
        vocabulary, like, lengths = self._vocabulary, self._like, self._lengths
        kinds, listed = vocabulary.kinds(), lengths != {None}
        if not kinds:
            self.classes = like.classes if like else []
            return
        if listed and None in lengths:
            raise DataError(f"{self._where} has both lists and single values")
        vectors = listed and len(lengths) == 1 and not self._separator and str not in kinds
        self.width = (next(iter(lengths)) or 1) if vectors else 1
        self._flags = vectors and set(vocabulary.meanings().values()) <= {0, 1, None}
        numbers = float in kinds or vocabulary.overflowed or (vectors and self._floats and not self._flags)
        if like:
            numbers, self._flags = like.label == "number", self._flags and len(like.classes) == self.width
        self.kind = "number" if numbers else "multi" if listed else "class"
        if numbers and (str in kinds or (listed and not vectors)):
            raise DataError(
                f'{self._where} has neither numbers nor at most {MAX_CLASSES:,} classes; `label: ""` ignores it'
            )
        if like and (like.label != self.kind or (not numbers and (float in kinds or vocabulary.overflowed))):
            raise DataError(f"{self._where} does not hold labels of the kind that data.like has ({like.label})")
        if self._flags and not numbers:
            named = len(self._columns) > 1
            self.classes = like.classes if like else self._columns if named else list(range(self.width))
        elif not numbers:
            vocabulary.settle(like.classes if like else None)
            self.classes, self.width = vocabulary.words, len(vocabulary.words) if listed else 1

    def encode(self, *cells: Cells) -> np.ndarray:
        if self.kind == "number" or self._flags:
            matrix = np.hstack([column.matrix(self.width // len(cells)) for column in cells])
            cells[0].refuse(np.isinf(matrix).any(1), "a label is finite")
            if self.kind == "multi":
                return np.nan_to_num(matrix, nan=UNLABELLED).astype(np.int8)
            return matrix if self.width > 1 else matrix[:, 0]
        values = self._values(cells)
        if self.kind != "multi":
            return self._vocabulary.codes(values) if self.kind else np.empty((len(values), 0), np.int8)
        flags = np.zeros((len(values), self.width), np.int8)
        flags[to_mask(values.is_null())] = UNLABELLED
        if is_list(values):
            rows, members = items(values)
            codes = self._vocabulary.codes(members)
            flags[rows[codes >= 0], codes[codes >= 0]] = 1
        return flags


def is_labelled(labels: np.ndarray) -> np.ndarray:
    given = ~np.isnan(labels) if labels.dtype.kind == "f" else labels != UNLABELLED
    return given.reshape(len(labels), -1).any(1)
