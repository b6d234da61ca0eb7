"""A task on a store: its examples in each split, and the graph that carries its messages."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.checkpoint import Target
from launch.errors import ConfigError
from launch.tasks.baseline import MOST_FEATURES
from launch.tasks.config import TaskConfig
from launch.tasks.heads import Head, LabelHead
from launch.tasks.splits import Splits
from partition.ingest.labels import is_labelled
from partition.manifest import SPLITS
from sampling.batch import Batch
from sampling.candidates import Candidates
from sampling.examples import Examples, GraphExamples, NodeExamples, feature_sums, summed_width
from sampling.links import EdgeExamples, RankedLinks, TrainingLinks
from sampling.members import Members
from sampling.shards import ShardedGraph, Table
from sampling.views import rearranged

_VALUES_AT_ONCE = 1 << 22


def target_of(config: TaskConfig, graph: ShardedGraph) -> Target:
    tables, manifest = config.tables(graph.manifest), graph.manifest
    about, kind = graph.about(tables[0]), config.kind(graph.about(tables[0]))
    edges: dict[str, Any] = {"relations": len(tables), "symmetric": manifest.undirected} if config.on_edges else {}
    if kind == "link":
        return Target(kind=kind, loops=any(manifest.relations[index].self_loops for _, index in tables), **edges)
    width = len(about.classes) if kind == "class" else math.prod(graph.column(tables[0], "label").shape)
    own = None if config.level == "node" else about.features
    summed = summed_width(manifest) * bool(config.baseline)
    if summed > MOST_FEATURES:
        raise ConfigError(f"task.baseline takes at most {MOST_FEATURES} node features, and the store has {summed:,}")
    return Target(kind=kind, classes=about.classes, width=width, features=own, summed=summed, **edges)


class Task:
    """Rows without a label are examples in no split. Building it is collective."""

    def __init__(self, config: TaskConfig, graph: ShardedGraph, seed: int, timed: bool, memory: int) -> None:
        self.config, self.graph, self._timed = config, graph, timed
        self.target, self.splits = target_of(config, graph), Splits(graph, config, seed, repeats=timed)
        hidden = self.splits.held_out if config.level == "link" else None
        self.messages = rearranged(graph, hidden, timed, memory) if hidden or timed else graph
        """The view of the store that the model sees."""
        self.examples = {split: self._examples(split) for split in SPLITS}

    def _member(self, split: str, table: Table, rows: np.ndarray) -> np.ndarray:
        found = self.splits.codes(table, rows) == SPLITS[split]
        if self.config.level != "link":
            found &= is_labelled(self.graph.column(table, "label").take(rows))
        if self.config.on_edges and self.graph.manifest.undirected:  # One of an edge's two images stands for it.
            found &= np.less_equal(*self.graph.ends(table[1], rows))
        return found

    def _examples(self, split: str) -> Examples:
        graph, config = self.graph, self.config
        members = Members(graph, config.tables(graph.manifest), partial(self._member, split))
        if config.level == "graph":
            return GraphExamples(graph, members, summed=self.target.summed > 0)
        if config.level != "link":
            return (NodeExamples if config.level == "node" else EdgeExamples)(graph, members)
        if split != "train":
            return RankedLinks(graph, members, self._candidates)
        assert config.negatives and config.negative_count
        return TrainingLinks(graph, members, self.messages, config.negatives, config.negative_count)

    @cached_property
    def _candidates(self) -> Candidates:
        relations = [index for _, index in self.config.tables(self.graph.manifest)]
        return Candidates(self.graph, relations, self.config.candidates, self._timed)

    def fit(self, head: Head) -> None:
        """Sets what the head takes from the training labels: class weights, or the labels' scale. Collective."""
        if not isinstance(head, LabelHead):
            return
        examples, ranks = self.examples["train"], self.graph.ranks
        width = math.prod(self.graph.column(examples.members.tables[0], "label").shape)
        width += self.target.summed * self.graph.count // self.graph.about(examples.members.tables[0]).count
        own = ranks.share(examples.members.on_host)

        def total(summarize: Callable[[Batch], Tensor]) -> Tensor:
            summaries = []
            for rows in np.array_split(own, 1 + len(own) * width // _VALUES_AT_ONCE):
                sums = feature_sums(self.graph, rows) if self.target.summed else None
                summaries.append(summarize(Batch(rows, {}, labels=examples.optional("label", rows), sums=sums)))
            return ranks.main.sum(torch.stack(summaries).sum(0))

        head.fit(total, len(examples))
