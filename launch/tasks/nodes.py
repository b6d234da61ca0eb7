"""Tasks whose examples are the nodes of one type."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator

from launch.errors import ConfigError
from launch.tasks.base import Task, register_task
from launch.tasks.config import LabelDelayConfig, TaskConfig, expand_path
from launch.tasks.supervised import Classification, ClassificationConfig, Regression, SupervisedTask
from launch.tasks.target import Target
from partition.config import NodeTableConfig
from partition.files.location import Location
from partition.store.manifest import Manifest
from sampling.data.label_table import get_label_rows
from sampling.data.shards import LABELS, ShardedGraph, Table
from sampling.examples.base import Examples, NodeExamples
from sampling.examples.label_rows import LabelRowExamples
from sampling.examples.split_index import SplitIndex

if TYPE_CHECKING:
    from launch.tasks.data import TaskData


class NodeConfig(TaskConfig):
    node_type: str | None = None
    """The type of the nodes to learn from. Unset, the only one with labels or, for `task.labels`, the only one."""


class LabelledNodeConfig(LabelDelayConfig, NodeConfig):
    labels: Annotated[NodeTableConfig | None, BeforeValidator(expand_path)] = None
    """A table of `id`, `label` and any `time` and `split`, in place of the store's labels: a path, or the keys of one
    of `data.nodes`. With times, a node may have many rows."""


class NodeClassificationConfig(ClassificationConfig, LabelledNodeConfig):
    pass


class NodeTask(Task):
    """The base of node tasks, with labels or without."""

    Config: ClassVar[type[TaskConfig]] = NodeConfig
    level = "node"

    def resolve(self, manifest: Manifest) -> None:
        needs_labels = isinstance(self, SupervisedTask)
        choices = [nodes.name for nodes in manifest.node_types if nodes.label or not needs_labels]
        if needs_labels and (label_rows := get_label_rows(manifest)):
            choices = [label_rows.name]
        if not choices:
            raise ConfigError(
                "the nodes have no labels; give task.labels, or set data.nodes.<type>.label and partition again"
            )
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


class LabelledNodeTask(NodeTask, SupervisedTask):
    """Learns the labels that the store has, or those of `task.labels`."""

    Config: ClassVar[type[TaskConfig]] = LabelledNodeConfig

    _learns_label_rows = False
    """Its examples are the rows of a label table with times. At inference they are always nodes."""

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        label_rows = get_label_rows(manifest)
        return 4 * cls.suits_labels([label_rows] if label_rows else manifest.node_types)

    def resolve(self, manifest: Manifest) -> None:
        self._learns_label_rows = get_label_rows(manifest) is not None
        table = getattr(self.config, "labels", None)
        if table and table.path:  # Inference reads it again, from any folder.
            self.set_keys(labels=table.model_copy(update={"path": str(Location.of(table.path))}))
        elif table and table.url and table.url.startswith("sqlite:"):
            from partition.ingest.sql import find_sqlite_file  # Most runs need no reader of tables.

            self.set_keys(labels=table.model_copy(update={"url": f"sqlite:///{find_sqlite_file(table.url)}"}))
        super().resolve(manifest)

    def tables(self, manifest: Manifest) -> list[Table]:
        return [LABELS] if self._learns_label_rows else super().tables(manifest)

    def build_target(self, graph: ShardedGraph) -> Target:
        return super().build_target(graph).model_copy(update={"timed_labels": self._learns_label_rows})

    def list_label_sources(self, manifest: Manifest) -> list[Table]:
        return [LABELS] if self._learns_label_rows else []

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        return (LabelRowExamples if self._learns_label_rows else NodeExamples)(data.graph, members)


@register_task("node_classification")
class NodeClassification(LabelledNodeTask, Classification):
    Config = NodeClassificationConfig


@register_task("node_regression")
class NodeRegression(LabelledNodeTask, Regression):
    pass
