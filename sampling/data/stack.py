"""All the relations of a graph as one, so that work on thousands of them is one call and not a loop.

Lists and edges are numbered through: those of the first relation, then those of the second, and so on. These are
their *stacked* numbers. Nothing is copied, and nodes keep the numbers that they have within their types.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partition.caching import compiled
from partition.errors import DataError
from partition.store.manifest import FileRole
from partition.store.reader import Store
from sampling.data.column import Column, concatenate_columns
from sampling.data.lists import REMOTE, NeighborLists, search_lists
from sampling.spans import find_segment, offsets_of, slice_between, stable_order
from unified.graph.bundle import RelationTable
from unified.ops.compiled import pointer


class StackedParts(NamedTuple):
    """Where the lists of each relation lie in some parts, with a row for each pair of a relation and a part."""

    relation: np.ndarray
    node_part: np.ndarray
    """The part of the destinations' type, as a position in `RelationStack.part_starts`."""
    first_list: np.ndarray
    num_lists: np.ndarray
    first_node: np.ndarray
    node_address: np.ndarray
    """That of the lists' nodes, or 0 if every node from the first on has a list."""
    span_address: np.ndarray
    span_stride: np.ndarray


class StackedEdges(Mapping[int, np.ndarray]):
    """Maps some relations to sorted edges of theirs, and holds those as one array. A relation may have none."""

    def __init__(self, stack: "RelationStack", relations: Sequence[int], edges: np.ndarray) -> None:
        self.edges = edges
        """Their sorted stacked numbers."""
        self._first_edges = stack.first_edges
        self._relations = dict.fromkeys(relations)

    def __getitem__(self, relation: int) -> np.ndarray:
        if relation not in self._relations:
            raise KeyError(relation)
        first, last = self._first_edges[relation : relation + 2]
        return slice_between(self.edges, first, last) - first

    def __iter__(self) -> Iterator[int]:
        return iter(self._relations)

    def __len__(self) -> int:
        return len(self._relations)


