"""Finds the neighbour lists in a part's sorted edges, and turns them into the rows of its `offsets` file.

Offsets count through a whole relation, so they are known only once all the parts have been sorted. Until then, a part's
lists are kept with offsets that count from the part's own first edge.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from partition.caching import compiled
from partition.external.csc import EdgeChunk
from partition.external.workspace import Workspace

LIST = np.dtype([("offset", "<i8"), ("node", "<i4"), ("in_degree", "<f4"), ("looped", "u1")])
"""One neighbour list. The fields are the columns of an `offsets` file."""

EDGES, LISTS, CUT, LOOPS = range(4)
"""The columns of a table of counts, which has a row for each relation."""
NUM_COUNTS = 4


class ListFinder:
    """Takes one part's sorted edges, a chunk at a time, and collects its lists that have any."""

    def __init__(self, work: Workspace, starts: np.ndarray, ends: np.ndarray, has_loops: np.ndarray) -> None:
        """Each argument has a row for each relation.

        Args:
            work: Gives the scratch file.
            starts: The number of its first list, and one more that ends the last relation.
            ends: The part's first destination, its first source, and the source after its last.
            has_loops: Whether it stays within a node type. Between two, equal numbers are no loop.
        """
        self._relations = starts, ends, has_loops
        self._step = max(work.budget.chunk_bytes // LIST.itemsize, 1)
        self.counts = np.zeros((len(ends), NUM_COUNTS), np.int64)
        self._lists = work.spill()
        # A list may go on in the next chunk, so the last is held back.
        self._open_list = np.zeros(0, LIST)
        self._open_number_and_relation = np.array([-1, 0])
        self._open_degree = np.zeros(1)

    def add(self, chunk: EdgeChunk) -> None:
        weights = chunk.data.get("weight", np.empty(0, np.float32))
        state = self._open_number_and_relation, self._open_degree, self.counts
        for first in range(0, len(chunk.src), self._step):
            edges = [values[first : first + self._step] for values in (chunk.src, chunk.lists, weights)]
            lists = np.empty(len(edges[0]) + 1, LIST)
            num_open = len(self._open_list)
            lists[:num_open] = self._open_list
            count = _find_lists(*edges, *self._relations, *state, lists, num_open)
            self._lists.append(lists[: count - 1].view(np.uint8))
            self._open_list = lists[count - 1 : count].copy()

    def finish(self) -> Iterator[np.ndarray]:
        """Yields the bytes of all the lists, and removes the scratch file."""
        yield self._lists.mapped()
        yield self._open_list.view(np.uint8)
        self._lists.remove()


@compiled
def _find_lists(
    src: np.ndarray,
    numbers: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    has_loops: np.ndarray,
    open_number_and_relation: np.ndarray,
    open_degree: np.ndarray,
    counts: np.ndarray,
    lists: np.ndarray,
    num_lists: int,
) -> int:
    """Adds sorted edges to the last of `num_lists` lists, or to new ones, and to the counts. Returns the new number."""
    number = open_number_and_relation[0]
    relation = open_number_and_relation[1]
    degree = open_degree[0]
    edge = 0
    while edge < len(src):
        if numbers[edge] != number:
            number = numbers[edge]
            while number >= starts[relation + 1]:
                relation += 1
            degree = 0.0
            lists[num_lists]["offset"] = counts[relation, EDGES]
            lists[num_lists]["node"] = number - starts[relation] + ends[relation, 0]
            lists[num_lists]["looped"] = 0
            counts[relation, LISTS] += 1
            num_lists += 1
        node = lists[num_lists - 1]["node"]
        first_source, last_source = ends[relation, 1], ends[relation, 2]
        first_edge = edge
        num_cut = num_loops = 0
        while edge < len(src) and numbers[edge] == number:
            degree += weights[edge] if len(weights) else 1.0
            num_cut += (src[edge] < first_source) | (src[edge] >= last_source)
            num_loops += src[edge] == node
            edge += 1
        lists[num_lists - 1]["in_degree"] = degree
        counts[relation, EDGES] += edge - first_edge
        counts[relation, CUT] += num_cut
        if num_loops and has_loops[relation]:
            lists[num_lists - 1]["looped"] = 1
            counts[relation, LOOPS] += num_loops
    open_number_and_relation[0] = number
    open_number_and_relation[1] = relation
    open_degree[0] = degree
    return num_lists


def make_offsets_batch(rows: np.ndarray) -> pa.RecordBatch:
    return pa.record_batch({name: np.ascontiguousarray(rows[name]) for name in LIST.names or ()})


def expand_lists(
    work: Workspace, lists: np.ndarray, found: np.ndarray, nodes: np.ndarray, edges: np.ndarray, num_listed: np.ndarray
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of a part's `offsets` file, a chunk at a time.

    Args:
        work: Sets the size of a chunk.
        lists: All that were found in the part.
        found: [relations, 2], where each relation's lists start and end in `lists`.
        nodes: [relations, 2], likewise for the part's destinations.
        edges: [relations, 2], likewise for the part's edges, in the whole relation.
        num_listed: How many lists the file has for each relation: those that were found, or one for each destination.
    """
    for spans in work.pack_spans((num_listed + 1).tolist(), 2 * LIST.itemsize):
        rows = np.zeros(sum(last - first for _, first, last in spans), LIST)
        _fill_rows(np.array(spans), lists, found, nodes, edges, num_listed, rows)
        yield make_offsets_batch(rows)


@compiled
def _fill_rows(
    spans: np.ndarray,
    lists: np.ndarray,
    found: np.ndarray,
    nodes: np.ndarray,
    edges: np.ndarray,
    num_listed: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Fills `rows`, which are zeros, with these spans of relations' rows. A relation's last row ends its last list."""
    num_filled = 0
    for span in range(len(spans)):
        relation, first, last = spans[span, 0], spans[span, 1], spans[span, 2]
        own = lists[found[relation, 0] : found[relation, 1]]
        lists_every_node = num_listed[relation] > len(own)
        next_list = first
        if lists_every_node:
            next_list, high = 0, len(own)
            while next_list < high:
                middle = (next_list + high) // 2
                if own[middle]["node"] < nodes[relation, 0] + first:
                    next_list = middle + 1
                else:
                    high = middle
        for place in range(first, last):
            row = rows[num_filled]
            num_filled += 1
            is_past_lists = next_list == len(own)
            row["offset"] = edges[relation, 1] if is_past_lists else edges[relation, 0] + own[next_list]["offset"]
            if lists_every_node:
                row["node"] = nodes[relation, 0] + place
            else:
                row["node"] = nodes[relation, 1] if is_past_lists else own[next_list]["node"]
            if not is_past_lists and own[next_list]["node"] == row["node"]:
                row["in_degree"] = own[next_list]["in_degree"]
                row["looped"] = own[next_list]["looped"]
                next_list += 1
