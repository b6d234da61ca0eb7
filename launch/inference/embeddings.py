"""Writes the embeddings and predictions of nodes, and of a set's graphs, under the user's ids and labels."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from launch.inference.output import Output, Shard, rows_of_a_shard
from launch.inference.trained import Trained
from launch.tasks.heads import LabelHead
from partition.arrays import to_arrow
from sampling.batch import Batch
from sampling.column import part_of
from sampling.coverage import Nodes
from sampling.examples import feature_sums
from sampling.shards import GRAPHS, Table

_SHARD_GRAPHS = 1 << 14


class Embeddings:
    """A shard is a run of a part's nodes or, where graphs are taken whole, of its graphs with their nodes."""

    def __init__(self, trained: Trained, only: Nodes | None) -> None:
        self.trained, self.graph, self.only, graph = trained, trained.graph, only, trained.graph
        self.folders = {graph.nodes(kind): kind for kind in only or graph.kinds}
        if trained.task.level == "graph" and only is None:
            self.folders[GRAPHS] = max(graph.kinds, key=len) + "s" if "graph" in graph.kinds else "graph"
        self.by_graph = trained.traits.whole and graph.manifest.graphs is not None
        self._cuts: dict[Table, np.ndarray] = {}
        for table in [GRAPHS] if self.by_graph else self.folders:
            about, row_bytes = graph.about(table), 4 * (trained.width + trained.meta.target.width)
            size = _SHARD_GRAPHS if self.by_graph else rows_of_a_shard(about.count, graph.manifest.parts, row_bytes)
            self._cuts[table] = np.concatenate(
                [*(np.arange(*part, size) for part in pairwise(about.bounds)), [about.count]]
            )
        self.shards = [self._shard(table, i) for table, cuts in self._cuts.items() for i in range(len(cuts) - 1)]

    def _shard(self, table: Table, number: int) -> Shard:
        return tuple(f"{folder}/{number:05d}" for own, folder in self.folders.items() if self.by_graph or own == table)

    def write(self, output: Output, watch: Callable[[float], None]) -> None:
        """Collective."""
        graph, runs = self.graph, {}
        for table, cuts in self._cuts.items():
            here = np.flatnonzero(graph.host_of(table, cuts[:-1]) == graph.ranks.host).tolist()
            runs[table] = [range(*cuts[i : i + 2]) for i in here if self._shard(table, i) not in output.finished]
        for table, rows, embeddings in self.trained.embeddings(watch, self.only, runs):
            if table not in self.folders or not len(rows):
                continue
            units = graph.column(table, "graph").take(rows) if self.by_graph and table != GRAPHS else rows
            numbers = part_of(self._cuts[GRAPHS if self.by_graph else table], units)
            found = self._table(table, rows, embeddings)
            for first, last in pairwise([0, *(1 + np.flatnonzero(np.diff(numbers))), len(rows)]):
                if (shard := self._shard(table, numbers[first])) not in output.finished:
                    output.write(shard, f"{self.folders[table]}/{numbers[first]:05d}", found[first:last])

    @torch.no_grad()
    def _table(self, table: Table, rows: np.ndarray, embeddings: Tensor) -> pa.Table:
        trained, graph, task, head = self.trained, self.graph, self.trained.task, self.trained.head
        ids = graph.user_ids(table, rows)
        columns = {
            "id": ids.cast(pa.string()) if pa.types.is_large_string(ids.type) else ids,
            "embedding": to_arrow(embeddings.float().cpu().contiguous().numpy()),
        }
        labelled = task.level == "node" and (len(graph.kinds) == 1 or graph.about(table).name == task.node_type)
        if isinstance(head, LabelHead) and (labelled or table == GRAPHS):
            own = torch.from_numpy(graph.column(table, "feat").take(rows)) if head.own else None
            batch = Batch(rows, {}, own_features=own, sums=feature_sums(graph, rows) if head.baseline else None)
            return trained.with_predictions(columns, trained.readout(embeddings), batch)
        return pa.table(columns)
