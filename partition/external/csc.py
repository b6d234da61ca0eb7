"""Sorts edge rows into the order of compressed sparse columns: by neighbour list, then source, then data.

A neighbour list is one node's in-edges, in one relation if there are several. The caller numbers the lists.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from partition.caching import compiled
from partition.external.routing import KeyShares, Records
from partition.external.sort import ExternalSort, as_bytes, from_bytes
from partition.external.spill import Spill
from partition.external.workspace import Workspace

_KEY_BITS = 61  # for the list and the source. One more marks a mirror image.
_WHOLE_SOURCE = np.dtype(">i4")  # With the high byte first, its bytes sort as the number does.


class EdgeEnds(NamedTuple):
    """Some edges' sources, and the numbers of their neighbour lists."""

    src: np.ndarray
    lists: np.ndarray


@dataclass
class EdgeList:
    """One rank's rows of an edge table, on disk."""

    num_rows: int
    read_ends: Callable[[int, int], list[EdgeEnds]]
    """Returns the ends of the rows from `first` up to `last`, and then those of their mirror images, if any."""
    data: dict[str, Spill]
    mirrored: bool


@dataclass
class EdgeChunk:
    """Some consecutive edges of the sorted order, with their columns of data."""

    src: np.ndarray
    lists: np.ndarray
    data: dict[str, np.ndarray]


class EdgeKeys:
    """Divides the bits of a key between a list's number, which is the high part, and a source."""

    def __init__(self, num_lists: int, num_sources: int) -> None:
        source_bits = min(31, _KEY_BITS - num_lists.bit_length())
        self.shift = source_bits + 1
        """A list's keys start at its number shifted by so many bits."""
        self.lost_bits = max(num_sources.bit_length() - source_bits, 0)
        """The low bits of a source that do not fit. If there are any, the whole source also leads the edge's data."""


def sort_edges(
    work: Workspace, description: str, tables: list[EdgeList], keys: EdgeKeys, shares: KeyShares
) -> Iterator[tuple[int, EdgeChunk]]:
    """Yields this rank's share of all the ranks' edges, as `ExternalSort.run` does. The tables have the same columns.

    In a mirrored table, each row pairs off with one reverse row of equal data, and unpaired rows other than loops
    gain one: an edge listed a times one way and b times the other comes max(a, b) times each way.
    """
    columns = tables[0].data if tables else {}
    # A record holds the bytes of all columns side by side.
    source_bytes = _WHOLE_SOURCE.itemsize if keys.lost_bits else 0
    byte_offsets = np.cumsum([source_bytes, *(column.row_bytes for column in columns.values())]).tolist()
    row_bytes = byte_offsets[-1]

    def make_records(job: list[tuple[int, int, int]]) -> Records:
        count = sum((last - first) * (1 + tables[index].mirrored) for index, first, last in job)
        packed = np.empty(count, np.int64)
        rows = np.empty((count, row_bytes), np.uint8)
        target = slice(0, 0)
        for index, first, last in job:
            data = [as_bytes(tables[index].data[name].read(first, last)) for name in columns]
            for is_image, ends in enumerate(tables[index].read_ends(first, last)):
                target = slice(target.stop, target.stop + last - first)
                _pack_keys(*ends, keys.shift, keys.lost_bits, is_image, packed[target])
                if source_bytes:
                    rows[target, :source_bytes] = as_bytes(ends.src.astype(_WHOLE_SOURCE))
                for values, (start, end) in zip(data, pairwise(byte_offsets), strict=True):
                    rows[target, start:end] = values
        return packed, rows

    def make_chunk(packed: np.ndarray, rows: np.ndarray) -> EdgeChunk:
        src = np.empty(len(packed), np.int32)
        lists = np.empty(len(packed), np.int64)
        count, kept = _pair_off(packed, rows, keys.shift, src, lists)
        if source_bytes:
            src[:count] = from_bytes(rows[kept, :source_bytes], _WHOLE_SOURCE.str)
        data = {}
        for (name, column), (start, end) in zip(columns.items(), pairwise(byte_offsets), strict=True):
            data[name] = from_bytes(rows[kept, start:end], column.dtype, column.shape)
        return EdgeChunk(src[:count], lists[:count], data)

    copies = 2 if any(table.mirrored for table in tables) else 1
    jobs = work.pack_spans([table.num_rows for table in tables], (8 + row_bytes) * copies)
    return ExternalSort(work, description, row_bytes, shares, make_records, make_chunk).run(jobs)


@compiled
def _pack_keys(src: np.ndarray, lists: np.ndarray, shift: int, lost_bits: int, is_image: int, keys: np.ndarray) -> None:
    """Packs each edge's list, its source, and a bit that marks a mirror image, into a key.

    A loop pairs off with its own image.
    """
    for row in range(len(src)):
        keys[row] = np.int64(lists[row]) << shift | (np.int64(src[row]) >> lost_bits) << 1 | is_image


@compiled
def _pair_off(
    keys: np.ndarray, rows: np.ndarray, shift: int, src: np.ndarray, lists: np.ndarray
) -> tuple[int, np.ndarray]:
    """Writes the sources and lists of the edges that stay. Returns their number and, if there is data, its rows."""
    count = len(keys)
    has_data = rows.shape[1] > 0
    source_mask = (1 << (shift - 1)) - 1
    order = np.arange(count if has_data else 0)
    read = write = 0
    while read < count:
        pair = keys[read] >> 1
        end = read + 1
        while end < count and keys[end] >> 1 == pair:
            end += 1
        if has_data and end - read > 1:
            _order_by_data(order[read:end], rows)
        while read < end:
            row = order[read] if has_data else 0
            num_listed = 0
            num_images = 0
            while read < end and not (has_data and _compare_rows(rows, row, order[read])):
                is_image = keys[order[read] if has_data else read] & 1
                num_listed = num_listed + 1 - is_image
                num_images = num_images + is_image
                read = read + 1
            for _ in range(max(num_listed, num_images)):
                src[write] = pair & source_mask
                lists[write] = pair >> (shift - 1)
                if has_data:
                    order[write] = row
                write += 1
    return write, order[:write]


@compiled(inline="always")
def _compare_rows(rows: np.ndarray, one: int, other: int) -> int:
    """Returns the difference of the first bytes in which two rows differ, or 0 if they are equal."""
    for column in range(rows.shape[1] if one != other else 0):
        if rows[one, column] != rows[other, column]:
            return np.int64(rows[one, column]) - np.int64(rows[other, column])  # type: ignore[return-value]
    return 0


@compiled
def _order_by_data(order: np.ndarray, rows: np.ndarray) -> None:
    """Sorts row numbers by the rows' bytes with Shell's sort, which needs no memory. Most groups are of two."""
    gap = len(order)
    while gap > 1:
        gap = max(gap * 4 // 9, 1)
        for at in range(gap, len(order)):
            row = order[at]
            while at >= gap and _compare_rows(rows, order[at - gap], row) > 0:
                order[at] = order[at - gap]
                at -= gap
            order[at] = row
