"""Classification and regression, whether of nodes, edges or graphs: the checks of labels, the metric and the head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from launch.errors import ConfigError
from launch.tasks.base import Task
from launch.tasks.class_objectives import Classes, Flags, find_rare_classes
from launch.tasks.config import TaskConfig
from launch.tasks.heads import Head, LabelHead, Tally
from launch.tasks.objectives import (
    RANKING_METRICS,
    Numbers,
    Objective,
    is_ranking_metric,
    read_least_precision,
)
from launch.tasks.target import Target
from partition.store.manifest import Manifest, NodeType, Relation, is_labelled
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph, Table
from sampling.examples.base import sum_graph_features

if TYPE_CHECKING:
    from launch.tasks.data import TaskData

_VALUES_AT_ONCE = 1 << 22
_RECALL_AT_PRECISION = "recall@precision90"  # It stands for any percentage.


class SupervisedTask(Task):
    """A task whose examples are the labelled rows of its tables."""

    metrics: ClassVar[tuple[str, ...]]

    @classmethod
    def suits_labels(cls, tables: Iterable[NodeType | Relation | None]) -> bool:
        """Whether the labels of these tables call for this task."""
        return False

    def label_kind(self, table: NodeType | Relation) -> str:
        """Returns `Target.kind`, or refuses labels that this task cannot learn."""
        raise NotImplementedError

    def build_objective(self, target: Target) -> Objective:
        raise NotImplementedError

    def resolve(self, manifest: Manifest) -> None:
        first, *others = (manifest.table(*table) for table in self.tables(manifest))
        if not first.label:
            raise ConfigError(f"{first.name!r} has no labels; name a `label` column of its table and partition again")
        for other in others:
            if (other.label, other.classes, other.features) != (first.label, first.classes, first.features):
                raise ConfigError(f"{first.name!r} and {other.name!r} differ in labels or features; set task.relations")
        kind = self.label_kind(first)
        super().resolve(manifest)
        if self.config.metric is None:
            return
        metric = self.config.metric.lower()
        if (_RECALL_AT_PRECISION if read_least_precision(metric) else metric) not in self.metrics:
            known = ", ".join(self.metrics)
            raise ConfigError(f"task.metric is {self.config.metric!r}, but this {self.name} has {known}")
        if kind == "class" and is_ranking_metric(metric) and len(first.classes) != 2:
            raise ConfigError(
                f"task.metric={metric} needs exactly two classes, and {first.name!r} has {len(first.classes)}"
            )
        self.set_keys(metric=metric)

    def build_target(self, graph: ShardedGraph) -> Target:
        table = self.tables(graph.manifest)[0]
        about = graph.schema(table)
        kind = self.label_kind(about)
        width = len(about.classes) if kind == "class" else math.prod(graph.column(table, "label").shape)
        features = None if self.level == "node" else about.features
        return Target(kind=kind, classes=about.classes, width=width, features=features)

    def is_example(self, graph: ShardedGraph, table: Table, rows: np.ndarray) -> np.ndarray:
        return is_labelled(graph.column(table, "label").take(rows))

    def choose_metric(self, data: TaskData) -> str:
        return self.metrics[0]

    def build_head(self, target: Target, width: int) -> Head:
        return LabelHead(target, self.build_objective(target))

    def fit_head(self, head: Head, data: TaskData) -> None:
        assert isinstance(head, LabelHead)
        head.fit(lambda summarize: sum_over_examples(data, "train", summarize), len(data.examples["train"]))

    def build_baseline(self, data: TaskData) -> Callable[[Batch], Tally]:
        """The trivial model gives every example the training labels' frequencies, or their mean."""
        objective = self.build_objective(data.target)
        objective.calibration = None
        summary = sum_over_examples(data, "train", lambda batch: objective.summarize(batch.labels))
        objective.fit(summary, len(data.examples["train"]))
        outputs = objective.constant_outputs(summary).float()
        return lambda batch: objective.tally_constant(outputs, batch.labels)


class ClassificationConfig(TaskConfig):
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """`balanced`, or a weight for some classes: `{fraud: 20}`."""
    focal_gamma: NonNegativeFloat | None = None
    """Train with focal loss, under which easy examples count less. 2 is usual."""
    calibrate: bool | None = None
    """Fit the probabilities to the validation examples. Unset, on, but for a plain loss under `accuracy`,
    `micro_f1` or `loss`."""


