"""One column of a store, indexed by whole-graph numbers although it lies in a file for each part."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from partition.caching import compiled
from partition.errors import DataError
from partition.store.slices import Slices, StackedSlices, describe_mismatch
from sampling.spans import offsets_of
from unified.ops.compiled import in_parallel
from unified.ops.rows import Rows


class Column:
    """Reads rows in place from the memory-mapped pieces that this host has. `ShardedGraph.fetch` gets the others."""

    lies_in_place = True
    """Whether `rows` copies nothing."""

    def __init__(
        self,
        bounds: Sequence[int],
        pieces: Mapping[int, np.ndarray],
        shape: tuple[int, ...],
        element: np.dtype,
    ) -> None:
        """Part p has the rows from `bounds[p]` up to `bounds[p + 1]`, and `pieces` maps each local part to its rows.

        `shape` is that of one row, and `element` is the dtype.
        """
        self.bounds = np.array(bounds, np.int64)
        self.pieces = pieces
        self.shape = shape
        self.element = element
        self.cache: tuple[np.ndarray, np.ndarray] | None = None
        """The sorted numbers of some remote rows, and copies of those rows."""
        self.is_replicated = False
        """Whether every host has been given all the rows."""
        self.fetched = 0
        """How many rows this rank has asked other hosts for."""
        self._owners: list[Any] = [pieces]
        # Kernels read these rows by address, so nothing may be left to trust.
        if isinstance(pieces, Slices):  # They have the manifest's own bounds.
            if pieces and pieces.column.layout != (shape, element):
                raise describe_mismatch(next(iter(pieces)))
            self._starts, self._strides = pieces.addresses, pieces.column.strides
            return
        self._starts = np.zeros(len(bounds) - 1, np.int64)
        self._strides = np.zeros(len(bounds) - 1, np.int64)
        for part, piece in pieces.items():
            if piece.shape != (bounds[part + 1] - bounds[part], *shape) or piece.dtype != element:
                raise describe_mismatch(part)
            self._starts[part] = piece.ctypes.data
            self._strides[part] = piece.strides[0]

    @property
    def row_bytes(self) -> int:
        return self.element.itemsize * math.prod(self.shape)

    @property
    def num_bytes(self) -> int:
        """The size of all its rows, on all the hosts."""
        return int(self.bounds[-1]) * self.row_bytes

    @property
    def num_local_rows(self) -> int:
        return sum(len(piece) for piece in self.pieces.values())

    def rows(self, numbers: np.ndarray) -> Rows:
        """Returns the memory addresses of these rows, and copies nothing. The address of a remote row is 0."""
        addresses = np.empty(len(numbers), np.int64)
        in_range = in_parallel(_locate, len(numbers), numbers, self.bounds, self._starts, self._strides, addresses)
        if not all(in_range):
            raise DataError("the store is damaged: it refers to a node or an edge that it does not have")
        return Rows(addresses, math.prod(self.shape), self.element, list(self._owners))

    @property
    def part_addresses(self) -> np.ndarray:
        """The address of each part's first row, or 0 for a remote part."""
        return self._starts

    @property
    def part_strides(self) -> np.ndarray:
        """The bytes from one row to the next in each part."""
        return self._strides

    def starts(self, spans: np.ndarray) -> np.ndarray:
        """Returns the address of each span's first row. That of an empty span must not be read."""
        last = self.bounds[-1] - 1
        return self.rows(np.minimum(spans[:, 0], last)).addresses if last >= 0 else np.zeros(len(spans), np.int64)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """Returns a copy of these rows, which must all be on this host."""
        rows = self.rows(numbers)
        if not rows.addresses.all():
            raise DataError("the store is damaged: a part refers to rows that belong to another")
        return rows.copy().reshape(len(numbers), *self.shape)


def concatenate_columns(columns: Sequence[Column]) -> Column:
    """Returns the rows of some plain columns of one shape, numbered through, and copies none.

    Its parts are those of the first column, then those of the second, and so on. It lists no `pieces`.
    """
    counts = np.concatenate([np.diff(column.bounds) for column in columns])
    addresses = np.concatenate([column.part_addresses for column in columns])
    strides = np.concatenate([column.part_strides for column in columns])
    return _point_at(counts, addresses, strides, columns, columns[0].shape, columns[0].element)


def open_stacked_column(stacked: StackedSlices, shape: tuple[int, ...], element: np.dtype) -> Column:
    """Returns what `concatenate_columns` would for some stored tables, without making a column for each."""
    for mapped in stacked.columns:
        if mapped.arrays and mapped.layout != (shape, element):
            raise describe_mismatch(next(iter(mapped.arrays)))
    return _point_at(stacked.counts, stacked.addresses, stacked.strides, stacked.columns, shape, element)


def _point_at(
    counts: np.ndarray,
    addresses: np.ndarray,
    strides: np.ndarray,
    owner: Any,
    shape: tuple[int, ...],
    element: np.dtype,
) -> Column:
    """Returns a column whose parts lie at these addresses, in memory that `owner` keeps alive."""
    column = Column([0], {}, shape, element)
    column.bounds = offsets_of(counts)
    column._starts, column._strides, column._owners = addresses, strides, [owner]
    return column


class TransformedColumn(Column):
    """A column whose `take` gives a function of the stored rows, such as their scaled values."""

    def __init__(self, column: Column, transform: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(column.bounds.tolist(), column.pieces, column.shape, column.element)
        self.transform = transform

    def take(self, numbers: np.ndarray) -> np.ndarray:
        return self.transform(super().take(numbers)).astype(self.element, copy=False)


@compiled
def _locate(
    first: int,
    last: int,
    numbers: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    strides: np.ndarray,
    addresses: np.ndarray,
) -> bool:
    """Writes each row's address. Returns whether all the numbers were in range."""
    low = high = start = stride = 0
    for i in range(first, last):
        number = numbers[i]
        if not low <= number < high:  # Most rows are in the same part as the one before.
            if not 0 <= number < bounds[-1]:
                return False
            part = 0
            span = len(starts)
            while span > 1:  # A binary search with no branch.
                half = span >> 1
                part += half * (bounds[part + half] <= number)
                span -= half
            low, high = bounds[part], bounds[part + 1]
            start = starts[part]
            stride = strides[part]
        addresses[i] = start + (number - low) * stride
    return True
