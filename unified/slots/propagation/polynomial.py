"""Polynomial filters. One three-term recurrence gives all K + 1 channels from K sparse products."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph
from unified.graph.adjacency import Adjacency
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.propagation.bases import BASES, COEFFICIENT_RULES, Exponent, Teleport
from unified.slots.propagation.fixed import Direction, normalized
from unified.slots.registry import Rate, filling

Operator = Literal["renormalized", "normalized", "laplacian", "random_walk", "spreading"]
LoopWeight = Annotated[float, Field(ge=0)]


@filling("propagation", "polynomial")
class Polynomial(Propagation):
    """P_k = c_k B_k(M), for a polynomial `basis` B and a rule for the `coefficients` c.

    The `operator` M is `renormalized` (A_hat, with self-loops), `normalized` (without them), `laplacian` (I - L_sym of
    the symmetrised graph), `random_walk` (D^-1 A, after adding self-loops of the weight `self_loop`) or `spreading`
    (A D^-1). With `direction: out` it is that of the transpose. `alpha`, `a` and `b` go to any basis or rule that takes
    them. Training puts `dropout` on the entries of M, anew for each hop.
    """

    fixed = separate = linear = divisible = True
    offers = frozenset({"polynomial_terms"})
    requires: Mapping[str, str] = {"channels": "polynomial_terms"}

    def __init__(
        self,
        shape: Shape,
        *,
        operator: Operator = "renormalized",
        basis: Annotated[Any, AfterValidator(BASES.check)] = "power",
        coefficients: Annotated[Any, AfterValidator(COEFFICIENT_RULES.check)] = "ones",
        alpha: Teleport = 0.1,
        a: Exponent = 1.0,
        b: Exponent = 1.0,
        dropout: Rate = 0.0,
        self_loop: LoopWeight = 1.0,
        direction: Direction = "in",
    ) -> None:
        super().__init__(shape)
        self.hops = shape.channels - 1
        self.operator = operator
        self.rate = dropout
        self.self_loop = self_loop if operator == "random_walk" else float(operator == "renormalized")
        self.direction = direction
        self.needs = frozenset(() if operator == "random_walk" else {"source_degrees"})
        if operator == "laplacian" or direction == "out":
            self.needs |= {"out_edges"}
        family = BASES.build(basis, alpha=alpha, a=a, b=b)
        self.rule = COEFFICIENT_RULES.build(coefficients, self.hops, alpha=alpha, a=a, b=b)
        if self.rule.requires and self.rule.requires not in family.offers:
            offering = [name for name, cls in BASES.classes.items() if self.rule.requires in cls.offers]
            raise LayerError(f"the coefficients `{coefficients}` are computed in `basis: {' or '.join(offering)}`")
        self.recurrence = [family.recurrence(k) for k in range(1, self.hops + 1)]
        self.initial_values = self.rule.initial_values()
        self.theta = nn.Parameter(torch.tensor(self.initial_values, dtype=torch.float32)) if self.rule.learned else None

    def coefficients(self) -> list[float | Tensor]:
        """Returns c_0 to c_K."""
        return self.initial_values.tolist() if self.theta is None else list(self.rule.coefficients(self.theta))

    def apply_operator(self, graph: Graph, values: Tensor) -> Tensor:
        """Returns M times the sources' values."""
        if self.operator == "laplacian":
            edges = graph.symmetrized
        else:
            edges = graph.reverse if self.direction == "out" else graph.edges
        if self.operator == "random_walk":
            weights = random_walk(edges, values, self.self_loop)
        elif self.operator == "spreading":
            weights = Weights(edges.data.get("weight"), src=inverse(edges.source_degrees(), values), unbiased=True)
        else:
            weights = normalized(edges, values, self.operator == "renormalized")
        return weights.drop_entries(edges, self.rate * self.training).apply(edges, values)

    def step(self, k: int, graph: Graph, last: Tensor, before: Tensor | None) -> Tensor:
        """Returns term k for the destinations, from the sources' terms k - 1 (`last`) and k - 2 (`before`)."""
        of_product, of_last, of_before = self.recurrence[k - 1]
        term = self.apply_operator(graph, last)
        if of_product != 1:
            term = of_product * term
        if of_last:
            term = term.add(last[: len(term)], alpha=of_last)
        if of_before and before is not None:
            term = term.add(before[: len(term)], alpha=of_before)
        return term

    def terms(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        """Yields B_k(M) times the values, for k from 0, at the destinations."""
        if self in incoming.graph.terms:
            yield from incoming.graph.terms[self]
            return
        num_dst = len(incoming.destinations)
        before = None
        yield values[:num_dst]
        for k, graph in enumerate(incoming.destinations.graphs[-self.hops :], 1):
            before, values = values, self.step(k, graph, values, before)
            yield values[:num_dst]

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields each channel's contribution, given the terms. It reads no edges."""
        for k, (coefficient, term) in enumerate(zip(self.coefficients(), terms, strict=True)):
            term = channel_of(term, k)
            yield term if self.theta is None and coefficient == 1 else coefficient * term

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        return self.combine(self.terms(incoming, values))


def channel_of(term: Tensor, k: int) -> Tensor:
    """Returns channel k of [rows, channels, width], or the one that all the channels share."""
    return term if term.shape[1] == 1 else term[:, k : k + 1]


def random_walk(edges: Adjacency, like: Tensor, self_loop: float) -> Weights:
    """Returns D^-1 A, after adding self-loops of this weight where they are missing."""
    added = ~edges.looped[: edges.num_dst] * self_loop
    scale = inverse(edges.in_degree[: edges.num_dst] + added, like)
    return Weights(edges.data.get("weight"), scale, unbiased=True, own=added * scale if self_loop else None)
