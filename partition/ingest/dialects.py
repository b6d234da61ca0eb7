"""Finds how a file of delimited text is written: its titles, its delimiter and its header."""

import csv
import io
import logging
import re
from collections.abc import Collection
from itertools import compress, islice
from typing import IO

from partition.config import EdgeTableConfig, TableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.hashing import hash_ids, hash_pairs
from partition.ingest.files import count_lines, open_content
from partition.ingest.names import ENDS, is_id_name
from partition.ingest.tables import BLOCK_BYTES, Table, fold_name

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
COMMENT = r"^([#%]+(\s|$)|%%)"  # "#python,#java" is an edge.
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SAMPLE_BYTES = 1 << 16
_FEW_LINES = 32
_DELIMITERS = "\t;,|"
_MOST_TITLE_LINES = 20
WHITESPACE = ""  # as a delimiter: any run of spaces and tabs

csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))  # Its default is less than a line may have.


class UnclearHeaderError(DataError):
    """The first row may be a header, or data."""


def is_data_line(line: str) -> bool:
    return bool(line.strip(' \t\n,;|"')) and not (line[0] in "#%" and re.match(COMMENT, line))


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == WHITESPACE:
        return [line.split() for line in lines]
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _is_plain_header(line: str) -> bool:
    """Tells whether a line has only one possible delimiter, and at least two of the usual names."""
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in line]
    if len(delimiters) != 1:
        return False
    (names,) = _split_lines([line], delimiters[0])
    return len(_USUAL_NAMES.intersection(map(fold_name, names))) >= 2


def decode_text(content: IO[bytes], config: TableConfig) -> IO[str]:
    return io.TextIOWrapper(content, "utf-8-sig" if config.encoding in (None, "utf-8") else config.encoding)


def _read_next_data_line(stream: IO[str], passed: list[str]) -> str:
    """Returns the next line of data, or "" at the end. Blank lines and comments before it are added to `passed`."""
    line = stream.readline()
    while line and not is_data_line(line):
        passed.append(line)
        line = stream.readline()
    return line


class SniffedTable(Table):
    """A text file whose dialect is found from its first lines. `TextTable` adds the reading of its rows."""

    file: Location
    is_text = True
    is_counted = False

    def __init__(
        self, file: Location, config: TableConfig, key: str, known: Collection[str] = (), model: Table | None = None
    ) -> None:
        """A `model` is the first of several files, which the others are likely to resemble."""
        self._known = list(map(fold_name, known))
        self.file = file
        self._key = key
        self._config = config
        self.marks = set()
        with open_content(file, key=key) as (content, _):
            stream = decode_text(content, config)
            lines = [stream.readline() for _ in range(config.skip)]
            line = _read_next_data_line(stream, lines)
            declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', line)  # Excel's way to name the delimiter.
            if declared:
                lines.append(line)
                line = _read_next_data_line(stream, lines)
            sample = line + stream.read(_SAMPLE_BYTES) + stream.readline()
            if "\0" in line:
                raise DataError(f"{file} is not UTF-8 text; if it is text, set {key}.encoding, as in utf-16-le")
            self._has_comments = any(re.match(COMMENT, line) for line in lines)
            delimiter = declared[1] if declared else None
            if not self._find_layout_quickly(sample, len(lines), delimiter, model):
                self._find_layout(list(io.StringIO(sample)), len(lines), delimiter)

    def _find_layout_quickly(self, sample: str, num_passed: int, delimiter: str | None, model: Table | None) -> bool:
        """Tries a few lines, which are enough below a plain header, or where they read as those of the `model` do."""
        few_lines = list(islice(io.StringIO(sample), _FEW_LINES))
        is_sure = bool(few_lines) and self._config.header is not False and _is_plain_header(few_lines[0])
        if not (is_sure or model):
            return False
        try:
            self._find_layout(few_lines, num_passed, delimiter)
        except UnclearHeaderError:
            return False
        if isinstance(model, SniffedTable):
            is_sure |= (self._delimiter, self.width, self.names) == (model._delimiter, model.width, model.names)
        has_later_quotes = '"' in sample if self._delimiter == WHITESPACE else f'{self._delimiter} "' in sample
        has_open_quotes = any(line.count('"') % 2 for line in few_lines)
        return is_sure and self.rows > 0 and not (has_later_quotes or has_open_quotes)

    def _find_layout(self, sample: list[str], num_passed: int, delimiter: str | None) -> None:
        """Settles the titles, the delimiter and the header, from the lines that follow the first `num_passed`."""
        titles = self._count_title_lines(sample) if self._config.header is not False else 0
        self._skip = num_passed + titles
        lines = sample[titles:]
        sample = list(filter(is_data_line, lines))
        self._delimiter = delimiter or (self._find_delimiter(sample) if sample else ",")
        rows = _split_lines(sample, self._delimiter)
        self._spaced_quotes = any(f'{self._delimiter} "' in line for line in sample)
        self._first_line = sample[0] if sample else ""
        self.decimal_comma = self._delimiter in (";", "\t")
        self.width = len(rows[0]) if rows else 0
        self.names = None
        header = bool(rows) and (self._has_header(rows) if self._config.header is None else self._config.header)
        self.names = rows[0] if header else None
        self.rows = self._estimate_rows(lines) if len(rows) > header else 0

    def _estimate_rows(self, lines: list[str]) -> int:
        """A quoted cell may have several lines. The first `lines` show how many a row has."""
        num_rows = len(_split_lines(lines, self._delimiter)) if '"' in "".join(lines) else len(lines)
        return max(count_lines(self.file) * num_rows // len(lines), 1)

    def _find_delimiter(self, lines: list[str]) -> str:
        """Returns the delimiter of the first line that gives every line the same number of cells."""
        unquoted = re.sub(r'"[^"]*"', "x", lines[0]).strip(" \n")
        delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
        if not re.search(r"\.[ct]sv", self.file.name.lower()):
            if not delimiters and " " in unquoted:
                return " " if any('"' in line for line in lines) else WHITESPACE
            # An edge list of numbers may mix tabs and spaces.
            words = _split_lines(lines, WHITESPACE)
            if (
                delimiters == ["\t"]
                and isinstance(self._config, EdgeTableConfig)
                and words != _split_lines(lines, "\t")
            ):
                are_numbers = all(NUMBER.fullmatch(word) for row in words for word in row)
                delimiters = [WHITESPACE] if are_numbers and len(set(map(len, words))) == 1 else delimiters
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
        may_be_triple = len(first) == 3 and not usual and not NUMBER.fullmatch(first[1])
        if may_be_triple and rows[0][1:2] in seconds_below:
            return False  # A triple, whose relation comes again.
        numeric = [bool(NUMBER.fullmatch(cell)) for cell in first]
        for position, is_number in enumerate(numeric):
            below = [row[position].strip() for row in rows[1:] if position < len(row)]
            if first[position] and not is_number and below and all(map(NUMBER.fullmatch, below)):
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
        if self._has_comments or " " in self._first_line or self._delimiter == WHITESPACE:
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
