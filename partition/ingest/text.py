"""Delimited text. Arrow parses it; this module settles the delimiter, the header, and which lines are not data."""

import copy
import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from itertools import compress, islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from partition.config import EdgeTableConfig, TableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.hashing import hash_ids, hash_pairs
from partition.ingest.feeds import FeedTable, feed_array
from partition.ingest.files import count_lines, open_content
from partition.ingest.lines import ByteRange, find_line_range, open_range
from partition.ingest.names import ENDS, is_id_name
from partition.ingest.tables import BLOCK_BYTES, Batches, Table, fold_name

log = logging.getLogger(__name__)

_USUAL_NAMES = {"id", "src", "dst", "source", "target", "from", "to", "label", "feat", "weight", "split", "graph_id"}
_USUAL_NAMES |= {
    "time",
    "timestamp",
    "relation",
    "node_id",
    "user_id",
    "item_id",
    *(name for pair in ENDS for name in pair),
}
_COLUMN_KEYS = {"id", "src", "dst", "label", "split", "time", "weight", "relation", "graph", "pos"}
_COMMENT = r"^([#%]+(\s|$)|%%)"  # "#python,#java" is an edge.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SAMPLE_BYTES = 1 << 16
_FEW_LINES = 32
_MOST_TITLE_LINES = 20
_WHITESPACE = ""  # as a delimiter: any run of spaces and tabs
_LEAST_LONG_ROW = 8
_MOST_PADDED_ROWS = 1 << 14

csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))  # Its default is less than a line may have.


class ShortRowError(DataError):
    """A row has fewer cells than the first."""


class UnclearHeaderError(DataError):
    """The first row may be a header, or data."""


def _is_data(line: str) -> bool:
    return bool(line.strip(' \t\n,;|"')) and not (line[0] in "#%" and re.match(_COMMENT, line))


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == _WHITESPACE:
        return [line.split() for line in lines]
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _decode(content: IO[bytes], config: TableConfig) -> IO[str]:
    return io.TextIOWrapper(content, "utf-8-sig" if config.encoding in (None, "utf-8") else config.encoding)


def _read_next_data_line(stream: IO[str], passed: list[str]) -> str:
    """Returns the next line of data, or "" at the end. Blank lines and comments before it are added to `passed`."""
    line = stream.readline()
    while line and not _is_data(line):
        passed.append(line)
        line = stream.readline()
    return line


def read_two_long_rows(file: Location, config: TableConfig, key: str) -> Table | None:
    """Reads an `edge_index` that was saved as text: a line of sources above a line of destinations."""
    if not isinstance(config, EdgeTableConfig) or config.header or (config.src, config.dst) != (None, None):
        return None
    with open_content(file, key=key) as (content, _):
        lines = list(islice(filter(_is_data, islice(_decode(content, config), config.skip, None)), 3))
    if len(lines) != 2:
        return None
    rows = [re.split(r"[\s,;]+", line.strip()) for line in lines]
    if not (len(rows[0]) == len(rows[1]) > 2 and all(_NUMBER.fullmatch(cell) for row in rows for cell in row)):
        return None
    if not all(float(cell).is_integer() for row in rows for cell in row) or config.weight is not None:
        return None
    if len(rows[0]) < _LEAST_LONG_ROW:
        raise DataError(
            f"{file} may hold two edges, or {len(rows[0])} sources above their destinations; set {key}.src=0 for the "
            "first, or save it with an edge on each line"
        )
    table = FeedTable(file, len(rows[0]), {"src": feed_array(np.array(rows[0])), "dst": feed_array(np.array(rows[1]))})
    table.is_text = True
    return table


