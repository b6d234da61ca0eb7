"""A table is a stream of batches of columns. These are the formats that carry their own types."""

import copy
import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.files import count_lines, open_content
from partition.ingest.lines import ByteRange, find_line_range, open_range

Batches = Iterator[list[pa.Array | pa.ChunkedArray]]

BLOCK_BYTES = 1 << 21
_LEAST_THREADED_ROWS = 1 << 16


def fold_name(name: str) -> str:
    """Returns a name as it is compared: names match in any letter case and with stray spaces."""
    return name.strip().casefold()


def skip_rows(batches: Batches, count: int) -> Batches:
    """Yields all but the first `count` rows."""
    for batch in batches:
        if count < len(batch[0]):
            yield [column[count:] for column in batch] if count else batch
        count = max(count - len(batch[0]), 0)


def limit_rows(batches: Batches, count: int) -> Batches:
    """Yields the first `count` rows, and reads no further."""
    for batch in batches:
        yield [column[:count] for column in batch]
        count -= len(batch[0])
        if count <= 0:
            return


class Table(ABC):
    """One file, or something that stands for one, whose columns are read by position."""

    file: Location | str
    names: list[str] | None
    """None where the table has no header."""
    width: int
    rows: int
    """About how many it has, found without reading them all. 0 only if it has none."""
    is_counted = True
    """Whether `rows` is exact."""
    index: str | None = None
    """The column that pandas recorded as the index."""
    constants = 0
    """How many of the last columns come from the file's path."""
    is_text = False
    decimal_comma = False
    """Whether a comma may be a decimal mark."""
    marks: set[str]
    """If so, the decimal mark that was met first."""

    @abstractmethod
    def batches(self, positions: list[int], rows: int) -> Batches:
        """Yields the columns at these distinct positions, at most about `rows` rows at a time."""

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        """Yields the batches from row `first` on. A format that can seek does not read the rows before."""
        return skip_rows(self.batches(positions, rows), first)

    def cut_lines(self, first: int, last: int) -> "Table | None":
        """Returns the table of a text file's lines from about one row to another, or None if it cannot be cut there.

        A line break may lie inside a quoted cell, so the result is read only after `align_with_rows`.
        """
        return None

    def follow_quotes(self) -> tuple[bool, bool]:
        """Tells whether the lines of `cut_lines` end inside quotes if they start outside, and if they start inside."""
        return False, True

    def align_with_rows(self, starts_in_quotes: bool, ends_in_quotes: bool) -> None:  # noqa: B027
        """Moves each end of the lines of `cut_lines` that lies inside quotes on to the end of its row."""

    @property
    def stored_width(self) -> int:
        """Returns how many columns the file itself holds."""
        return self.width - self.constants

    def name(self, position: int) -> str:
        return self.names[position].strip() if self.names else str(position)


@contextmanager
def _open_parquet(file: Location) -> Iterator[IO[bytes] | pa.NativeFile]:
    """Arrow reads a local file itself, which spares it a call into Python and a copy for each block."""
    with open_content(file) as (content, raw):
        if not file.is_local or content is not raw:
            yield content
            return
        with pa.OSFile(file.path) as native:
            yield native


class ParquetTable(Table):
    file: Location
    names: list[str]

    def __init__(self, file: Location) -> None:
        self.file = file
        with _open_parquet(file) as content:
            parquet = pq.ParquetFile(content)
            self.rows = parquet.metadata.num_rows
            schema = parquet.schema_arrow
        self.names = schema.names
        indexes = (schema.pandas_metadata or {}).get("index_columns", [])
        self._range: dict | None = None
        """pandas keeps an index of evenly spaced integers in the metadata alone."""
        index = indexes[0] if len(indexes) == 1 else None
        if isinstance(index, str):
            self.index = index
        elif index and len(range(index["start"], index["stop"], index["step"])) == self.rows:
            name = str(index["name"] or "__index_level_0__")
            if name not in self.names:
                self._range = index
                self.index = name
                self.names = [*self.names, name]
        self.width = len(self.names)

    def batches(self, positions: list[int], rows: int) -> Batches:
        return self.batches_from(0, positions, rows)

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        names = [self.names[position] for position in positions]
        if repeated := [name for name in names if self.names.count(name) > 1]:
            raise DataError(f"{self.file} has several columns named {repeated[0]!r}")
        with _open_parquet(self.file) as content:
            # Buffered, or a whole row group would be held, however large.
            buffer_bytes = max(2 * BLOCK_BYTES // len(names), 1 << 12)
            stored_names = [name for name in names if not (self._range and name == self.index)]
            parquet = pq.ParquetFile(content, buffer_size=buffer_bytes, pre_buffer=False)
            groups = range(parquet.num_row_groups)
            num_read = 0
            while groups and num_read + (group_rows := parquet.metadata.row_group(groups[0]).num_rows) <= first:
                num_read += group_rows
                groups = groups[1:]
            use_threads = self.rows > _LEAST_THREADED_ROWS
            for batch in parquet.iter_batches(rows, groups, stored_names or self.names[:1], use_threads):
                if self._range and self.index in names:
                    index = self._range["start"] + self._range["step"] * np.arange(num_read, num_read + len(batch))
                    batch = batch.append_column(self.index, pa.array(index))
                num_skipped = max(first - num_read, 0)
                num_read += len(batch)
                if num_skipped < len(batch):
                    yield [batch[name][num_skipped:] for name in names]


class ArrowTable(Table):
    """Arrow IPC, as a file (Feather) or as a stream. A local file that is not compressed is mapped, not read."""

    file: Location

    def __init__(self, file: Location, is_stream: bool) -> None:
        self.file = file
        self._is_stream = is_stream
        with self._open() as (schema, batches):
            self.names = schema.names
            self.width = len(schema)
            self.rows = sum(map(len, batches))
        indexes = (schema.pandas_metadata or {}).get("index_columns", [])
        self.index = indexes[0] if len(indexes) == 1 and isinstance(indexes[0], str) else None

    @contextmanager
    def _open(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with open_content(self.file) as (content, raw):
            source = pa.memory_map(self.file.path) if self.file.is_local and content is raw else content
            reader = pa.ipc.open_stream(source) if self._is_stream else pa.ipc.open_file(source)
            yield reader.schema, reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))

    def batches(self, positions: list[int], rows: int) -> Batches:
        return self.batches_from(0, positions, rows)

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        with self._open() as (_, batches):
            for batch in batches:
                if first < len(batch):
                    batch = batch.select(positions)
                    batch.validate(full=True)  # Arrow trusts the offsets in a file, and so would our kernels.
                    yield from (batch.slice(start, rows).columns for start in range(first, len(batch), rows))
                first = max(first - len(batch), 0)


