"""A run's own labels, laid out beside a store's nodes in scratch files.

With times, they are one more table of the graph, `LABELS`, whose rows are sorted by node and then by time, and lie on
the host of their node. Without, they take the place of the node type's stored labels.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from partition.errors import DataError
from partition.store.manifest import UNLABELLED, FileRole, Manifest, NodeType, Relation, Schema, Times
from sampling.data.column import Column
from sampling.data.scratch import HostFile, ScratchColumn
from sampling.data.shards import LABELS, ShardedGraph, Table
from sampling.data.times import ordered_times
from sampling.spans import offsets_of, segment_cumsum

_ROW_COPIES = 16  # of a chunk that sorting holds at once, with room to spare


class LabelledManifest(Manifest):
    """A store's manifest, as a run with a label table sees it."""

    stored_fingerprint: str
    labels_digest: str
    """A hash of the label table's content."""
    label_rows: NodeType | None = None
    """The table `LABELS`, if the labels have times. Its name is that of their node type."""

    @property
    def fingerprint(self) -> str:
        return self.stored_fingerprint

    @property
    def times(self) -> Times | None:
        return super().times or (self.label_rows.times if self.label_rows else None)

    def table(self, role: FileRole, index: int) -> NodeType | Relation:
        if role == LABELS[0] and self.label_rows:
            return self.label_rows
        return super().table(role, index)


def get_label_rows(manifest: Manifest) -> NodeType | None:
    """Returns the description of the table `LABELS`, if the graph has been given one."""
    return manifest.label_rows if isinstance(manifest, LabelledManifest) else None


