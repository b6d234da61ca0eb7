"""Checks a batch of one column, and converts it to numbers, ids or lists."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.errors import DataError
from partition.ingest.names import SPLIT_WORDS, mask_split
from partition.ingest.tables import Table

NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "<na>", "nat"]
_NO_ID = ["", "#N/A", "N/A", "n/a", "NULL", "null", "NaN", "nan", "\\N", "<NA>", "#REF!", "#VALUE!"]
_DOUBTFUL_ID = ["NA", "None"]  # Namibia, or nothing.
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
AS_IS = " (data.verbatim=true takes text as it is written)"
_NUMBERS_NEEDED = "numbers or lists of numbers are needed"


def is_text(values: pa.Array) -> bool:
    return pa.types.is_large_string(values.type)


def is_list(values: pa.Array) -> bool:
    return hasattr(values.type, "value_field")


def to_mask(values: pa.Array) -> np.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def simplified(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with one type for all text and one for decimals."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if pa.types.is_dictionary(values.type):
        return simplified(values.dictionary).take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType):
        return simplified(values.storage)
    if values.type == pa.binary(16):
        return _spell_uuids(values)
    if pa.types.is_struct(values.type) and values.type.names == ["type", "size", "indices", "values"]:
        return _expand_spark_vectors(values)
    if pa.types.is_float16(values.type):
        return values.cast(pa.float32())
    if pa.types.is_string(values.type) or pa.types.is_string_view(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_decimal(values.type):
        text = values.cast(pa.large_string())
        return text.cast(pa.float64()) if values.type.scale else as_integers(text)
    return values


def _spell_uuids(values: pa.Array) -> pa.Array:
    """Writes 16 bytes as a UUID is usually written."""
    content = memoryview(values.buffers()[1] or b"")[16 * values.offset : 16 * (values.offset + len(values))]
    digits = pa.Array.from_buffers(pa.binary(32), len(values), [None, pa.py_buffer(content.hex().encode())])
    text = pc.replace_substring_regex(digits.cast(pa.large_string()), "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    return pc.if_else(values.is_valid(), text, None)


def _expand_spark_vectors(vectors: pa.Array) -> pa.Array:
    """Turns Spark ML's vectors into lists. Those of type 0 are sparse: a size, and indices beside the values."""
    kinds, sizes, indices, values = vectors.flatten()
    is_sparse = to_mask(pc.equal(kinds, 0))
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), counts)
    rows = np.repeat(np.arange(len(vectors)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    given = indices.filter(is_sparse).flatten().to_numpy()
    if len(given) != is_sparse[rows].sum() or ((given < 0) | (given >= lengths[rows[is_sparse[rows]]])).any():
        return vectors  # Not what Spark writes, so it is refused for its type.
    places[is_sparse[rows]] = given
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    dense = np.zeros(offsets[-1], np.float32)
    dense[offsets[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=vectors.is_null())


def without_missing(values: pa.Array, spellings: list[str] | None) -> pa.Array:
    """Puts null for the user's spellings of "no value". A number matches however it is written."""
    if not spellings:
        return values
    numbers = pa.array([float(word) for word in spellings if re.match(NUMBER, word)], pa.float64())
    if is_text(values):
        is_missing = pc.is_in(values, pa.array(spellings, values.type))
        if len(numbers):
            written = pc.if_else(_matching(values, NUMBER), values, None).cast(pa.float64())
            is_missing = pc.or_(is_missing, pc.is_in(written, numbers))
    elif pa.types.is_floating(values.type):
        is_missing = pc.is_in(values, numbers.cast(values.type, safe=False))
    elif pa.types.is_integer(values.type):
        is_missing = pc.is_in(values.cast(pa.float64(), safe=False), numbers)
    else:
        return values
    return pc.if_else(is_missing, None, values)


def given_values(values: pa.Array, keep_places: bool = False) -> pa.Array:
    """Leaves out null, NaN and the usual words for no value or, to `keep_places`, makes them null."""
    if is_text(values):
        values = pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(NO_VALUE, values.type)), None, values)
    elif pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    return values if keep_places else values.drop_null()


def as_integers(text: pa.Array) -> pa.Array:
    """Text as int64 if that loses nothing, which "007" or "+7" would; otherwise the text."""
    try:
        integers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return text
    return text if pc.equal(integers.cast(text.type), text).false_count else integers


def _matching(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)


@dataclass
class Cells:
    table: Table
    name: str
    values: pa.Array
    row_name: Callable[[int], str]
    verbatim: bool

    @property
    def may_have_slips(self) -> bool:
        """Whether to look for what people and spreadsheets do to a text file."""
        return self.table.is_text and not self.verbatim

    def refuse(self, bad: np.ndarray | pa.Array, reason: str) -> None:
        """Raises for the first row at which `bad` holds, if there is one."""
        if bad.any() if isinstance(bad, np.ndarray) else bad.true_count:
            row = int((bad if isinstance(bad, np.ndarray) else to_mask(bad)).argmax())
            value = self.values[row].as_py()
            shown = "no value" if value is None else repr(value)
            shown = shown if len(shown) <= 60 else shown[:57] + "..."
            raise DataError(f"{self.where}: {self.row_name(row)} has {shown}; {reason}")

    @property
    def where(self) -> str:
        return f"{self.table.file}, column {self.name!r}"

    def wrong_type(self, wanted: str) -> DataError:
        return DataError(f"{self.where}: its type is {self.values.type}; {wanted}")

    def one_line(self) -> None:
        if self.table.is_text and is_text(self.values):
            self.refuse(pc.match_substring(self.values, "\n"), "a quote seems not to be closed")

    def find_missing_ids(self, doubtful: bool) -> pa.Array:
        """Marks the cells that hold no id. `NA` and `None` are among them if `doubtful` ones are."""
        is_missing = self.values.is_null(nan_is_null=True)
        if not is_text(self.values) or self.verbatim:
            return is_missing
        return pc.or_(is_missing, pc.is_in(self.values, pa.array(_NO_ID + _DOUBTFUL_ID * doubtful, self.values.type)))

    def ids(self) -> pa.Array:
        """Integers or text."""
        values = self.values
        if values.null_count:
            self.refuse(values.is_null(), "an id is needed")
        self.refuse(self.find_missing_ids(doubtful=False), "an id is needed" + AS_IS * is_text(values))
        if pa.types.is_floating(values.type):
            # Beyond its mantissa a float has already lost digits.
            numbers = values.to_numpy()
            whole = (np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)) & (numbers == np.round(numbers))
            self.refuse(~whole, "ids are integers or text" + AS_IS * self.table.is_text)
            return pa.array(numbers.astype(np.int64))
        if not (is_text(values) or pa.types.is_integer(values.type)):
            raise self.wrong_type("ids are integers or text")
        if self.may_have_slips:
            values = as_integers(values)
        if not (self.table.is_text and is_text(values)):
            return values
        self.one_line()
        words = _matching(values, NUMBER).false_count
        if self.may_have_slips and words == 1:
            self.refuse(
                _matching(values, r"(?i)^(grand )?(totals?|sum):?$"), f"this seems to be a row of totals{AS_IS}"
            )
        if self.verbatim or words or not _matching(values, r"\.|[eE]\+").true_count:
            return values
        self.refuse(_matching(values, r"^-?\d(\.\d{0,14})?[eE]\+"), "a spreadsheet seems to have rounded this id")
        return replace(self, values=values.cast(pa.float64())).ids()

    def with_decimal_points(self) -> pa.Array:
        text, marks = self.values, self.table.marks if self.table.decimal_comma else None
        if marks is None or not is_text(text):
            return text
        # In one file, 1.234 and 1,234 cannot both be fractions.
        commas, points = _matching(text, r"^[-+]?\d*,\d+([eE][-+]?\d+)?$"), _matching(text, r"^[-+]?\d*\.\d+$")
        marks.update(mark for mark, found in ((",", commas), (".", points)) if found.true_count)
        if len(marks) > 1:
            self.refuse(pc.or_(commas, points), "the file has both decimal commas and points, or groups its digits")
        return pc.if_else(commas, pc.replace_substring(text, ",", "."), text) if commas.true_count else text

    def matrix(self, width: int | None = None) -> np.ndarray:
        """Numbers or vectors as float32 [rows, width]. NaN stands for what is missing, also at a short vector's end."""
        values, lengths = self._flat_numbers()
        width = int(lengths.max(initial=0)) if width is None else width
        self.refuse(lengths > width, f"the other vectors have {width} values")
        if len(values) == len(lengths) * width:
            return values.reshape(len(lengths), width)
        matrix = np.full((len(lengths), width), np.nan, np.float32)
        matrix[np.arange(width) < lengths[:, None]] = values
        return matrix

    def lengths(self) -> np.ndarray:
        return self._flat_numbers()[1]

    def _flat_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        values = self.with_decimal_points()
        if is_text(values):
            try:
                values = values.cast(pa.float32())
            except pa.ArrowInvalid:
                values = self._number_lists(values)
        if is_list(values):
            lengths, values = pc.list_value_length(values).fill_null(0).to_numpy(), simplified(values.flatten())
        else:
            lengths, values = to_mask(values.is_valid()).view(np.uint8), values.drop_null()
        try:
            if not (pa.types.is_nested(values.type) or pa.types.is_temporal(values.type)):
                return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False), lengths
        except pa.ArrowException:
            pass
        raise self.wrong_type(_NUMBERS_NEEDED)

    def _number_lists(self, text: pa.Array) -> pa.Array:
        """Cells such as `1.5`, `true`, `n/a` or `[1, 2]`, each as a list."""
        self.refuse(
            _matching(text, r"^[-+]?\d+(,\d+|([, ]\d{3})+([.,]\d+)?|(\.\d{3})+,\d+)$"),
            "write numbers with a decimal point and no grouping, and vectors in brackets",
        )
        text = pc.utf8_lower(pc.utf8_trim(text, "[] \t\n"))
        text = pc.if_else(pc.is_in(text, pa.array(NO_VALUE, text.type)), None, text)
        lists = pc.split_pattern_regex(text, r"\s*,\s*|\s+")
        words = pc.if_else(pc.is_in(lists.values, pa.array(NO_VALUE, text.type)), "nan", lists.values)
        for word, digit in (("true", "1"), ("false", "0")):
            words = pc.if_else(pc.equal(words, word), digit, words)
        bad = np.zeros(len(text), bool)
        bad[pc.list_parent_indices(lists).to_numpy()[~to_mask(_matching(words, rf"{NUMBER}|^nan$|^[-+]?inf"))]] = True
        if bad.sum() < len(text) - text.null_count:
            self.refuse(bad, f"{_NUMBERS_NEEDED}; mend the cell, or list it under `missing` if it means no value")
        self.refuse(bad, f"{_NUMBERS_NEEDED} (`missing` lists words for no value; `encode: categorical` takes others)")
        return pa.ListArray.from_arrays(lists.offsets, words.cast(pa.float32()))

    def lists(self, separator: str | None) -> pa.Array:
        """Lists as they are; text in brackets, or with a separator, as lists of text."""
        text = self.values
        if is_list(text):
            return text
        if not is_text(text):
            return pa.ListArray.from_arrays(np.arange(len(text) + 1, dtype=np.int32), text, mask=text.is_null())
        self.one_line()
        bracketed = _matching(text, r"^\[.*\]$")
        if separator is None:
            self.refuse(
                pc.and_not(_matching(text, r"[,;|\s]"), bracketed), "say what separates values with `separator`"
            )
        # Python writes ['a', 'b'], JSON ["a","b"], and NumPy [1 2].
        inner = pc.replace_substring_regex(text, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
        marked = pc.if_else(
            _matching(text, r"""^\[\s*['"]"""),
            pc.replace_substring_regex(inner, r"""['"]\s*,?\s*['"]""", "\x1f"),
            pc.replace_substring_regex(inner, r"\s*,\s*", "\x1f"),
        )
        marked = pc.if_else(
            _matching(text, r"^\[[-+\d.\se]*\]$"), pc.replace_substring_regex(inner, r"\s+", "\x1f"), marked
        )
        marked = pc.if_else(bracketed, marked, pc.replace_substring(text, separator or "\x1f", "\x1f"))
        lists = pc.split_pattern(marked, "\x1f")
        return pa.ListArray.from_arrays(lists.offsets, pc.utf8_trim_whitespace(lists.values), mask=lists.is_null())

    def weights(self) -> np.ndarray:
        weights = self.matrix(1)[:, 0]
        self.refuse(~np.isfinite(weights), 'a weight is a finite number (`weight: ""` ignores the column)')
        self.refuse(weights < 0, 'a weight cannot be negative (`weight: ""` ignores the column)')
        return weights + np.float32(0)  # Rows pair off by their bytes, so -0 must be 0.

    def splits(self) -> np.ndarray:
        if self.values.null_count == len(self.values):
            return np.zeros(len(self.values), np.int8)
        if not is_text(self.values):
            raise self.wrong_type("a split is train, val, test or empty")
        known, coded = SPLIT_WORDS | dict.fromkeys(NO_VALUE, 0), self.values.fill_null("").dictionary_encode()
        codes = np.array([known.get(word.strip().lower(), -1) for word in coded.dictionary.to_pylist()], np.int8)
        codes = codes[coded.indices.to_numpy()]
        self.refuse(codes < 0, "a split is train, val, test or empty")
        return codes

    def folds(self) -> np.ndarray:
        folds = np.nan_to_num(self.matrix(1)[:, 0], nan=-1)
        self.refuse((folds != np.round(folds)) | (folds >= 2**16), "folds are numbered from 0")
        return np.maximum(folds, -1).astype(np.int32)


def combine_masks(*masks: Cells) -> np.ndarray:
    """Makes one split of columns such as `train_mask` and `test_mask`."""
    codes = np.zeros(len(masks[0].values), np.int8)
    for mask in masks:
        flags = np.nan_to_num(mask.matrix(1)[:, 0])
        mask.refuse((flags != 0) & (flags != 1), 'a mask is true or false (`split: ""` ignores the masks)')
        mask.refuse((flags == 1) & (codes != 0), "another mask holds it too, and a row is in one split")
        codes[flags == 1] = mask_split(mask.name) or 0
    return codes
