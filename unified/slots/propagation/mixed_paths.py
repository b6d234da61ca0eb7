"""Operators each of whose steps follows several relations: a learned mixture of them, or a random subset."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from unified.graph.adjacency import Adjacency
from unified.graph.paths import number_undirected
from unified.slots.filling import IncomingEdges, Shape, at_least_float32
from unified.slots.propagation.base import inverse
from unified.slots.propagation.stepwise import Stepwise, average_sources, sum_sources
from unified.slots.registry import filling


class AlongMixedPaths(Stepwise):
    """Every node type has every term."""

    linear = True
    requires = {"channels": "mixed_paths"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.steps = self.hops = len(shape.paths[0])
        self.keeps_every_term = shape.views[0] > 1
        self.channels = shape.channels

    def types_at(self, k: int) -> Sequence[str]:
        return self.schema.node_types

    def list_relations(
        self, incoming: IncomingEdges, last: Mapping[str, Tensor]
    ) -> Iterator[tuple[int, Adjacency, Tensor]]:
        """Yields, for each relation into the destinations: its number, its edges, and its sources' last term."""
        for number, key in enumerate(self.schema.relations):
            if key[2] == incoming.destinations.ntype and key[0] in last:
                yield number, incoming.graph.relation(key), last[key[0]]


@filling("propagation", "relation_mixture")
class RelationMixture(AlongMixedPaths):
    """P_k = own I + (1 - own) Q_L ... Q_1, where each Q mixes I and the relations' A under a learned softmax.

    Rows are made to sum to 1 in the whole `product`, or in each `relation`. In the second form, a node that a relation
    does not reach keeps its own value under it.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        normalize: Literal["product", "relation"] = "product",
        own: Annotated[float, Field(ge=0, le=1)] = 0.0,
    ) -> None:
        super().__init__(shape)
        self.carries_row_sums = normalize == "product"
        self.own = own
        self.logits = nn.Parameter(0.1 * torch.randn(self.steps, len(shape.schema.relations) + 1, shape.channels))

    def start(self, values: Tensor) -> Tensor:
        """A further column of ones goes through the same steps, and so gives the product's row sums."""
        return nn.functional.pad(at_least_float32(values), (0, 1), value=1) if self.carries_row_sums else values

    def step(self, k: int, incoming: IncomingEdges, last: Mapping[str, Tensor]) -> Tensor:
        shares = self.logits[k - 1].softmax(0)[..., None]
        own = last[incoming.destinations.ntype][: len(incoming.destinations)]
        if self.carries_row_sums:
            term = shares[-1] * own
            for number, edges, values in self.list_relations(incoming, last):
                term = term + shares[number] * sum_sources(edges, values)
            return term
        # The shares add up to 1, so a node's own value has whatever the relations that reach it leave over.
        term = own.expand(-1, self.channels, -1)
        for number, edges, values in self.list_relations(incoming, last):
            is_reached = edges.in_degree[: len(own), None, None] > 0
            term = term + shares[number] * (average_sources(edges, values) - is_reached * own)
        return term

    def finish(self, terms: Sequence[Tensor], values: Tensor) -> Sequence[Tensor]:
        if self.carries_row_sums:
            terms = [term[..., :-1] / term[..., -1:] for term in terms]
        if self.own:
            terms = [self.own * values[: len(term)] + (1 - self.own) * term for term in terms]
        return [term.to(values.dtype) for term in terms]


@filling("propagation", "relation_subsets")
class RelationSubsets(AlongMixedPaths):
    """Each step of P_k is the mean over a node's in-edges of the relations in subset k, which is drawn from `seed`.

    A relation and its reverse go together. The subsets differ, as far as there are enough.
    """

    members: Tensor

    def __init__(self, shape: Shape, *, seed: int = 0) -> None:
        super().__init__(shape)
        numbers = number_undirected(shape.schema.relations)
        subsets = _draw_subsets(len(set(numbers)), shape.channels, seed)
        members = [[bool(subset >> number & 1) for subset in subsets] for number in numbers]
        self.register_buffer("members", torch.tensor(members))

    def step(self, k: int, incoming: IncomingEdges, last: Mapping[str, Tensor]) -> Tensor:
        own = last[incoming.destinations.ntype][: len(incoming.destinations)]
        total = own.new_zeros(len(own), self.channels, own.shape[2])
        degree = torch.zeros(len(own), self.channels, device=own.device)
        for number, edges, values in self.list_relations(incoming, last):
            total = total + self.members[number, :, None] * sum_sources(edges, values)
            degree = degree + self.members[number] * edges.in_degree[: len(own), None]
        return (total * inverse(degree, total)[..., None]).to(total.dtype)


def _draw_subsets(size: int, count: int, seed: int) -> list[int]:
    """Returns `count` subsets of `size` things as bit masks. None is empty, and they repeat only once all are used."""
    generator = random.Random(seed)
    distinct: list[int] = []
    while len(distinct) < min(count, 2**size - 1):
        if (subset := generator.getrandbits(size)) and subset not in distinct:
            distinct.append(subset)
    return [distinct[index % len(distinct)] for index in range(count)]
