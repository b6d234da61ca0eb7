"""Link prediction: each end of an edge is set against other nodes in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from launch.errors import ConfigError
from launch.tasks.base import register_task
from launch.tasks.budget import count_pair_values
from launch.tasks.decoders import DECODERS, MANY_RELATIONS
from launch.tasks.edges import EdgeConfig, EdgeTask, as_list
from launch.tasks.heads import Head, Tally
from launch.tasks.held_out import HeldOutEdges
from launch.tasks.link_head import LinkHead, hits_at
from launch.tasks.link_losses import LinkLoss
from launch.tasks.mirrors import Mirrors, with_reverses
from launch.tasks.popularity import Popularity
from launch.tasks.splits import Splits
from launch.tasks.target import Target
from partition.store.manifest import EXPANDER, Manifest, Relation
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph, Table
from sampling.data.time_inputs import TimeInputs
from sampling.examples.base import Examples
from sampling.examples.candidates import MAX_NODES_TO_RANK_ALL, Candidates
from sampling.examples.links import NegativeKind, RankedLinks, TrainingLinks, find_reverse_relation
from sampling.examples.split_index import SplitIndex

if TYPE_CHECKING:
    from launch.tasks.data import TaskData

_BASES = 8
_NEGATIVES = 128
_LEAST_NEGATIVES = 32
_NEGATIVES_OF_ALL_TYPES = 2048  # Each type's are further seeds of every step.


class LinkConfig(EdgeConfig):
    symmetric: Annotated[list[str] | None, BeforeValidator(as_list)] = None
    """Those of `task.relations` whose two directions the decoder `rotation` must score alike."""
    negatives: NegativeKind | None = None
    """How the negatives of links are drawn. Unset, `uniform`."""
    negative_count: int | None = Field(default=None, ge=1, le=65_536)
    """How many negatives each end has. Unset, 128, falling to 32 from 16 to 64 node types; 4 if temporal; 512 in
    recommendation."""
    loop_negatives: bool | None = None
    """Also train each edge (u, v) against the loops (u, u) and (v, v), which are seldom drawn. Unset, false."""
    candidates: int | None = Field(default=None, ge=1, le=10**6)
    """The nodes that a held-out edge's end is ranked among. Unset, all, or 1,000 on a large graph; 20 if temporal."""
    target_share: float | None = Field(default=None, gt=0, lt=1)
    """The share of the edges that a step predicts under `full`, `cluster` and `saint`. Unset, 0.2."""
    loss: LinkLoss | None = None
    """The loss of links. Unset, `softmax` or, for `roc_auc`, `binary`."""


