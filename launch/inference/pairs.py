"""Writes a score or a prediction for each row of the user's table of pairs, in its order."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch

from launch.inference.output import Output, Shard, rows_of_a_shard
from launch.inference.requests import numbers_of
from launch.inference.trained import Trained
from launch.models.scaling import scale_edge_features
from partition.arrays import to_numpy
from partition.config import EdgeTableConfig
from sampling.batch import Batch, Pairs
from sampling.data.chunks import Chunker
from sampling.data.column import Column
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import EMPTY
from sampling.data.times import to_user_times
from sampling.distributed.ranks import JobError

FOLDER = "pairs"
_ENDS = ("src", "dst")


class PairScores:
    """Building it is collective."""

    def __init__(self, trained: Trained, table: pa.Table, config: EdgeTableConfig) -> None:
        self.trained = trained
        self.table = table
        self.graph = graph = trained.visibility.store
        self.is_timed = "time" in table.column_names and trained.visibility.reads_given_times
        self.relations, types = self._relations(config)
        self.kinds = np.array([[graph.ntypes.index(kind) for kind in own] for own in types])[self.relations].T
        self.nodes = np.zeros((2, len(table)), np.int64)
        self._id_types = {}
        for end, name in enumerate(_ENDS):
            stored = {graph.manifest.node_type(own[end]).id_type for own in types}
            self._id_types[name] = pa.type_for_alias(stored.pop()) if len(stored) == 1 else pa.string()
            for kind in np.unique(self.kinds[end]):
                rows = np.flatnonzero(self.kinds[end] == kind)
                self.nodes[end, rows] = numbers_of(graph, graph.ntypes[kind], table[name].take(rows), config.path)
        trained.visibility.hide_held_out_among(self.relations, *self.nodes)
        size = rows_of_a_shard(len(table), graph.manifest.parts, 64 + 4 * trained.meta.target.width)
        self._runs: dict[Shard, range] = {
            (f"{FOLDER}/{i:05d}",): range(len(table))[at : at + size] for i, at in enumerate(range(0, len(table), size))
        }
        self.shards: list[Shard] = list(self._runs)

    def _relations(self, config: EdgeTableConfig) -> tuple[np.ndarray, list[tuple[str, str]]]:
        """Each row's place among the task's relations, and the types of their ends."""
        graph, task, first = self.graph, self.trained.task, np.zeros(len(self.table), np.int64)
        if task.level != "edge" or (self.trained.meta.target.relations == 1 and not self.trained.typed):
            ends = [
                kind or (graph.ntypes[0] if len(graph.ntypes) == 1 else "")
                for kind in (config.src_type, config.dst_type)
            ]
            if not set(ends) <= set(graph.ntypes):
                raise JobError(f"set infer.pairs.src_type and infer.pairs.dst_type to two of {', '.join(graph.ntypes)}")
            return first, [(ends[0], ends[1])]
        known = [graph.manifest.relations[index] for _, index in task.tables(graph.manifest)]
        types, names = [relation.key[::2] for relation in known], ", ".join(relation.name for relation in known)
        if "relation" not in self.table.column_names:
            if len(known) > 1:
                raise JobError(f"{config.path} needs a `relation` column, since the run knows several: {names:.500}")
            return first, types
        given, places = self.table["relation"].combine_chunks(), []
        for name in given.dictionary.to_pylist():
            places.append([i for i, relation in enumerate(known) if name in (relation.name, "__".join(relation.key))])
            if len(places[-1]) != 1:
                raise JobError(
                    f"{config.path} names the relation {name!r:.80}, which is not one of the run's: {names:.500}"
                )
        return np.ravel(places)[given.indices.to_numpy()], types

    def write(self, output: Output, watch: Callable[[float], None]) -> None:
        """Collective."""
        graph, ranks, trained = self.graph, self.graph.ranks, self.trained
        left = {shard: run for shard, run in self._runs.items() if shard not in output.finished}
        rows_left = np.concatenate([EMPTY, *(np.arange(run.start, run.stop) for run in left.values())])
        columns = {} if self.is_timed else self._embeddings(rows_left, watch)
        pair_bytes = 64 * (trained.width + trained.meta.target.width)
        size, own = 1 + Chunker(graph, trained.config.infer.memory).budget // pair_bytes, []
        for shard, run in list(left.items())[ranks.rank :: ranks.size]:
            own += [(shard, run[at : at + size]) for at in range(0, len(run), size)]
        for shard, run in ranks.main.pad_to_longest(own, ((), range(0))):
            rows, ends = slice(run.start, run.stop), np.empty((2, len(run), trained.width), np.float32)
            for kind, column in columns.items():
                where = self.kinds[:, rows] == graph.ntypes.index(kind)
                ends[where] = graph.read(column, self.nodes[:, rows][where], ranks.main)
            if self.is_timed:
                self._embed_as_of(rows, ends)
            if shard:
                output.write(shard, shard[0], self._scored(rows, torch.from_numpy(ends).to(trained.device)))

    def _embed_as_of(self, rows: slice, ends: np.ndarray) -> None:
        """Fills `ends` with the embeddings of these rows' two nodes, as of each row's time. Collective."""
        times = np.tile(self.table["time"][rows].to_numpy(), (2, 1))
        for index, ntype in enumerate(self.graph.ntypes):
            where = self.kinds[:, rows] == index
            ends[where] = self.trained.embed_as_of(ntype, self.nodes[:, rows][where], times[where]).cpu().numpy()

    def _embeddings(self, rows: np.ndarray, watch: Callable[[float], None]) -> dict[str, Column]:
        graph, kinds, nodes = self.graph, self.kinds[:, rows], self.nodes[:, rows]
        only = {
            k: graph.local_rows(graph.nodes(k), np.unique(nodes[kinds == i]))
            for i, k in enumerate(graph.ntypes)
            if i in kinds
        }
        made = {
            graph.nodes(k): ScratchColumn(graph, graph.manifest.node_type(k).bounds, (self.trained.width,))
            for k in only
        }
        for table, found, embeddings in self.trained.embeddings(watch, only) if only else []:
            if table in made:
                made[table].scatter(found, embeddings.cpu().numpy())
        return {kind: made[graph.nodes(kind)].finish() for kind in only}

    @torch.no_grad()
    def _scored(self, rows: slice, ends: torch.Tensor) -> pa.Table:
        trained, given = self.trained, self.table[rows].combine_chunks()
        columns = {name: given[name].cast(id_type) for name, id_type in self._id_types.items()}
        if "relation" in given.column_names:
            columns["relation"] = given["relation"].cast(pa.string())
        if self.is_timed:
            columns["time"] = to_user_times(given["time"].to_numpy(), self.graph.manifest)
        if trained.task.level != "edge":
            return pa.table(columns | {"score": ends.prod(0).sum(1).cpu().numpy()})
        pairs = Pairs(torch.from_numpy(self.relations[rows]), torch.arange(2 * len(given)).reshape(2, -1))
        batch = Batch(EMPTY, {}, pairs=[pairs])
        if features := trained.meta.target.features:
            stored = to_numpy(given["feat"].chunk(0))
            batch.example_features = torch.tensor(scale_edge_features(stored, features, trained.table_scalers))
        return trained.with_predictions(columns, ends.flatten(0, 1), batch)