class JsonTable(Table):
    """JSON Lines. Each block finds its own types, so that 1 in an early line does not rule out 1.5 in a later one."""

    file: Location
    names: list[str]
    is_counted = False
    _span: ByteRange | None = None

    def __init__(self, file: Location, encoding: str | None, key: str) -> None:
        self.file = file
        self._encoding = encoding or "utf-8"
        self._key = key
        self.names = list(
            dict.fromkeys(itertools.chain.from_iterable(block.column_names for block in self._read_blocks()))
        )
        self.width = len(self.names)
        self.rows = count_lines(file) if self.names else 0

    def cut_lines(self, first: int, last: int) -> Table | None:
        if self._encoding != "utf-8":
            return None
        piece = copy.copy(self)
        piece._span = find_line_range(self.file, (first / self.rows, last / self.rows))
        return piece if piece._span else None

    def _read_blocks(self) -> Iterator[pa.Table]:
        with open_range(self.file, self._span, " (JSON Lines has one object on each line)", self._key) as content:
            lines = io.TextIOWrapper(content, self._encoding)
            while text := lines.read(BLOCK_BYTES) + lines.readline():
                block = text.removeprefix("\ufeff").encode()
                if not block.strip():
                    continue
                options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
                table = pyarrow.json.read_json(pa.BufferReader(block), options)
                # Text that looks like a date stays text.
                dates = [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]
                if dates:
                    as_text = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
                    table = pyarrow.json.read_json(pa.BufferReader(block), options, as_text).select(table.column_names)
                yield table

    def batches(self, positions: list[int], rows: int) -> Batches:
        names = [self.names[position] for position in positions]
        for block in self._read_blocks():
            yield [block[name] if name in block.column_names else pa.nulls(len(block)) for name in names]


class WithConstants(Table):
    """A file of a Hive-style folder, whose path holds some of its columns: edges/relation=cites/0.parquet."""

    def __init__(self, table: Table, constants: dict[str, str | None]) -> None:
        vars(self).update(vars(table), is_text=table.is_text, is_counted=table.is_counted)
        self._table = table
        self._values = list(constants.values())
        self.names = table.names and [*table.names, *constants]
        self.width = table.width + len(constants)
        self.constants = table.constants + len(constants)

    def cut_lines(self, first: int, last: int) -> Table | None:
        lines = self._table.cut_lines(first, last)
        if lines is None:
            return None
        piece = copy.copy(self)
        piece._table = lines
        return piece

    def follow_quotes(self) -> tuple[bool, bool]:
        return self._table.follow_quotes()

    def align_with_rows(self, starts_in_quotes: bool, ends_in_quotes: bool) -> None:
        self._table.align_with_rows(starts_in_quotes, ends_in_quotes)

    def batches(self, positions: list[int], rows: int) -> Batches:
        return self.batches_from(0, positions, rows)

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        stored = [position for position in positions if position < self._table.width] or [0]
        for batch in self._table.batches_from(first, stored, rows):
            columns = dict(zip(stored, batch, strict=True))
            for position, value in enumerate(self._values, self._table.width):
                columns[position] = pa.repeat(pa.scalar(value, pa.string()), len(batch[0]))
            yield [columns[position] for position in positions]
