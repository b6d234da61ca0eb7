"""Tasks whose examples are the small graphs of a set."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launch.errors import ConfigError
from launch.tasks.base import Task, register_task
from launch.tasks.config import TaskConfig
from launch.tasks.least_squares import MOST_FEATURES
from launch.tasks.supervised import Classification, ClassificationConfig, Regression
from launch.tasks.target import Target
from partition.store.manifest import Manifest
from sampling.data.shards import GRAPHS, ShardedGraph, Table
from sampling.examples.base import Examples, GraphExamples, feature_sums_width
from sampling.examples.split_index import SplitIndex
from unified import ModelConfig

if TYPE_CHECKING:
    from launch.tasks.data import TaskData


class GraphRegressionConfig(TaskConfig):
    baseline: bool | None = None
    """Fit a graph's label to its summed features by least squares, and learn the rest. Unset, on with sum pooling."""


class GraphTask(Task):
    """The model pools its nodes' embeddings into one row for each graph."""

    level = "graph"

    def resolve(self, manifest: Manifest) -> None:
        if manifest.graphs is None:
            raise ConfigError(f"{self.name} needs a set of graphs; give the nodes a `graph_id` and partition again")
        super().resolve(manifest)

    def tables(self, manifest: Manifest) -> list[Table]:
        return [GRAPHS]

    def adapt_model(self, model: ModelConfig, manifest: Manifest) -> ModelConfig:
        return model.model_copy(update={"pooling": model.default_pooling}) if model.pooling == "none" else model

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        return GraphExamples(data.graph, members, summed=data.target.summed > 0)


@register_task("graph_classification")
class GraphClassification(GraphTask, Classification):
    Config = ClassificationConfig

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 3 * cls.suits_labels([manifest.graphs])


@register_task("graph_regression")
class GraphRegression(GraphTask, Regression):
    Config = GraphRegressionConfig

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 3 * cls.suits_labels([manifest.graphs])

    def adapt_model(self, model: ModelConfig, manifest: Manifest) -> ModelConfig:
        model = super().adapt_model(model, manifest)
        if self.config.baseline is None:  # Only a model that sums can correct a sum.
            self.set_keys(baseline=model.pooling == "sum" and feature_sums_width(manifest) <= MOST_FEATURES)
        return model

    def build_target(self, graph: ShardedGraph) -> Target:
        summed = feature_sums_width(graph.manifest) if self.config.baseline else 0
        if summed > MOST_FEATURES:
            raise ConfigError(
                f"task.baseline takes at most {MOST_FEATURES} node features, and the store has {summed:,}"
            )
        return super().build_target(graph).model_copy(update={"summed": summed})
