"""The distinct values of a column: a label's classes, a feature's categories, the relations' names."""

import math
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from partition.errors import DataError
from partition.external.team import Team
from partition.ingest.arrow import is_text, simplify
from partition.ingest.cells import AS_IS, Cells
from partition.ingest.missing import NO_VALUE

MISSING = -1
UNKNOWN = -2
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?")  # Codes such as "01" stay text.


class Vocabulary:
    """Gives a code to each distinct value of a column.

    `add` every batch, `settle` it, and then `encode`. A text file's values get the type that fits all of them.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.has_overflowed = False
        self.words = list[Any]()
        self.where = ""
        """The file and the column of the last batch, for messages."""
        self._seen: set[Any] = set()
        self._may_parse_text = True
        self._typed_by_hand_in: str | None = None
        """The column, if it comes from a text file, where one word may be spelled in two ways."""
        self._codes: dict[Any, int] = {}

    def add(self, cells: Cells, values: pa.Array) -> None:
        self.where = cells.where
        values = simplify(values)
        type_checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
        if not (is_text(values) or any(is_type(values.type) for is_type in type_checks)):
            raise cells.make_type_error("integers, numbers, booleans or text are needed")
        self._may_parse_text &= cells.table.is_text or not is_text(values)
        if cells.may_have_slips:
            self._typed_by_hand_in = cells.where
        if not self.has_overflowed:
            distinct = values.unique()
            self._seen.update(filter(_has_value, distinct[: self.limit + 2].to_pylist()))
            self.has_overflowed = len(self._seen) > self.limit

    def merge(self, team: Team) -> None:
        """Takes in what the other ranks have added. Collective."""
        added = team.gather_json([list(self._seen), self._may_parse_text, self._typed_by_hand_in, self.where])
        self._seen = set()
        for seen, may_parse_text, typed_by_hand_in, where in added:
            self.where = where or self.where
            self._may_parse_text &= may_parse_text
            self._typed_by_hand_in = typed_by_hand_in or self._typed_by_hand_in
            if len(self._seen) <= self.limit:
                self._seen.update(seen)
        self.has_overflowed = len(self._seen) > self.limit

    def parse_values(self) -> dict[Any, Any]:
        """Maps each value that was seen to a boolean, an integer, a float or text, or to None for no value."""
        parsed = {}
        for value in self._seen:
            parsed[value] = value if isinstance(value, str) and not self._may_parse_text else _parse(value)
        types = {type(value) for value in parsed.values() if value is not None}
        if types <= {int, float} or types == {bool}:
            return parsed
        return {value: value if isinstance(value, str) else str(parsed[value]) for value in parsed}

    def list_words(self) -> list[str]:
        """Returns the values that spell neither a number, nor a boolean, nor "no value"."""
        text = (value for value in self._seen if isinstance(value, str))
        return sorted(value for value in text if isinstance(_parse(value), str) and not value.isdigit())

    def list_types(self) -> set[type]:
        return {type(meaning) for meaning in self.parse_values().values() if meaning is not None}

    def settle(self, known: list[Any] | None = None, grow: bool = True, refuse_similar: bool = True) -> None:
        """Fixes the codes. `known` words keep theirs. New ones follow in order or, without `grow`, are UNKNOWN."""
        known = known or []
        word_of = {value: word for value, word in self.parse_values().items() if word is not None}
        known_text = set(map(str, known))
        new_words = {word for value, word in word_of.items() if str(word) not in known_text and value not in known_text}
        self.words = known + (sorted(new_words) if grow else [])
        if self._typed_by_hand_in and refuse_similar:
            self._refuse_similar_words(known, new_words)
        types = set(map(type, self.words))
        if len(types) > 1 or types == {float}:
            self.words = list(map(str, self.words))
        code_of = {str(word): code for code, word in enumerate(self.words)}
        self._codes = {value: code_of.get(value, code_of.get(str(word), UNKNOWN)) for value, word in word_of.items()}

    def _refuse_similar_words(self, known: list[Any], new_words: set[Any]) -> None:
        """Refuses a new word that differs from another only in its case, its Unicode form or a final dot."""
        first_spellings: dict[str, str] = {}
        for word in [*known, *sorted(new_words)]:
            folded = unicodedata.normalize("NFKC", str(word)).casefold().rstrip(".")
            other = first_spellings.setdefault(folded, word)
            if other != word and word in new_words:
                raise DataError(f"{self._typed_by_hand_in} has both {other!a} and {word!a}; spell them alike{AS_IS}")

    def encode(self, values: pa.Array) -> np.ndarray:
        """Returns each value's code, or MISSING, or UNKNOWN."""
        if values.null_count == len(values):
            return np.full(len(values), MISSING, np.int32)
        coded = simplify(values).dictionary_encode()
        table = [self._codes.get(value, MISSING) for value in coded.dictionary.to_pylist()]
        return np.array([*table, MISSING], np.int32)[coded.indices.fill_null(-1).to_numpy()]


def _has_value(value: Any) -> bool:
    return value is not None and value != "" and value == value  # NaN is not.


def _parse(value: Any) -> Any:
    """Returns what a value means: text may spell a boolean, a number or no value, and a whole float is an int."""
    if isinstance(value, str):
        word = value.lower()
        if word in NO_VALUE or word in ("true", "false"):
            return {"true": True, "false": False}.get(word)
        if not _NUMBER.fullmatch(value) or len(value) > 40:
            return value
        value = int(value) if value.lstrip("-").isdigit() else float(value)
    return int(value) if isinstance(value, float) and math.isfinite(value) and value == int(value) else value
