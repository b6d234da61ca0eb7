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
from partition.ingest.files import open_content
from partition.ingest.tables import Batches, Table

Feed = Callable[[int, int], Iterator[np.ndarray]]
"""`feed(rows, first)` yields a column from its row `first` on, about `rows` rows at a time."""

_STREAMS = 4  # A compressed stream can only seek forwards cheaply, so each of a few columns gets its own.


def feed_array(values: np.ndarray) -> Feed:
    """Returns a feed of an array in memory."""
    return lambda rows, first: (values[start : start + rows] for start in range(first, len(values), rows))


def feed_range(count: int, least: int = 0) -> Feed:
    """Returns a feed of the `count` integers from `least` on."""
    return lambda rows, first: (least + np.arange(row, min(row + rows, count)) for row in range(first, count, rows))


def feed_column(feed: Feed, column: int) -> Feed:
    """Returns a feed of one column of a feed of matrices."""
    return lambda rows, first: (values[:, column] for values in feed(rows, first))


class NpyFeed:
    """A feed from a .npy file, or from a member of a .npz file. Arrays of objects are refused: they are pickles."""

    def __init__(self, file: Location, member: str | None = None) -> None:
        self.file = file
        self._member = member
        with self._open() as stream:
            try:
                is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
                )
                self.shape, self._by_column, self._dtype = read_header(stream)
            except ValueError as error:
                raise DataError(f"cannot read {file}: {error}") from error
            self._start = stream.tell()
        if self._dtype.kind not in "biufU" or len(self.shape) not in (1, 2):
            raise DataError(
                f"{file} holds {self._dtype} of shape {self.shape}; a vector or a matrix of numbers is needed"
            )

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with open_content(self.file) as (content, _):
            if self._member is None:
                yield content
                return
            with zipfile.ZipFile(content) as archive:
                if f"{self._member}.npy" not in archive.namelist():
                    raise DataError(f"{self.file} has no array {self._member!r}")
                with archive.open(f"{self._member}.npy") as member:
                    yield member

    def transpose(self) -> None:
        self.shape = self.shape[::-1]
        self._by_column = not self._by_column

    def __call__(self, rows: int, first: int) -> Iterator[np.ndarray]:
        num_rows = self.shape[0]
        width = math.prod(self.shape[1:])
        num_streams = min(width, _STREAMS) if self._by_column else 1
        with ExitStack() as stack:
            streams = [stack.enter_context(self._open()) for _ in range(num_streams)]
            for start in range(first, num_rows, rows):
                length = min(rows, num_rows - start)
                if self._by_column:
                    columns = [self._read(streams[at % _STREAMS], at * num_rows + start, length) for at in range(width)]
                    values = np.stack(columns, 1)
                else:
                    values = self._read(streams[0], start * width, length * width)
                yield values.reshape(length, *self.shape[1:])

    def _read(self, stream: IO[bytes], first: int, count: int) -> np.ndarray:
        """Reads `count` values from value number `first` on, in the order that the file holds them."""
        position = self._start + first * self._dtype.itemsize
        if stream.tell() != position:
            stream.seek(position)
        content = stream.read(count * self._dtype.itemsize)
        if len(content) < count * self._dtype.itemsize:
            raise DataError(f"{self.file} is truncated")
        return np.frombuffer(content, self._dtype).astype(self._dtype.newbyteorder("="), copy=False)


class Cursor:
    """Takes a feed's rows in runs of any length."""

    def __init__(self, feed: Feed, rows: int, first: int) -> None:
        self._chunks = feed(rows, first)
        self._rest = np.empty(0)

    def take(self, count: int) -> pa.Array:
        """Returns the next `count` rows, or fewer at the feed's end."""
        pieces = []
        while count:
            if not len(self._rest):
                chunk = next(self._chunks, None)
                if chunk is None:
                    break
                self._rest = chunk
            pieces.append(self._rest[:count])
            self._rest = self._rest[count:]
            count -= len(pieces[-1])
        if not pieces:
            return to_arrow(np.empty(0))
        values = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        return to_arrow(values[:, 0] if values.shape[1:] == (1,) else values)


class FeedTable(Table):
    """A table whose columns are feeds, each of which must have `rows` rows."""

    def __init__(self, file: Location | str, rows: int, feeds: dict[str, Feed]) -> None:
        self.file = file
        self.rows = rows
        self.names = list(feeds)
        self.width = len(feeds)
        self._feeds = feeds

    def batches(self, positions: list[int], rows: int) -> Batches:
        return self.batches_from(0, positions, rows)

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        cursors = {name: Cursor(self._feeds[name], rows, first) for name in map(self.name, positions)}
        # The last, empty batch asks for one more row, to find a feed that is too long.
        for start in [*range(first, self.rows, rows), self.rows]:
            count = min(rows, self.rows - start)
            batch = {name: cursor.take(count or 1) for name, cursor in cursors.items()}
            if uneven := [name for name, values in batch.items() if len(values) != count]:
                raise DataError(f"{self.file} has {self.rows:,} rows, but its {uneven[0]!r} has another number")
            if count:
                yield list(batch.values())


def open_npy_table(file: Location, edges: bool) -> Table:
    """Opens features, with the row numbers as ids; or edges, as pairs or as the rows of an `edge_index`."""
    array = NpyFeed(file)
    if not edges:
        return FeedTable(file, array.shape[0], {"id": feed_range(array.shape[0]), "feat": array})
    if len(array.shape) != 2 or array.shape.count(2) != 1:
        raise DataError(f"{file} has the shape {array.shape}; edges are (2, m) or (m, 2), and (2, 2) could be either")
    if array.shape[0] == 2:
        array.transpose()
    return FeedTable(file, array.shape[0], {"src": feed_column(array, 0), "dst": feed_column(array, 1)})
