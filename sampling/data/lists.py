"""The neighbour lists of one relation. A *list* is one node's in-edges, and a node that has none may have no list."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np

from partition.caching import compiled
from partition.errors import DataError
from partition.store.reader import Store
from sampling.data.column import Column
from sampling.spans import find_segment
from unified.ops.compiled import pointer
from unified.ops.rows import Rows

NO_LIST = -1
"""What `search_lists` gives for a node that has no list."""
REMOTE = -2
"""What it gives for a node of another host."""

_Item = TypeVar("_Item")
LIST_LAYOUTS: dict[str, tuple[tuple[int, ...], np.dtype]] = {
    "node": ((), np.dtype(np.int32)),
    "spans": ((2,), np.dtype(np.int64)),
    "in_degree": ((), np.dtype(np.float32)),
    "looped": ((), np.dtype(np.uint8)),
}
"""The row shape and the dtype of each column of the lists."""
_ZEROS = np.zeros(2, np.int64)  # as many bytes as a list's widest row


@dataclass(frozen=True)
class NeighborLists:
    """Columns with a row for each list. Lists are numbered by their nodes, and so part after part."""

    node_bounds: list[int]
    """The bounds of the parts among the destination type's nodes."""
    bounds: list[int]
    """And among the lists."""
    offsets: Mapping[int, np.ndarray]
    """For each part that this host owns, where its lists start in the store, and where the last one stops."""
    nodes: Column | None
    """Each list's node. With None, every node has a list, which has the node's own number."""
    spans: Column
    """Each list's span `[start, stop]` of edges. In a view that hides edges, it stops before those."""
    in_degree: Column
    looped: Column

    @property
    def columns(self) -> dict[str, Column]:
        """Its columns, by the names of their fields."""
        named = {"nodes": self.nodes, "spans": self.spans, "in_degree": self.in_degree, "looped": self.looped}
        return {name: column for name, column in named.items() if column}

    @property
    def num_bytes(self) -> int:
        return sum(column.num_bytes for column in self.columns.values())

    def by_node(self, column: Column) -> Column:
        """Returns one of its columns as a column of the nodes, in which a node without a list has zeros."""
        return column if self.nodes is None else _ColumnByNode(self.node_bounds, self.nodes, column)

    def find_nodes(self, lists: np.ndarray) -> np.ndarray:
        """Returns the nodes of some local lists."""
        return lists if self.nodes is None else self.nodes.take(lists).astype(np.int64)

    def find_lists_of_edges(self, edges: np.ndarray) -> np.ndarray:
        """Returns the list of each of some sorted edges that this host owns."""
        lists = [np.empty(0, np.int64)]
        for part, offsets in self.offsets.items():
            first, last = np.searchsorted(edges, [offsets[0], offsets[-1]])
            lists.append(self.bounds[part] + find_segment(offsets, edges[first:last]))
        return np.concatenate(lists)

    def list_local_ranges(self) -> list[range]:
        """Returns the lists that this host owns. Those of adjacent parts are one range."""
        ranges: list[range] = []
        for part in self.offsets:
            first, last = self.bounds[part : part + 2]
            if ranges and ranges[-1].stop == first:
                first = ranges.pop().start
            if first < last:
                ranges.append(range(first, last))
        return ranges

    def count_edges_before(self, local: range, number: int) -> int:
        """Returns how many stored edges precede a list of one of the local ranges, or the end of that range."""
        part = bisect_right(self.bounds, min(number, local.stop - 1)) - 1
        return int(self.offsets[part][number - self.bounds[part]])

    def count_edges_before_node(self, part: int, node: int) -> int:
        """Returns how many stored edges precede those of a node of a local part, or the end of that part."""
        if self.nodes is None:
            return int(self.offsets[part][node - self.node_bounds[part]])
        return int(self.offsets[part][self.nodes.pieces[part].searchsorted(np.int32(node))])


class ByRelation(Sequence[_Item]):
    """An item for each relation, which is made on first use. Of thousands of relations, most are never asked for."""

    def __init__(self, count: int, make: Callable[[int], _Item]) -> None:
        self._indices = range(count)
        self._make = cache(make)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._make(self._indices[index])


def list_spans_by_node(all_lists: Sequence[NeighborLists]) -> Sequence[Column]:
    """Returns, for each relation, a column with each destination's span of in-edges."""
    return ByRelation(len(all_lists), lambda index: all_lists[index].by_node(all_lists[index].spans))


def open_lists(store: Store, index: int) -> NeighborLists:
    """Returns a relation's lists in the mapped parts, which must have passed `Store.check_lists`."""
    manifest = store.manifest
    node_bounds = manifest.node_type(manifest.relations[index].dst_type).bounds
    bounds = manifest.list_bounds(index)
    stored = store.lists(index)
    has_every_node = stored.nodes is None or bounds == node_bounds
    return NeighborLists(
        node_bounds=node_bounds,
        bounds=bounds,
        offsets=stored.offsets,
        nodes=None if has_every_node else Column(bounds, stored.nodes or {}, *LIST_LAYOUTS["node"]),
        spans=Column(bounds, stored.spans, *LIST_LAYOUTS["spans"]),
        in_degree=Column(bounds, stored.in_degree, *LIST_LAYOUTS["in_degree"]),
        looped=Column(bounds, stored.looped, *LIST_LAYOUTS["looped"]),
    )


class _ColumnByNode(Column):
    """Finds each node's list, and reads that list's row. It has no `pieces` of its own."""

    def __init__(self, node_bounds: list[int], nodes: Column, rows_by_list: Column) -> None:
        super().__init__(node_bounds, {}, rows_by_list.shape, rows_by_list.element)
        self._nodes = nodes
        self._rows_by_list = rows_by_list
        self.is_replicated = rows_by_list.is_replicated

    def rows(self, numbers: np.ndarray) -> Rows:
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < self.bounds[-1]:
            raise DataError("the store is damaged: it refers to a node that it does not have")
        parts = find_segment(self.bounds, numbers)
        lists = search_lists(numbers, parts, self._nodes.bounds, self._nodes.part_addresses)
        rows = self._rows_by_list.rows(lists[lists >= 0])
        addresses = np.where(lists == NO_LIST, _ZEROS.ctypes.data, 0)
        addresses[lists >= 0] = rows.addresses
        return replace(rows, addresses=addresses)


@compiled
def search_lists(nodes: np.ndarray, parts: np.ndarray, bounds: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Returns each node's list, `NO_LIST` or `REMOTE`, given its part in the column of the lists' nodes.

    `bounds` and `addresses` are that column's.
    """
    lists = np.empty(len(nodes), np.int64)
    like = np.empty(0, np.int32)
    for i in range(len(nodes)):
        part = parts[i]
        length = bounds[part + 1] - bounds[part]
        if not length or not addresses[part]:
            lists[i] = REMOTE if length else NO_LIST
            continue
        listed = pointer(addresses[part], like)
        at = 0
        while length > 1:  # A binary search with no branch.
            half = length >> 1
            at += half * (listed[at + half] <= nodes[i])
            length -= half
        lists[i] = bounds[part] + at if listed[at] == nodes[i] else NO_LIST
    return lists
