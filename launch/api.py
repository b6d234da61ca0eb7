"""Training from Python, with the config's model or a module of your own. Run it alone, or under torchrun."""

from functools import cached_property
from typing import Any

from torch import nn

from launch import console
from launch.config import Config
from launch.inference.job import infer
from launch.models import input_widths
from launch.settings import read_arguments
from launch.tasks import resolve_task
from launch.training.job import train
from launch.training.loaders import Loaders
from launch.training.setup import set_up_loaders
from sampling.loader import Loader
from sampling.ranks import Ranks, own_ranks
from sampling.shards import ShardedGraph


class Job:
    """Takes arguments as the command line does, and then sections and keys. Every rank must make the same calls."""

    def __init__(self, *arguments: str, ranks: Ranks | None = None, **settings: Any) -> None:
        self.ranks = ranks or own_ranks()
        console.start_logging(self.ranks.rank == 0)
        self.config = Config.of(read_arguments(list(arguments), settings))
        self.graph = ShardedGraph(self.config.path("store"), self.ranks, self.config.verify)

    @property
    def in_width(self) -> Any:
        """Of the features or the learnable embeddings; on a typed graph, by type."""
        widths = input_widths(self.graph.manifest, self.config.learnable_width)
        return widths if len(widths) > 1 else widths[self.graph.kinds[0]]

    @property
    def out_width(self) -> int:
        """How many outputs the task has for each example."""
        return resolve_task(self.config.task, self.graph.manifest).build_target(self.graph).width

    def train(self, module: nn.Module | None = None) -> dict[str, Any]:
        """As `ugnn train`. A module is left with its best weights."""
        return train(self.config, self.ranks, module)

    def infer(self, module: nn.Module | None = None) -> dict[str, Any]:
        """As `ugnn infer`. A module is given the run's best weights, and its outputs are the embeddings."""
        return infer(self.config, self.ranks, module)

    def loader(self, split: str = "train") -> Loader:
        """For a loop of your own."""
        if split != "train":
            return self._loaders.build(split, self.ranks.background)
        return self._training

    @cached_property
    def _loaders(self) -> Loaders:
        return set_up_loaders(self.config, self.graph)

    @cached_property
    def _training(self) -> Loader:
        self._loaders.prepare(self.config.train.epochs * self._loaders.train.steps_per_epoch)
        return self._loaders.train
