"""Writes a score or a prediction for each row of the user's table of pairs, in its order."""

import numpy as np
import pyarrow as pa
import torch

from launch.console import ReportProgress
from launch.inference.output import Output, deal_chunks, split_into_shards
from launch.inference.trained import TrainedModel
from launch.models.scaling import scale_edge_features
from partition.arrays import to_numpy
from partition.config import EdgeTableConfig
from sampling.batch import Batch, Pairs
from sampling.data.chunks import Chunker
from sampling.data.ids import find_nodes
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import EMPTY
from sampling.data.times import to_user_times
from sampling.distributed.ranks import JobError
from sampling.examples.mixed import NodeRows
from sampling.examples.split_index import group_positions

FOLDER = "pairs"
_ENDS = ("src", "dst")


class PairWriter:
    """Scores pairs with the run's decoder or, if it has none, by a dot product. Every rank must build it."""

    def __init__(self, trained: TrainedModel, request: pa.Table, config: EdgeTableConfig) -> None:
        graph = trained.visibility.store
        self.trained = trained
        self.request = request
        self.graph = graph
        self.is_timed = "time" in request.column_names and trained.visibility.reads_given_times
        self.relations, end_types = self._find_relations(config)
        self._end_types = end_types
        type_ids = [[graph.nodes(ntype)[1] for ntype in ntypes] for ntypes in end_types]
        self.type_ids = np.array(type_ids)[self.relations].T
        """[2, pairs]: the index of the node type of each source, and of each destination."""
        self.nodes = np.zeros((2, len(request)), np.int64)
        """[2, pairs]: the store's number for each source, and for each destination."""
        self._id_types = {}
        for end, column in enumerate(_ENDS):
            id_types = {graph.manifest.node_type(ntypes[end]).id_type for ntypes in end_types}
            self._id_types[column] = pa.type_for_alias(id_types.pop()) if len(id_types) == 1 else pa.string()
            for type_id, rows in group_positions(self.type_ids[end]):
                self.nodes[end, rows] = find_nodes(
                    graph, graph.ntypes[type_id], request[column].take(rows), config.origin
                )
        trained.visibility.hide_held_out_among(self.relations, *self.nodes)
        row_bytes = 64 + 4 * trained.meta.target.width
        self._rows_by_shard = split_into_shards(FOLDER, len(request), graph.manifest.parts, row_bytes)
        self.shards = list(self._rows_by_shard)

    def write(self, output: Output, report_progress: ReportProgress) -> None:
        """Writes the shards that are not finished yet. Every rank must call it."""
        graph = self.graph
        trained = self.trained
        unfinished = {shard: rows for shard, rows in self._rows_by_shard.items() if shard not in output.finished}
        embeddings = None if self.is_timed else self._embed_ends(list(unfinished.values()), report_progress)
        pair_bytes = 64 * (trained.width + trained.meta.target.width)
        chunk_rows = 1 + Chunker(graph, trained.infer_config.memory).budget // pair_bytes
        chunk_rows = min(chunk_rows, trained.predictions_at_once)
        for shard, chunk in deal_chunks(unfinished, chunk_rows, graph.ranks):
            rows = slice(chunk.start, chunk.stop)
            ends = np.empty((2, len(chunk), trained.width), np.float32)
            if embeddings is not None:
                nodes = graph.stack.first_nodes[self.type_ids[:, rows]] + self.nodes[:, rows]
                ends = embeddings.read(nodes.ravel()).reshape(ends.shape)
            if self.is_timed:
                self._embed_as_of(rows, ends)
            history = self._describe_pairs(rows) if trained.meta.target.pair_width else None
            if shard:
                output.write(shard, shard[0], self._score(rows, torch.from_numpy(ends).to(trained.device), history))

    def _describe_pairs(self, rows: slice) -> torch.Tensor:
        """Returns the summaries of these pairs' earlier edges. Every rank must call it."""
        src, dst = self.nodes[:, rows]
        history = np.empty((len(src), self.trained.meta.target.pair_width), np.float32)
        for ntypes in dict.fromkeys(self._end_types):
            type_ids = np.array([self.graph.ntypes.index(ntype) for ntype in ntypes])
            has_types = (self.type_ids[:, rows] == type_ids[:, None]).all(0)
            times = self.request["time"][rows].to_numpy()[has_types] if self.is_timed else None
            history[has_types] = self.trained.describe_pairs(ntypes, src[has_types], dst[has_types], times)
        return torch.from_numpy(history)

    def _find_relations(self, config: EdgeTableConfig) -> tuple[np.ndarray, list[tuple[str, str]]]:
        """Returns each pair's index among the task's relations, and each relation's source and destination type."""
        graph = self.graph
        task = self.trained.task
        all_first = np.zeros(len(self.request), np.int64)
        if task.level != "edge" or (self.trained.meta.target.relations == 1 and not self.trained.typed):
            default_type = graph.ntypes[0] if len(graph.ntypes) == 1 else ""
            end_types = (config.src_type or default_type, config.dst_type or default_type)
            if not set(end_types) <= set(graph.ntypes):
                raise JobError(f"set infer.pairs.src_type and infer.pairs.dst_type to two of {', '.join(graph.ntypes)}")
            return all_first, [end_types]
        relations = [graph.manifest.relations[index] for _, index in task.tables(graph.manifest)]
        all_end_types = [(relation.src_type, relation.dst_type) for relation in relations]
        names = ", ".join(relation.name for relation in relations)
        if "relation" not in self.request.column_names:
            if len(relations) > 1:
                raise JobError(f"{config.origin} needs a `relation` column, since the run knows several: {names:.500}")
            return all_first, all_end_types
        column = self.request["relation"].combine_chunks()
        named: dict[str, list[int]] = {}
        for position, relation in enumerate(relations):
            for name in (relation.name, "__".join(relation.key)):
                named.setdefault(name, []).append(position)
        indices = []
        for name in column.dictionary.to_pylist():
            matches = named.get(name, [])
            if len(matches) != 1:
                raise JobError(
                    f"{config.origin} names the relation {name!r:.80}, which is not one of the run's: {names:.500}"
                )
            indices += matches
        return np.array(indices)[column.indices.to_numpy()], all_end_types

    def _embed_as_of(self, rows: slice, ends: np.ndarray) -> None:
        """Fills `ends` with the embeddings of these rows' two nodes, as of each row's time. Every rank must call it."""
        times = np.tile(self.request["time"][rows].to_numpy(), (2, 1))
        for type_id, ntype in enumerate(self.graph.ntypes):
            has_type = self.type_ids[:, rows] == type_id
            embeddings = self.trained.embed_as_of(ntype, self.nodes[:, rows][has_type], times[has_type])
            ends[has_type] = embeddings.cpu().numpy()

    def _embed_ends(self, runs: list[range], report_progress: ReportProgress) -> NodeRows | None:
        """Embeds each node of these pairs once, on its own host. Returns None if there are no pairs."""
        graph = self.graph
        rows = np.concatenate([EMPTY, *(np.arange(run.start, run.stop) for run in runs)])
        nodes = np.unique(graph.stack.first_nodes[self.type_ids[:, rows]] + self.nodes[:, rows])
        wanted = {}
        scratch = {}
        for ntype, of_type in graph.split_by_type(nodes).items():
            if len(of_type):
                table = graph.nodes(ntype)
                wanted[ntype] = graph.local_rows(table, of_type)
                scratch[table] = ScratchColumn(graph, graph.manifest.node_type(ntype).bounds, (self.trained.width,))
        if not wanted:
            return None
        for table, embedded_nodes, embeddings in self.trained.embed(report_progress, wanted):
            if table in scratch:
                scratch[table].scatter(embedded_nodes, embeddings.cpu().numpy())
        return NodeRows(graph, {ntype: scratch[graph.nodes(ntype)].finish() for ntype in wanted})

    @torch.no_grad()
    def _score(self, rows: slice, ends: torch.Tensor, history: torch.Tensor | None) -> pa.Table:
        """Returns these rows of the output, from their ends' embeddings [2, pairs, width]."""
        trained = self.trained
        request = self.request[rows].combine_chunks()
        columns = {name: request[name].cast(id_type) for name, id_type in self._id_types.items()}
        if "relation" in request.column_names:
            columns["relation"] = request["relation"].cast(pa.string())
        if self.is_timed:
            columns["time"] = to_user_times(request["time"].to_numpy(), self.graph.manifest)
        if trained.task.level != "edge":
            return pa.table(columns | {"score": ends.prod(0).sum(1).cpu().numpy()})
        pairs = Pairs(torch.from_numpy(self.relations[rows]), torch.arange(2 * len(request)).reshape(2, -1))
        pairs.history = history
        batch = Batch(EMPTY, {}, pairs=[pairs])
        if features := trained.meta.target.features:
            values = to_numpy(request["feat"].chunk(0))
            batch.example_features = torch.tensor(scale_edge_features(values, features, trained.table_scalers))
        return trained.with_predictions(columns, ends.flatten(0, 1), batch)
