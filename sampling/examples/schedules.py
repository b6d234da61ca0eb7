"""Which examples a step takes, and inside which subgraph: a function of the seed and the step, and not of the ranks."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from partition.mixing import random_key
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples
from sampling.examples.split_index import SplitIndex
from sampling.neighbors.filters import Subgraph

ORDER, DRAWS, PLANS, MASKS = range(4)  # separate streams of randomness


@dataclass
class Schedule:
    """Shuffles the examples anew for each epoch, and takes `size` at a time. Steps count from 0 through the epochs."""

    examples: Examples
    size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Subgraph | None]:
        """This host's examples, in rising order. Collective."""
        return self._next(self.examples.index, step), None

    def prepare(self) -> None:
        """Slow work that must precede the first step. Collective."""

    def weights(self, examples: np.ndarray) -> Tensor | None:
        return None

    def _next(self, members: SplitIndex, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        last = min((index + 1) * self.size, len(members))
        return members.shuffled(index * self.size, last, random_key(self.seed, ORDER, epoch))