class RelationStack:
    """Reads the rows of any mix of relations that this host has. Nothing in it is collective."""

    def __init__(
        self,
        lists: Sequence[NeighborLists],
        store: Store,
        open_edge_column: Callable[[int, str], Column],
        open_stored: Callable[[FileRole, str], Column | None],
    ) -> None:
        """`open_stored` gives a column of all the lists or edges at once, if it is as the store has it."""
        self._lists = lists
        self._manifest = manifest = store.manifest
        self._open_edge_column = open_edge_column
        self._open_stored = open_stored
        self._edge_columns: dict[str, Column | None] = {}
        self._columns_by_relation: dict[str, list[Column | None]] = {}
        self._presence: dict[str, tuple[bool, bool]] = {}
        relations = manifest.relations
        bounds = store.layout.bounds
        self.first_edges = offsets_of(bounds["edges"][:, -1])
        self.first_lists = offsets_of(bounds["offsets"][:, -1])
        """This and `first_edges` are the stacked number of each relation's first, and then the total."""
        positions = {nodes.name: position for position, nodes in enumerate(manifest.node_types)}
        self.src_types = np.array([positions[relation.src_type] for relation in relations], np.int64)
        self.dst_types = np.array([positions[relation.dst_type] for relation in relations], np.int64)
        """This and `src_types` are, for each relation, a position among the manifest's node types."""
        self.first_nodes = offsets_of(np.array([nodes.count for nodes in manifest.node_types]))
        """The homogeneous number of each type's first node, and then the total."""
        self.has_self_loops = any(relation.self_loops for relation in relations)
        self._lists_every_node = (bounds["offsets"] == bounds["nodes"][self.dst_types]).all(1)
        self._is_weighted = ["weight" in relation.columns for relation in relations]

    @cached_property
    def table(self) -> RelationTable:
        """What the bundles of this graph share."""
        return RelationTable([relation.key for relation in self._manifest.relations], self._is_weighted)

    @cached_property
    def _spans(self) -> Column:
        return self._open_stored("offsets", "spans") or concatenate_columns([lists.spans for lists in self._lists])

    @cached_property
    def in_degree(self) -> Column:
        """Each list's weighted degree."""
        stored = self._open_stored("offsets", "in_degree")
        return stored or concatenate_columns([lists.in_degree for lists in self._lists])

    @cached_property
    def looped(self) -> Column:
        """Whether each list has a self-loop."""
        return self._open_stored("offsets", "looped") or concatenate_columns([lists.looped for lists in self._lists])

    @cached_property
    def _nodes(self) -> Column:
        """Each list's node. A relation that lists every node may have no rows to read here."""
        if stored := self._open_stored("offsets", "node"):
            return stored
        columns = [lists.nodes or Column(lists.bounds, {}, (), np.dtype(np.int32)) for lists in self._lists]
        return concatenate_columns(columns)

    def edge_column(self, name: str) -> Column:
        """Returns a column of all the edges, such as `src`. It must be one that `can_stack`."""
        assert self.can_stack(name)
        column = self._edge_columns[name]
        assert column is not None
        return column

    def can_stack(self, name: str) -> bool:
        """Tells whether all the relations have this column, plain and of one type. A missing `weight` is 1."""
        if name not in self._edge_columns and (stored := self._open_stored("edges", name)):
            self._edge_columns[name] = stored
        if name not in self._edge_columns:
            columns = self._open_all(name)
            plain = [column for column in columns if type(column) is Column]
            is_alike = len(plain) == len(columns) and len({(column.shape, column.element) for column in plain}) == 1
            self._edge_columns[name] = concatenate_columns(plain) if is_alike else None
        return self._edge_columns[name] is not None

    def has_anywhere(self, name: str) -> bool:
        """Tells whether any relation has this column."""
        return self._find_presence(name)[0]

    def has_everywhere(self, name: str) -> bool:
        """Tells whether `read_edges` can read this column: all relations have it, with rows of one shape and type."""
        return self._find_presence(name)[1]

    def _find_presence(self, name: str) -> tuple[bool, bool]:
        if name not in self._presence:
            if name == "weight":  # It is always one float32.
                self._presence[name] = any(self._is_weighted), True
            else:
                layouts = {column and (column.shape, column.element) for column in self._open_all(name)}
                self._presence[name] = layouts != {None}, len(layouts) == 1 and None not in layouts
        return self._presence[name]

    def read_edges(self, name: str, edges: np.ndarray) -> np.ndarray:
        """Returns a column's rows for some stacked edges. One that is not plain takes a call for each relation."""
        if self.can_stack(name):
            return self.edge_column(name).take(edges)
        columns = [column for column in self._open_all(name) if column]
        assert len(columns) == len(self._lists)
        rows = np.empty((len(edges), *columns[0].shape), columns[0].element)
        relations = find_segment(self.first_edges, edges)
        order = stable_order(relations, len(columns))
        present, starts = np.unique(relations[order], return_index=True)
        for relation, places in zip(present.tolist(), np.split(order, starts)[1:], strict=True):
            rows[places] = columns[relation].take(edges[places] - self.first_edges[relation])
        return rows

    def _open_all(self, name: str) -> list[Column | None]:
        if name not in self._columns_by_relation:
            self._columns_by_relation[name] = [self._open_or_fill(index, name) for index in range(len(self._lists))]
        return self._columns_by_relation[name]

    def _open_or_fill(self, index: int, name: str) -> Column | None:
        relation = self._manifest.relations[index]
        if name == "weight" and name not in relation.columns:
            counts = np.diff(relation.bounds).tolist()
            ones = {part: np.broadcast_to(np.float32(1), count) for part, count in enumerate(counts)}
            return Column(relation.bounds, ones, (), np.dtype(np.float32))
        try:
            return self._open_edge_column(index, name)
        except KeyError:
            return None

    def stack_edges(self, edges: Mapping[int, np.ndarray]) -> np.ndarray:
        """Returns the sorted stacked numbers of some relations' sorted edges."""
        if isinstance(edges, StackedEdges):
            return edges.edges
        stacked = (self.first_edges[relation] + edges[relation] for relation in sorted(edges))
        return np.concatenate([np.empty(0, np.int64), *stacked])

    def read_spans(self, relations: np.ndarray, lists: np.ndarray) -> np.ndarray:
        """Returns the spans of stacked edges of some stacked lists, given each one's relation."""
        return self._spans.take(lists) + self.first_edges[relations, None]

    def find_spans(self, relations: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Returns the span of stacked edges into `nodes[i]` in `relations[i]`, which is empty if there are none."""
        parts = relations * self._manifest.parts + self.find_parts(self.first_nodes[self.dst_types[relations]] + nodes)
        lists = self.first_lists[relations] + nodes
        searched = np.flatnonzero(~self._lists_every_node[relations])
        lists[searched] = search_lists(nodes[searched], parts[searched], self._nodes.bounds, self._nodes.part_addresses)
        if (lists == REMOTE).any():
            raise DataError("the store is damaged: a part refers to rows that belong to another")
        spans = np.zeros((len(nodes), 2), np.int64)
        found = np.flatnonzero(lists >= 0)
        spans[found] = self.read_spans(relations[found], lists[found])
        return spans

    def find_parts(self, nodes: np.ndarray) -> np.ndarray:
        """Returns the part of each of some nodes, given their homogeneous numbers."""
        return find_segment(self.part_starts, nodes) % self._manifest.parts

    @cached_property
    def part_starts(self) -> np.ndarray:
        """The homogeneous number of the first node of each part of each type."""
        bounds = np.array([nodes.bounds[:-1] for nodes in self._manifest.node_types])
        return (self.first_nodes[:-1, None] + bounds).ravel()

    def describe_parts(self, parts: np.ndarray) -> StackedParts:
        """Tells where every relation's lists lie in some local parts, relation after relation."""
        num_parts = self._manifest.parts
        relations = np.arange(len(self._lists)).repeat(len(parts))
        parts = np.tile(parts, len(self._lists))
        stacked = relations * num_parts + parts
        node_parts = self.dst_types[relations] * num_parts + parts
        spans = self._spans
        return StackedParts(
            relation=relations,
            node_part=node_parts,
            first_list=spans.bounds[stacked],
            num_lists=np.diff(spans.bounds)[stacked],
            first_node=self.part_starts[node_parts] - self.first_nodes[self.dst_types[relations]],
            node_address=self._nodes.part_addresses[stacked],
            span_address=spans.part_addresses[stacked],
            span_stride=spans.part_strides[stacked],
        )

    def find_nodes(self, relations: np.ndarray, lists: np.ndarray) -> np.ndarray:
        """Returns the nodes of some stacked lists, given each one's relation."""
        nodes = lists - self.first_lists[relations]
        listed = np.flatnonzero(~self._lists_every_node[relations])
        nodes[listed] = self._nodes.take(lists[listed])
        return nodes

    def find_endpoints(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the relations, the sources and the destinations of some stacked edges, in any order."""
        sources = self.edge_column("src")
        src = sources.take(edges).astype(np.int64)
        parts = find_segment(sources.bounds, edges)
        relations = parts // self._manifest.parts
        spans = self._spans
        own_numbers = edges - self.first_edges[relations]
        lists = _search_spans(own_numbers, parts, spans.bounds, spans.part_addresses, spans.part_strides)
        return relations, src, self.find_nodes(relations, lists)


@compiled
def _search_spans(
    edges: np.ndarray, parts: np.ndarray, bounds: np.ndarray, addresses: np.ndarray, strides: np.ndarray
) -> np.ndarray:
    """Returns the last list of each edge's part that starts at or before it. The rest describe the spans' column."""
    lists = np.empty(len(edges), np.int64)
    for i in range(len(edges)):
        part = parts[i]
        starts = pointer(addresses[part], lists)
        step = strides[part] // 8
        length = bounds[part + 1] - bounds[part]
        at = lists[i - 1] - bounds[part] if i else -1
        if 0 <= at < length - 1 and starts[at * step] <= edges[i] < starts[(at + 1) * step]:
            lists[i] = lists[i - 1]  # In a pass, most edges are in the same list as the one before.
            continue
        at = 0
        while length > 1:
            half = length >> 1
            at += half * (starts[(at + half) * step] <= edges[i])
            length -= half
        lists[i] = bounds[part] + at
    return lists
