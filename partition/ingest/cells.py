"""Checks a batch of one column, and converts it to numbers, ids or lists."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.errors import DataError
from partition.ingest.arrow import as_integers, is_list, is_text, simplify, to_mask
from partition.ingest.missing import NO_VALUE, NUMBER
from partition.ingest.names import SPLIT_WORDS, mask_split
from partition.ingest.tables import Table

_NO_ID = ["", "#N/A", "N/A", "n/a", "NULL", "null", "NaN", "nan", "\\N", "<NA>", "#REF!", "#VALUE!"]
DOUBTFUL_ID = ["NA", "None"]  # Namibia, or nothing.
AS_IS = " (data.verbatim=true takes text as it is written)"
_ITEM_MARK = "\x1f"  # ASCII's unit separator, which no cell is expected to hold.
_NUMBERS_NEEDED = "numbers or lists of numbers are needed"


def _match(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)


@dataclass
class Cells:
    """A batch of one column, with what an error needs to name its file, its column and a row."""

    table: Table
    name: str
    values: pa.Array
    row_name: Callable[[int], str]
    verbatim: bool
    rows_before: int = 0
    """How many rows the earlier batches of this pass had."""

    @property
    def may_have_slips(self) -> bool:
        """Tells whether to look for what people and spreadsheets do to a text file."""
        return self.table.is_text and not self.verbatim

    def refuse(self, bad: np.ndarray | pa.Array, reason: str) -> None:
        """Raises an error for the first row at which `bad` holds, if there is one."""
        if not isinstance(bad, np.ndarray):
            if not bad.true_count:
                return
            bad = to_mask(bad)
        if not bad.any():
            return
        row = int(bad.argmax())
        value = self.values[row].as_py()
        shown = "no value" if value is None else repr(value)
        if len(shown) > 60:
            shown = shown[:57] + "..."
        raise DataError(f"{self.where}: {self.row_name(row)} has {shown}; {reason}")

    @property
    def where(self) -> str:
        return f"{self.table.file}, column {self.name!r}"

    def select(self, is_kept: np.ndarray) -> "Cells":
        """Returns some of the cells, whose rows keep their names in messages."""
        rows = np.flatnonzero(is_kept)
        return replace(self, values=self.values.take(rows), row_name=lambda row: self.row_name(int(rows[row])))

    def make_type_error(self, wanted: str) -> DataError:
        return DataError(f"{self.where}: its type is {self.values.type}; {wanted}")

    def refuse_line_breaks(self) -> None:
        if self.table.is_text and is_text(self.values):
            self.refuse(pc.match_substring(self.values, "\n"), "a quote seems not to be closed")

    def find_missing_ids(self, doubtful: bool) -> pa.Array:
        """Marks the cells that hold no id. `NA` and `None` are among them if `doubtful` ones are."""
        is_missing = self.values.is_null(nan_is_null=True)
        if not is_text(self.values) or self.verbatim:
            return is_missing
        spellings = _NO_ID + DOUBTFUL_ID if doubtful else _NO_ID
        return pc.or_(is_missing, pc.is_in(self.values, pa.array(spellings, self.values.type)))

    def to_ids(self) -> pa.Array:
        """Returns the cells as ids, which are integers or text. Whole floats become integers."""
        values = self.values
        if values.null_count:
            self.refuse(values.is_null(), "an id is needed")
        self.refuse(self.find_missing_ids(doubtful=False), "an id is needed" + (AS_IS if is_text(values) else ""))
        if pa.types.is_floating(values.type):
            numbers = values.to_numpy()
            # Beyond its mantissa a float has already lost digits.
            is_exact = np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
            is_whole = is_exact & (numbers == np.round(numbers))
            self.refuse(~is_whole, "ids are integers or text" + (AS_IS if self.table.is_text else ""))
            return pa.array(numbers.astype(np.int64))
        if not (is_text(values) or pa.types.is_integer(values.type)):
            raise self.make_type_error("ids are integers or text")
        if self.may_have_slips:
            values = as_integers(values)
        if not (self.table.is_text and is_text(values)):
            return values
        self.refuse_line_breaks()
        num_words = _match(values, NUMBER).false_count
        if self.may_have_slips and num_words == 1:
            is_total = _match(values, r"(?i)^(grand )?(totals?|sum):?$")
            self.refuse(is_total, f"this seems to be a row of totals{AS_IS}")
        if self.verbatim or num_words or not _match(values, r"\.|[eE]\+").true_count:
            return values
        # All are numbers, and some are written as floats.
        self.refuse(_match(values, r"^-?\d(\.\d{0,14})?[eE]\+"), "a spreadsheet seems to have rounded this id")
        return replace(self, values=values.cast(pa.float64())).to_ids()

    def use_decimal_points(self) -> pa.Array:
        """Returns the values with points for decimal commas, where the file's delimiter allows such commas."""
        text = self.values
        if not (self.table.decimal_comma and is_text(text)):
            return text
        has_comma = _match(text, r"^[-+]?\d*,\d+([eE][-+]?\d+)?$")
        has_point = _match(text, r"^[-+]?\d*\.\d+$")
        marked = {mark: cells for mark, cells in ((",", has_comma), (".", has_point)) if cells.true_count}
        for mark in sorted(marked, key=lambda mark: pc.index(marked[mark], True).as_py()):
            if self.table.marks - {mark}:  # In one file, 1.234 and 1,234 cannot both be fractions.
                self.refuse(marked[mark], "the file has both decimal commas and points, or groups its digits")
            self.table.marks.add(mark)
        return pc.if_else(has_comma, pc.replace_substring(text, ",", "."), text) if has_comma.true_count else text

    def to_matrix(self, width: int | None = None) -> np.ndarray:
        """Returns numbers or vectors as float32 [rows, width].

        NaN stands for what is missing, also at a short vector's end. With no `width`, the longest vector sets it.
        """
        values, lengths = self._flatten_numbers()
        width = int(lengths.max(initial=0)) if width is None else width
        self.refuse(lengths > width, f"the other vectors have {width} values")
        if len(values) == len(lengths) * width:
            return values.reshape(len(lengths), width)
        matrix = np.full((len(lengths), width), np.nan, np.float32)
        matrix[np.arange(width) < lengths[:, None]] = values
        return matrix

    def measure_lengths(self) -> np.ndarray:
        """Returns how many numbers each cell holds."""
        return self._flatten_numbers()[1]

    def _flatten_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all the cells' numbers end to end, as float32, and how many each cell has."""
        values = self.use_decimal_points()
        if is_text(values):
            try:
                values = values.cast(pa.float32())
            except pa.ArrowInvalid:
                values = self._parse_number_lists(values)
        if is_list(values):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            values = simplify(values.flatten())
        else:
            lengths = to_mask(values.is_valid()).view(np.uint8)
            values = values.drop_null()
        try:
            if not (pa.types.is_nested(values.type) or pa.types.is_temporal(values.type)):
                return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False), lengths
        except pa.ArrowException:
            pass
        raise self.make_type_error(_NUMBERS_NEEDED)

    def _parse_number_lists(self, text: pa.Array) -> pa.Array:
        """Parses cells such as `1.5`, `true`, `n/a` or `[1, 2]`, each into a list of numbers."""
        self.refuse(
            _match(text, r"^[-+]?\d+(,\d+|([, ]\d{3})+([.,]\d+)?|(\.\d{3})+,\d+)$"),
            "write numbers with a decimal point and no grouping, and vectors in brackets",
        )
        text = pc.utf8_lower(pc.utf8_trim(text, "[] \t\n"))
        text = pc.if_else(pc.is_in(text, pa.array(NO_VALUE, text.type)), None, text)
        lists = pc.split_pattern_regex(text, r"\s*,\s*|\s+")
        words = pc.if_else(pc.is_in(lists.values, pa.array(NO_VALUE, text.type)), "nan", lists.values)
        for word, digit in (("true", "1"), ("false", "0")):
            words = pc.if_else(pc.equal(words, word), digit, words)
        is_number = to_mask(_match(words, rf"{NUMBER}|^nan$|^[-+]?inf"))
        row_of_word = pc.list_parent_indices(lists).to_numpy()
        bad = np.zeros(len(text), bool)
        bad[row_of_word[~is_number]] = True
        if bad.sum() < len(text) - text.null_count:
            self.refuse(bad, f"{_NUMBERS_NEEDED}; mend the cell, or list it under `missing` if it means no value")
        self.refuse(bad, f"{_NUMBERS_NEEDED} (`missing` lists words for no value; `encode: categorical` takes others)")
        return pa.ListArray.from_arrays(lists.offsets, words.cast(pa.float32()))

    def to_lists(self, separator: str | None) -> pa.Array:
        """Returns a list for each cell. Text is divided if it is in brackets, or at a `separator`."""
        text = self.values
        if is_list(text):
            return text
        if not is_text(text):
            return pa.ListArray.from_arrays(np.arange(len(text) + 1, dtype=np.int32), text, mask=text.is_null())
        self.refuse_line_breaks()
        bracketed = _match(text, r"^\[.*\]$")
        if separator is None:
            self.refuse(pc.and_not(_match(text, r"[,;|\s]"), bracketed), "say what separates values with `separator`")
        # Python writes ['a', 'b'], JSON ["a","b"], and NumPy [1 2]. Each gets one mark between its items.
        inner = pc.replace_substring_regex(text, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
        at_quotes = pc.replace_substring_regex(inner, r"""['"]\s*,?\s*['"]""", _ITEM_MARK)
        at_commas = pc.replace_substring_regex(inner, r"\s*,\s*", _ITEM_MARK)
        at_spaces = pc.replace_substring_regex(inner, r"\s+", _ITEM_MARK)
        at_separator = pc.replace_substring(text, separator or _ITEM_MARK, _ITEM_MARK)
        marked = pc.if_else(_match(text, r"""^\[\s*['"]"""), at_quotes, at_commas)
        marked = pc.if_else(_match(text, r"^\[[-+\d.\se]*\]$"), at_spaces, marked)
        marked = pc.if_else(bracketed, marked, at_separator)
        lists = pc.split_pattern(marked, _ITEM_MARK)
        return pa.ListArray.from_arrays(lists.offsets, pc.utf8_trim_whitespace(lists.values), mask=lists.is_null())

    def to_weights(self) -> np.ndarray:
        weights = self.to_matrix(1)[:, 0]
        self.refuse(~np.isfinite(weights), 'a weight is a finite number (`weight: ""` ignores the column)')
        self.refuse(weights < 0, 'a weight cannot be negative (`weight: ""` ignores the column)')
        return weights + np.float32(0)  # Rows pair off by their bytes, so -0 must be 0.

    def to_splits(self) -> np.ndarray:
        """Returns 1, 2 or 3 for training, validation or test, and 0 for a row in none of them."""
        if self.values.null_count == len(self.values):
            return np.zeros(len(self.values), np.int8)
        if not is_text(self.values):
            raise self.make_type_error("a split is train, val, test or empty")
        code_of_word = SPLIT_WORDS | dict.fromkeys(NO_VALUE, 0)
        coded = self.values.fill_null("").dictionary_encode()
        codes = np.array([code_of_word.get(word.strip().lower(), -1) for word in coded.dictionary.to_pylist()], np.int8)
        codes = codes[coded.indices.to_numpy()]
        self.refuse(codes < 0, "a split is train, val, test or empty")
        return codes

    def to_folds(self) -> np.ndarray:
        """Returns each row's fold, or -1 for a row in none."""
        folds = np.nan_to_num(self.to_matrix(1)[:, 0], nan=-1)
        self.refuse((folds != np.round(folds)) | (folds >= 2**16), "folds are numbered from 0")
        return np.maximum(folds, -1).astype(np.int32)


def combine_masks(*masks: Cells) -> np.ndarray:
    """Makes one split of columns such as `train_mask` and `test_mask`."""
    codes = np.zeros(len(masks[0].values), np.int8)
    for mask in masks:
        flags = np.nan_to_num(mask.to_matrix(1)[:, 0])
        mask.refuse((flags != 0) & (flags != 1), 'a mask is true or false (`split: ""` ignores the masks)')
        mask.refuse((flags == 1) & (codes != 0), "another mask holds it too, and a row is in one split")
        codes[flags == 1] = mask_split(mask.name) or 0
    return codes