class LabelTableBuilder:
    """Sorts rows of labels by node, in a bounded memory. Every rank must call the same methods with the same rows."""

    def __init__(self, graph: ShardedGraph, ntype: str, memory: int) -> None:
        self._graph = graph
        self._nodes = graph.manifest.node_type(ntype)
        self._memory = memory
        self._is_writer = graph.ranks.local_rank == 0
        self._file = HostFile(graph.ranks)
        self._row_type = np.dtype([])
        self._run_lengths: list[int] = []
        self._rows_by_part = np.zeros(graph.manifest.parts, np.int64)
        self._runs: list[np.ndarray] = []

    def add(self, nodes: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        """Spills those of the rows that belong to this host, as one run that is sorted by node."""
        graph = self._graph
        columns = {"node": nodes, **columns}
        self._row_type = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
        order = nodes.argsort(kind="stable")
        self._rows_by_part += np.diff(np.searchsorted(nodes[order], self._nodes.bounds))
        order = order[graph.host_of(graph.nodes(self._nodes.name), nodes[order]) == graph.ranks.host]
        run = np.empty(len(order), self._row_type)
        for name, values in columns.items():
            run[name] = values[order]
        with graph.ranks.fail_together():
            if self._is_writer:
                self._file.write(sum(self._run_lengths) * self._row_type.itemsize, run)
        self._run_lengths.append(len(run))

    def finish(self, schema: Schema, digest: str) -> ShardedGraph:
        """Returns the view of the graph that has the labels. `schema` describes the columns that were added."""
        spilled = self._file.finish(self._row_type)
        self._runs = np.split(spilled, np.cumsum(self._run_lengths)[:-1])
        stored = self._graph.manifest
        manifest = LabelledManifest(**dict(stored), stored_fingerprint=stored.fingerprint, labels_digest=digest)
        if "time" in schema.columns:
            bounds = offsets_of(self._rows_by_part).tolist()
            rows = NodeType(**dict(schema), name=self._nodes.name, bounds=bounds, id_type=self._nodes.id_type)
            manifest.label_rows = rows
            columns = self._write_rows(rows)
        else:
            manifest.node_types = [
                _replace_labels(nodes, schema if nodes is self._nodes else Schema()) for nodes in stored.node_types
            ]
            columns = self._write_node_columns(schema.columns)
        view = self._graph.with_columns(columns)
        view.manifest = manifest
        if manifest.label_rows and self._row_type["time"].kind == "f":
            view.has_integer_times = False
        return view

    def _write_rows(self, table: NodeType) -> dict[tuple[Table, str], Column]:
        """Returns the columns of `LABELS`, and the column `label_spans` with each node's span of its rows."""
        graph = self._graph
        scratch = {name: self._open_column(name, table.bounds) for name in ("node", *table.columns)}
        spans = ScratchColumn(graph, self._nodes.bounds, (2,), np.int64)
        next_rows = list(table.bounds)
        with graph.ranks.fail_together():
            for part, nodes, rows in self._merge_runs():
                rows = rows[np.lexsort((rows["time"], rows["node"]))]
                for name, column in scratch.items():
                    column.write(next_rows[part], rows[name])
                offsets = next_rows[part] + np.searchsorted(rows["node"], np.arange(nodes.start, nodes.stop + 1))
                spans.write(nodes.start, np.stack([offsets[:-1], offsets[1:]], 1))
                next_rows[part] += len(rows)
        columns = {(LABELS, name): column.finish() for name, column in scratch.items()}
        return columns | {(graph.nodes(table.name), "label_spans"): spans.finish()}

    def _write_node_columns(self, names: list[str]) -> dict[tuple[Table, str], Column]:
        graph = self._graph
        table = graph.nodes(self._nodes.name)
        scratch = {name: self._open_column(name, self._nodes.bounds) for name in names}
        with graph.ranks.fail_together():
            for _, nodes, rows in self._merge_runs():
                places = rows["node"] - nodes.start
                if len(repeated := np.flatnonzero(np.bincount(places) > 1)):
                    name = graph.user_ids(table, nodes.start + repeated[:1])[0].as_py()
                    raise DataError(
                        f"task.labels has several rows for the id {name!r:.80}, and no times to tell them apart; "
                        "set task.labels.time to their column"
                    )
                for name, column in scratch.items():
                    values = np.full((len(nodes), *rows[name].shape[1:]), _choose_blank(name, rows[name].dtype))
                    values[places] = rows[name]
                    column.write(nodes.start, values)
        return {(table, name): column.finish() for name, column in scratch.items()}

    def _open_column(self, name: str, bounds: list[int]) -> ScratchColumn:
        return ScratchColumn(self._graph, bounds, self._row_type[name].shape, self._row_type[name].base)

    def _merge_runs(self) -> Iterator[tuple[int, range, np.ndarray]]:
        """Yields, on the host's first rank, each part in ranges of nodes that fit the budget, with all their rows."""
        most_rows = max(1, self._memory // (_ROW_COPIES * self._row_type.itemsize))

        def count_through(node: int) -> int:
            """A node counts as a row too."""
            return node + sum(bisect_right(run["node"], node) for run in self._runs)

        for part in self._graph.parts if self._is_writer else []:
            first, stop = self._nodes.bounds[part : part + 2]
            while first < stop:
                last = bisect_right(range(stop), count_through(first - 1) + most_rows, lo=first + 1, key=count_through)
                pieces = [run[slice(*map(partial(bisect_left, run["node"]), (first, last)))] for run in self._runs]
                yield part, range(first, last), np.concatenate(pieces)
                first = last


def _choose_blank(name: str, element: np.dtype) -> float:
    """Returns what a node without a row has in this column."""
    if element.kind == "f":
        return np.nan
    return UNLABELLED if name in ("label", "fold") else 0


def _replace_labels(nodes: NodeType, schema: Schema) -> NodeType:
    """The stored split goes with the stored labels, unless it is the user's own and the new labels bring none.

    The other node types lose their labels, so that the task follows from the table alone.
    """
    columns = sorted({*nodes.columns, *schema.columns})
    update: dict[str, Any] = {"label": schema.label, "classes": schema.classes, "columns": columns}
    if schema.splits or schema.folds or nodes.random_split:
        update |= {"splits": schema.splits, "folds": schema.folds, "random_split": False, "split_origin": None}
    return nodes.model_copy(update=update)


def with_label_history(
    graph: ShardedGraph, read_labels: Callable[[Table, np.ndarray], np.ndarray], width: int, memory: int
) -> ShardedGraph:
    """Returns a view in which `LABELS` has the `ordered_time` of each row, and each node's running `label_sums`.

    `read_labels` encodes the labels of some rows, in `width` columns. Collective.
    """
    table = graph.schema(LABELS)
    times = ScratchColumn(graph, table.bounds, element=np.int64)
    sums = ScratchColumn(graph, table.bounds, (width,), np.float64)
    rows_at_once = max(1, memory // (8 * _ROW_COPIES * width * graph.ranks.local_size))
    with graph.ranks.fail_together():
        for part in graph.ranks.local_slice(np.array(graph.parts, np.int64)).tolist():
            nodes = graph.column(LABELS, "node").pieces[part]
            cuts = np.unique([*np.searchsorted(nodes, nodes[::rows_at_once]), len(nodes)])  # No node is cut in two.
            for start, stop in pairwise(cuts.tolist()):
                rows = table.bounds[part] + np.arange(start, stop)
                _, lengths = np.unique(nodes[start:stop], return_counts=True)
                sums.write(int(rows[0]), segment_cumsum(read_labels(LABELS, rows), lengths))
                times.write(int(rows[0]), ordered_times(graph, graph.column(LABELS, "time").take(rows)))
    columns = {(LABELS, "ordered_time"): times.finish(), (LABELS, "label_sums"): sums.finish()}
    return graph.with_columns(columns)
