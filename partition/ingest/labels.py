"""Labels: one class, a set of classes, or numbers."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.arrays import to_arrow
from partition.config import TableConfig
from partition.errors import DataError
from partition.external.team import Team
from partition.ingest.agreement import find_last
from partition.ingest.arrow import is_list, is_text, simplify, to_mask
from partition.ingest.cells import Cells
from partition.ingest.encoders import Encoder, flatten_lists
from partition.ingest.missing import NO_VALUE, null_missing
from partition.ingest.vocabulary import Vocabulary
from partition.store.manifest import UNLABELLED, Schema

MAX_CLASSES = 1 << 17
NAME_SHARE = 0.9
"""Words are taken for names where more than this share of the rows have a new one."""
_FEW_CLASSES = 20
_NO_LABEL = {*NO_VALUE, "unknown", "unk", "unlabeled", "unlabelled", "missing", "undefined", "?", "-", "--", "."}


class LabelEncoder(Encoder):
    """Tells what kind a label is, and encodes it.

    Several columns, or lists of one length, are one flag for each class if they hold only 0 and 1.
    """

    surveys = True
    kind: Literal["class", "multi", "number"] | None = None

    def __init__(self, config: TableConfig, key: str, like: Schema | None) -> None:
        self._config = config
        self._key = key
        self._separator = config.label_separator
        self._like = like if like and like.label else None
        self._num_labels = 0
        self._is_one_item = False
        """Every list holds one item, which is the label."""
        self._vocabulary = Vocabulary(MAX_CLASSES)
        self._where = ""
        self._lengths: set[int | None] = set()  # None for a value that is no list
        self._columns: list[str] = []
        self._has_floats = self._are_flags = False
        self.classes: list = []

    def _gather_values(self, cells: tuple[Cells, ...]) -> pa.Array:
        if len(cells) > 1:
            return to_arrow(np.hstack([column.to_matrix(1) for column in cells]))
        values = cells[0].values
        bracketed = (
            is_text(values) and cells[0].table.is_text and pc.match_substring_regex(values, r"^\[.*\]$").true_count
        )
        return cells[0].to_lists(self._separator) if self._separator or bracketed else cells[0].use_decimal_points()

    def survey(self, *cells: Cells) -> None:
        self._where = cells[0].where
        self._columns = [column.name for column in cells]
        cells[0].refuse_line_breaks()
        values = self._gather_values(cells)
        if is_list(values):
            self._lengths.update(pc.list_value_length(values).drop_null().unique().to_pylist())
            values = values.flatten()
            self._has_floats |= pa.types.is_floating(values.type)
        elif values.null_count < len(values):
            self._lengths.add(None)
        values = simplify(values)
        values = null_missing(values, self._config.missing) if self._lengths == {1} else values
        self._num_labels += len(values) - values.is_null(nan_is_null=True).true_count
        self._vocabulary.add(cells[0], values)

    def merge(self, team: Team) -> None:
        self._where, self._columns = find_last(team, self._where and [self._where, self._columns]) or ("", [])
        self._lengths = set().union(*team.gather_json(list(self._lengths)))
        self._has_floats = team.any(self._has_floats)
        self._num_labels = team.sum(self._num_labels)
        self._vocabulary.merge(team)

    def settle(self) -> None:
        vocabulary = self._vocabulary
        like = self._like
        lengths = self._lengths
        types = vocabulary.list_types()
        are_lists = lengths != {None}
        if not types:
            self.classes = like.classes if like else []
            return
        if are_lists and None in lengths:
            raise DataError(f"{self._where} has both lists and single values")
        self._is_one_item = lengths == {1} and not self._separator and not (like and like.label == "multi")
        are_lists &= not self._is_one_item
        are_vectors = are_lists and len(lengths) == 1 and not self._separator and str not in types
        self.width = (next(iter(lengths)) or 1) if are_vectors else 1
        self._are_flags = are_vectors and set(vocabulary.parse_values().values()) <= {0, 1, None}
        are_numbers = (
            float in types or vocabulary.has_overflowed or (are_vectors and self._has_floats and not self._are_flags)
        )
        if self._config.label_kind:
            are_numbers = self._config.label_kind == "number"
            if not are_numbers and vocabulary.has_overflowed:
                raise DataError(f"{self._where} has over {MAX_CLASSES:,} classes; set {self._key}.label_kind=number")
        elif not are_lists:
            self._check_for_no_label()
            are_numbers = are_numbers or (not like and types == {int} and self._are_amounts())
        if like:
            are_numbers = like.label == "number"
            self._are_flags = self._are_flags and len(like.classes) == self.width
        self.kind = "number" if are_numbers else "multi" if are_lists else "class"
        word = self._find_stray_word() if are_numbers and not are_lists else None
        if word:
            raise DataError(f"{self._where} has {word!r:.80} among numbers; mend it, or list it in {self._key}.missing")
        if are_numbers and (str in types or (are_lists and not are_vectors)):
            raise DataError(
                f'{self._where} has neither numbers nor at most {MAX_CLASSES:,} classes; `label: ""` ignores it'
            )
        if like and (like.label != self.kind or (not are_numbers and (float in types or vocabulary.has_overflowed))):
            raise DataError(f"{self._where} does not hold labels of the kind that data.like has ({like.label})")
        if self._are_flags and not are_numbers:
            if like:
                self.classes = like.classes
            else:
                self.classes = self._columns if len(self._columns) > 1 else list(range(self.width))
        elif not are_numbers:
            vocabulary.settle(like.classes if like else None)
            self.classes = vocabulary.words
            self.width = len(vocabulary.words) if are_lists else 1

    def _find_stray_word(self) -> str | None:
        """Returns a word among labels that are otherwise numbers."""
        words = self._vocabulary.list_words()
        is_stray = 0 < len(words) <= 2 <= len(self._vocabulary.parse_values()) - len(words)
        return words[0] if is_stray else None

    def _check_for_no_label(self) -> None:
        """Asks about a value that may be a class, or may mark the rows that have no label."""
        values = set(self._vocabulary.parse_values().values()) - {None}
        words = sorted(value for value in values if isinstance(value, str))
        doubtful: list = [word for word in words if word.strip().lower() in _NO_LABEL]
        doubtful += filter(None, [self._find_stray_word()])
        if all(type(value) is int for value in values) and len(values) > 1 and values != {-1, 1}:
            negative = [value for value in values if value < 0]
            doubtful += negative if len(negative) == 1 and str(negative[0]).strip("-019") == "" else []
        known = set(map(str, self._like.classes)) if self._like else set()
        doubtful = [value for value in doubtful if str(value) not in known]
        if doubtful:
            raise DataError(
                f"{self._where} has {doubtful[0]!r:.80}, which may mean that a row has no label. If so, list it in "
                f"data.missing or {self._key}.missing; if not, set {self._key}.label_kind to class or number"
            )
        if not self._like and len(words) > max(_FEW_CLASSES, NAME_SHARE * self._num_labels):
            raise DataError(
                f"{self._where} has {len(words):,} different words in {self._num_labels:,} rows, so they seem to be "
                f'names; set {self._key}.label to another column or to "", or {self._key}.label_kind=class'
            )

    def _are_amounts(self) -> bool:
        """Tells whether whole numbers are amounts rather than classes, and asks where that is not plain."""
        values = set(self._vocabulary.parse_values().values()) - {None}
        count = len(values)
        least = min(values)
        most = max(values)
        seldom_repeat = (count >= 8 and 2 * count > self._num_labels) or (count > 100 and 10 * count > self._num_labels)
        if seldom_repeat and most - least > 2 * count:
            return True
        are_codes = least in (0, 1) and most < 1.1 * count and 2 * count <= self._num_labels
        if count <= _FEW_CLASSES or are_codes:
            return False
        raise DataError(
            f"{self._where} has {count:,} different whole numbers from {least} to {most}, which may be classes or "
            f"amounts; set data.label_kind or {self._key}.label_kind to class or number"
        )

    def describe(self) -> str:
        """Says in words what the label was taken for."""
        if self.kind == "number":
            return "a number" if self.width == 1 else f"{self.width} numbers"
        return f"{'any' if self.kind == 'multi' else 'one'} of {len(self.classes):,} classes" if self.kind else "empty"

    def encode(self, *cells: Cells) -> np.ndarray:
        lists = self._gather_values(cells) if self._is_one_item else None
        if lists is not None and is_list(lists):
            values = null_missing(simplify(pc.list_element(lists, 0)), self._config.missing)
            cells = (replace(cells[0], values=values),)
        if self.kind == "number" or self._are_flags:
            matrix = np.hstack([column.to_matrix(self.width // len(cells)) for column in cells])
            cells[0].refuse(np.isinf(matrix).any(1), "a label is finite")
            if self.kind == "multi":
                return np.nan_to_num(matrix, nan=UNLABELLED).astype(np.int8)
            return matrix if self.width > 1 else matrix[:, 0]
        values = self._gather_values(cells)
        if self.kind != "multi":
            return self._vocabulary.encode(values) if self.kind else np.empty((len(values), 0), np.int8)
        flags = np.zeros((len(values), self.width), np.int8)
        flags[to_mask(values.is_null())] = UNLABELLED
        if is_list(values):
            rows, members = flatten_lists(values)
            codes = self._vocabulary.encode(members)
            flags[rows[codes >= 0], codes[codes >= 0]] = 1
        return flags
