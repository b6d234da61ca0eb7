"""A view of a store with a few more nodes and edges, which is built in time proportional to what they touch.

New nodes are numbered after the stored ones. A node that gains an in-edge gets a copy of all its in-edges, numbered
after the stored edges, and its span then points there. Samplers take the view for the store, which is not changed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partition.hashing import hash_ids, hash_pairs
from partition.store.manifest import relation_column
from sampling.data.column import Column
from sampling.data.known_labels import KNOWN_LABEL, hide_labels
from sampling.data.shards import EMPTY, ShardedGraph, Table
from sampling.data.times import ordered_times
from sampling.data.views import HistoryOptions, arrange_edges, read_arrival_times
from sampling.spans import expand_spans, isin_sorted, offsets_of, span_lengths
from unified.ops.rows import Rows, row_addresses

Columns = dict[str, np.ndarray]


class PatchedColumn(Column):
    """A column of one host, in which the rows with some sorted `numbers` are replaced or, past its end, added."""

    def __init__(self, base: Column, numbers: np.ndarray, rows: np.ndarray) -> None:
        end = max(base.bounds[-1], numbers.max(initial=-1) + 1)
        super().__init__([0, end], {}, base.shape, base.element)
        self._base = base
        self._numbers = numbers
        self._rows = np.ascontiguousarray(rows, base.element).reshape(len(numbers), *base.shape)

    def _find_patched(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of these rows are in the patch, and their places there."""
        is_patched = isin_sorted(numbers, self._numbers)
        return is_patched, np.searchsorted(self._numbers, numbers[is_patched])

    def rows(self, numbers: np.ndarray) -> Rows:
        is_patched, places = self._find_patched(numbers)
        stored = self._base.rows(numbers[~is_patched])
        addresses = np.empty(len(numbers), np.int64)
        addresses[~is_patched] = stored.addresses
        addresses[is_patched] = row_addresses(self._rows)[places]
        return Rows(addresses, stored.width, self.element, [*stored.owners, self._rows])

    def take(self, numbers: np.ndarray) -> np.ndarray:
        is_patched, places = self._find_patched(numbers)
        rows = np.empty((len(numbers), *self.shape), self.element)
        rows[~is_patched] = self._base.take(numbers[~is_patched])
        rows[is_patched] = self._rows[places]
        return rows


def append_rows(column: Column, rows: np.ndarray) -> Column:
    """Returns the column with these rows after its own."""
    return PatchedColumn(column, column.bounds[-1] + np.arange(len(rows)), rows) if len(rows) else column


@dataclass(frozen=True)
class Additions:
    """Nodes and edges that a store lacks, encoded as its own are."""

    ids: Mapping[str, list[str]]
    """For every node type, the text of its new nodes' ids."""
    nodes: Mapping[str, Columns]
    """For the types with new nodes, any of their `feat`, `pos` and `time`."""
    edges: Mapping[int, Columns]
    """For the relations with new edges, reverses included: `src`, `dst`, and any of `weight`, `feat`, `time` and
    `known_label`."""


