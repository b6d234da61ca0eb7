"""The front door from Python: partition, train, infer and export, and the base classes of samplers and tasks.

A script that uses it runs alone, or under torchrun. The layers themselves are in the package `unified`.
"""

from functools import cached_property
from typing import Any

import torch
from torch import nn

from launch import console
from launch.config import Config
from launch.config.settings import read_arguments
from launch.inference.job import infer
from launch.models.build import input_widths
from launch.models.layouts import build_node_layouts
from launch.partitioning import partition
from launch.tasks import (
    EdgeClassification,
    EdgeRegression,
    GraphClassification,
    GraphRegression,
    Head,
    LinkPrediction,
    NodeClassification,
    NodeRegression,
    NodeTask,
    Recommendation,
    SelfSupervised,
    Tally,
    Target,
    Task,
    register_task,
    resolve_task,
)
from launch.tasks.label_table import with_label_table
from launch.tools import tool
from launch.training.job import train
from launch.training.loaders import Loaders
from launch.training.setup import set_up_loaders
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError, Ranks, get_ranks
from sampling.loader import Loader
from sampling.samplers import NeighborSampler, Sampler, register_sampler

__all__ = [
    "Batch",
    "EdgeClassification",
    "EdgeRegression",
    "GraphClassification",
    "GraphRegression",
    "Head",
    "Job",
    "JobError",
    "LinkPrediction",
    "NeighborSampler",
    "NodeClassification",
    "NodeRegression",
    "NodeTask",
    "Recommendation",
    "Sampler",
    "SelfSupervised",
    "Tally",
    "Target",
    "Task",
    "register_sampler",
    "register_task",
]


class Job:
    """One config, and the commands that can be run with it. Under torchrun, every rank must make the same calls.

    Args:
        arguments: As on the command line, such as `"config=run.yaml"` or `"train.lr=0.005"`.
        ranks: The processes of the job. By default, those that torchrun started, or this one alone.
        settings: Further keys and sections, such as `store="stores/mine"` or `train={"epochs": 10}`.
    """

    def __init__(self, *arguments: str, ranks: Ranks | None = None, **settings: Any) -> None:
        self.ranks = ranks or get_ranks()
        console.start_logging(self.ranks.rank == 0)
        self.config = Config.of(read_arguments(list(arguments), settings))

    def partition(self) -> dict[str, Any]:
        """Builds the store from the config's tables, as `ugnn partition` does, and returns its summary.

        The ranks share the work, so all of them must be able to read the tables and to write the store.
        """
        summary = partition(self.config, self.ranks)
        for opened in ("graph", "_loaders", "_training_loader"):  # They were of any earlier store at that path.
            vars(self).pop(opened, None)
        return summary

    def train(self, module: nn.Module | None = None) -> dict[str, Any]:
        """Trains or resumes the run, as `ugnn train` does, and returns its metrics.

        Args:
            module: Your own model, in place of the config's. It is called with a `unified.Graph` for each hop,
                outermost first, and the features [sources, `in_width`] of the first. It returns
                [seeds, `out_width`]. Afterwards it has its best weights.
        """
        return train(self.config, self.ranks, module)

    def infer(self, module: nn.Module | None = None) -> dict[str, Any]:
        """Writes embeddings and predictions, as `ugnn infer` does, and returns where they are.

        Args:
            module: Needed if the run trained one. It is given the run's best weights, and its outputs are the
                embeddings.
        """
        return infer(self.config, self.ranks, module)

    def explain(self, **options: Any) -> dict[str, Any]:
        """Explains some of the run's predictions, as `ugnn explain` does, and returns its JSON. It takes one rank.

        Args:
            options: Keys of the section `explain`, such as `ids=[7]` or `pairs=[["ann", "bob"]]`.
        """
        given = self.config.explain.model_dump(exclude_unset=True) | options
        section = Config.of({"explain": given}).explain
        return tool("explain", self.config.model_copy(update={"explain": section, "format": "json"}))

    def export(self) -> dict[str, Any]:
        """Writes the run's best model as ONNX, as `ugnn export` does, and returns its path, inputs and outputs."""
        return tool("export", self.config)

    def loader(self, split: str = "train") -> Loader:
        """Returns the loader of `train`, `val` or `test`, whose `epoch(n)` yields this rank's batches."""
        if split != "train":
            return self._loaders.build(split, self.ranks.background)
        return self._training_loader

    @property
    def in_width(self) -> Any:
        """The width of the features and any learnable embeddings. On a typed graph, a mapping from node type."""
        widths = input_widths(self.graph.manifest, self.config.learnable_width, self.config.learnable.with_features)
        return widths if len(widths) > 1 else widths[self.graph.ntypes[0]]

    @property
    def layout(self) -> Any:
        """Which features are codes of categories, for `CategoryEmbeddings`. On a typed graph, by node type."""
        layouts = build_node_layouts(self.graph.manifest)
        return layouts if len(layouts) > 1 else layouts[self.graph.ntypes[0]]

    @property
    def out_width(self) -> int:
        """How many outputs the task has for each example."""
        return resolve_task(self.config.task, self.graph.manifest).build_target(self.graph).width

    @cached_property
    def graph(self) -> ShardedGraph:
        """The store with any `task.labels`, which is opened on first use."""
        store = ShardedGraph(self.config.path("store"), self.ranks, self.config.verify)
        return with_label_table(store, self.config.task, self.config.infer.memory)

    @cached_property
    def _loaders(self) -> Loaders:
        if self.config.tasks:
            raise JobError("`Job.loader` takes one `task`, and not `tasks`")
        return set_up_loaders(self.config, self.graph)

    @cached_property
    def _training_loader(self) -> Loader:
        steps = self.config.train.epochs * self._loaders.train.steps_per_epoch
        self._loaders.prepare(steps, torch.device("cpu"))
        return self._loaders.train