class TextTable(Table):
    """A CSV, TSV or space-separated file. Cells are read as text, so that "007" survives; blank ones are null."""

    file: Location
    is_text = True
    is_counted = False
    _span: ByteRange | None = None
    """The bytes that it reads, if it is a piece of the file."""

    def __init__(
        self, file: Location, config: TableConfig, key: str, known: Collection[str] = (), model: Table | None = None
    ) -> None:
        """A `model` is the first of several files. One whose first few lines read as it does is searched no further."""
        self._known = list(map(fold_name, known))
        self.file = file
        self._key = key
        self._config = config
        self.marks = set()
        with open_content(file, key=key) as (content, _):
            stream = _decode(content, config)
            lines = [stream.readline() for _ in range(config.skip)]
            line = _read_next_data_line(stream, lines)
            declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', line)  # Excel's way to name the delimiter.
            if declared:
                lines.append(line)
                line = _read_next_data_line(stream, lines)
            sample = line + stream.read(_SAMPLE_BYTES) + stream.readline()
            if "\0" in line:
                raise DataError(f"{file} is not UTF-8 text; if it is text, set {key}.encoding, as in utf-16-le")
            self._has_comments = any(re.match(_COMMENT, line) for line in lines)
            delimiter = declared[1] if declared else None
            if not (isinstance(model, TextTable) and self._follow_model(model, sample, len(lines), delimiter)):
                self._find_layout(list(io.StringIO(sample)), len(lines), delimiter)

    def _follow_model(self, model: "TextTable", sample: str, num_passed: int, delimiter: str | None) -> bool:
        """Finds the layout from a few lines, and tells whether it is that of the `model`."""
        few_lines = list(islice(io.StringIO(sample), _FEW_LINES))
        with suppress(UnclearHeaderError):
            self._find_layout(few_lines, num_passed, delimiter)
            has_later_quotes = '"' in sample if self._delimiter == _WHITESPACE else f'{self._delimiter} "' in sample
            is_alike = (self._delimiter, self.width, self.names) == (model._delimiter, model.width, model.names)
            return is_alike and self.rows > 0 and not has_later_quotes
        return False

    def _find_layout(self, sample: list[str], num_passed: int, delimiter: str | None) -> None:
        """Settles the titles, the delimiter and the header, from the lines that follow the first `num_passed`."""
        titles = self._count_title_lines(sample) if self._config.header is not False else 0
        self._skip = num_passed + titles
        sample = list(filter(_is_data, sample[titles:]))
        self._delimiter = delimiter or (self._find_delimiter(sample) if sample else ",")
        rows = _split_lines(sample, self._delimiter)
        self._spaced_quotes = any(f'{self._delimiter} "' in line for line in sample)
        self._first_line = sample[0] if sample else ""
        self.decimal_comma = self._delimiter in (";", "\t")
        self.width = len(rows[0]) if rows else 0
        self.names = None
        header = bool(rows) and (self._has_header(rows) if self._config.header is None else self._config.header)
        self.names = rows[0] if header else None
        self.rows = count_lines(self.file) if len(rows) > header else 0

    def _find_delimiter(self, lines: list[str]) -> str:
        """Returns the delimiter of the first line that gives every line the same number of cells."""
        unquoted = re.sub(r'"[^"]*"', "x", lines[0]).strip(" \n")
        delimiters = [delimiter for delimiter in "\t;,|" if delimiter in unquoted]
        if not re.search(r"\.[ct]sv", self.file.name.lower()):
            if not delimiters and " " in unquoted:
                return " " if any('"' in line for line in lines) else _WHITESPACE
            # An edge list of numbers may mix tabs and spaces.
            words = _split_lines(lines, _WHITESPACE)
            if (
                delimiters == ["\t"]
                and isinstance(self._config, EdgeTableConfig)
                and words != _split_lines(lines, "\t")
            ):
                are_numbers = all(_NUMBER.fullmatch(word) for row in words for word in row)
                delimiters = [_WHITESPACE] if are_numbers and len(set(map(len, words))) == 1 else delimiters
        even = [delimiter for delimiter in delimiters if len({len(row) for row in _split_lines(lines, delimiter)}) == 1]
        return next(iter(even + delimiters), ",")

    def _list_configured_names(self) -> set[str]:
        """Returns the names that the config gives to columns."""
        settings = self._config.model_dump(include=_COLUMN_KEYS)
        features = [feature.column for feature in self._config.features or []]
        columns = [*features, *(settings.pop("label") or []), *settings.values(), *getattr(self._config, "links", {})]
        return {
            fold_name(column)
            for column in columns
            if isinstance(column, str) and column and not re.search(r"\.\.|\.npy$", column)
        }

    def _count_title_lines(self, lines: list[str]) -> int:
        """Counts the lines above a row of known column names. Each must be unlike a row of the table."""
        known = _USUAL_NAMES | self._list_configured_names()
        for count, line in enumerate(lines[:_MOST_TITLE_LINES]):
            delimiter = self._find_delimiter([line])
            names = list(filter(None, map(fold_name, next(iter(_split_lines([line], delimiter)), []))))
            if len(known.intersection(names)) >= 2:
                above = [list(filter(str.strip, row)) for row in _split_lines(lines[:count], delimiter)]
                return count if all(len(row) != len(names) for row in above) else 0
        return 0

    def _has_header(self, rows: list[list[str]]) -> bool:
        """Tells whether the first row is a header, and raises an error where it may be either."""
        first = [fold_name(cell) for cell in rows[0]]
        usual = _USUAL_NAMES.intersection(first)
        if self._list_configured_names() or len(usual) >= 2 or "id" in usual or set(self._known) & set(first):
            return True
        if not first[0] and all(first[1:]) and all(row[0].strip() for row in rows[1:]):  # pandas' index has no name.
            return True
        if len(first) > 1 and all(is_id_name(name) and "_" in name and not re.search(r"\d", name) for name in first):
            return True
        seconds_below = [row[1:2] for row in rows[1:] if row != rows[0]]
        may_be_triple = len(first) == 3 and not usual and not _NUMBER.fullmatch(first[1])
        if may_be_triple and rows[0][1:2] in seconds_below:
            return False  # A triple, whose relation comes again.
        numeric = [bool(_NUMBER.fullmatch(cell)) for cell in first]
        for position, is_number in enumerate(numeric):
            below = [row[position].strip() for row in rows[1:] if position < len(row)]
            if first[position] and not is_number and below and all(map(_NUMBER.fullmatch, below)):
                if not any(numeric):
                    log.info(f"The first row of {self.file} has words above numbers, so it is taken as a header")
                    return True
                break
        else:
            # pandas names unnamed columns 0, 1, 2.
            numbers = list(compress(first, numeric))
            counts_up = len(first) > 2 and len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
            if numbers and not usual and not counts_up and not self._may_be_numbered_header(rows):
                return False
        raise UnclearHeaderError(
            f"cannot tell whether the first row of {self.file} ({', '.join(rows[0][:4])[:200]}) is a header; set "
            f"{self._key}.header to true or false or, if it is a title, {self._key}.skip to the number of title lines"
        )

    def _may_be_numbered_header(self, rows: list[list[str]]) -> bool:
        """Tells whether a first row of `0,1` or `0` may be how pandas names the columns of an unnamed frame."""
        if rows[0] not in (["0"], ["0", "1"]) or len(rows) == 1:
            return False
        # pandas writes no comments, and no spaces around its delimiter.
        if self._has_comments or " " in self._first_line or self._delimiter == _WHITESPACE:
            return False
        if self.file.name == "edge.csv.gz" and (self.file.parent / "num-edge-list.csv.gz").exists():
            return False  # OGB's raw files have no header.
        if not all(row and row[0].strip().isdecimal() for row in rows):
            return True
        if len(rows[0]) == 1:
            return [int(row[0]) for row in rows] != list(range(len(rows)))
        # That the rows are in order says nothing: the header would sort first too.
        return len(rows) == 2 or not self._lists_every_reverse()

    def _lists_every_reverse(self) -> bool:
        """Tells whether each edge of the whole file, with its first row as one, is listed as often as its reverse.

        An edge adds its hash to a sum and its reverse takes it away, so no edge is held in memory.
        """
        balance = 0
        for ends in self.batches([0, 1], BLOCK_BYTES):
            src, dst = (hash_ids(end.fill_null(""), 0) for end in ends)
            hashes = hash_pairs(src, dst)
            balance += int(hashes[src < dst].sum()) - int(hashes[src > dst].sum())
        return balance % 2**64 == 0

    def cut_lines(self, first: int, last: int) -> Table | None:
        if self._config.encoding not in (None, "utf-8") or not self._delimiter.isascii():
            return None
        piece = copy.copy(self)
        piece._span = find_line_range(self.file, (first / self.rows, last / self.rows), self._skip, self._delimiter)
        piece._skip = 0 if first else self._skip
        return piece if piece._span else None

    def batches(self, positions: list[int], rows: int) -> Batches:
        if self._span and self._span[0] == self._span[1]:
            return
        wanted = list(dict.fromkeys([0, *positions]))
        has_header = self.names is not None and not (self._span and self._span[0])
        read_blocks = self._read_padded if self._config.pad_rows else self._read_blocks
        for cells in read_blocks(wanted):
            if not len(cells[0]):
                continue
            columns = {position: column[int(has_header) :] for position, column in zip(wanted, cells, strict=True)}
            has_header = False
            kept = self._find_data_rows(columns)
            if not pc.all(kept, min_count=0).as_py():
                columns = {position: column.filter(kept) for position, column in columns.items()}
            yield [columns[position] for position in positions]

    def _make_row_error(self, text: str, count: int, number: int | None = None) -> DataError:
        where = f"line {number:,}" if number else "a line"
        if count < self.width:
            advice = f"if it lacks only its last, empty cells, set {self._key}.pad_rows=true"
        else:
            advice = f"quote a cell that holds the delimiter or, if the first row is a title, set {self._key}.skip"
        mismatch = f"Expected {self.width} columns, got {count}"
        error = ShortRowError if count < self.width else DataError
        return error(f"cannot read {self.file}, {where} ({text[:80]!r}): {mismatch}; {advice}")

    def _read_blocks(self, wanted: list[int]) -> Iterator[list[pa.Array]]:
        by_line = self._delimiter == _WHITESPACE
        refused = list[DataError]()
        names = list(map(str, range(1 if by_line else self.width)))

        def judge_row(row: pyarrow.csv.InvalidRow) -> str:
            if not _is_data(row.text):
                return "skip"
            refused.append(self._make_row_error(row.text, row.actual_columns, row.number))
            return "error"

        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=BLOCK_BYTES,
                skip_rows=self._skip,
                column_names=names,
                encoding=self._config.encoding or "utf8",
            ),
            pyarrow.csv.ParseOptions(
                delimiter="\x1f" if by_line else self._delimiter,
                quote_char=not by_line and '"',
                newlines_in_values=not by_line,
                invalid_row_handler=judge_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                include_columns=names if by_line else [names[position] for position in wanted],
            ),
        )
        with open_range(self.file, self._span, key=self._key) as content:
            try:
                with pyarrow.csv.open_csv(content, *options) as blocks:
                    for block in blocks:
                        yield self._split_words(block[0], wanted) if by_line else list(map(self._trim, block.columns))
            except pa.ArrowInvalid as error:
                if refused:
                    raise refused[0] from error
                raise

    def _read_padded(self, wanted: list[int]) -> Iterator[list[pa.Array]]:
        """Arrow can only skip a short row, so these files go through Python's slower reader."""
        with open_range(self.file, self._span, key=self._key) as content:
            lines = islice(_decode(content, self._config), self._skip, None)
            parsed = csv.reader(lines, delimiter=self._delimiter) if self._delimiter else map(str.split, lines)
            rows = filter(self._is_data_row, parsed)
            while block := list(islice(rows, max(_MOST_PADDED_ROWS // self.width, 2048))):
                for row in block:
                    if any(row[self.width :]):
                        raise self._make_row_error((self._delimiter or " ").join(row), len(row))
                columns = ([row[at] if at < len(row) else "" for row in block] for at in wanted)
                yield [self._trim(pa.array(column, pa.large_string())) for column in columns]

    def _is_data_row(self, row: list[str]) -> bool:
        """Judges a parsed row as Arrow's reader would: one with all its cells is no comment for starting with `#`."""
        if self._delimiter != _WHITESPACE and len(row) == self.width:
            return True
        return _is_data((self._delimiter or " ").join(row))

    def _split_words(self, lines: pa.Array, wanted: list[int]) -> list[pa.Array]:
        lines = pc.utf8_trim_whitespace(lines)
        lines = lines.filter(pc.invert(pc.match_substring_regex(lines, f"{_COMMENT}|^$")))
        words = pc.ascii_split_whitespace(lines)
        odd = lines.filter(pc.not_equal(pc.list_value_length(words), self.width))
        if len(odd):
            raise self._make_row_error(odd[0].as_py(), len(odd[0].as_py().split()))
        return [pc.list_element(words, position) for position in wanted]

    def _trim(self, cells: pa.Array) -> pa.Array:
        if self._spaced_quotes:  # To Arrow, a quote after a space is part of the value.
            cells = pc.replace_substring_regex(cells, r'^ +"(.*)"\s*$', r"\1")
        cells = pc.utf8_trim_whitespace(cells)
        blank = pc.equal(pc.binary_length(cells), 0)
        return pc.if_else(blank, None, cells) if blank.true_count else cells

    def _find_data_rows(self, columns: dict[int, pa.Array]) -> pa.Array:
        """Marks the rows that are neither blank, nor a header or comment of a file joined into this one."""
        first = columns[0]
        kept = pc.is_valid(pc.coalesce(*columns.values()) if first.null_count else first)
        # A row of numbers that equals pandas' header of 0,1 is data.
        has_words = any(name.strip() and not _NUMBER.fullmatch(name) for name in self.names or [])
        if has_words and len(columns) > 1 and pc.equal(first, self.name(0)).true_count:
            same = (pc.equal(column, self.name(position)) for position, column in columns.items())
            kept = pc.and_not(kept, reduce(pc.and_, same).fill_null(False))
        if self._has_comments:
            kept = pc.and_not(kept, pc.match_substring_regex(first, _COMMENT).fill_null(False))
        return kept
