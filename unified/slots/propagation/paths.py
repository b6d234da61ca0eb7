"""Sums over the paths of each length. Their terms carry further columns from one hop to the next."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal

import torch
from torch import Tensor, nn

from unified.graph import Graph
from unified.graph.adjacency import Adjacency
from unified.slots.filling import Shape, at_least_float32, if_any_edge_features
from unified.slots.propagation.base import Weights, inverse
from unified.slots.propagation.magnetic import signed_weights
from unified.slots.propagation.polynomial import LoopWeight, Polynomial, channel_of
from unified.slots.registry import filling


@filling("propagation", "path_integral")
class PathIntegral(Polynomial):
    """P_k = exp(-E_k) Z^-1/2 A^k Z^-1/2, for learned energies E. Z has the row sums of all the exp(-E_k) A^k together.

    A source's Z reads as many hops as the filter does, so a degree of K reads 2 K hops.
    """

    fixed = False

    def __init__(self, shape: Shape) -> None:
        self.longest = shape.channels - 1
        super().__init__(replace(shape, channels=2 * self.longest + 1))
        self.needs = frozenset()
        self.energies = nn.Parameter(math.log(2) * torch.arange(shape.channels))

    def step(self, k: int, graph: Graph, last: Tensor, before: Tensor | None) -> Tensor:
        """A term has the values, the number of paths so far, and Z. The first K steps find Z, and the rest filter."""
        adjacency = Weights(graph.edges.data.get("weight"), unbiased=True)
        count = graph.edges.num_dst
        if k == 1:
            values = at_least_float32(last)
            paths = values.new_ones(*values.shape[:2], 1)
            total = (-self.energies[0]).exp() * paths
        else:
            values, paths, total = last.split([last.shape[2] - 2, 1, 1], 2)
        if k > self.longest:
            return torch.cat([adjacency.apply(graph.edges, values.contiguous()), paths[:count], total[:count]], 2)
        paths = adjacency.apply(graph.edges, paths.contiguous())
        total = total[:count] + (-self.energies[k]).exp() * paths
        values = values[:count] * total.rsqrt() if k == self.longest else values[:count]
        return torch.cat([values, paths, total], 2)

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        for k, term in enumerate(islice(terms, self.longest, None)):
            term = channel_of(term, k)
            yield (-self.energies[k]).exp() * term[..., -1:].rsqrt() * term[..., :-2]


@filling("propagation", "signed_paths")
class SignedPaths(Polynomial):
    """P_k is a learned sum over paths of k edges: A_+^k to `friends`, or each A_+^i A_- A_+^(k - 1 - i) to `enemies`.

    A_+ and A_- are the means over the positive and the negative in-edges, and A_+ has self-loops of the weight
    `self_loop`. An edge's sign is that of its first feature or its weight. A sample of edges biases these means.
    """

    fixed = False

    def __init__(
        self, shape: Shape, *, to: Literal["friends", "enemies"] = "friends", self_loop: LoopWeight = 0.5
    ) -> None:
        super().__init__(shape, operator="random_walk", self_loop=self_loop)
        self.needs = if_any_edge_features(shape)
        self.to_enemies = to == "enemies"
        self.weights = nn.Parameter(torch.ones(sum(range(shape.channels)) if self.to_enemies else shape.channels))

    def step(self, k: int, graph: Graph, last: Tensor, before: Tensor | None) -> Tensor:
        """To enemies, term k has k + 1 parts: A_+^k, and then the paths by the rising place of their negative edge."""
        edges = graph.edges
        weights = signed_weights(edges)
        along_positive = _mean_over(edges, weights.relu(), self.self_loop, last)
        if not self.to_enemies:
            return along_positive
        friends = last[..., : last.shape[2] // k].contiguous()
        return torch.cat([along_positive, _mean_over(edges, (-weights).relu(), 0, friends)], 2)

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        for k, term in enumerate(terms):
            term = channel_of(term, k)
            if self.to_enemies:
                weights = self.weights[sum(range(k)) : sum(range(k + 1))]
                paths = term.unflatten(2, (k + 1, term.shape[2] // (k + 1)))[:, :, 1:]
                yield (weights[:, None] * paths).sum(2)
            else:
                yield self.weights[k] * term


def _mean_over(edges: Adjacency, weights: Tensor, self_loop: float, values: Tensor) -> Tensor:
    """The degrees are summed here, since a block does not tell the whole graph's for each sign."""
    loops = ~edges.looped[: edges.num_dst] * self_loop if self_loop else None
    summing = Weights(weights, unbiased=True, own=loops)
    degrees = summing.apply(edges, at_least_float32(values.new_ones(len(values), 1, 1)))
    return inverse(degrees, values) * summing.apply(edges, values)
