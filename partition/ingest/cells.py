"""Checks a column and converts it to what the store holds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.errors import DataError
from partition.ingest.tables import Table
from partition.manifest import SPLITS

_SPLIT_WORDS = SPLITS | {"training": 1, "valid": 2, "validation": 2, "dev": 2, "testing": 3}
_NO_VALUE = ["", "na", "n/a", "nan", "null", "none"]
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def is_text(values: pa.ChunkedArray) -> bool:
    kind = values.type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def as_integers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text as int64 if that loses nothing, which "007" or "+7" would; otherwise the text."""
    try:
        integers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return text
    return integers if pc.all(pc.equal(integers.cast(text.type), text), min_count=0).as_py() else text


@dataclass
class Cells:
    table: Table
    position: int
    values: pa.ChunkedArray
    row_name: Callable[[int], str] = lambda row: f"row {row + 1}"

    def __post_init__(self) -> None:
        if pa.types.is_dictionary(self.values.type):
            self.values = self.values.cast(self.values.type.value_type)
        if is_text(self.values):
            self.values = self.values.cast(pa.large_string())

    def refuse(self, bad: np.ndarray | pa.ChunkedArray, reason: str) -> None:
        """Raises for the first row at which `bad` holds, if there is one."""
        if not isinstance(bad, np.ndarray):
            bad = bad.fill_null(False).to_numpy()
        if bad.any():
            row, count = int(bad.argmax()), np.count_nonzero(bad)
            value = self.values[row].as_py()
            shown = "no value" if value is None else repr(value)
            shown = shown if len(shown) <= 60 else shown[:57] + "..."
            more = f" ({count:,} such rows)" if count > 1 else ""
            raise DataError(f"{self._where}: {self.row_name(row)} has {shown}; {reason}{more}")

    @property
    def _where(self) -> str:
        return f"{self.table.file}, column {self.table.name(self.position)!r}"

    def _wrong_type(self, wanted: str) -> DataError:
        return DataError(f"{self._where}: its type is {self.values.type}; {wanted}")

    def _one_line(self) -> None:
        if self.table.is_text:
            self.refuse(pc.match_substring(self.values, "\n"), "a quote seems not to be closed")

    def ids(self) -> pa.ChunkedArray:
        values = self.values
        self.refuse(values.is_null(), "an id is needed")
        if pa.types.is_floating(values.type):
            # Beyond its mantissa a float has already lost digits.
            limit = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
            numbers = values.to_numpy()
            self.refuse(~(np.abs(numbers) < limit) | (numbers != np.round(numbers)), "ids are integers or text")
            return values.cast(pa.int64())
        if not (is_text(values) or pa.types.is_integer(values.type)):
            raise self._wrong_type("ids are integers or text")
        self._one_line()
        return as_integers(values) if self.table.is_text else values

    def matrix(self) -> np.ndarray:
        """Numbers, or vectors of one length, as float32 of shape [rows, width]."""
        values = self.values
        self.refuse(values.is_null(), "a number is needed")
        if is_text(values):
            values = self._number_lists(values)
        width = 1
        if pa.types.is_nested(values.type):
            if not hasattr(values.type, "value_type"):
                raise self._wrong_type("numbers or lists of numbers are needed")
            lengths = pc.list_value_length(values)
            self.refuse(pc.equal(lengths, 0), "a vector needs at least one value")
            width = pc.mode(lengths)[0]["mode"].as_py()
            self.refuse(pc.not_equal(lengths, width), f"the other vectors have {width} values")
            values = pc.list_flatten(values)
        if is_text(values):
            values = pc.if_else(pc.match_substring_regex(values, _NUMBER), values, None)
        try:
            values = values.cast(pa.float32(), safe=False)
        except pa.ArrowException:
            raise self._wrong_type("numbers or lists of numbers are needed") from None
        matrix = values.to_numpy().reshape(len(self.values), width)
        self.refuse(~np.isfinite(matrix).all(1), "only finite numbers can be used")
        return matrix

    def _number_lists(self, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """Cells such as `1.5`, `true` or `[1, 2]`, each as a list of text."""
        text = self._decimal_points(text)
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(pc.ascii_lower(text), word), pa.scalar(digit, text.type), text)
        self.refuse(
            pc.match_substring_regex(text, r"^[-+]?\d+(,\d+|([, ]\d{3})+(\.\d+)?)$"),
            "write numbers with a decimal point and no grouping, and vectors in brackets",
        )
        return pc.split_pattern_regex(pc.utf8_trim(text, "[] \t\n"), r"\s*,\s*|\s+")

    def _decimal_points(self, text: pa.ChunkedArray) -> pa.ChunkedArray:
        if self.table.decimal_comma and not pc.any(pc.match_substring_regex(text, r"[.\[]")).as_py():
            return pc.replace_substring(text, ",", ".")
        return text

    def numbers(self) -> np.ndarray:
        matrix = self.matrix()
        if matrix.shape[1] != 1:
            raise self._wrong_type("one number a row is needed")
        return matrix[:, 0]

    def weights(self) -> np.ndarray:
        weights = self.numbers()
        self.refuse(weights < 0, 'a weight cannot be negative (`weight: ""` ignores the column)')
        return weights

    def times(self) -> np.ndarray:
        """Integers as they are, other numbers as float64, and dates as microseconds since 1970."""
        self.refuse(self.values.is_null(), "a time is needed")
        values = self.values
        if is_text(values):
            numeric = pc.all(pc.match_substring_regex(values, _NUMBER)).as_py()
            zoned = pc.any(pc.match_substring_regex(values, r":.*(Z|[-+][\d:]+)$")).as_py()
            values = as_integers(values)
            kind = pa.float64() if numeric else pa.timestamp("us", "UTC" if zoned else None)
        else:
            kind = pa.timestamp("us") if pa.types.is_temporal(values.type) else pa.float64()
        try:
            values = values.cast(pa.int64()) if pa.types.is_integer(values.type) else values.cast(kind, safe=False)
        except pa.ArrowException as error:
            raise DataError(
                f'{self._where}: times are numbers or ISO 8601 dates, and `time: ""` ignores the column ({error})'
            ) from None
        times = (values.cast(pa.int64()) if pa.types.is_temporal(values.type) else values).to_numpy()
        self.refuse(~np.isfinite(times), "a time is needed")
        return times

    def splits(self) -> np.ndarray:
        if self.values.null_count == len(self.values):
            return np.zeros(len(self.values), np.int8)
        if not is_text(self.values):
            raise self._wrong_type("a split is train, val, test or empty")
        words = pc.utf8_lower(pc.utf8_trim_whitespace(self.values.fill_null("")))
        known = _SPLIT_WORDS | dict.fromkeys(_NO_VALUE, 0)
        found = pc.index_in(words, pa.array(list(known), words.type))
        self.refuse(found.is_null(), "a split is train, val, test or empty")
        return np.array(list(known.values()), np.int8)[found.to_numpy()]

    def labels(self) -> pa.ChunkedArray:
        """Integers, booleans, text or floats, with null where a row has no label."""
        values = self.values
        self._one_line()
        if self.table.is_text:
            given = pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(_NO_VALUE, values.type)), None, values)
            given = self._decimal_points(given)
            # Codes such as "01" stay text.
            if pc.all(pc.match_substring_regex(given, r"^-?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?$")).as_py():
                values = as_integers(given)
                values = values.cast(pa.float64()) if is_text(values) else values
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values).cast(pa.float64())
            self.refuse(pc.is_inf(values), "a label is finite")
            whole = pc.and_(pc.equal(pc.round(values), values), pc.less(pc.abs(values), 2.0**53))
            return values.cast(pa.int64()) if pc.all(whole).as_py() else values
        if pa.types.is_integer(values.type):
            return values.cast(pa.int64())
        if is_text(values):
            return pc.if_else(pc.equal(values, ""), None, values)
        if pa.types.is_boolean(values.type) or pa.types.is_null(values.type):
            return values
        raise self._wrong_type("a label is one integer, number, boolean or text")

    def folds(self) -> np.ndarray:
        folds = self.labels()
        if not pa.types.is_integer(folds.type):
            raise self._wrong_type("folds are numbered from 0")
        self.refuse(pc.greater_equal(folds, 2**31), "folds are numbered from 0")
        return np.maximum(folds.fill_null(-1).to_numpy(), -1).astype(np.int32)


def concatenate(pieces: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Joins ids or labels from several files: as text where some are text, or too large for one integer type."""
    kinds = {piece.type for piece in pieces if piece.null_count < len(piece)} or {pa.int64()}
    if len(kinds) == 1:
        kind = kinds.pop()
    elif all(map(pa.types.is_integer, kinds)) and pa.uint64() not in kinds:
        kind = pa.int64()
    else:
        kind = pa.float64() if kinds == {pa.int64(), pa.float64()} else pa.large_string()
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.cast(kind).chunks], kind)
