"""Writes the embeddings and predictions of nodes, and of a set's graphs, under the user's ids and labels."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from launch.console import ReportProgress
from launch.inference.output import Output, Shard, choose_shard_rows
from launch.inference.trained import TrainedModel
from partition.arrays import to_arrow
from sampling.batch import Batch
from sampling.data.coverage import Nodes
from sampling.data.shards import GRAPHS, Table
from sampling.examples.base import sum_graph_features
from sampling.spans import find_segment

_SHARD_GRAPHS = 1 << 14


class EmbeddingWriter:
    """Writes every node of the store, or `only` some of this host's.

    A shard is a range of one part's nodes. Where the model takes whole graphs, it is a range of one part's graphs,
    with a file for each type of their nodes.
    """

    def __init__(self, trained: TrainedModel, only: Nodes | None) -> None:
        graph = trained.graph
        self.trained = trained
        self.graph = graph
        self.only = only
        self.folders = {graph.nodes(ntype): ntype for ntype in only or graph.ntypes}
        if trained.task.level == "graph" and only is None:
            # If a node type is called "graph", the graphs' folder gets a name that is longer than any type's.
            self.folders[GRAPHS] = max(graph.ntypes, key=len) + "s" if "graph" in graph.ntypes else "graph"
        self.shards_by_graph = trained.traits.needs_whole_graphs and graph.manifest.graphs is not None
        sharded_tables = [GRAPHS] if self.shards_by_graph else list(self.folders)
        self._shard_bounds = {table: self._find_shard_bounds(table) for table in sharded_tables}
        self.shards = [
            self._name_shard(table, number)
            for table, bounds in self._shard_bounds.items()
            for number in range(len(bounds) - 1)
        ]

    def write(self, output: Output, report_progress: ReportProgress) -> None:
        """Writes the shards that are not finished yet. Every rank must call it."""
        graph = self.graph
        runs = {table: self._list_unfinished_runs(table, output) for table in self._shard_bounds}
        for table, rows, embeddings in self.trained.embed(report_progress, self.only, runs):
            if table not in self.folders or not len(rows):
                continue
            ids = graph.user_ids(table, rows).cast(graph.id_type(table))
            result = build_embedding_table(self.trained, table, rows, {"id": ids}, embeddings)
            numbers = self._find_shard_numbers(table, rows)
            shard_starts = 1 + np.flatnonzero(np.diff(numbers))
            for start, stop in pairwise([0, *shard_starts, len(rows)]):
                shard = self._name_shard(table, numbers[start])
                if shard not in output.finished:
                    output.write(shard, f"{self.folders[table]}/{numbers[start]:05d}", result[start:stop])

    def _find_shard_bounds(self, table: Table) -> np.ndarray:
        """Returns the first row of each shard, and then the table's length. No shard spans two parts."""
        schema = self.graph.schema(table)
        if self.shards_by_graph:
            size = _SHARD_GRAPHS
        else:
            row_bytes = 4 * (self.trained.width + self.trained.meta.target.width)
            size = choose_shard_rows(schema.count, self.graph.manifest.parts, row_bytes)
        starts = [np.arange(start, stop, size) for start, stop in pairwise(schema.bounds)]
        return np.concatenate([*starts, [schema.count]])

    def _name_shard(self, table: Table, number: int) -> Shard:
        folders = self.folders.values() if self.shards_by_graph else [self.folders[table]]
        return tuple(f"{folder}/{number:05d}" for folder in folders)

    def _list_unfinished_runs(self, table: Table, output: Output) -> list[range]:
        """Returns the rows of each shard on this host that is still to be written."""
        bounds = self._shard_bounds[table]
        local_shards = np.flatnonzero(self.graph.host_of(table, bounds[:-1]) == self.graph.ranks.host).tolist()
        unfinished = [number for number in local_shards if self._name_shard(table, number) not in output.finished]
        return [range(bounds[number], bounds[number + 1]) for number in unfinished]

    def _find_shard_numbers(self, table: Table, rows: np.ndarray) -> np.ndarray:
        if not self.shards_by_graph:
            return find_segment(self._shard_bounds[table], rows)
        graph_ids = rows if table == GRAPHS else self.graph.column(table, "graph").take(rows)
        return find_segment(self._shard_bounds[GRAPHS], graph_ids)


@torch.no_grad()
def build_embedding_table(
    trained: TrainedModel, table: Table, rows: np.ndarray, keys: dict[str, Any], embeddings: Tensor
) -> pa.Table:
    """Returns the `keys` that name the rows, their embeddings and, if they are the task's examples, predictions."""
    graph = trained.graph
    target = trained.meta.target
    columns = keys | {"embedding": to_arrow(embeddings.float().cpu().contiguous().numpy())}
    if table not in trained.task.tables(graph.manifest):
        return pa.table(columns)
    batch = Batch(rows, {})
    if target.features:
        batch.example_features = torch.from_numpy(graph.column(table, "feat").take(rows))
    if target.summed:
        batch.feature_sums = sum_graph_features(graph, rows)
    return trained.with_predictions(columns, trained.readout(embeddings), batch)
