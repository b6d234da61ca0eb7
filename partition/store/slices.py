"""One table's rows in the mapped files of many parts, found without a Python turn for each part."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from partition.errors import DataError


class MappedColumn:
    """A column of the file of one role and index, in each of some parts. It may hold the rows of many tables."""

    def __init__(self, arrays: Mapping[int, np.ndarray], num_parts: int) -> None:
        self.arrays = arrays
        self.addresses = np.zeros(num_parts, np.int64)
        self.strides = np.zeros(num_parts, np.int64)
        self.lengths = np.zeros(num_parts, np.int64)
        self.is_mapped = np.zeros(num_parts, bool)
        first = next(iter(arrays.values()), None)
        self.layout = None if first is None else (first.shape[1:], first.dtype)
        """The shape of a row and its dtype, if any part is mapped."""
        for part, values in arrays.items():
            if (values.shape[1:], values.dtype) != self.layout:
                raise describe_mismatch(part)
            self.addresses[part] = values.ctypes.data
            self.strides[part] = values.strides[0]
            self.lengths[part] = len(values)
            self.is_mapped[part] = True

    def pair_rows(self) -> "MappedColumn":
        """Returns the column whose row i is the values i and i + 1 of this one. Nothing is copied."""
        pairs = {
            part: np.lib.stride_tricks.as_strided(values, (max(len(values) - 1, 0), 2), values.strides * 2)
            for part, values in self.arrays.items()
        }
        return MappedColumn(pairs, len(self.lengths))


class Slices(Mapping[int, np.ndarray]):
    """Maps each mapped part p to `counts[p]` rows of a column, from `firsts[p]` on."""

    def __init__(self, column: MappedColumn, firsts: np.ndarray, counts: np.ndarray) -> None:
        is_short = (firsts + counts > column.lengths) & column.is_mapped
        if is_short.any():
            raise describe_mismatch(int(is_short.argmax()))
        self.column = column
        self.firsts = firsts
        self.counts = counts

    @property
    def addresses(self) -> np.ndarray:
        """The address of each part's first row, or 0 for a part that is not mapped."""
        return self.column.addresses + self.firsts * self.column.strides

    def __getitem__(self, part: int) -> np.ndarray:
        return self.column.arrays[part][self.firsts[part] :][: self.counts[part]]

    def __iter__(self) -> Iterator[int]:
        return iter(self.column.arrays)

    def __len__(self) -> int:
        return len(self.column.arrays)


class StackedSlices(NamedTuple):
    """The rows of many tables in all the parts, with an entry for each part of each table, table after table."""

    counts: np.ndarray
    addresses: np.ndarray
    """This is 0 for a part that is not mapped."""
    strides: np.ndarray
    columns: list[MappedColumn]
    """Those that the addresses point into."""


def stack_slices(
    columns: list[MappedColumn], which: np.ndarray, firsts: np.ndarray, counts: np.ndarray
) -> StackedSlices:
    """Finds the rows of each table, which lie in the column `which[table]`. The other arrays are [tables, parts]."""
    addresses, strides, lengths = (
        np.stack([getattr(column, name) for column in columns])[which] for name in ("addresses", "strides", "lengths")
    )
    is_short = (firsts + counts > lengths).any(0) & columns[0].is_mapped
    if is_short.any():
        raise describe_mismatch(int(is_short.argmax()))
    return StackedSlices(counts.ravel(), (addresses + firsts * strides).ravel(), strides.ravel(), columns)


def describe_mismatch(part: int) -> DataError:
    return DataError(f"part {part} of the store is damaged: a column does not match the manifest")
