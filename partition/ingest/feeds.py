"""Columns that come from arrays, in memory or in .npy files, and tables made of such columns side by side."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np
import pyarrow as pa

from partition.arrays import to_arrow
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.files import reading
from partition.ingest.tables import Batches, Table

Feed = Callable[[int], Iterator[np.ndarray]]
"""Yields a column's rows from the start, about this many at a time."""

_STREAMS = 4  # A compressed stream can only seek forwards cheaply, so each of a few columns gets its own.


def in_memory(values: np.ndarray) -> Feed:
    return lambda rows: (values[first : first + rows] for first in range(0, len(values), rows))


def counting(count: int, first: int = 0) -> Feed:
    return lambda rows: (first + np.arange(start, min(start + rows, count)) for start in range(0, count, rows))


def column_of(feed: Feed, column: int) -> Feed:
    return lambda rows: (values[:, column] for values in feed(rows))


class Npy:
    """A feed from a .npy file, or from a member of a .npz file. Arrays of objects are refused: they are pickles."""

    def __init__(self, file: Location, member: str | None = None) -> None:
        self.file, self._member = file, member
        with self._opened() as stream:
            try:
                old = np.lib.format.read_magic(stream) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                self.shape, self._by_column, self._dtype = read_header(stream)
            except ValueError as error:
                raise DataError(f"cannot read {file}: {error}") from error
            self._start = stream.tell()
        if self._dtype.kind not in "biufU" or len(self.shape) not in (1, 2):
            raise DataError(
                f"{file} holds {self._dtype} of shape {self.shape}; a vector or a matrix of numbers is needed"
            )

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with reading(self.file) as (content, _):
            if self._member is None:
                yield content
                return
            with zipfile.ZipFile(content) as archive:
                if f"{self._member}.npy" not in archive.namelist():
                    raise DataError(f"{self.file} has no array {self._member!r}")
                with archive.open(f"{self._member}.npy") as member:
                    yield member

    def transpose(self) -> None:
        self.shape, self._by_column = self.shape[::-1], not self._by_column

    def __call__(self, rows: int) -> Iterator[np.ndarray]:
        count, width, size = self.shape[0], math.prod(self.shape[1:]), self._dtype.itemsize
        with ExitStack() as held:
            streams = [
                held.enter_context(self._opened()) for _ in range(min(width, _STREAMS) if self._by_column else 1)
            ]

            def read(stream: IO[bytes], first: int, values: int) -> np.ndarray:
                if stream.tell() != self._start + first * size:
                    stream.seek(self._start + first * size)
                if len(content := stream.read(values * size)) < values * size:
                    raise DataError(f"{self.file} is truncated")
                return np.frombuffer(content, self._dtype).astype(self._dtype.newbyteorder("="), copy=False)

            for first in range(0, count, rows):
                length = min(rows, count - first)
                if self._by_column:
                    values = np.stack([read(streams[c % _STREAMS], c * count + first, length) for c in range(width)], 1)
                else:
                    values = read(streams[0], first * width, length * width)
                yield values.reshape(length, *self.shape[1:])


class Cursor:
    """Takes a feed's rows in runs of any length."""

    def __init__(self, feed: Feed, rows: int) -> None:
        self._chunks, self._left = feed(rows), np.empty(0)

    def take(self, count: int) -> pa.Array:
        """Fewer at the end."""
        pieces = []
        while count and (len(self._left) or (chunk := next(self._chunks, None)) is not None):
            left = self._left if len(self._left) else chunk
            assert left is not None
            pieces.append(left[:count])
            self._left, count = left[count:], count - len(pieces[-1])
        values = np.concatenate(pieces) if len(pieces) > 1 else pieces[0] if pieces else np.empty(0)
        return to_arrow(values[:, 0] if values.shape[1:] == (1,) else values)


class FeedTable(Table):
    def __init__(self, file: Location | str, rows: int, feeds: dict[str, Feed]) -> None:
        self.file, self.rows, self.names, self.width, self._feeds = file, rows, list(feeds), len(feeds), feeds

    def batches(self, positions: list[int], rows: int) -> Batches:
        cursors = {name: Cursor(self._feeds[name], rows) for name in map(self.name, positions)}
        for first in [*range(0, self.rows, rows), self.rows]:
            count = min(rows, self.rows - first)
            batch = {name: cursor.take(count or 1) for name, cursor in cursors.items()}
            if odd := [name for name, values in batch.items() if len(values) != count]:
                raise DataError(f"{self.file} has {self.rows:,} rows, but its {odd[0]!r} has another number")
            if count:
                yield list(batch.values())


def npy_table(file: Location, edges: bool) -> Table:
    """Features with the row numbers as ids; or edges, as pairs or as the two rows of an `edge_index`."""
    array = Npy(file)
    if not edges:
        return FeedTable(file, array.shape[0], {"id": counting(array.shape[0]), "feat": array})
    if len(array.shape) != 2 or array.shape.count(2) != 1:
        raise DataError(f"{file} has the shape {array.shape}; edges are (2, m) or (m, 2), and (2, 2) could be either")
    if array.shape[0] == 2:
        array.transpose()
    return FeedTable(file, array.shape[0], {"src": column_of(array, 0), "dst": column_of(array, 1)})
