"""Which examples a step takes, and inside which subgraph: a function of the seed and the step, and not of the ranks."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from partition.mixing import fractions, random_key
from sampling.draws import Scope
from sampling.examples import Examples, NodeExamples
from sampling.kernels import shuffled
from sampling.members import Members
from sampling.ranks import Channel
from sampling.runs import members_of
from sampling.shards import GRAPHS, NONE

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

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Scope | None]:
        """This host's examples, in rising order. Collective."""
        return self._next(self.examples.members, step), None

    def prepare(self) -> None:
        """Slow work that must precede the first step. Collective."""

    def weights(self, examples: np.ndarray) -> Tensor | None:
        return None

    def _next(self, members: Members, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        last = min((index + 1) * self.size, len(members))
        return members.shuffled(index * self.size, last, random_key(self.seed, ORDER, epoch))


@dataclass
class ByGraph(Schedule):
    """For a node task on a set of graphs: all the examples of `size` graphs at a time."""

    examples: NodeExamples

    def __post_init__(self) -> None:
        self._graphs = Members(self.examples.graph, [GRAPHS], lambda _, graphs: self._counts(graphs) > 0)

    def _places(self, graphs: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.examples.members.on_host, self.examples.graph.runs_of(self.examples.kind, graphs))

    def _counts(self, graphs: np.ndarray) -> np.ndarray:
        return np.diff(self._places(graphs))[:, 0]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self._graphs) / self.size)

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Scope | None]:
        return self.examples.members.on_host[members_of(self._places(self._next(self._graphs, step)))], None


@dataclass
class Subgraphs(Schedule):
    """Draws a subgraph of about `size` nodes, and takes the examples inside it."""

    share: float
    """Of those examples. Link prediction must leave some edges to carry the messages."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples.graph.count / self.size)

    def scope(self, step: int, channel: Channel) -> Scope:
        raise NotImplementedError

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Scope | None]:
        numbers = self.examples.inside(scope := self.scope(step, channel))
        return numbers[fractions(random_key(self.seed, MASKS, step), numbers) < self.share], scope


@dataclass
class Clusters(Subgraphs):
    """Cluster-GCN: an epoch deals the store's clusters out evenly among its steps. Degrees are the subgraph's own."""

    def __post_init__(self) -> None:
        graph = self.examples.graph
        own = [graph.store.table(part, "clusters")["start"].to_numpy() for part in graph.parts]
        starts = graph.ranks.main.union(graph.ranks.share(np.concatenate([NONE, *own])))
        self._bounds = np.append(starts, graph.count)

    @property
    def steps_per_epoch(self) -> int:
        return min(super().steps_per_epoch, len(self._bounds) - 1)

    def scope(self, step: int, channel: Channel) -> Scope:
        (epoch, index), count = divmod(step, self.steps_per_epoch), len(self._bounds) - 1
        first, last = (count * at // self.steps_per_epoch for at in (index, index + 1))
        chosen = np.sort(shuffled(first, last, count, random_key(self.seed, ORDER, epoch)))
        return Scope({self.examples.graph.kinds[0]: members_of(self._bounds[chosen[:, None] + [0, 1]])}, "own")
