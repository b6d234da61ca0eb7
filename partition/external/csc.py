"""Edge rows in any order to edges in the order of compressed sparse columns: by destination, source and data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from partition.caching import compiled
from partition.external.sort import Records, as_bytes, from_bytes, sort
from partition.external.spill import Spill
from partition.external.workspace import Workspace

Renumber = Callable[[np.ndarray], np.ndarray]


@dataclass
class EdgeList:
    src: Spill
    dst: Spill
    src_numbers: Renumber
    dst_numbers: Renumber


@dataclass
class EdgeChunk:
    src: np.ndarray
    dst: np.ndarray
    data: dict[str, np.ndarray]


def sorted_edges(
    work: Workspace, description: str, lists: list[EdgeList], data: dict[str, Spill], mirror: bool
) -> Iterator[EdgeChunk]:
    """The edges of all the lists, a chunk at a time. `data` belongs to the rows of a single list.

    With `mirror`, each row pairs off with one reverse row of equal data, and unpaired rows other than loops
    gain one: an edge listed a times one way and b times the other comes max(a, b) times each way.
    """
    ends = np.cumsum([0, *(column.row_bytes for column in data.values())]).tolist()
    jobs = [(edges, *span) for edges in lists for span in work.spans(len(edges.src), (8 + ends[-1]) * (1 + mirror))]

    def make(job: tuple[EdgeList, int, int]) -> Records:
        edges, first, last = job
        src, dst = edges.src_numbers(edges.src.read(first, last)), edges.dst_numbers(edges.dst.read(first, last))
        rows = np.hstack([np.empty((len(src), 0), np.uint8), *(as_bytes(c.read(first, last)) for c in data.values())])
        return _pack(src, dst, mirror), np.concatenate([rows] * (1 + mirror))

    def finish(keys: np.ndarray, rows: np.ndarray) -> EdgeChunk:
        src, dst, kept = _pair_off(keys, rows)
        columns = {
            name: from_bytes(rows[kept, start:end], column.dtype, column.shape)
            for (name, column), start, end in zip(data.items(), ends, ends[1:], strict=False)
        }
        return EdgeChunk(src, dst, columns)

    return sort(work, description, jobs, make, finish)


@compiled
def _pack(src: np.ndarray, dst: np.ndarray, mirror: bool) -> np.ndarray:
    """A key holds the destination, the source, and whether it is a mirror image. A loop pairs off with its own."""
    count = len(src)
    keys = np.empty(count * (1 + mirror), np.int64)
    for row in range(count):
        keys[row] = np.int64(dst[row]) << 32 | np.int64(src[row]) << 1
    for row in range(count * mirror):
        keys[count + row] = np.int64(src[row]) << 32 | np.int64(dst[row]) << 1 | 1
    return keys


@compiled
def _pair_off(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sources and destinations of the edges that stay and, if there is data, their rows of it."""
    count, has_data = len(keys), rows.shape[1] > 0
    src, dst, order = np.empty(count, np.int32), np.empty(count, np.int32), np.arange(count * has_data)
    read = write = 0
    while read < count:
        pair, end = keys[read] >> 1, read + 1
        while end < count and keys[end] >> 1 == pair:
            end += 1
        if has_data and end - read > 1:
            _order_by_data(order[read:end], rows)
        while read < end:
            row, given, images = order[read] if has_data else 0, 0, 0
            while read < end and not (has_data and _difference(rows, row, order[read])):
                image = keys[order[read] if has_data else read] & 1
                given, images, read = given + 1 - image, images + image, read + 1
            for _ in range(max(given, images)):
                src[write], dst[write] = pair & 0x7FFFFFFF, pair >> 31
                if has_data:
                    order[write] = row
                write += 1
    return src[:write], dst[:write], order[:write]


@compiled(inline="always")
def _difference(rows: np.ndarray, one: int, other: int) -> int:
    for column in range(rows.shape[1] * (one != other)):
        if rows[one, column] != rows[other, column]:
            return np.int64(rows[one, column]) - np.int64(rows[other, column])  # type: ignore[return-value]
    return 0


@compiled
def _order_by_data(order: np.ndarray, rows: np.ndarray) -> None:
    """Shell's sort, which needs no memory. Nearly every group is of two."""
    gap = len(order)
    while gap > 1:
        gap = max(gap * 4 // 9, 1)
        for at in range(gap, len(order)):
            row = order[at]
            while at >= gap and _difference(rows, order[at - gap], row) > 0:
                order[at] = order[at - gap]
                at -= gap
            order[at] = row
