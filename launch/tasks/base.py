"""What a task is. It chooses its examples and what they must not see, calls the encoder, and builds the head."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from launch.errors import ConfigError
from launch.tasks.config import TaskConfig
from launch.tasks.encoder import Encoder, EncoderSpec
from launch.tasks.heads import Head, Tally
from launch.tasks.splits import Splits
from launch.tasks.target import Target
from partition.store.manifest import Manifest, NodeType, Relation
from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.shards import ShardedGraph, Table
from sampling.data.time_inputs import TimeInputs
from sampling.data.views import HiddenEdges
from sampling.examples.base import Examples
from sampling.examples.split_index import SplitIndex
from sampling.registry import Registry
from sampling.samplers.base import Level
from unified import ModelConfig

if TYPE_CHECKING:
    from launch.tasks.data import TaskData


class Task:
    """The methods come in the order in which a run calls them. Those that read the graph are collective.

    The first few fill in the keys that the user left unset. The run records the result, so that inference and a
    resumed run can build the task from that config alone.
    """

    name: ClassVar[str]
    Config: ClassVar[type[TaskConfig]] = TaskConfig
    """The keys that it takes in the `task` section."""
    level: ClassVar[Level]
    """What its examples are."""
    removes_examples: ClassVar[bool] = False
    """Its examples are edges, which must not carry the messages from which they are predicted."""
    reads_labels: ClassVar[bool] = True
    """Its loss reads its examples' labels, so it must not train on rows that another task of the run holds out."""
    corrupts_inputs: ClassVar[bool] = False
    """It changes a batch's features, so they are copied, and cannot be filtered ahead of training."""
    split_shares: ClassVar[tuple[float, float, float]] = (0.6, 0.2, 0.2)
    """The shares of training, validation and test examples, where the run makes the split."""
    error_metrics: ClassVar[tuple[str, ...]] = ("loss", "rmse", "mae", "brier")
    """The metrics for which lower is better."""
    default_model: ClassVar[dict[str, Any]] = {}
    """Keys of `model`, for a config that gives no architecture, layer or stages."""
    needs_all_embeddings: ClassVar[bool] = False
    """Its metrics compare all the nodes, so scoring always embeds the whole graph and calls `rank_all_nodes`."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def set_keys(self, **keys: Any) -> None:
        """Fills in keys of its config."""
        self.config = self.config.model_copy(update=keys)

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        """With no `task.name`, a run takes the task of the highest priority for its store. Link prediction has 1."""
        return 0

    @classmethod
    def is_called_for(cls, config: TaskConfig) -> bool:
        """Whether these keys ask for it, where `task.name` is unset or names a task that it is a subclass of."""
        return False

    def resolve(self, manifest: Manifest) -> None:
        """Checks its config against a store's manifest, and fills in the keys that follow from it."""
        split_columns = {self._choose_split_column(manifest.table(*table)) for table in self.tables(manifest)}
        if len(split_columns) > 1:
            raise ConfigError("only some of task.relations have that split column; list those, or the others")
        self.set_keys(split=split_columns.pop())

    def fit_to_store(self, manifest: Manifest) -> None:
        """At inference, renames what its config names, since a store's only type or relation may have any name."""

    def tables(self, manifest: Manifest) -> list[Table]:
        """Returns the tables whose rows are its examples."""
        raise NotImplementedError

    def choose_default_model(self, manifest: Manifest) -> dict[str, Any]:
        """Returns its `default_model` for this store. It is called only if the config names no model."""
        return self.default_model

    def adapt_model(self, model: ModelConfig, manifest: Manifest) -> ModelConfig:
        """Returns the model's config as this task needs it."""
        if model.pooling != "none":
            raise ConfigError(f"model.pooling gives a row for each graph, which does not suit {self.name}")
        return model

    def training_defaults(self) -> dict[str, Any]:
        """Returns its own defaults for keys of the `train` section."""
        return {}

    def list_types_to_memorize(self, manifest: Manifest) -> list[str]:
        """Returns its default for `learnable.with_features`: the types whose nodes it must tell apart one by one."""
        return []

    def resolve_time(self, manifest: Manifest, matters: bool) -> bool:
        """Returns whether each example is sampled as of its own time, given whether anything later could be seen."""
        return matters

    def inspect_graph(self, graph: ShardedGraph, timed: bool) -> None:
        """Fills in the keys that follow from the store's content, or from whether time is respected."""

    def build_target(self, graph: ShardedGraph) -> Target:
        """Returns the description of what it predicts."""
        raise NotImplementedError

    def readout_width(self, target: Target) -> int | None:
        """Returns the width of the model's final linear map, or None if the head takes the embeddings themselves."""
        return target.width

    def is_example(self, graph: ShardedGraph, table: Table, rows: np.ndarray) -> np.ndarray:
        """Marks which of some rows of this host are examples, in whatever split. This one is not collective."""
        return np.ones(len(rows), bool)

    def find_hidden_edges(self, splits: Splits, timed: bool) -> HiddenEdges | None:
        """Returns the function that marks the held-out edges, or None if all edges carry messages."""
        return None

    def find_unread_relations(self, manifest: Manifest, timed: bool) -> set[int]:
        """Returns the relations that carry no messages at all, in training or afterwards."""
        return set()

    def list_label_sources(self, manifest: Manifest) -> list[Table]:
        """Returns the tables whose earlier labels may be inputs, if the run derives inputs from time."""
        return []

    def list_paired_relations(self, manifest: Manifest) -> list[int]:
        """Returns the relations whose earlier edges between an example's two ends are inputs of its head."""
        return []

    def adopt_time_inputs(self, target: Target, inputs: TimeInputs) -> Target:
        """Fills in the keys that follow from having these inputs, and returns the target as it is with them."""
        return target

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        """Returns the examples of one split, which plan each batch's seeds."""
        raise NotImplementedError

    def choose_metric(self, data: TaskData) -> str:
        """Returns the metric that chooses the best weights, if `task.metric` is unset."""
        return "loss"

    def build_head(self, target: Target, width: int) -> Head:
        """Returns the module that turns the model's outputs, of this width, into a loss, metrics and predictions."""
        raise NotImplementedError

    def fit_head(self, head: Head, data: TaskData) -> None:
        """Sets what the head takes from the training examples, such as the scale of their labels."""

    def attach_encoder(self, head: Head, data: TaskData, encoder: EncoderSpec) -> None:
        """Gives the head any weights that only training needs and that depend on the model, such as a copy of it."""

    def compute_loss(self, encode: Encoder, head: Head, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the training loss as `Head.loss` does. A task that compares two views calls `encode` twice."""
        return head.loss(encode(batch), batch)

    def rank_all_nodes(
        self,
        data: TaskData,
        split: str,
        head: Head,
        embeddings: Mapping[str, Column],
        device: torch.device,
        report_progress: Callable[[float], None],
    ) -> None:
        """Prepares to score a split, if it `needs_all_embeddings`. They are given by node type."""

    def build_baseline(self, data: TaskData) -> Callable[[Batch], Tally] | None:
        """Returns the function that scores a trivial model on a batch, or None if the task has no such model."""
        return None

    def describe_choices(self, head: Head) -> list[str]:
        """Returns lines for the log, about what it has decided for the user."""
        return [f"The best weights are chosen by {self.config.metric}"]

    @property
    def freezes_graph(self) -> bool:
        """Whether it keeps to time by hiding later edges once and for all, and not by sampling."""
        return False

    @property
    def step_share(self) -> float:
        """The share of a subgraph's examples that one training step takes."""
        return 1.0

    @property
    def seeds_per_scored_example(self) -> int:
        """How many nodes must be embedded to score one example as of its own time."""
        return 1

    @property
    def weight(self) -> float:
        """The factor of its loss, among several tasks."""
        return self.config.weight or 1.0

    @property
    def is_scored_by_loss(self) -> bool:
        """Whether held-out examples are scored by `compute_loss` on sampled batches, and not by the head's `tally`."""
        return False

    @property
    def minimizes(self) -> bool:
        """Whether a lower value of its metric is better."""
        return self.config.metric in self.error_metrics

    def _choose_split_column(self, table: NodeType | Relation) -> str | None:
        """Returns None for a fold, and for a split that the run is to make."""
        config = self.config
        if config.fold is not None or (table.folds and not table.splits):
            if config.fold not in table.folds:
                folds = ", ".join(map(str, table.folds)) or "it has no fold column"
                raise ConfigError(f"task.fold must be one of the store's folds ({folds})")
            return None
        wanted = (config.split or "split").strip().casefold()
        if wanted in table.splits:
            return wanted
        if config.split is None or (wanted == "split" and len(table.splits) <= 1):
            return next(iter(table.splits), None)
        known = ", ".join(table.splits) or "none"
        raise ConfigError(f"task.split is {config.split!r}, but the store's splits are {known}")


TASKS = Registry[Task](TaskConfig)
register_task = TASKS.register


def resolve_task(config: TaskConfig, manifest: Manifest) -> Task:
    """Returns the task that the config names, or else the one that the store's labels call for."""
    task_class = TASKS[config.name] if config.name else max(TASKS, key=lambda task: task.priority(manifest))
    general: type[Task] = task_class if config.name else Task
    task_class = next((task for task in TASKS if issubclass(task, general) and task.is_called_for(config)), task_class)
    for key, value in config:
        if key in config.model_fields_set and key not in task_class.Config.model_fields and value is not None:
            raise ConfigError(f"task.{key} does not apply to {task_class.name}")
    task = task_class(TASKS.narrow(config, task_class.name))
    task.resolve(manifest)
    return task


def restore_task(settings: dict[str, Any]) -> Task:
    """Returns the task whose resolved config a checkpoint has recorded."""
    config = TASKS.validate(settings)
    return TASKS[config.name](TASKS.narrow(config, config.name))
