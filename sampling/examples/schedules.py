"""Which examples a step takes, and inside which subgraph: a function of the seed and the step, and not of the ranks."""

import math
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from partition.mixing import random_key
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples
from sampling.examples.split_index import SplitIndex
from sampling.kernels import permutation_slice
from sampling.neighbors.filters import Subgraph

# Separate streams of randomness: for shuffling, for neighbours, for negatives, for a subgraph's share of examples, for
# the corruptions in a batch's views, and for the labels that a step shows.
ORDER, DRAWS, PLANS, MASKS, VIEWS, SHOWN_LABELS = range(6)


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
        """Returns this host's sorted examples of a step, and the subgraph that confines it, if any. Collective."""
        return self._take_step(self.examples.index, step), None

    def prepare(self) -> None:
        """Does any slow work that must precede the first step. Collective."""

    def weights(self, examples: np.ndarray) -> Tensor | None:
        """Returns each example's weight in the loss, or None if all are equally likely to be chosen."""
        return None

    def _take_step(self, index: SplitIndex, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = step_in_epoch * self.size
        last = min(first + self.size, len(index))
        return index.take_shuffled(first, last, random_key(self.seed, ORDER, epoch))


@dataclass
class PiecewiseSchedule(Schedule):
    """Takes the examples of `Schedule`'s first epoch, in the same order, with each of its steps cut into pieces."""

    piece_size: int
    _sorted_step: tuple[int, np.ndarray] | None = field(default=None, init=False)

    @property
    def steps_per_epoch(self) -> int:
        whole_steps, rest = divmod(len(self.examples), self.size)
        return whole_steps * math.ceil(self.size / self.piece_size) + math.ceil(rest / self.piece_size)

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Subgraph | None]:
        index = self.examples.index
        whole_step, piece = divmod(step, math.ceil(self.size / self.piece_size))
        if self._sorted_step is None or self._sorted_step[0] != whole_step:
            first = whole_step * self.size
            last = min(first + self.size, len(index))
            positions = permutation_slice(first, last, len(index), random_key(self.seed, ORDER, 0))
            self._sorted_step = whole_step, np.sort(positions)
        start = piece * self.piece_size
        return index.take_local(self._sorted_step[1][start : start + self.piece_size]), None
