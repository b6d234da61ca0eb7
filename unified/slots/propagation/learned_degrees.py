"""Operators whose edge weights are computed, and then normalised by the degrees that those weights give both ends.

A source's degree is a sum over the source's own in-edges, so each of them reads two hops.
"""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.slots.filling import Destinations, IncomingEdges, Shape, at_least_float32
from unified.slots.maps import glorot, perceptron
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import Count, Length, filling


def _split_hops(incoming: IncomingEdges) -> tuple[IncomingEdges, IncomingEdges]:
    """Returns the edges into the sources, and those into the destinations. On a whole graph they are one object."""
    destinations = incoming.destinations
    outer_graph, inner_graph = destinations.graphs[-2:]
    if outer_graph is inner_graph:
        return incoming, incoming
    sources = Destinations([outer_graph], destinations.ntype, destinations.states, None)
    outer = replace(incoming, destinations=sources, edges=outer_graph.edges)
    return outer, replace(incoming, source=incoming.src[: incoming.edges.num_src])


def _sum_at_targets(edges: Adjacency, values: Tensor) -> Tensor:
    """Returns an unbiased sum of [edges, channels] for each destination."""
    return Weights(unbiased=True).apply(edges, at_least_float32(values), per_edge=True)


class Reweighted(Propagation):
    """P = D^-1/2 W D^-1/2, with the self-loops that are missing. A subclass gives `reweigh`."""

    hops = 2
    loop_weight = 1.0

    def reweigh(self, incoming: IncomingEdges) -> Tensor:
        """Returns W on these edges, [edges]."""
        raise NotImplementedError

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        outer, inner = _split_hops(incoming)
        outer_weights = self.reweigh(outer)
        weights = outer_weights if inner is outer else self.reweigh(inner)
        degrees = _sum_at_targets(outer.edges, outer_weights[:, None])[:, 0]
        loops = self.loop_weight * (~outer.edges.looped[: len(degrees)]).to(degrees.dtype)
        scale = inverse(degrees + loops, values, 0.5)
        count = inner.edges.num_dst
        own = loops[:count] * scale[:count] ** 2
        return Weights(weights, scale[:count], scale, unbiased=True, own=own).apply(inner.edges, values[: len(scale)])


@filling("propagation", "learned_weights")
class LearnedWeights(Reweighted):
    """`symmetric`, with sigmoid(MLP(e)) for each edge's weight, in the degrees too. The MLP has `hidden` units."""

    linear = True
    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape, *, hidden: Count = 16) -> None:
        super().__init__(shape)
        self.map = perceptron(shape.schema.edge_width, hidden, 1)

    def reweigh(self, incoming: IncomingEdges) -> Tensor:
        return self.map(incoming.edge_features())[:, 0].sigmoid()


@filling("propagation", "robust_weights")
class RobustWeights(Reweighted):
    """`symmetric`, with each edge's weight divided by max(|h_i - h_j|^(2 - p), tau), in the degrees too."""

    def __init__(self, shape: Shape, *, p: Annotated[float, Field(ge=0, lt=2)] = 1.0, tau: Length = 0.2) -> None:
        super().__init__(shape)
        self.exponent = 1 - p / 2
        self.least_square = tau ** (1 / self.exponent)
        self.loop_weight = 1 / tau

    def reweigh(self, incoming: IncomingEdges) -> Tensor:
        gaps = at_least_float32(ops.edge_score(incoming.edges, incoming.src, -incoming.dst))
        factors = gaps.square().sum(1).clamp(min=self.least_square) ** -self.exponent
        return factors * incoming.edges.data.get("weight", 1)


@filling("propagation", "sheaf_laplacian")
class SheafLaplacian(Propagation):
    """P_k = (D_k + I)^-1/2 L_k (D_k + I)^-1/2, where L_k x sums f_ij (f_ij x_i - f_ji x_j) and D_k sums f_ij^2.

    f_ij = tanh(w_k . [h_i, h_j]) is entry k of a diagonal restriction map. Self-loops and edge weights are not read.
    """

    hops = 2

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.of_own = glorot(shape.state, shape.channels)
        self.of_other = glorot(shape.state, shape.channels)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        outer, inner = _split_hops(incoming)
        own = self.of_own(incoming.src)
        other = self.of_other(incoming.src)
        outer_maps = _restrict(outer.edges, other, own)
        at_destination = outer_maps if inner is outer else _restrict(inner.edges, other, own)
        at_source = _restrict(inner.edges, own, other)
        degrees = _sum_at_targets(outer.edges, outer_maps.square())[..., None]
        scale = (degrees + 1).rsqrt()
        scaled = scale * values[: len(scale)]
        received = Weights(at_destination * at_source, unbiased=True).apply(inner.edges, scaled)
        count = len(received)
        return (scale[:count] * (degrees[:count] * scaled[:count] - received)).to(values.dtype)


def _restrict(edges: Adjacency, of_source: Tensor, of_destination: Tensor) -> Tensor:
    scores = ops.edge_score(edges, of_source[: edges.num_src], of_destination[: edges.num_dst])
    return scores.tanh() * torch.ne(edges.sources, edges.targets)[:, None]
