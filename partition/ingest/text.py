"""Delimited text. Arrow parses it; this module settles the delimiter, the header, and which lines are not data."""

import csv
import io
import logging
import re
from functools import reduce
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from partition.config import EdgeTableConfig, TableConfig
from partition.errors import DataError
from partition.ingest.files import count_lines, reading
from partition.ingest.tables import BLOCK_BYTES, Batches, Table, plain
from partition.location import Location

log = logging.getLogger(__name__)

_USUAL_NAMES = {"id", "src", "dst", "source", "target", "from", "to", "label", "feat", "weight", "split", "graph_id"}
_COLUMN_KEYS = {"id", "src", "dst", "label", "split", "time", "weight", "relation", "graph", "pos"}
_COMMENT = r"^([#%]+(\s|$)|%%)"  # "#python,#java" is an edge.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SAMPLE_BYTES, _MOST_TITLE_LINES = 1 << 16, 20
_WHITESPACE = ""  # as a delimiter: any run of spaces and tabs


def _is_data(line: str) -> bool:
    return bool(line.strip(' \t\n,;|"')) and not re.match(_COMMENT, line)


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == _WHITESPACE:
        return [line.split() for line in lines]
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


class TextTable(Table):
    """Every cell is read as text, so that "007" survives; a blank cell is null."""

    file: Location
    is_text = True

    def __init__(self, file: Location, config: TableConfig, key: str) -> None:
        self.file, self._key, self._config, self.marks = file, key, config, set()
        with reading(file) as (content, _):
            stream = io.TextIOWrapper(content, "utf-8-sig")
            lines = [stream.readline() for _ in range(config.skip)]
            while (line := stream.readline()) and not _is_data(line):
                lines.append(line)
            if lines and lines[0].startswith("%%MatrixMarket"):  # Its first row gives the matrix's size.
                lines, line = [*lines, line], stream.readline()
            sample = [line, *stream.readlines(_SAMPLE_BYTES)]
            self._has_comments = any(re.match(_COMMENT, line) for line in lines)
            titles = self._titles(sample) if config.header is not False else 0
            self._skip, sample = len(lines) + titles, list(filter(_is_data, sample[titles:]))
            self._delimiter = self._find_delimiter(sample) if sample else ","
            rows = _split(sample, self._delimiter)
        self._spaced_quotes = any(f'{self._delimiter} "' in line for line in sample)
        self.decimal_comma = self._delimiter in (";", "\t")
        self.width = len(rows[0]) if rows else 0
        header = bool(rows) and (self._has_header(rows) if config.header is None else config.header)
        self.names = rows[0] if header else None
        self.rows = count_lines(file) if len(rows) > header else 0

    def _find_delimiter(self, lines: list[str]) -> str:
        unquoted = re.sub(r'"[^"]*"', "x", lines[0]).strip(" \n")
        marks = [mark for mark in "\t;,|" if mark in unquoted]
        if not re.search(r"\.[ct]sv", self.file.name.lower()):
            if not marks and " " in unquoted:
                return " " if any('"' in line for line in lines) else _WHITESPACE
            # An edge list of numbers may mix tabs and spaces.
            words = _split(lines, _WHITESPACE)
            if marks == ["\t"] and isinstance(self._config, EdgeTableConfig) and words != _split(lines, "\t"):
                numbers = all(_NUMBER.fullmatch(word) for row in words for word in row)
                marks = [_WHITESPACE] if numbers and len(set(map(len, words))) == 1 else marks
        even = [mark for mark in marks if len({len(row) for row in _split(lines, mark)}) == 1]
        return next(iter(even + marks), ",")

    def _named(self) -> set[str]:
        """The names that the config gives to columns."""
        settings = self._config.model_dump(include=_COLUMN_KEYS)
        features = [feature.column for feature in self._config.features or []]
        columns = [*features, *(settings.pop("label") or []), *settings.values()]
        return {plain(c) for c in columns if isinstance(c, str) and c and not re.search(r"\.\.|\.npy$", c)}

    def _titles(self, lines: list[str]) -> int:
        """How many lines stand above a row of known column names. Each must be unlike a row of the table."""
        known = _USUAL_NAMES | self._named()
        for count, line in enumerate(lines[:_MOST_TITLE_LINES]):
            delimiter = self._find_delimiter([line])
            names = list(filter(None, map(plain, next(iter(_split([line], delimiter)), []))))
            if len(known.intersection(names)) >= 2:
                above = [list(filter(str.strip, row)) for row in _split(lines[:count], delimiter)]
                return count if all(len(row) != len(names) for row in above) else 0
        return 0

    def _has_header(self, rows: list[list[str]]) -> bool:
        first = [plain(cell) for cell in rows[0]]
        usual = _USUAL_NAMES.intersection(first)
        if self._named() or len(usual) >= 2 or "id" in usual:
            return True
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
            counting = len(first) > 2 and len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
            if numbers and not usual and not counting:
                return False
        raise DataError(
            f"cannot tell whether the first row of {self.file} ({', '.join(rows[0][:4])[:200]}) is a header; set "
            f"{self._key}.header to true or false or, if it is a title, {self._key}.skip to the number of title lines"
        )

    def batches(self, positions: list[int], rows: int) -> Batches:
        hint = f" (the first row has {self.width} columns; {self._key}.skip=N passes over N title lines)"
        by_line, wanted = self._delimiter == _WHITESPACE, list(dict.fromkeys([0, *positions]))
        names, header = list(map(str, range(1 if by_line else self.width))), self.names is not None
        with reading(self.file, hint) as (content, _):
            options = (
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._skip, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter="\x1f" if by_line else self._delimiter,
                    quote_char=not by_line and '"',
                    newlines_in_values=not by_line,
                    invalid_row_handler=lambda row: "error" if _is_data(row.text) else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    include_columns=names if by_line else [names[position] for position in wanted],
                ),
            )
            with pyarrow.csv.open_csv(content, *options) as blocks:
                for block in blocks:
                    block, header = block[int(header) :], header and not len(block)
                    cells = self._words(block[0], wanted, hint) if by_line else map(self._trimmed, block.columns)
                    columns = dict(zip(wanted, cells, strict=True))
                    if not pc.all(kept := self._data_rows(columns), min_count=0).as_py():
                        columns = {position: column.filter(kept) for position, column in columns.items()}
                    yield [columns[position] for position in positions]

    def _words(self, lines: pa.Array, wanted: list[int], hint: str) -> list[pa.Array]:
        lines = pc.utf8_trim_whitespace(lines)
        lines = lines.filter(pc.invert(pc.match_substring_regex(lines, f"{_COMMENT}|^$")))
        words = pc.ascii_split_whitespace(lines)
        if len(odd := lines.filter(pc.not_equal(pc.list_value_length(words), self.width))):
            raise DataError(f"cannot read {self.file}: the line {odd[0].as_py()[:100]!r} has other columns{hint}")
        return [pc.list_element(words, position) for position in wanted]

    def _trimmed(self, cells: pa.Array) -> pa.Array:
        if self._spaced_quotes:  # To Arrow, a quote after a space is part of the value.
            cells = pc.replace_substring_regex(cells, r'^ +"(.*)"\s*$', r"\1")
        cells = pc.utf8_trim_whitespace(cells)
        blank = pc.equal(pc.binary_length(cells), 0)
        return pc.if_else(blank, None, cells) if blank.true_count else cells

    def _data_rows(self, columns: dict[int, pa.Array]) -> pa.Array:
        """Not blank rows, nor the headers and comments of files that were joined into this one."""
        first = columns[0]
        kept = pc.is_valid(pc.coalesce(*columns.values()) if first.null_count else first)
        if self.names and len(columns) > 1 and pc.equal(first, self.name(0)).true_count:
            same = (pc.equal(column, self.name(position)) for position, column in columns.items())
            kept = pc.and_not(kept, reduce(pc.and_, same).fill_null(False))
        if self._has_comments:
            kept = pc.and_not(kept, pc.match_substring_regex(first, _COMMENT).fill_null(False))
        return kept