class Classification(SupervisedTask):
    """Predicts one class for each example, or a set of classes."""

    metrics = ("accuracy", "macro_f1", "micro_f1", "brier", *RANKING_METRICS, _RECALL_AT_PRECISION, "loss")

    @classmethod
    def suits_labels(cls, tables: Iterable[NodeType | Relation | None]) -> bool:
        return any(table and table.label in ("class", "multi") for table in tables)

    def resolve(self, manifest: Manifest) -> None:
        super().resolve(manifest)
        if self.config.metric is not None:
            self._choose_calibration(self.config.metric)

    def _choose_calibration(self, metric: str) -> None:
        """It costs a pass over the validation examples, which a run that only counts right answers is spared."""
        config = self.config
        if config.calibrate is None:
            is_biased = config.class_weights is not None or bool(config.focal_gamma)
            self.set_keys(calibrate=is_biased or metric not in ("accuracy", "micro_f1", "loss"))

    def label_kind(self, table: NodeType | Relation) -> str:
        if table.label == "number":
            raise ConfigError(
                f"the labels of {table.name!r} are amounts, not classes; regression takes them, "
                "and data.label_kind=class stores whole numbers as classes"
            )
        if table.label == "class" and len(table.classes) < 2:
            raise ConfigError(f"classification needs at least two classes, and {table.name!r} has {len(table.classes)}")
        return str(table.label)

    def choose_metric(self, data: TaskData) -> str:
        metric = self._suit_metric_to_classes(data)
        self._choose_calibration(metric)
        return metric

    def _suit_metric_to_classes(self, data: TaskData) -> str:
        """Accuracy hardly notices a rare class, so the best weights by it may never predict that class."""
        if data.target.kind == "multi":
            return "micro_f1"
        width = data.target.width

        def count_classes(batch: Batch) -> Tensor:
            assert batch.labels is not None
            return torch.bincount(batch.labels, minlength=width)

        if not find_rare_classes(sum_over_examples(data, "train", count_classes)).any():
            return "accuracy"
        can_rank = width == 2 and bool(sum_over_examples(data, "val", count_classes).all())
        return "average_precision" if can_rank else "macro_f1"

    def describe_choices(self, head: Head) -> list[str]:
        first, *rest = super().describe_choices(head)
        is_of_one_class = self.config.metric == "average_precision" or read_least_precision(self.config.metric)
        if is_of_one_class and isinstance(objective := head.objective, Classes):
            first += f" of the class {objective.target.classes[objective.positive]!r}"
        return [first, *rest]

    def build_objective(self, target: Target) -> Objective:
        objective = Flags if target.kind == "multi" else Classes
        config = self.config
        return objective(target, config.metric, config.class_weights, config.focal_gamma, bool(config.calibrate))


class Regression(SupervisedTask):
    """Predicts a number for each example, or a vector."""

    metrics = ("rmse", "mae")

    @classmethod
    def suits_labels(cls, tables: Iterable[NodeType | Relation | None]) -> bool:
        return {table.label for table in tables if table and table.label} == {"number"}

    def label_kind(self, table: NodeType | Relation) -> str:
        if table.label == "class" and any(isinstance(name, str) for name in table.classes):
            example = table.classes[-1]
            raise ConfigError(f"the labels of {table.name!r} are words, such as {example!r:.80}, not numbers")
        return "number"

    def build_objective(self, target: Target) -> Objective:
        return Numbers(target, self.config.metric)


def sum_over_examples(data: TaskData, split: str, summarize: Callable[[Batch], Tensor]) -> Tensor:
    """Adds up a summary of the labels over all of a split's examples, a chunk at a time. Collective."""
    graph, examples = data.graph, data.examples[split]
    table = examples.index.tables[0]
    values_per_example = math.prod(graph.column(table, "label").shape)
    values_per_example += data.target.summed * graph.num_nodes // graph.schema(table).count
    mine = graph.ranks.local_slice(examples.index.local_ids)
    summaries = []
    for rows in np.array_split(mine, 1 + len(mine) * values_per_example // _VALUES_AT_ONCE):
        sums = sum_graph_features(graph, rows) if data.target.summed else None
        summaries.append(summarize(Batch(rows, {}, labels=examples.read_optional("label", rows), feature_sums=sums)))
    return graph.ranks.main.sum(torch.stack(summaries).sum(0))
