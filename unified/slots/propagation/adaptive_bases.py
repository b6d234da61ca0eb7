"""Polynomial filters whose basis is not fixed. Each feature of the message has a filter of its own."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified.graph import Graph
from unified.graph.segments import Segments
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.polynomial import Polynomial, channel_of
from unified.slots.registry import filling

Decay = Annotated[float, Field(ge=0, lt=1)]

_LEAST_ROOT = 0.01
_EXHAUSTED = 1e-4  # What is left of a unit vector is then mostly rounding.


class _FilterByFeature(Polynomial):
    """P_k = B_k(I - L_sym) diag(c_k). The learned c_k start in proportion to `decay`^k, which is a low-pass filter."""

    fixed = False
    mixes_columns = True

    def __init__(self, shape: Shape, decay: float) -> None:
        super().__init__(shape, operator="laplacian")
        start = (1 - decay) * decay ** torch.arange(shape.channels)
        self.weights = nn.Parameter(start[:, None].repeat(1, shape.message))

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        for k, (weight, term) in enumerate(zip(self.weights, terms, strict=True)):
            yield weight * channel_of(term, k)


@filling("propagation", "learned_basis")
class LearnedBasis(_FilterByFeature):
    """P_k = B_k diag(c_k), where r_k B_k = (M - g_k) B_(k-1) - r_(k-1) B_(k-2), r_0 B_0 = I, and M = I - L_sym.

    Each feature learns its own c, g and r > 0. By Favard's theorem, these are all the orthonormal bases. They start as
    Chebyshev's polynomials of the second kind, with c_k in proportion to `decay`^k.
    """

    def __init__(self, shape: Shape, *, decay: Decay = 0.6) -> None:
        super().__init__(shape, decay)
        self.shifts = nn.Parameter(torch.zeros(self.hops, shape.message))
        self.roots = nn.Parameter(torch.full((shape.channels, shape.message), 0.5))

    def step(self, k: int, graph: Graph, last: Tensor, before: Tensor | None) -> Tensor:
        previous_root, root = self.roots[k - 1 : k + 1].clamp(min=_LEAST_ROOT)
        term = self.apply_operator(graph, last)
        count = len(term)
        term = term - self.shifts[k - 1] * last[:count]
        if before is not None:
            term = term - previous_root * before[:count]
        return term / root

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        """The terms start from the message itself, so all are still to be divided by r_0."""
        first_root = self.roots[0].clamp(min=_LEAST_ROOT)
        for k, (weight, term) in enumerate(zip(self.weights / first_root, terms, strict=True)):
            yield weight * channel_of(term, k)


@filling("propagation", "orthonormal_basis")
class OrthonormalBasis(_FilterByFeature):
    """Channel k is c_k v_k, where each feature's v_0, v_1 ... are x, M x ... made orthonormal over a graph's nodes.

    M is I - L_sym. The vectors come from Lanczos's recurrence, have a mean square of 1, and are 0 once they span all
    that x can reach. Each feature learns its own c, which starts in proportion to `decay`^k.
    """

    linear = on_blocks = False
    global_support = True

    def __init__(self, shape: Shape, *, decay: Decay = 0.6) -> None:
        super().__init__(shape, decay)

    def terms(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        graph = incoming.graph
        segments = graph.segments(graph.ntype)
        dtype = values.dtype
        values = values.double()  # In float32, the vectors of a small graph soon cease to be orthogonal.
        length = segments.spread(segments.sum(values.new_ones(len(values), 1, 1))).sqrt()
        basis = [_unit_columns(values, segments, 1e-12)]
        yield (length * basis[-1]).to(dtype)
        for _ in range(self.hops):
            vector = self.apply_operator(graph, basis[-1])
            for earlier in reversed(basis):
                vector = vector - segments.spread(segments.sum(vector * earlier)) * earlier
            basis = [basis[-1], _unit_columns(vector, segments, _EXHAUSTED)]
            yield (length * basis[-1]).to(dtype)


def _unit_columns(x: Tensor, segments: Segments, least: float) -> Tensor:
    """Scales each graph's part of each column to the length 1, or to 0 if it is shorter than `least`."""
    squares = segments.sum(x * x)
    return x * segments.spread((squares > least**2) * squares.clamp(min=least**2).rsqrt())
