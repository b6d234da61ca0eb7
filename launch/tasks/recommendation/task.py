"""The task of recommendation, with its keys and its defaults."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from launch.errors import ConfigError
from launch.tasks.base import register_task
from launch.tasks.config import TaskConfig
from launch.tasks.decoders import DECODERS
from launch.tasks.edges import EdgeTask
from launch.tasks.heads import Head, Tally
from launch.tasks.held_out import HeldOutEdges
from launch.tasks.links import LinkConfig, LinkPrediction
from launch.tasks.popularity import Popularity
from launch.tasks.ranker import Ranker
from launch.tasks.recommendation.frozen import FrozenEdges
from launch.tasks.recommendation.head import RecommendationHead, parse_cutoff
from launch.tasks.recommendation.lists import find_first_meetings, list_best_items
from launch.tasks.recommendation.weights import weigh_training_edges
from launch.tasks.splits import Splits
from launch.tasks.target import Target
from launch.tasks.user_split import can_split_by_user
from partition.store.manifest import SPLITS, Manifest, Relation
from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.shards import ShardedGraph, Table
from sampling.distributed.ranks import JobError
from sampling.examples.base import Examples
from sampling.examples.interactions import Interactions, RankedInteractions
from sampling.examples.split_index import SplitIndex

if TYPE_CHECKING:
    from launch.tasks.data import TaskData

_LARGEST_BATCH = 8192
_LEAST_STEPS_PER_EPOCH = 12  # A step's examples leave its graph, so they must be a small share of the edges.


class RecommendationConfig(LinkConfig):
    hard_negatives: int | None = Field(default=None, ge=1)
    """In recommendation, only this many of an edge's negatives count: those that the model scores highest."""
    recency: int | None = Field(default=None, ge=0)
    """In recommendation, a training edge weighs half as much once its user has this many later ones. Unset, 5. With 0
    all weigh the same."""
    frozen: bool | None = None
    """In recommendation, hide every edge that is later than its user's first held-out one. Unset, it is on if the
    edges have times."""


