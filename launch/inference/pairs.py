"""Writes a score or a prediction for each row of the user's table of pairs, in its order."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch

from launch.inference.output import Output, Shard, rows_of_a_shard
from launch.inference.requests import numbers_of
from launch.inference.trained import Trained
from launch.tasks.heads import LabelHead, LinkHead
from partition.arrays import to_numpy
from partition.config import EdgeTableConfig
from sampling.batch import Batch, Pairs
from sampling.chunks import Chunker
from sampling.column import Column
from sampling.ranks import JobError
from sampling.scratch import Scratch
from sampling.shards import NONE

FOLDER = "pairs"
_ENDS = ("src", "dst")


class PairScores:
    """Building it is collective."""

    def __init__(self, trained: Trained, table: pa.Table, config: EdgeTableConfig) -> None:
        self.trained, self.graph, self.table, graph = trained, trained.graph, table, trained.graph
        self.relations, types = self._relations(config)
        self.kinds = np.array([[graph.kinds.index(kind) for kind in own] for own in types])[self.relations].T
        self.nodes = np.zeros((2, len(table)), np.int64)
        self._id_types = {}
        for end, name in enumerate(_ENDS):
            stored = {graph.manifest.node_type(own[end]).id_type for own in types}
            self._id_types[name] = pa.type_for_alias(stored.pop()) if len(stored) == 1 else pa.string()
            for kind in np.unique(self.kinds[end]):
                rows = np.flatnonzero(self.kinds[end] == kind)
                self.nodes[end, rows] = numbers_of(graph, graph.kinds[kind], table[name].take(rows), config.path)
        size = rows_of_a_shard(len(table), graph.manifest.parts, 64 + 4 * trained.meta.target.width)
        self._runs: dict[Shard, range] = {
            (f"{FOLDER}/{i:05d}",): range(len(table))[at : at + size] for i, at in enumerate(range(0, len(table), size))
        }
        self.shards: list[Shard] = list(self._runs)

    def _relations(self, config: EdgeTableConfig) -> tuple[np.ndarray, list[tuple[str, str]]]:
        """Each row's place among the task's relations, and the types of their ends."""
        graph, task, first = self.graph, self.trained.task, np.zeros(len(self.table), np.int64)
        if not task.on_edges or (self.trained.meta.target.relations == 1 and not self.trained.typed):
            ends = [
                kind or (graph.kinds[0] if len(graph.kinds) == 1 else "") for kind in (config.src_type, config.dst_type)
            ]
            if not set(ends) <= set(graph.kinds):
                raise JobError(f"set infer.pairs.src_type and infer.pairs.dst_type to two of {', '.join(graph.kinds)}")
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
        columns = self._embeddings(np.concatenate([NONE, *(np.arange(r.start, r.stop) for r in left.values())]), watch)
        pair_bytes = 64 * (trained.width + trained.meta.target.width)
        size, own = 1 + Chunker(graph, trained.config.infer.memory).budget // pair_bytes, []
        for shard, run in list(left.items())[ranks.rank :: ranks.size]:
            own += [(shard, run[at : at + size]) for at in range(0, len(run), size)]
        for shard, run in ranks.main.padded(own, ((), range(0))):
            rows, ends = slice(run.start, run.stop), np.empty((2, len(run), trained.width), np.float32)
            for kind, column in columns.items():
                where = self.kinds[:, rows] == graph.kinds.index(kind)
                ends[where] = graph.read(column, self.nodes[:, rows][where], ranks.main)
            if shard:
                output.write(shard, shard[0], self._scored(rows, torch.from_numpy(ends).to(trained.device)))

    def _embeddings(self, rows: np.ndarray, watch: Callable[[float], None]) -> dict[str, Column]:
        graph, kinds, nodes = self.graph, self.kinds[:, rows], self.nodes[:, rows]
        only = {
            k: graph.here(graph.nodes(k), np.unique(nodes[kinds == i])) for i, k in enumerate(graph.kinds) if i in kinds
        }
        made = {graph.nodes(k): Scratch(graph, graph.manifest.node_type(k).bounds, (self.trained.width,)) for k in only}
        for table, found, embeddings in self.trained.embeddings(watch, only) if only else []:
            if table in made:
                made[table].scatter(found, embeddings.cpu().numpy())
        return {kind: made[graph.nodes(kind)].finish() for kind in only}

    @torch.no_grad()
    def _scored(self, rows: slice, ends: torch.Tensor) -> pa.Table:
        given, head = self.table[rows].combine_chunks(), self.trained.head
        columns = {name: given[name].cast(id_type) for name, id_type in self._id_types.items()}
        if "relation" in given.column_names:
            columns["relation"] = given["relation"].cast(pa.string())
        relations = torch.from_numpy(self.relations[rows]).to(ends.device)
        if isinstance(head, LabelHead) and head.decoder is not None:
            own = torch.tensor(to_numpy(given["feat"].chunk(0))) if "feat" in given.column_names else None
            pairs = Pairs(relations, torch.arange(2 * len(given)).reshape(2, -1))
            return self.trained.with_predictions(
                columns, ends.flatten(0, 1), Batch(NONE, {}, pairs=[pairs], own_features=own)
            )
        scores = head.decoder(*ends, relations)[:, 0] if isinstance(head, LinkHead) else ends.prod(0).sum(1)
        return pa.table(columns | {"score": scores.cpu().numpy()})
