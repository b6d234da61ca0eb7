"""Filters of the magnetic Laplacian, which is Hermitian and holds an edge's direction as a phase."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unified.graph import Graph
from unified.graph.adjacency import Adjacency, united
from unified.graph.indexing import sum_by_index
from unified.graph.pieces import current_piece
from unified.slots.filling import Shape, if_any_edge_features
from unified.slots.propagation.fixed import normalized
from unified.slots.propagation.polynomial import Polynomial
from unified.slots.registry import filling


@filling("propagation", "magnetic")
class Magnetic(Polynomial):
    """Chebyshev's polynomials of L - I, for the magnetic Laplacian of charge q. A message is [real, imaginary].

    If it is `signed`, an edge has the sign of its first feature or its weight, and degrees add up absolute weights.
    """

    fixed = False
    mixes_columns = True
    requires = {"channels": "polynomial_terms", "message": "complex_values"}

    def __init__(self, shape: Shape, *, q: Annotated[float, Field(ge=0, le=0.5)] = 0.25, signed: bool = False) -> None:
        super().__init__(shape, operator="laplacian", basis="chebyshev")
        self.q = q
        self.signed = signed
        self.needs |= if_any_edge_features(shape, signed)

    def apply_operator(self, graph: Graph, values: Tensor) -> Tensor:
        edges = _symmetrize_with_signs(graph) if self.signed else graph.symmetrized
        weights = normalized(edges, values, False)
        if graph.undirected:
            return weights.apply(edges, values)
        phase = (2 * math.pi * self.q * edges.cached("net", lambda: _net_flow(graph, edges))).to(values.dtype)
        real, imaginary = values.chunk(2, 2)
        times_i = torch.cat([-imaginary, real], 2)
        in_phase = replace(weights, edge=edges.data["weight"] * phase.cos()).apply(edges, values)
        return in_phase + replace(weights, edge=edges.data["weight"] * phase.sin()).apply(edges, times_i)


def signed_weights(edges: Adjacency) -> Tensor:
    """Returns each edge's weight, with the sign of its first feature if it has any. Zero counts as positive."""
    weights = edges.data["weight"] if "weight" in edges.data else edges.in_degree.new_ones(len(edges.sources))
    if "feat" not in edges.data:
        return weights
    features = edges.data["feat"]
    first = features.reshape(len(features), features.shape[1:].numel())[:, 0]
    return torch.where(first < 0, -weights.abs(), weights.abs())


def _symmetrize_with_signs(graph: Graph) -> Adjacency:
    """Returns what `Graph.symmetrized` does, with signed weights and absolute degrees."""
    sides = [graph.edges] if graph.undirected else [graph.edges, graph.reverse]
    weights = torch.cat([signed_weights(side) for side in sides])
    if not graph.undirected:
        inverse_probability = torch.cat([side.inverse_probabilities() for side in sides])
        weights = (weights * inverse_probability / 2)[united(sides)[1]]
    edges = graph.symmetrized
    degrees = edges.in_degree
    if graph.is_whole and not current_piece():  # A store has no negative weights, so a block's degrees are absolute.
        degrees = sum_by_index(weights.abs(), edges.targets, edges.num_dst)
    return replace(edges, in_degree=degrees, data=edges.data | {"weight": weights})


def _net_flow(graph: Graph, edges: Adjacency) -> Tensor:
    """Returns A[i, j] - A[j, i] for each edge of the symmetrised graph, as far as the block holds both."""
    pairs = edges.targets * edges.num_src + edges.sources
    index = torch.searchsorted(pairs.sort().values, pairs)  # Parallel edges get one number, as from `unique`.
    both = [graph.edges, graph.reverse]
    inverse_probability = torch.cat([direction.inverse_probabilities() for direction in both])[united(both)[1]]
    flow = 2 * edges.data["sign"] * edges.data["weight"].double() / inverse_probability
    return sum_by_index(flow, index, len(pairs))[index]
