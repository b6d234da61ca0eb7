"""What a job derives from a store lies in temporary files, which a host's ranks share through the page cache."""

import math
import mmap
import os
import tempfile
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sampling.data.column import Column
from sampling.distributed.ranks import Ranks
from sampling.spans import find_segment, offsets_of
from unified.ops.rows import allocate_aligned

if TYPE_CHECKING:  # It keeps an index in scratch files.
    from sampling.data.shards import ShardedGraph

_ALIGNMENT = 64
_BLOCK_BYTES = 1 << 24
_VALUES_AT_ONCE = 1 << 22


class HostFile:
    """A temporary file that all of a host's ranks write to, and then map. Opening and finishing it are collective.

    It is unlinked as soon as every rank has opened it, so a kill leaves nothing behind.
    """

    def __init__(self, ranks: Ranks, size: int = 0) -> None:
        self._ranks = ranks
        path = None
        try:
            with ranks.fail_together():
                if ranks.local_rank == 0:
                    descriptor, path = tempfile.mkstemp(prefix="ugnn-scratch-")
                    os.close(descriptor)
                    os.truncate(path, size)
            shared_path = ranks.main.gather_json(path)[ranks.hosts[ranks.host][0]]
            with ranks.fail_together():
                self._file = open(shared_path, "r+b")  # noqa: SIM115  (`finish` closes it)
        finally:
            if path is not None:
                os.unlink(path)

    def write(self, offset: int, values: np.ndarray) -> None:
        """Writes the values at this offset in bytes."""
        # Not through the mapping, where a full disk would be a SIGBUS and not an error.
        try:
            self._file.seek(offset)
            self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot write a scratch file in {tempfile.gettempdir()} ({error.strerror}); TMPDIR chooses the folder"
            ) from error

    def reserve(self, size: int) -> None:
        """Gives the file this size, which must cover all that any rank writes."""
        self._file.truncate(size)

    def finish(self, element: Any, writable: bool = False) -> np.ndarray:
        """Waits for every rank's writes, and returns the file as a flat array. Its space is freed with the array."""
        self._ranks.main.barrier()
        with self._file as file:
            if not os.fstat(file.fileno()).st_size:
                return np.empty(0, element)
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), element)


class _InMemory:
    """Stands in for a `HostFile`, for a host with one rank."""

    def __init__(self, size: int) -> None:
        self._bytes = allocate_aligned(size)

    def write(self, offset: int, values: np.ndarray) -> None:
        self._bytes[offset : offset + values.nbytes] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)

    def finish(self, element: Any) -> np.ndarray:
        return self._bytes.view(element)


def open_host_buffer(ranks: Ranks, size: int, fits_in_memory: bool) -> HostFile | _InMemory:
    """Returns a `HostFile` or, if it fits and every host has one rank, memory that stands in for one. Collective."""
    return _InMemory(size) if fits_in_memory and ranks.size == len(ranks.hosts) else HostFile(ranks, size)


def shared_counters(ranks: Ranks, count: int, element: Any = np.uint32) -> np.ndarray:
    """Returns an array of zeros that all of the host's ranks see and may change. Collective."""
    file = HostFile(ranks)
    size = np.dtype(element).itemsize * count
    with ranks.fail_together():
        if ranks.local_rank == 0:
            for offset in range(0, size, _BLOCK_BYTES):
                file.write(offset, np.zeros(min(_BLOCK_BYTES, size - offset), np.uint8))
    return file.finish(element, writable=True)


