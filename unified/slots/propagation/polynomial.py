"""Polynomial filters. One three-term recurrence gives all K + 1 channels from K sparse products."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.polynomial import chebyshev
from pydantic import Field
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph
from unified.graph.adjacency import Adjacency, united
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation
from unified.slots.propagation.fixed import normalized
from unified.slots.registry import filling

Operator = Literal["renormalized", "normalized", "laplacian"]
Basis = Literal["power", "chebyshev", "jacobi"]
Coefficients = Literal["ones", "last", "mean", "pagerank", "learned", "product", "bernstein", "interpolated"]
_Exponent = Annotated[float, Field(gt=-1)]


@filling("propagation", "polynomial")
class Polynomial(Propagation):
    """P_k = c_k B_k(M), for the basis B and the coefficients c.

    M is `renormalized` (A_hat, with self-loops), `normalized` (without) or `laplacian` (I - L_sym of the symmetrised
    graph). Chebyshev's polynomials are taken of -M, which for the last is L_sym - I. The coefficients are fixed
    (`ones`; the `last` alone; `alpha` and then their `mean`; `pagerank`) or learned (`learned`, from PageRank's; a
    running `product` of tanh; `bernstein`; or values `interpolated` at Chebyshev's nodes). `a` and `b` are Jacobi's.
    """

    fixed = separate = linear = divisible = True
    only_with = {"channels": ("hops",)}

    def __init__(
        self,
        shape: Shape,
        *,
        operator: Operator = "renormalized",
        basis: Basis = "power",
        coefficients: Coefficients = "ones",
        alpha: Annotated[float, Field(ge=0, le=1)] = 0.1,
        a: _Exponent = 1.0,
        b: _Exponent = 1.0,
    ) -> None:
        super().__init__(shape)
        if coefficients in ("bernstein", "interpolated") and basis != "chebyshev":
            raise LayerError(f"the coefficients `{coefficients}` are computed in `basis: chebyshev`")
        self.hops, self.operator, self.rule = shape.channels - 1, operator, coefficients
        self.needs = frozenset({"source_degrees", "out_edges"} if operator == "laplacian" else {"source_degrees"})
        self.recurrence = [_recurrence(basis, k, a, b) for k in range(1, self.hops + 1)]
        self.given = _first_coefficients(coefficients, self.hops, alpha)
        learned = coefficients in ("learned", "product", "bernstein", "interpolated")
        self.theta = nn.Parameter(torch.tensor(self.given, dtype=torch.float32)) if learned else None
        self.change = _to_chebyshev(coefficients, self.hops) if coefficients in ("bernstein", "interpolated") else None

    def coefficients(self) -> list[float | Tensor]:
        if self.theta is None:
            return self.given.tolist()
        if self.change is not None:
            return list(torch.from_numpy(self.change).to(self.theta) @ self.theta.relu())
        return list(self.theta.tanh().cumprod(0) if self.rule == "product" else self.theta)

    def product(self, graph: Graph, values: Tensor) -> Tensor:
        edges = graph.symmetrized if self.operator == "laplacian" else graph.edges
        return normalized(edges, values, self.operator == "renormalized").apply(edges, values)

    def step(self, k: int, graph: Graph, last: Tensor, before: Tensor | None) -> Tensor:
        """Term k for the destinations, from term k - 1 of the sources and term k - 2."""
        (times, same, earlier), term = self.recurrence[k - 1], self.product(graph, last)
        term = term if times == 1 else times * term
        term = term.add(last[: len(term)], alpha=same) if same else term
        return term.add(before[: len(term)], alpha=earlier) if earlier and before is not None else term

    def terms(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        if (known := incoming.graph.terms.get(self)) is not None:
            yield from known
            return
        before, count = None, len(incoming.destinations)
        yield values[:count]
        for k, graph in enumerate(incoming.destinations.graphs[-self.hops :], 1):
            before, values = values, self.step(k, graph, values, before)
            yield values[:count]

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        for k, (coefficient, term) in enumerate(zip(self.coefficients(), self.terms(incoming, values), strict=True)):
            term = term if term.shape[1] == 1 else term[:, k : k + 1]
            yield term if self.rule == "ones" else coefficient * term


def _recurrence(basis: Basis, k: int, a: float, b: float) -> tuple[float, float, float]:
    """B_k = (first * M + second) B_(k-1) + third * B_(k-2)."""
    if basis == "power":
        return 1, 0, 0
    if basis == "chebyshev":
        return (-1, 0, 0) if k == 1 else (-2, 0, -1)
    if k == 1:
        return (a + b + 2) / 2, (a - b) / 2, 0
    total = 2 * k + a + b
    scale = 2 * k * (k + a + b) * (total - 2)
    return (
        (total - 1) * total * (total - 2) / scale,
        (total - 1) * (a * a - b * b) / scale,
        -2 * (k + a - 1) * (k + b - 1) * total / scale,
    )


def _first_coefficients(rule: Coefficients, degree: int, alpha: float) -> np.ndarray:
    k = np.arange(degree + 1)
    if rule in ("pagerank", "learned"):
        return (1 - alpha) ** k * np.where(k < degree, alpha, 1)
    if rule == "mean":
        return np.where(k, (1 - alpha) / degree, alpha)
    return (k == degree) * 1.0 if rule == "last" else np.ones(degree + 1)


def _to_chebyshev(rule: Coefficients, degree: int) -> np.ndarray:
    """The matrix from the parameters to Chebyshev coefficients, through the filter's values at Chebyshev's nodes."""
    k = np.arange(degree + 1)
    nodes = -np.cos((k + 0.5) * np.pi / (degree + 1))  # rising, as the eigenvalues of L_sym - I do
    fit = chebyshev.chebvander(nodes, degree).T * np.where(k, 2, 1)[:, None] / (degree + 1)
    if rule == "interpolated":
        return fit
    half = (nodes[:, None] + 1) / 2
    return fit @ (np.array([float(math.comb(degree, i)) for i in k]) * half**k * (1 - half) ** (degree - k))


@filling("propagation", "magnetic")
class Magnetic(Polynomial):
    """Chebyshev's polynomials of L - I, for the magnetic Laplacian of charge q. A message is [real, imaginary]."""

    fixed, mixes_columns = False, True
    only_with = {"channels": ("hops",), "message": ("complex_linear",)}

    def __init__(self, shape: Shape, *, q: Annotated[float, Field(ge=0, le=0.5)] = 0.25) -> None:
        super().__init__(shape, operator="laplacian", basis="chebyshev")
        self.q = q

    def product(self, graph: Graph, values: Tensor) -> Tensor:
        if graph.undirected:
            return super().product(graph, values)
        edges = graph.symmetrized
        phase = (2 * math.pi * self.q * edges.cached("net", lambda: _net_flow(graph, edges))).to(values.dtype)
        real, imaginary = values.chunk(2, 2)
        parts = zip((phase.cos(), phase.sin()), (values, torch.cat([-imaginary, real], 2)), strict=True)
        weights = normalized(edges, values, False)
        return torch.add(*(replace(weights, edge=edges.data["weight"] * f).apply(edges, x) for f, x in parts))


def _net_flow(graph: Graph, edges: Adjacency) -> Tensor:
    """A[i, j] - A[j, i] for each edge of the symmetrised graph, as far as the block holds both."""
    pairs, index = (edges.targets * edges.num_src + edges.sources).unique(return_inverse=True)
    both = [graph.edges, graph.reverse]
    boost = torch.cat([one.boosts() for one in both])[united(both)[1]]
    flow = 2 * edges.data["sign"] * edges.data["weight"].double() / boost
    return flow.new_zeros(len(pairs)).index_add(0, index, flow)[index]