@register_task("recommendation")
class Recommendation(LinkPrediction):
    """The sources of one relation are the users, and its destinations the items."""

    Config = RecommendationConfig
    split_shares = (0.8, 0.1, 0.1)
    default_model: ClassVar = {"name": "lightgcn", "layers": 2}
    needs_all_embeddings = True

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 0

    @classmethod
    def is_called_for(cls, config: TaskConfig) -> bool:
        return re.fullmatch(r"ndcg.*|recall@[0-9]+", (config.metric or "").lower()) is not None

    def choose_relations(self, given: list[Relation]) -> list[Relation]:
        given = super().choose_relations(given)
        return [relation for relation in given if "time" in relation.columns] or given

    def resolve(self, manifest: Manifest) -> None:
        EdgeTask.resolve(self, manifest)
        self._check_relations(manifest)
        config = self.config
        relations = [manifest.relations[index] for index in self.target_relations(manifest)]
        if len(relations) != 1:
            names = ", ".join(relation.name for relation in relations)
            raise ConfigError(f"{self.name} ranks one relation's items; set task.relations to one of {names:.500}")
        metric = (config.metric or "ndcg@10").lower()
        if parse_cutoff(metric) is None:
            raise ConfigError(f"task.metric is {config.metric!r}, but {self.name} has ndcg@K and recall@K, for K > 0")
        if config.candidates is not None:
            raise ConfigError(f"task.candidates does not apply to {self.name}, which ranks all items")
        if config.loop_negatives:
            raise ConfigError(f"task.loop_negatives does not apply to {self.name}")
        negative_count = config.negative_count or 512
        if (config.hard_negatives or 0) > negative_count:
            raise ConfigError(f"task.hard_negatives are chosen among task.negative_count, which is {negative_count}")
        self.set_keys(
            metric=metric,
            decoder=config.decoder or "cosine",
            negatives=config.negatives or "uniform",
            negative_count=negative_count,
            target_share=config.target_share or 0.1,
            loss=config.loss or "softmax",
            recency=5 if config.recency is None else config.recency,
        )
        self._num_edges = relations[0].count

    def training_defaults(self) -> dict[str, Any]:
        batch_size = min(_LARGEST_BATCH, 1 + self._num_edges // _LEAST_STEPS_PER_EPOCH)
        return {"batch_size": batch_size, "lr": 0.03, "patience": 10}

    def list_types_to_memorize(self, manifest: Manifest) -> list[str]:
        """A few features, such as age and genre, cannot tell one user or item from the next."""
        (target,) = self.target_relations(manifest)
        end_types = manifest.relations[target].key[::2]
        return [nodes.name for nodes in manifest.node_types if nodes.name in end_types and nodes.features]

    def resolve_time(self, manifest: Manifest, matters: bool) -> bool:
        """No example has a time of its own. The graph is frozen instead, as `FrozenEdges` describes."""
        (target,) = self.target_relations(manifest)
        config = self.config
        self.set_keys(frozen=matters and config.frozen is not False)
        has_column = config.split is not None or config.fold is not None
        has_users_column = has_column and not manifest.relations[target].random_split
        if matters and config.split_by is None and not has_users_column and can_split_by_user(manifest, target):
            self.set_keys(split_by="user_time")
        return False

    @property
    def freezes_graph(self) -> bool:
        return self.config.frozen

    def inspect_graph(self, graph: ShardedGraph, timed: bool) -> None:
        EdgeTask.inspect_graph(self, graph, timed)

    def is_example(self, graph: ShardedGraph, table: Table, rows: np.ndarray) -> np.ndarray:
        """On an undirected graph, each end of an edge is a user to whom the other is recommended."""
        return np.ones(len(rows), bool)

    def find_unread_relations(self, manifest: Manifest, timed: bool) -> set[int]:
        return set()

    def find_hidden_edges(self, splits: Splits, timed: bool) -> HeldOutEdges:
        manifest = splits.graph.manifest
        (target,) = self.target_relations(manifest)
        if self.config.frozen and "time" in manifest.relations[target].columns:
            self._held_out = FrozenEdges(splits, target, self.mirrors(manifest))
        else:
            self._held_out = HeldOutEdges(splits, [target], self.mirrors(manifest), timed=False)
        return self._held_out

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        graph, config = data.graph, self.config
        (target,) = self.target_relations(graph.manifest)
        companions = self._find_companions(graph.manifest)
        if split == "train":
            self._check_order_of_time(data)
            assert data.hidden is not None
            self._meetings = find_first_meetings(data.splits, target, data.hidden)
            weights = None
            if config.recency:
                weights = weigh_training_edges(data.splits, target, config.recency, by_time=config.frozen)
            negatives = (config.negatives, config.negative_count)
            return Interactions(graph, members, data.messages, *negatives, companions, data.target.loops, weights)
        new_pairs = SplitIndex(graph, data.tables, lambda _, edges: self._meetings.take(edges) == SPLITS[split])
        count = config.negative_count
        return RankedInteractions(graph, new_pairs, data.messages, "uniform", count, companions, data.target.loops)

    def _check_order_of_time(self, data: TaskData) -> None:
        if isinstance(self._held_out, FrozenEdges) and (count := self._held_out.num_users_out_of_order):
            raise JobError(
                f"under {data.splits.describe()}, {count:,} users would train on edges that are later than their own "
                "held-out ones; set task.split_by=user_time, or sampler.temporal=false if time does not matter"
            )

    def build_head(self, target: Target, width: int) -> Head:
        return self._build_head_with(DECODERS[self.config.decoder](width, target))

    def _build_head_with(self, decoder: Any) -> RecommendationHead:
        return RecommendationHead(decoder, self.config.loss, self.config.hard_negatives, self.config.metric)

    def rank_all_nodes(
        self,
        data: TaskData,
        split: str,
        head: Head,
        embeddings: Mapping[str, Column],
        device: torch.device,
        report_progress: Callable[[float], None],
    ) -> None:
        graph = data.graph
        examples = data.examples[split]
        assert isinstance(head, RecommendationHead) and isinstance(examples, RankedInteractions)
        memory = data.splits.memory
        ranker = Ranker(
            graph,
            examples.relation,
            embeddings,
            head.decoder,
            decoder_relation=0,
            k=max(head.cutoffs),
            memory=memory,
            device=device,
            allows_loops=data.target.loops,
            is_seen=lambda edges: self._meetings.take(edges) < SPLITS[split],
        )
        user_type = graph.manifest.relations[examples.relation].src_type
        counts = Popularity(examples).columns()[user_type]
        examples.lists = list_best_items(graph, user_type, ranker, counts, memory, report_progress)

    def build_baseline(self, data: TaskData) -> Callable[[Batch], Tally]:
        """The trivial model gives every user the unseen items that have the most training edges."""
        popularity = Popularity(data.examples["train"])
        head = self._build_head_with(popularity)
        LinkPrediction.fit_head(self, head, data)
        for split in ("val", "test"):
            self.rank_all_nodes(data, split, head, popularity.columns(), torch.device("cpu"), lambda _: None)
        return lambda batch: head.tally(popularity.embed(batch), batch)

    def describe_choices(self, head: Head) -> list[str]:
        lines = super().describe_choices(head)
        if not isinstance(self._held_out, FrozenEdges):
            return lines
        if self._held_out.has_one_cut:
            return [*lines, "The graph is frozen at the last training edge, and nothing later is seen"]
        return [
            *lines,
            "No user's own future is seen, but other users' training edges may be later than a held-out edge; "
            "task.split_by=time cuts all users at one time",
        ]
