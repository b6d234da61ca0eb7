"""Tasks whose examples are the nodes of one type."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from launch.errors import ConfigError
from launch.tasks.base import Task, register_task
from launch.tasks.config import TaskConfig
from launch.tasks.supervised import Classification, ClassificationConfig, Regression, SupervisedTask
from partition.store.manifest import Manifest
from sampling.data.shards import Table
from sampling.examples.base import Examples, NodeExamples
from sampling.examples.split_index import SplitIndex

if TYPE_CHECKING:
    from launch.tasks.data import TaskData


class NodeConfig(TaskConfig):
    node_type: str | None = None
    """The type of the nodes to learn from. Unset, the only one with labels."""


class NodeClassificationConfig(ClassificationConfig, NodeConfig):
    pass


class NodeTask(Task):
    """The base of node tasks, with labels or without."""

    Config: ClassVar[type[TaskConfig]] = NodeConfig
    level = "node"

    def resolve(self, manifest: Manifest) -> None:
        needs_labels = isinstance(self, SupervisedTask)
        choices = [nodes.name for nodes in manifest.node_types if nodes.label or not needs_labels]
        if not choices:
            raise ConfigError("the nodes have no labels; set data.nodes.<type>.label and partition again")
        given = self.config.node_type
        if given not in choices and (given is not None or len(choices) > 1):
            raise ConfigError(f"set task.node_type to a node type{' with labels' * needs_labels}: {', '.join(choices)}")
        self.set_keys(node_type=given or choices[0])
        super().resolve(manifest)

    def fit_to_store(self, manifest: Manifest) -> None:
        if len(manifest.node_types) == 1:
            self.set_keys(node_type=manifest.node_types[0].name)

    def tables(self, manifest: Manifest) -> list[Table]:
        names = [nodes.name for nodes in manifest.node_types]
        return [("nodes", names.index(self.config.node_type))]

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        return NodeExamples(data.graph, members)


@register_task("node_classification")
class NodeClassification(NodeTask, Classification):
    Config = NodeClassificationConfig

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 4 * cls.suits_labels(manifest.node_types)


@register_task("node_regression")
class NodeRegression(NodeTask, Regression):
    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 4 * cls.suits_labels(manifest.node_types)
