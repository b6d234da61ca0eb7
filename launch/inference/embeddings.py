"""Writes the embeddings and predictions of nodes, and of a set's graphs, under the user's ids and labels."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from launch.inference.output import Output, Shard, rows_of_a_shard
from launch.inference.trained import Trained
from partition.arrays import to_arrow
from sampling.batch import Batch
from sampling.data.coverage import Nodes
from sampling.data.shards import GRAPHS, Table
from sampling.examples.base import sum_graph_features
from sampling.spans import find_segment

_SHARD_GRAPHS = 1 << 14


class Embeddings:
    """A shard is a run of a part's nodes or, where graphs are taken whole, of its graphs with their nodes."""

    def __init__(self, trained: Trained, only: Nodes | None) -> None:
        self.trained, self.graph, self.only, graph = trained, trained.graph, only, trained.graph
        self.folders = {graph.nodes(kind): kind for kind in only or graph.ntypes}
        if trained.task.level == "graph" and only is None:
            self.folders[GRAPHS] = max(graph.ntypes, key=len) + "s" if "graph" in graph.ntypes else "graph"
        self.by_graph = trained.traits.whole and graph.manifest.graphs is not None
        self._cuts: dict[Table, np.ndarray] = {}
        for table in [GRAPHS] if self.by_graph else self.folders:
            about, row_bytes = graph.schema(table), 4 * (trained.width + trained.meta.target.width)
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
            numbers = find_segment(self._cuts[GRAPHS if self.by_graph else table], units)
            ids = graph.user_ids(table, rows).cast(graph.id_type(table))
            found = build_embedding_table(self.trained, table, rows, {"id": ids}, embeddings)
            for first, last in pairwise([0, *(1 + np.flatnonzero(np.diff(numbers))), len(rows)]):
                if (shard := self._shard(table, numbers[first])) not in output.finished:
                    output.write(shard, f"{self.folders[table]}/{numbers[first]:05d}", found[first:last])


@torch.no_grad()
def build_embedding_table(
    trained: Trained, table: Table, rows: np.ndarray, keys: dict[str, Any], embeddings: Tensor
) -> pa.Table:
    """Returns the `keys` that name the rows, their embeddings and, if they are the task's examples, predictions."""
    graph, target = trained.graph, trained.meta.target
    columns = keys | {"embedding": to_arrow(embeddings.float().cpu().contiguous().numpy())}
    if table not in trained.task.tables(graph.manifest):
        return pa.table(columns)
    batch = Batch(rows, {})
    if target.features:
        batch.example_features = torch.from_numpy(graph.column(table, "feat").take(rows))
    if target.summed:
        batch.feature_sums = sum_graph_features(graph, rows)
    return trained.with_predictions(columns, trained.readout(embeddings), batch)