@register_task("link_prediction")
class LinkPrediction(EdgeTask):
    """Held-out edges never carry messages, and a training edge carries none in the step that predicts it."""

    Config = LinkConfig
    removes_examples = True
    reads_labels = False
    split_shares = (0.85, 0.05, 0.1)

    _held_out: HeldOutEdges | None = None
    _candidates: Candidates | None = None
    _is_decoder_given = True
    _joins_two_types = False
    _has_chosen_bases = False

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 1

    def choose_relations(self, given: list[Relation]) -> list[Relation]:
        return [relation for relation in given if relation.splits] or given

    def resolve(self, manifest: Manifest) -> None:
        super().resolve(manifest)
        self._check_relations(manifest)
        relations = self.target_relations(manifest)
        metric = (self.config.metric or "mrr").lower()
        if metric not in ("mrr", "roc_auc") and not hits_at(metric):
            known = "mrr, hits@K, roc_auc, ndcg@K, recall@K"
            raise ConfigError(f"task.metric is {self.config.metric!r}, but this {self.name} has {known}")
        self._joins_two_types = len(relations) == 1 and len(set(manifest.relations[relations[0]].key[::2])) == 2
        self._is_decoder_given = self.config.decoder is not None
        self.set_keys(
            metric=metric,
            decoder=self.config.decoder or ("dot" if len(relations) == 1 else "distmult"),
            negatives=self.config.negatives or "uniform",
            target_share=self.config.target_share or 0.2,
            loss=self.config.loss or ("binary" if metric == "roc_auc" else "softmax"),
        )

    def _check_relations(self, manifest: Manifest) -> None:
        for relation in (manifest.relations[index] for index in self.target_relations(manifest)):
            if relation.reverse_of or relation.name == EXPANDER:
                raise ConfigError(f"task.relations names {relation.name!r}, which the store added to those given")
        if self.config.symmetric and self.config.decoder != "rotation":
            raise ConfigError("task.symmetric is for task.decoder=rotation")

    def _find_symmetric_relations(self, manifest: Manifest) -> list[int]:
        """Returns the positions, among the targets, of those that `task.symmetric` names."""
        targets = {target: position for position, target in enumerate(self.target_relations(manifest))}
        positions = set()
        for name in self.config.symmetric or []:
            for index in manifest.relations_named(name, "task.symmetric"):
                relation = manifest.relations[index]
                if index not in targets or relation.src_type != relation.dst_type:
                    raise ConfigError(f"task.symmetric names {name!r}, which is no target relation within one type")
                positions.add(targets[index])
        return sorted(positions)

    def choose_default_model(self, manifest: Manifest) -> dict[str, Any]:
        """Where many relations lead into one type, each has too few edges in a step to train a matrix of its own."""
        most_relations = max(len(manifest.relations_into(nodes.name)) for nodes in manifest.node_types)
        is_many = len(self.tables(manifest)) > MANY_RELATIONS and most_relations > MANY_RELATIONS
        self._has_chosen_bases = is_many and not self.default_model
        if not self._has_chosen_bases:
            return self.default_model
        return {"name": "rgcn", "layer": {"message": {"name": "relation_linear", "bases": _BASES}}}

    def inspect_graph(self, graph: ShardedGraph, timed: bool) -> None:
        """With times, every negative must be embedded as of its edge's time, so there are fewer."""
        super().inspect_graph(graph, timed)
        manifest = graph.manifest
        ntypes = {ntype for index in self.target_relations(manifest) for ntype in manifest.relations[index].key[::2]}
        if self.config.loop_negatives:
            relations = [manifest.relations[index] for index in self.target_relations(manifest)]
            with graph.ranks.fail_together():
                if timed or any(relation.src_type != relation.dst_type for relation in relations):
                    raise ConfigError("task.loop_negatives is for relations within one node type, and without times")
        is_large = max(manifest.node_type(ntype).count for ntype in ntypes) > MAX_NODES_TO_RANK_ALL
        shared_count = max(_LEAST_NEGATIVES, min(_NEGATIVES, _NEGATIVES_OF_ALL_TYPES // len(ntypes)))
        self.set_keys(
            negative_count=self.config.negative_count or (4 if timed else shared_count),
            candidates=self.config.candidates or (20 if timed else 1000 if is_large else None),
        )

    def mirrors(self, manifest: Manifest) -> Mirrors:
        """A relation that the user has named `rev_<target>` is always one."""
        reverses = {find_reverse_relation(manifest, target): [target] for target in self.target_relations(manifest)}
        named = {
            i: targets for i, targets in reverses.items() if i is not None and not manifest.relations[i].reverse_of
        }
        return named | super().mirrors(manifest)

    def build_target(self, graph: ShardedGraph) -> Target:
        manifest = graph.manifest
        targets = self.target_relations(manifest)
        loops = any(manifest.relations[index].self_loops for index in targets)
        return Target(
            kind="link",
            relations=len(targets),
            symmetric=manifest.undirected,
            symmetric_relations=self._find_symmetric_relations(manifest),
            loops=loops,
        )

    def find_unread_relations(self, manifest: Manifest, timed: bool) -> set[int]:
        """A mirror's times need not be its target's, so with times only the target's own timed reverse is read."""
        if not timed:
            return set()
        targets = self.target_relations(manifest)
        reverses = {find_reverse_relation(manifest, target) for target in targets}
        readable = {index for index in reverses if index is not None and "time" in manifest.relations[index].columns}
        return set(self.mirrors(manifest)) - readable - set(targets)

    def find_hidden_edges(self, splits: Splits, timed: bool) -> HeldOutEdges:
        manifest = splits.graph.manifest
        self._held_out = HeldOutEdges(splits, self.target_relations(manifest), self.mirrors(manifest), timed)
        return self._held_out

    def is_example(self, graph: ShardedGraph, table: Table, rows: np.ndarray) -> np.ndarray:
        """An edge is no training example if another target relation holds the same pair out."""
        is_example = super().is_example(graph, table, rows)
        if self._held_out is not None:
            is_example &= ~self._held_out.is_given_away(table[1], rows)
        return is_example

    def adopt_time_inputs(self, target: Target, inputs: TimeInputs) -> Target:
        """Whether and how lately a pair has met says most of all, and only the `mlp` decoder can read it."""
        if not self._is_decoder_given:
            self.set_keys(decoder="mlp")
        return super().adopt_time_inputs(target, inputs) if DECODERS[self.config.decoder].reads_features else target

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        graph, config = data.graph, self.config
        targets = self.target_relations(graph.manifest)
        if split != "train":
            self._candidates = self._candidates or Candidates(
                graph, targets, config.candidates, data.timed, data.splits.memory
            )
            return RankedLinks(graph, members, self._candidates)
        companions = self._find_companions(graph.manifest)
        return TrainingLinks(graph, members, data.messages, config.negatives, config.negative_count, companions)

    def _find_companions(self, manifest: Manifest) -> dict[int, list[int]]:
        """Returns, for each target, the relations whose edges between the same two nodes would give its own away."""
        companions = {target: [target] for target in self.target_relations(manifest)}
        for mirror, repeated in self.mirrors(manifest).items():
            for target in filter(companions.__contains__, repeated):
                companions[target].append(mirror)
        return {target: with_reverses(relations, manifest) for target, relations in companions.items()}

    def build_head(self, target: Target, width: int) -> Head:
        config = self.config
        decoder = DECODERS[config.decoder](width, target)
        return LinkHead(decoder, config.loss, config.metric, target.loops, bool(config.loop_negatives))

    def fit_head(self, head: Head, data: TaskData) -> None:
        head.values_at_once = count_pair_values(data.splits.memory, data.graph.ranks.local_size)  # type: ignore[assignment]

    def build_baseline(self, data: TaskData) -> Callable[[Batch], Tally]:
        """The trivial model ranks nodes by how many training edges they have or, with time inputs, by recency."""
        popularity = Popularity(data.examples["train"])
        head = LinkHead(popularity, self.config.loss, self.config.metric, data.target.loops)
        LinkPrediction.fit_head(self, head, data)
        return lambda batch: head.tally(popularity.embed(batch), batch)

    def describe_choices(self, head: Head) -> list[str]:
        lines = super().describe_choices(head)
        if self._has_chosen_bases:
            lines.append(f"The relations share {_BASES} bases; model.name=rgcn gives each a matrix of its own")
        if self._joins_two_types:
            lines.append("If these edges lead from users to items, task.metric=ndcg@10 trains a recommender")
        return lines

    @property
    def step_share(self) -> float:
        return self.config.target_share

    @property
    def seeds_per_scored_example(self) -> int:
        return 2 + 2 * (self.config.candidates or 0)
