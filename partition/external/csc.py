"""Sorts edge rows into the order of compressed sparse columns: by destination, then source, then data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from partition.caching import compiled
from partition.external.sort import Records, as_bytes, from_bytes, sort
from partition.external.spill import Spill
from partition.external.workspace import Workspace

Renumber = Callable[[np.ndarray], np.ndarray]


@dataclass
class EdgeList:
    """The ends of some edges on disk, and the functions that give each end its new number."""

    src: Spill
    dst: Spill
    renumber_src: Renumber
    renumber_dst: Renumber


@dataclass
class EdgeChunk:
    """Some consecutive edges of the sorted order, with their columns of data."""

    src: np.ndarray
    dst: np.ndarray
    data: dict[str, np.ndarray]


def sort_edges(
    work: Workspace, description: str, lists: list[EdgeList], data: dict[str, Spill], mirror: bool
) -> Iterator[EdgeChunk]:
    """Yields the edges of all the lists, a chunk at a time. `data` belongs to the rows of a single list.

    With `mirror`, each row pairs off with one reverse row of equal data, and unpaired rows other than loops
    gain one: an edge listed a times one way and b times the other comes max(a, b) times each way.
    """
    # A record holds the bytes of all columns side by side.
    byte_offsets = np.cumsum([0, *(column.row_bytes for column in data.values())]).tolist()
    copies = 2 if mirror else 1
    record_bytes = (8 + byte_offsets[-1]) * copies
    jobs = [(edges, *span) for edges in lists for span in work.spans(len(edges.src), record_bytes)]

    def make_records(job: tuple[EdgeList, int, int]) -> Records:
        edges, first, last = job
        src = edges.renumber_src(edges.src.read(first, last))
        dst = edges.renumber_dst(edges.dst.read(first, last))
        no_data = np.empty((len(src), 0), np.uint8)
        rows = np.hstack([no_data, *(as_bytes(column.read(first, last)) for column in data.values())])
        return _pack_keys(src, dst, mirror), np.concatenate([rows] * copies)

    def make_chunk(keys: np.ndarray, rows: np.ndarray) -> EdgeChunk:
        src, dst, kept = _pair_off(keys, rows)
        columns = {}
        for (name, column), (start, end) in zip(data.items(), pairwise(byte_offsets), strict=True):
            columns[name] = from_bytes(rows[kept, start:end], column.dtype, column.shape)
        return EdgeChunk(src, dst, columns)

    return sort(work, description, jobs, make_records, make_chunk)


@compiled
def _pack_keys(src: np.ndarray, dst: np.ndarray, mirror: bool) -> np.ndarray:
    """Packs each edge's destination, its source, and a bit that marks a mirror image, into a key.

    A loop pairs off with its own image.
    """
    count = len(src)
    keys = np.empty(count * (1 + mirror), np.int64)
    for row in range(count):
        keys[row] = np.int64(dst[row]) << 32 | np.int64(src[row]) << 1
    for row in range(count if mirror else 0):
        keys[count + row] = np.int64(src[row]) << 32 | np.int64(dst[row]) << 1 | 1
    return keys


@compiled
def _pair_off(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the sources and destinations of the edges that stay and, if there is data, their rows of it."""
    count = len(keys)
    has_data = rows.shape[1] > 0
    src = np.empty(count, np.int32)
    dst = np.empty(count, np.int32)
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
                src[write] = pair & 0x7FFFFFFF
                dst[write] = pair >> 31
                if has_data:
                    order[write] = row
                write += 1
    return src[:write], dst[:write], order[:write]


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
