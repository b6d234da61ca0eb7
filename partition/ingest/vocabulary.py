"""The distinct values of a column: a label's classes, a feature's categories, the relations' names."""

import math
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from partition.errors import DataError
from partition.ingest.cells import AS_IS, NO_VALUE, Cells, is_text, simplified

MISSING, UNKNOWN = -1, -2
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?")  # Codes such as "01" stay text.


class Vocabulary:
    """Give it every batch, `settle` it, and then ask for codes. A text file's values get the type that fits all."""

    def __init__(self, limit: int) -> None:
        self.limit, self.overflowed, self.words = limit, False, list[Any]()
        self._seen: set[Any] = set()
        self._untyped = True
        self._suspect: str | None = None
        self._codes: dict[Any, int] = {}

    def add(self, cells: Cells, values: pa.Array) -> None:
        values = simplified(values)
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
        if not (is_text(values) or any(kind(values.type) for kind in kinds)):
            raise cells.wrong_type("integers, numbers, booleans or text are needed")
        self._untyped &= cells.table.is_text or not is_text(values)
        self._suspect = cells.where if cells.may_have_slips else self._suspect
        if not self.overflowed:
            distinct = values.unique()
            self._seen.update(filter(_is_given, distinct[: self.limit + 2].to_pylist()))
            self.overflowed = len(self._seen) > self.limit

    def meanings(self) -> dict[Any, Any]:
        """Each value that was seen, as a boolean, an integer, a float or text; None where it stands for no value."""
        parsed = {
            value: _parsed(value) if self._untyped or not isinstance(value, str) else value for value in self._seen
        }
        kinds = {type(value) for value in parsed.values() if value is not None}
        if kinds <= {int, float} or kinds == {bool}:
            return parsed
        return {value: value if isinstance(value, str) else str(parsed[value]) for value in parsed}

    def list_words(self) -> list[str]:
        """Returns the values that spell neither a number, nor a boolean, nor "no value"."""
        text = (value for value in self._seen if isinstance(value, str))
        return sorted(value for value in text if isinstance(_parsed(value), str) and not value.isdigit())

    def kinds(self) -> set[type]:
        return {type(meaning) for meaning in self.meanings().values() if meaning is not None}

    def settle(self, known: list[Any] | None = None, grow: bool = True) -> None:
        """`known` words keep their places. New ones follow in order or, unless it may `grow`, are UNKNOWN."""
        meanings, known = {value: word for value, word in self.meanings().items() if word is not None}, known or []
        places = {str(word): place for place, word in enumerate(known)}
        new = {word for value, word in meanings.items() if str(word) not in places and value not in places}
        self.words = known + (sorted(new) if grow else [])
        spellings: dict[str, str] = {}
        for word in [*known, *sorted(new)] if self._suspect else []:
            other = spellings.setdefault(unicodedata.normalize("NFKC", str(word)).casefold().rstrip("."), word)
            if other != word and word in new:
                raise DataError(f"{self._suspect} has both {other!a} and {word!a}; spell them alike{AS_IS}")
        if len(kinds := set(map(type, self.words))) > 1 or kinds == {float}:
            self.words = list(map(str, self.words))
        places = {str(word): place for place, word in enumerate(self.words)}
        self._codes = {value: places.get(value, places.get(str(word), UNKNOWN)) for value, word in meanings.items()}

    def codes(self, values: pa.Array) -> np.ndarray:
        if values.null_count == len(values):
            return np.full(len(values), MISSING, np.int32)
        coded = simplified(values).dictionary_encode()
        table = [self._codes.get(value, MISSING) for value in coded.dictionary.to_pylist()]
        return np.array([*table, MISSING], np.int32)[coded.indices.fill_null(-1).to_numpy()]


def _is_given(value: Any) -> bool:
    return value is not None and value != "" and value == value  # NaN is not.


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        word = value.lower()
        if word in NO_VALUE or word in ("true", "false"):
            return {"true": True, "false": False}.get(word)
        if not _NUMBER.fullmatch(value) or len(value) > 40:
            return value
        value = int(value) if value.lstrip("-").isdigit() else float(value)
    return int(value) if isinstance(value, float) and math.isfinite(value) and value == int(value) else value
