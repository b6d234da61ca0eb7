"""What the samplers share that draw one subgraph for a step, and train on the examples inside it."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from partition.mixing import fractions, random_key
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples
from sampling.examples.schedules import MASKS, Schedule
from sampling.neighbors.filters import Subgraph
from sampling.samplers.base import Sampler
from sampling.samplers.config import SamplerConfig


class SubgraphConfig(SamplerConfig):
    subgraph_nodes: int | None = Field(default=None, ge=1, lt=2**31)
    """For `cluster` and `saint`. Unset, enough to hold `train.batch_size` examples."""


class SubgraphSampler(Sampler):
    """A subclass's `build_schedule` returns a `SubgraphSchedule`."""

    Config = SubgraphConfig
    training_only = True

    def subgraph_size(self, examples: Examples, batch_size: int) -> int:
        """Returns `sampler.subgraph_nodes`, or else how many nodes hold `batch_size` examples on average."""
        num_nodes = self.manifest.node_count
        return min(num_nodes, self.config.subgraph_nodes or math.ceil(batch_size * num_nodes / len(examples)))

    def estimate_seeds(self, batch_size: int) -> float:
        num_nodes = self.manifest.node_count
        num_training = sum(self.manifest.train_nodes) or num_nodes // 10
        return self.config.subgraph_nodes or batch_size * num_nodes / max(1, num_training)


@dataclass
class SubgraphSchedule(Schedule):
    """Draws a subgraph of about `size` nodes, and takes the examples inside it."""

    share: float
    """The share of those examples to take. Link prediction must leave some edges to carry the messages."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples.graph.num_nodes / self.size)

    def draw_subgraph(self, step: int, channel: Channel) -> Subgraph:
        """Returns the nodes of the step's subgraph, the same on every rank. Collective."""
        raise NotImplementedError

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Subgraph | None]:
        subgraph = self.draw_subgraph(step, channel)
        inside = self.examples.find_inside(subgraph)
        is_taken = fractions(random_key(self.seed, MASKS, step), inside) < self.share
        return inside[is_taken], subgraph
