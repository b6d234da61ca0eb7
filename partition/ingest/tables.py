"""One Parquet or delimited text file, seen as columns."""

import csv
import logging
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from partition.config import TableConfig
from partition.errors import DataError
from partition.location import Location

log = logging.getLogger(__name__)

_USUAL_NAMES = {"id", "src", "dst", "source", "target", "from", "to", "label", "feat", "weight", "split"}
_COMMENT = re.compile(r"[#%]+(\s|$)|%%")  # "#python,#java" is an edge.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SAMPLE_BYTES = 1 << 16


def plain(name: str) -> str:
    """Names match in any letter case and with stray spaces."""
    return name.strip().casefold()


class Table(ABC):
    file: Location
    names: list[str] | None
    """None where the table has no header."""
    width: int
    is_text = False
    decimal_comma = False

    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def values(self) -> int:
        """About how many values it holds, found without reading them."""

    @abstractmethod
    def read(self, positions: list[int]) -> list[pa.ChunkedArray]: ...

    def name(self, position: int) -> str:
        return self.names[position].strip() if self.names else str(position)

    @contextmanager
    def _reading(self, hint: str = "") -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self.file} is not UTF-8 text; save it as UTF-8, or as Parquet named *.parquet"
            ) from error
        except (pa.ArrowException, OSError, EOFError, zlib.error, csv.Error) as error:
            raise DataError(f"cannot read {self.file}: {error}{hint}") from error


class ParquetTable(Table):
    def __init__(self, file: Location) -> None:
        self.file = file
        with self._reading(), file.open() as stream:
            parquet = pq.ParquetFile(stream)
            self._metadata, self.names = parquet.metadata, parquet.schema_arrow.names
        self.width = len(self.names or [])

    def is_empty(self) -> bool:
        return not self._metadata.num_rows

    def values(self) -> int:
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        return sum(group.column(i).num_values for group in groups for i in range(group.num_columns))

    def read(self, positions: list[int]) -> list[pa.ChunkedArray]:
        assert self.names is not None
        names = [self.names[position] for position in positions]
        if repeated := [name for name in names if self.names.count(name) > 1]:
            raise DataError(f"{self.file} has several columns named {repeated[0]!r}")
        with self._reading(), self.file.open() as stream:
            parquet = pq.ParquetFile(stream)
            # A row group at a time: decoding lists takes several times their size.
            groups = [parquet.read_row_group(i, list(dict.fromkeys(names))) for i in range(parquet.num_row_groups)]
        table = pa.concat_tables(groups)
        return [table[name] for name in names]


class TextTable(Table):
    """Every cell is read as text, so that "007" survives; a blank cell is null."""

    is_text = True

    def __init__(self, file: Location, config: TableConfig, key: str) -> None:
        self.file, self._key = file, key
        with self._reading(), file.open("rt", compression="infer", encoding="utf-8-sig") as stream:
            lines = [stream.readline() for _ in range(config.skip)]
            while (line := stream.readline()) and (_COMMENT.match(line) or not line.strip(" \t\n,;")):
                lines.append(line)
            self._skip, sample = len(lines), [line, *stream.readlines(_SAMPLE_BYTES)]
            unquoted = re.sub(r'"[^"]*"', "", line).strip(" ")
            spaced = " " if ".csv" not in file.name.lower() else ""
            self._delimiter = next((mark for mark in "\t;,|" + spaced if mark in unquoted), ",")
            rows = [row for row in csv.reader(sample, delimiter=self._delimiter) if "".join(row).strip()]
        self.decimal_comma = self._delimiter == ";"
        self.width = len(rows[0]) if rows else 0
        self._bytes_per_value = sum(map(len, sample)) / max(sum(map(len, rows)), 1)
        header = bool(rows) and (self._has_header(rows, config) if config.header is None else config.header)
        self.names = rows[0] if header else None
        self._empty = len(rows) <= header

    def _has_header(self, rows: list[list[str]], config: TableConfig) -> bool:
        first = [plain(cell) for cell in rows[0]]
        settings = config.model_dump(exclude={"path", "src_type", "dst_type"})
        columns = [*(settings.pop("features") or []), *settings.values()]
        named = {plain(column) for column in columns if isinstance(column, str) and column and ".." not in column}
        usual = _USUAL_NAMES.intersection(first)
        if named or len(usual) >= 2 or "id" in usual:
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
            f"cannot tell whether the first row of {self.file} ({', '.join(rows[0][:4])}) is a header; "
            f"set {self._key}.header to true or false"
        )

    def is_empty(self) -> bool:
        return self._empty

    def values(self) -> int:
        return int(self._size / self._bytes_per_value)

    @cached_property
    def _size(self) -> int:
        with self._reading(), self.file.open(compression="infer") as stream:
            return stream.seek(0, 2)

    def read(self, positions: list[int]) -> list[pa.ChunkedArray]:
        names = list(map(str, range(self.width)))
        hint = f" (the first row has {self.width} columns; {self._key}.skip=N passes over N title lines)"
        with self._reading(hint), self.file.open(compression="infer") as stream:
            table = pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(column_names=names, skip_rows=self._skip, block_size=1 << 24),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=self._odd_row
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    include_columns=[names[position] for position in dict.fromkeys(positions)],
                ),
            )[self.names is not None :]
        blank = pa.scalar(None, pa.large_string())
        columns = [pc.utf8_trim_whitespace(table[names[position]]) for position in positions]
        columns = [pc.if_else(pc.equal(column, ""), blank, column) for column in columns]
        filled = pc.is_valid(pc.coalesce(*columns))
        return columns if pc.all(filled).as_py() else [column.filter(filled) for column in columns]

    @staticmethod
    def _odd_row(row: pyarrow.csv.InvalidRow) -> str:
        return "skip" if _COMMENT.match(row.text) or not row.text.strip(" \t,;") else "error"


def open_table(file: Location, config: TableConfig, key: str) -> Table:
    """`key` is where the config holds this table, for messages."""
    return ParquetTable(file) if file.name.lower().endswith((".parquet", ".pq")) else TextTable(file, config, key)
