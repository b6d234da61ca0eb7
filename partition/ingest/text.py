"""Reads delimited text. Arrow parses it; this module leaves out the lines that are not data."""

import copy
import csv
import re
from collections.abc import Iterator
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from partition.config import EdgeTableConfig, TableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.dialects import COMMENT, NUMBER, WHITESPACE, SniffedTable, decode_text, is_data_line
from partition.ingest.feeds import FeedTable, feed_array
from partition.ingest.files import open_content
from partition.ingest.lines import ByteRange, find_line_range, find_row_end, follow_quotes, open_range
from partition.ingest.tables import BLOCK_BYTES, Batches, Table

_LEAST_LONG_ROW = 8
_MOST_PADDED_ROWS = 1 << 14


class ShortRowError(DataError):
    """A row has fewer cells than the first."""


def read_two_long_rows(file: Location, config: TableConfig, key: str) -> Table | None:
    """Reads an `edge_index` that was saved as text: a line of sources above a line of destinations."""
    if not isinstance(config, EdgeTableConfig) or config.header or (config.src, config.dst) != (None, None):
        return None
    with open_content(file, key=key) as (content, _):
        lines = list(islice(filter(is_data_line, islice(decode_text(content, config), config.skip, None)), 3))
    if len(lines) != 2:
        return None
    rows = [re.split(r"[\s,;]+", line.strip()) for line in lines]
    if not (len(rows[0]) == len(rows[1]) > 2 and all(NUMBER.fullmatch(cell) for row in rows for cell in row)):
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


class TextTable(SniffedTable):
    """A CSV, TSV or space-separated file. Cells are read as text, so that "007" survives; blank ones are null."""

    _span: ByteRange | None = None
    """The bytes that it reads, if it is a piece of the file."""

    def cut_lines(self, first: int, last: int) -> Table | None:
        if self._config.encoding not in (None, "utf-8") or not self._delimiter.isascii():
            return None
        piece = copy.copy(self)
        piece._span = find_line_range(self.file, (first / self.rows, last / self.rows), self._skip)
        piece._skip = 0 if first else self._skip
        return piece if piece._span else None

    def follow_quotes(self) -> tuple[bool, bool]:
        if self._span is None or self._delimiter == WHITESPACE:
            return super().follow_quotes()
        return follow_quotes(self.file, self._span, self._skip, self._delimiter)

    def align_with_rows(self, starts_in_quotes: bool, ends_in_quotes: bool) -> None:
        assert self._span is not None
        start, stop = self._span
        self._span = (
            find_row_end(self.file, start, self._delimiter) if starts_in_quotes else start,
            find_row_end(self.file, stop, self._delimiter) if ends_in_quotes else stop,
        )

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
        by_line = self._delimiter == WHITESPACE
        refused = list[DataError]()
        names = list(map(str, range(1 if by_line else self.width)))

        def judge_row(row: pyarrow.csv.InvalidRow) -> str:
            if not is_data_line(row.text):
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
            lines = islice(decode_text(content, self._config), self._skip, None)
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
        if self._delimiter != WHITESPACE and len(row) == self.width:
            return True
        return is_data_line((self._delimiter or " ").join(row))

    def _split_words(self, lines: pa.Array, wanted: list[int]) -> list[pa.Array]:
        lines = pc.utf8_trim_whitespace(lines)
        lines = lines.filter(pc.invert(pc.match_substring_regex(lines, f"{COMMENT}|^$")))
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
        has_words = any(name.strip() and not NUMBER.fullmatch(name) for name in self.names or [])
        if has_words and len(columns) > 1 and pc.equal(first, self.name(0)).true_count:
            same = (pc.equal(column, self.name(position)) for position, column in columns.items())
            kept = pc.and_not(kept, reduce(pc.and_, same).fill_null(False))
        if self._has_comments:
            kept = pc.and_not(kept, pc.match_substring_regex(first, COMMENT).fill_null(False))
        return kept