class ViewExtender:
    """Adds nodes and edges to a view of a store, all of which must be on this host.

    Args:
        view: The store, or what `build_edge_view` has made of it.
        edge_data: The edge columns that will be read, of those that a relation has.
        timed: Whether the view is in order of time.
        history: What such a view was built with.
    """

    def __init__(
        self, view: ShardedGraph, edge_data: tuple[str, ...], timed: bool = False, history: HistoryOptions | None = None
    ) -> None:
        self.view = view
        self._timed = timed
        self._history = history
        self._carried = []
        """For each relation, the columns that its edges take with them."""
        for index, relation in enumerate(view.manifest.relations):
            names = ["src", *(name for name in edge_data if name in relation.columns)]
            if timed:
                names += ["time", *["known_label"] * ((view.edges(index), "known_label") in view.derived_columns)]
            self._carried.append({name: view.edge_column(index, name) for name in names})

    def extend(self, additions: Additions, count_work: Callable[[int], None]) -> ShardedGraph:
        """Returns the view with the additions. `count_work` is told how many edges are about to be copied."""
        view = self.view
        columns: dict[tuple[Table, str], Column] = {}
        for ntype in additions.nodes:
            for name, rows in self._fill_node_columns(additions, ntype).items():
                columns[view.nodes(ntype), name] = append_rows(view.node_column(ntype, name), rows)
        with_nodes = view.with_columns(columns)

        spans = list(view.spans)
        relations = list(view.manifest.relations)
        for index, relation in enumerate(view.manifest.relations):
            new_nodes = spans[index].bounds[-1] + np.arange(len(additions.ids[relation.dst_type]))
            new_edges = additions.edges.get(index)
            nodes = np.union1d(new_nodes, new_edges["dst"] if new_edges else EMPTY)
            if not len(nodes):
                continue
            lengths, edge_values, node_values = self._merge_edges(with_nodes, additions, index, nodes, count_work)
            offsets = relation.count + offsets_of(lengths)
            spans[index] = PatchedColumn(spans[index], nodes, np.stack([offsets[:-1], offsets[1:]], 1))
            for name, rows in edge_values.items():
                columns[view.edges(index), name] = append_rows(view.edge_column(index, name), rows)
            for kind in ("in_degree", "looped"):
                name, rows = relation_column(kind, index), node_values[kind]
                stored = view.node_column(relation.dst_type, name)
                columns[view.nodes(relation.dst_type), name] = PatchedColumn(stored, nodes, rows)
            if node_values["looped"].any():  # Samplers look for loops only where there are any.
                relations[index] = relation.model_copy(update={"self_loops": max(1, relation.self_loops)})
        extended = view.with_columns(columns, spans)
        extended.is_extended = True
        extended.manifest = view.manifest.model_copy(update={"relations": relations})
        return extended

    def _fill_node_columns(self, additions: Additions, ntype: str) -> Columns:
        """Returns what blocks may read of one type's new nodes. They have no label, and no earlier labels."""
        view = self.view
        count = len(additions.ids[ntype])
        columns = {name: rows for name, rows in additions.nodes[ntype].items() if name != "feat"}
        if (view.nodes(ntype), "label_spans") in view.derived_columns:
            columns["label_spans"] = np.zeros((count, 2), np.int64)
        if (view.nodes(ntype), KNOWN_LABEL) in view.derived_columns:
            stored = view.node_column(ntype, KNOWN_LABEL)
            columns[KNOWN_LABEL] = hide_labels(np.zeros((count, *stored.shape), stored.element), np.zeros(count, bool))
        return columns

    def _merge_edges(
        self,
        graph: ShardedGraph,
        additions: Additions,
        index: int,
        nodes: np.ndarray,
        count_work: Callable[[int], None],
    ) -> tuple[np.ndarray, Columns, Columns]:
        """Returns how many in-edges each of some sorted nodes now has, those edges' columns, and the nodes' own."""
        relation = graph.manifest.relations[index]
        stored_nodes = nodes[nodes < graph.spans[index].bounds[-1]]
        spans = graph.spans[index].take(stored_nodes)
        count_work(int(span_lengths(spans).sum()))
        edges = expand_spans(spans)
        values = {name: column.take(edges) for name, column in self._carried[index].items()}
        dst = stored_nodes.repeat(span_lengths(spans))
        if added := additions.edges.get(index):
            if self._timed:
                own_times = ordered_times(graph, added["time"]) if "time" in added else None
                added = added | {"time": read_arrival_times(graph, index, own_times, added["src"])}
            values = {name: np.concatenate([rows, added[name].astype(rows.dtype)]) for name, rows in values.items()}
            dst = np.concatenate([dst, added["dst"]])

        order = np.lexsort((values["src"], dst))  # as in the store
        values = {name: rows[order] for name, rows in values.items()}
        dst = dst[order]
        lengths = np.bincount(np.searchsorted(nodes, dst), minlength=len(nodes))
        ties = None
        if self._history:
            src_hashes = self._hash_ids(additions, relation.src_type, values["src"])
            ties = hash_pairs(src_hashes, self._hash_ids(additions, relation.dst_type, dst))
        is_visible = np.ones(len(dst), bool)
        return lengths, *arrange_edges(graph, index, values, dst, lengths, is_visible, self._history, ties)

    def _hash_ids(self, additions: Additions, ntype: str, nodes: np.ndarray) -> np.ndarray:
        """Returns what `hash_node_ids` would for these nodes, new or stored."""
        view = self.view
        count = view.manifest.node_type(ntype).count
        distinct, places = np.unique(nodes, return_inverse=True)
        stored, new = distinct[distinct < count], distinct[distinct >= count] - count
        hashes = [hash_ids(view.user_ids(view.nodes(ntype), stored), 0)] if len(stored) else []
        hashes.append(hash_ids(pa.array([additions.ids[ntype][row] for row in new], pa.large_string()), 0))
        return np.concatenate(hashes)[places]
