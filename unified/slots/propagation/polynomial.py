"""Polynomial filters. One three-term recurrence gives all K + 1 channels from K sparse products."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph
from unified.graph.adjacency import Adjacency, united
from unified.graph.indexing import sum_by_index
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation
from unified.slots.propagation.bases import BASES, COEFFICIENT_RULES, Exponent, Teleport
from unified.slots.propagation.fixed import normalized
from unified.slots.registry import Rate, filling

Operator = Literal["renormalized", "normalized", "laplacian"]


@filling("propagation", "polynomial")
class Polynomial(Propagation):
    """P_k = c_k B_k(M), for a polynomial `basis` B and a rule for the `coefficients` c.

    The `operator` M is `renormalized` (A_hat, with self-loops), `normalized` (without them) or `laplacian` (I - L_sym
    of the symmetrised graph). `alpha`, `a` and `b` go to any basis or rule that takes them. Training puts `dropout` on
    the entries of M, anew for each hop.
    """

    fixed = separate = linear = divisible = True
    offers = frozenset({"polynomial_terms"})
    requires = {"channels": "polynomial_terms"}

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
    ) -> None:
        super().__init__(shape)
        self.hops = shape.channels - 1
        self.operator = operator
        self.rate = dropout
        self.needs = frozenset({"source_degrees", "out_edges"} if operator == "laplacian" else {"source_degrees"})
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
        edges = graph.symmetrized if self.operator == "laplacian" else graph.edges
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

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        for k, (coefficient, term) in enumerate(zip(self.coefficients(), self.terms(incoming, values), strict=True)):
            term = term if term.shape[1] == 1 else term[:, k : k + 1]
            yield term if self.theta is None and coefficient == 1 else coefficient * term


@filling("propagation", "magnetic")
class Magnetic(Polynomial):
    """Chebyshev's polynomials of L - I, for the magnetic Laplacian of charge q. A message is [real, imaginary]."""

    fixed = False
    mixes_columns = True
    requires = {"channels": "polynomial_terms", "message": "complex_values"}

    def __init__(self, shape: Shape, *, q: Annotated[float, Field(ge=0, le=0.5)] = 0.25) -> None:
        super().__init__(shape, operator="laplacian", basis="chebyshev")
        self.q = q

    def apply_operator(self, graph: Graph, values: Tensor) -> Tensor:
        if graph.undirected:
            return super().apply_operator(graph, values)
        edges = graph.symmetrized
        phase = (2 * math.pi * self.q * edges.cached("net", lambda: _net_flow(graph, edges))).to(values.dtype)
        real, imaginary = values.chunk(2, 2)
        times_i = torch.cat([-imaginary, real], 2)
        weights = normalized(edges, values, False)
        in_phase = replace(weights, edge=edges.data["weight"] * phase.cos()).apply(edges, values)
        return in_phase + replace(weights, edge=edges.data["weight"] * phase.sin()).apply(edges, times_i)


def _net_flow(graph: Graph, edges: Adjacency) -> Tensor:
    """Returns A[i, j] - A[j, i] for each edge of the symmetrised graph, as far as the block holds both."""
    pairs = edges.targets * edges.num_src + edges.sources
    index = torch.searchsorted(pairs.sort().values, pairs)  # Parallel edges get one number, as from `unique`.
    both = [graph.edges, graph.reverse]
    inverse_probability = torch.cat([direction.inverse_probabilities() for direction in both])[united(both)[1]]
    flow = 2 * edges.data["sign"] * edges.data["weight"].double() / inverse_probability
    return sum_by_index(flow, index, len(pairs))[index]
