"""Writes each user's best items by the run's own decoder, leaving out the edges that carry messages."""

from functools import partial

import numpy as np
import pyarrow as pa

from launch.console import ReportProgress
from launch.inference.output import Output, Shard, deal_chunks, split_into_shards
from launch.inference.trained import TrainedModel
from launch.tasks.ranker import NO_ITEM, PairHistories, Ranker
from sampling.data.column import Column
from sampling.data.scratch import ScratchColumn
from sampling.distributed.ranks import JobError

_BYTES_PER_ROW = 32
_EMBEDDING_SHARE = 0.2  # of the progress bar


def list_user_types(trained: TrainedModel) -> list[str]:
    """Returns the types of the sources of the run's relations. A run that predicts no links is refused."""
    if trained.meta.target.kind != "link":
        raise JobError(
            f"infer.top_k needs a run that predicts links, and this one's task is {trained.task.name}; "
            "train with task.metric=ndcg@10, or find nearest neighbours with `ugnn serve`"
        )
    manifest = trained.visibility.store.manifest
    return sorted({manifest.relations[index].src_type for _, index in trained.task.tables(manifest)})


class TopKWriter:
    """The users are the sources of the run's relations, and the items their destinations. Every rank must build it.

    Args:
        only: A node type, and those of its nodes that are wanted, in rising order. With None, every user is.
    """

    def __init__(self, trained: TrainedModel, k: int, only: tuple[str, np.ndarray] | None) -> None:
        manifest = trained.visibility.store.manifest
        self.trained = trained
        self.k = k
        self.targets = [index for _, index in trained.task.tables(manifest)]
        relations = [manifest.relations[index] for index in self.targets]
        self._names_differ = len({relation.name for relation in relations}) == len(relations)
        store = trained.visibility.store
        self._id_types_differ = [
            len({store.id_type(store.nodes(relation.key[end])) for relation in relations}) > 1 for end in (0, 2)
        ]
        """For the users and for the items. Their ids are then written as text."""
        self._only = None if only is None else only[1]
        self._shards_by_target: dict[int, dict[Shard, range]] = {}
        """For each relation that has users, the positions among them that each shard takes."""
        self.num_users = 0
        for position, index in enumerate(self.targets):
            user_type, _, item_type = manifest.relations[index].key
            if only is None or only[0] == user_type:
                count = manifest.node_type(user_type).count if only is None else len(only[1])
                row_bytes = _BYTES_PER_ROW * min(k, manifest.node_type(item_type).count)
                shards = split_into_shards(str(position), count, manifest.parts, row_bytes)
                self._shards_by_target[index] = {(stem.replace("/", "-"),): rows for (stem,), rows in shards.items()}
                self.num_users += count
        self.shards = [shard for shards in self._shards_by_target.values() for shard in shards]

    def write(self, output: Output, report_progress: ReportProgress) -> None:
        """Writes the shards that are not finished yet. Every rank must call it."""
        trained = self.trained
        embeddings = self._embed_ends(lambda share: report_progress(_EMBEDDING_SHARE * share))
        for num_targets_done, (index, shards) in enumerate(self._shards_by_target.items()):
            ranker = Ranker(
                trained.graph,
                index,
                embeddings,
                trained.head.decoder,
                decoder_relation=self.targets.index(index),
                k=self.k,
                memory=trained.infer_config.memory,
                device=trained.device,
                allows_loops=trained.meta.target.loops,
                histories=self._find_histories(index),
            )
            unfinished = {shard: rows for shard, rows in shards.items() if shard not in output.finished}
            chunks = deal_chunks(unfinished, ranker.users_at_once, trained.graph.ranks)
            for num_done, (shard, positions) in enumerate(chunks, 1):
                users = np.arange(positions.start, positions.stop)
                if self._only is not None:
                    users = self._only[users]
                table = self._build_table(index, users, *ranker.rank(users))
                if shard:
                    output.write(shard, shard[0], table)
                share = (num_targets_done + num_done / len(chunks)) / len(self._shards_by_target)
                report_progress(_EMBEDDING_SHARE + (1 - _EMBEDDING_SHARE) * share)

    def _find_histories(self, index: int) -> PairHistories | None:
        """A run with time inputs is told of each pair's history up to the store's last time."""
        trained = self.trained
        user_type, _, item_type = trained.graph.manifest.relations[index].key
        describe = partial(trained.describe_pairs, (user_type, item_type), times=None)
        return PairHistories(trained.meta.target.pair_width, describe) if trained.meta.target.pair_width else None

    def _embed_ends(self, report_progress: ReportProgress) -> dict[str, Column]:
        """Embeds all the nodes at either end of the relations, each on its own host."""
        graph = self.trained.graph
        end_types = {ntype for index in self._shards_by_target for ntype in graph.manifest.relations[index].key[::2]}
        scratch = {
            graph.nodes(ntype): ScratchColumn(graph, graph.manifest.node_type(ntype).bounds, (self.trained.width,))
            for ntype in sorted(end_types)
        }
        for table, nodes, embeddings in self.trained.embed(report_progress, None):
            if table in scratch:
                scratch[table].scatter(nodes, embeddings.float().cpu().numpy())
        return {graph.schema(table).name: column.finish() for table, column in scratch.items()}

    def _build_table(self, index: int, users: np.ndarray, items: np.ndarray, scores: np.ndarray) -> pa.Table:
        """Returns a row for each item in the users' lists, under the ids of both. Every rank must call it."""
        graph = self.trained.graph
        relation = graph.manifest.relations[index]
        rows, places = np.nonzero(items != NO_ITEM)
        columns = {}
        for end, (name, nodes) in enumerate((("src", users[rows]), ("dst", items[rows, places]))):
            ids = graph.fetch_ids(graph.nodes(relation.key[2 * end]), nodes)
            columns[name] = ids.cast(pa.string()) if self._id_types_differ[end] else ids
        if len(self.targets) > 1:
            columns["relation"] = pa.repeat(relation.name if self._names_differ else "__".join(relation.key), len(rows))
        return pa.table(columns | {"rank": 1 + places, "score": scores[rows, places]})
