"""Matrices that are mostly zeros. In Arrow, each row is a list of its other entries, as `index` and `value`."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partition.arrays import to_numpy
from partition.caching import compiled
from partition.errors import DataError

_LEAST_SAVING = 4  # Sparse rows must be decoded, which is not worth a smaller saving.


def choose_index_type(width: int) -> np.dtype:
    return np.dtype(np.uint16 if width <= 1 << 16 else np.uint32)


def view_bits(values: np.ndarray) -> np.ndarray:
    """Views floats as unsigned integers. Numba has no half floats, and -0 must not be taken for 0."""
    return values.view(f"u{values.itemsize}")


def measure_row_bytes(width: int, element: np.dtype, entries_per_row: float) -> float:
    """Returns what a row takes in the store: its sparse size if that is much smaller, and otherwise its dense one."""
    sparse = 8 + entries_per_row * (choose_index_type(width).itemsize + element.itemsize)
    dense = width * element.itemsize
    return sparse if _LEAST_SAVING * sparse <= dense else dense


class SparseRows(NamedTuple):
    """Compressed sparse rows: row i has the entries from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def from_dense(cls, matrix: np.ndarray) -> "SparseRows":
        places = np.flatnonzero(view_bits(matrix) != 0)
        width = matrix.shape[1]
        offsets = np.searchsorted(places, width * np.arange(len(matrix) + 1))
        return cls(offsets, (places % width).astype(choose_index_type(width)), matrix.reshape(-1)[places])

    @classmethod
    def from_arrow(cls, lists: pa.Array) -> "SparseRows":
        """Returns read-only views of a column that `to_arrow` made."""
        indices, values = map(to_numpy, lists.values.flatten())
        return cls(to_numpy(lists.offsets) if len(lists) else np.zeros(1, np.int64), indices, values)

    def to_arrow(self) -> pa.Array:
        entries = pa.StructArray.from_arrays([pa.array(self.indices), pa.array(self.values)], ["index", "value"])
        return pa.LargeListArray.from_arrays(pa.array(self.offsets), entries)

    @property
    def num_rows(self) -> int:
        return len(self.offsets) - 1

    def to_dense(self, width: int) -> np.ndarray:
        matrix = np.zeros((self.num_rows, width), self.values.dtype)
        rows = np.arange(self.num_rows)
        self.scatter(rows, matrix, rows)
        return matrix

    def scatter(self, rows: np.ndarray, matrix: np.ndarray, places: np.ndarray) -> None:
        """Writes the entries of these rows into those `places` of a matrix of zeros."""
        if not _scatter(self.offsets, self.indices, view_bits(self.values), rows, view_bits(matrix), places):
            raise DataError("the store is damaged: its sparse features have entries outside their rows")


@compiled
def _scatter(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    matrix: np.ndarray,
    places: np.ndarray,
) -> bool:
    """Returns whether every offset and index was in range."""
    for i in range(len(rows)):
        start, stop = offsets[rows[i]], offsets[rows[i] + 1]
        if not 0 <= start <= stop <= len(indices):
            return False
        target = matrix[places[i]]
        for entry in range(start, stop):
            if indices[entry] >= len(target):
                return False
            target[indices[entry]] = values[entry]
    return True