class HostRows:
    """The layout of an array that holds a table's local rows, part after part."""

    def __init__(self, graph: "ShardedGraph", bounds: Sequence[int]) -> None:
        local_sizes = np.where(graph.owners == graph.ranks.host, np.diff(bounds), 0)
        self._bounds = np.array(bounds)
        self._parts = graph.parts
        self._starts = offsets_of(local_sizes)
        self.count = int(self._starts[-1])

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Returns where these local rows lie in the array."""
        return numbers + (self._starts - self._bounds)[find_segment(self._bounds, numbers)]

    def column(self, rows: np.ndarray) -> Column:
        """Wraps such an array as a column."""
        pieces = {part: rows[self._starts[part] : self._starts[part + 1]] for part in self._parts}
        return Column(self._bounds.tolist(), pieces, rows.shape[1:], rows.dtype)


class ScratchColumn:
    """A new column, whose local rows the host's ranks write between them. Making and finishing it are collective."""

    def __init__(
        self,
        graph: "ShardedGraph",
        bounds: Sequence[int],
        shape: Sequence[int] = (),
        element: Any = np.float32,
        room: int = 0,
    ) -> None:
        """`bounds` are those of the table's parts, `shape` is that of one row, and `element` is the dtype.

        Where every host has one rank, and the whole column is within `room` bytes, it stays in memory.
        """
        self._rows = HostRows(graph, bounds)
        self._shape = tuple(shape)
        self._element = np.dtype(element)
        self._row_bytes = self._element.itemsize * math.prod(shape)
        self.num_bytes = self._rows.count * self._row_bytes
        """The size of this host's rows."""
        self._file = open_host_buffer(graph.ranks, self.num_bytes, 0 < bounds[-1] * self._row_bytes <= room)

    def write(self, first: int, rows: np.ndarray) -> None:
        """Writes consecutive rows, from the one numbered `first` on."""
        if len(rows):
            offset = int(self._rows.places(np.array(first))) * self._row_bytes
            self._file.write(offset, rows.astype(self._element, copy=False))

    def scatter(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        """Writes the rows with these sorted numbers. It fills the gaps with zeros, so no rank may write there."""
        if not len(rows):
            return
        places = self._rows.places(numbers)
        num_covered = places[-1] - places[0] + 1
        if num_covered > len(rows):
            with_gaps = np.zeros((num_covered, *self._shape), self._element)
            with_gaps[places - places[0]] = rows
            rows = with_gaps
        self.write(int(numbers[0]), rows)

    def finish(self) -> Column:
        """Waits for every rank's writes, and returns the column."""
        return self._rows.column(self._file.finish(self._element).reshape(self._rows.count, *self._shape))


class ScratchColumns:
    """New columns in one file, for work on thousands of relations. Making and finishing it are collective.

    All of a host's ranks must add the same columns in the same order, and they write the rows between them.
    """

    def __init__(self, graph: "ShardedGraph") -> None:
        self._graph = graph
        self._file = HostFile(graph.ranks)
        self._size = 0
        self._slots: dict[Hashable, _Slot] = {}

    def write(self, key: Hashable, bounds: Sequence[int], first: int, rows: np.ndarray) -> None:
        """Writes consecutive rows of a column, from `first` on. Its first rows, which may be none, add the column."""
        if key not in self._slots:
            slot = _Slot(self._size, HostRows(self._graph, bounds), rows.shape[1:], rows.dtype)
            self._slots[key] = slot
            self._size += -(-slot.rows.count * slot.row_bytes // _ALIGNMENT) * _ALIGNMENT
        if len(rows):
            slot = self._slots[key]
            offset = slot.start + int(slot.rows.places(np.array(first))) * slot.row_bytes
            self._file.write(offset, rows.astype(slot.element, copy=False))

    def finish(self) -> dict[Any, Column]:
        """Waits for every rank's writes, and returns the columns by their keys."""
        self._file.reserve(self._size)
        content = self._file.finish(np.uint8)
        return {
            key: rows.column(np.ndarray((rows.count, *shape), element, content, start))
            for key, (start, rows, shape, element) in self._slots.items()
        }


class _Slot(NamedTuple):
    """Where one of some `ScratchColumns` lies in their file."""

    start: int
    rows: HostRows
    shape: tuple[int, ...]
    element: np.dtype

    @property
    def row_bytes(self) -> int:
        return self.element.itemsize * math.prod(self.shape)


def join_columns(graph: "ShardedGraph", left: Column, right: Column) -> Column:
    """Returns a float32 column whose rows are those of two others, side by side. Collective."""
    bounds = left.bounds.tolist()
    width = left.shape[0] + right.shape[0]
    joined = ScratchColumn(graph, bounds, (width,))
    size = max(1, _VALUES_AT_ONCE // width)
    for part in graph.parts:
        for first in graph.ranks.local_slice(np.arange(bounds[part], bounds[part + 1], size)).tolist():
            rows = np.arange(first, min(first + size, bounds[part + 1]))
            joined.write(first, np.hstack([left.take(rows), right.take(rows)]))
    return joined.finish()
