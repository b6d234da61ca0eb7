"""Operators that depend on the graph and its data, and not on the states."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified.graph.adjacency import Adjacency
from unified.ops.rows import Rows
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import ANY_LAYOUT, IncomingEdges, Shape
from unified.slots.geometry import cosine_cutoff, lengths
from unified.slots.propagation.base import Local, Propagation, Weights, inverse
from unified.slots.registry import Length, Rate, filling

Direction = Literal["in", "out"]


@filling("propagation", "identity")
class Identity(Propagation):
    """P = I: no edges are read."""

    hops = 0
    layouts = ANY_LAYOUT
    fixed = linear = True

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return values


@filling("propagation", "adjacency")
class Sum(Local):
    """P = A or, with `direction: out`, its transpose."""

    fixed = linear = takes_bundles = True
    layouts = ANY_LAYOUT
    offers = frozenset({"plain_aggregation"})

    def __init__(self, shape: Shape, *, direction: Direction = "in") -> None:
        super().__init__(shape)
        if direction == "out":
            self.needs = frozenset({"out_edges"})
            self.bipartite = False

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.graph.reverse if "out_edges" in self.needs else incoming.edges

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        return self._weigh_edges(incoming.edges, values)

    def weigh_bundle(self, incoming: BundledEdges) -> BundleWeights:
        return incoming.weigh_lists(*self._weigh_edges(incoming.edges, incoming.nodes.source).factors(incoming.edges))

    def _weigh_edges(self, edges: Adjacency, like: Tensor | Rows) -> Weights:
        return Weights(edges.data.get("weight"), unbiased=True)


@filling("propagation", "mean")
class Mean(Sum):
    """P = D^-1 A or, with `direction: out`, the same of the transpose."""

    takes_bundles = True

    def _weigh_edges(self, edges: Adjacency, like: Tensor | Rows) -> Weights:
        return Weights(edges.data.get("weight"), inverse(edges.in_degree[: edges.num_dst], like), unbiased=True)


def normalized(edges: Adjacency, like: Tensor, self_loops: bool) -> Weights:
    """Returns D^-1/2 A D^-1/2, as scalings of rows. Added loops are applied apart, so that no edge is copied."""
    added = ~edges.looped & self_loops
    count = edges.num_dst
    scale = inverse(edges.source_degrees() + added, like, 0.5)
    loops = added[:count] * scale[:count] ** 2 if self_loops else None
    return Weights(edges.data.get("weight"), scale[:count], scale, unbiased=True, own=loops)


@filling("propagation", "symmetric")
class Symmetric(Local):
    """P = D^-1/2 A D^-1/2, with in-degrees on both sides, after adding the self-loops that are missing.

    Training puts `dropout` on the entries of P.
    """

    fixed = linear = True
    bipartite = False
    needs = frozenset({"source_degrees"})

    def __init__(self, shape: Shape, *, self_loops: bool = True, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.self_loops = self_loops
        self.rate = dropout

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots if self.self_loops and incoming.message.per_edge else incoming.edges

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        weights = normalized(incoming.edges, values, self.self_loops and not incoming.message.per_edge)
        return weights.drop_entries(incoming.edges, self.rate * self.training)


@filling("propagation", "bipartite")
class Bipartite(Local):
    """P = D_in^-1/2 A D_out^-1/2, with the destinations' in-degrees and the sources' out-degrees in one relation.

    With `count_self`, each degree also counts a self-loop, whose own term is the ego `self_loop`.
    """

    fixed = linear = True
    needs = frozenset({"out_degrees"})

    def __init__(self, shape: Shape, *, count_self: bool | None = None) -> None:
        super().__init__(shape)
        self.num_loops = int(bool(count_self))

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        dst_scale = inverse(edges.in_degree[: edges.num_dst] + self.num_loops, values, 0.5)
        src_scale = inverse(edges.out_degrees() + self.num_loops, values, 0.5)
        return Weights(edges.data.get("weight"), dst_scale, src_scale, unbiased=True)


@filling("propagation", "gaussian")
class Gaussian(Local):
    """P_k[i, j] = exp(-|(u - mu_k) / sigma_k|^2 / 2) / d_i, where u is (d_i^-1/2, d_j^-1/2) or the edge's features."""

    linear = defers = True

    def __init__(self, shape: Shape, *, coordinates: Literal["degrees", "edge_features"] = "degrees") -> None:
        super().__init__(shape)
        self.bipartite = coordinates != "degrees"
        self.needs = frozenset({"edge_features" if self.bipartite else "source_degrees"})
        size = (shape.channels, shape.schema.edge_width if self.bipartite else 2)
        self.mu = nn.Parameter(torch.rand(size))
        self.sigma = nn.Parameter(torch.ones(size))

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        if "edge_features" in self.needs:
            u = incoming.edge_features()
        else:
            scale = inverse(incoming.edges.source_degrees(), values, 0.5)
            u = torch.stack([incoming.at_targets(scale), incoming.at_sources(scale)], 1)
        closeness = (-0.5 * (u[:, None] - self.mu) ** 2 / (self.sigma**2 + 1e-15)).sum(2).exp()
        return Weights(closeness, inverse(incoming.edges.counts, values), unbiased=True)


@filling("propagation", "cutoff")
class Cutoff(Local):
    """P[i, j] = (cos(pi d / cutoff) + 1) / 2 for an edge of length d, and 0 beyond the cutoff.

    With `self_loops`, those that are missing are added.
    """

    fixed = linear = True
    bipartite = False
    needs = frozenset({"positions"})
    layouts = ANY_LAYOUT

    def __init__(self, shape: Shape, *, cutoff: Length = 5.0, self_loops: bool = False) -> None:
        super().__init__(shape)
        self.cutoff = cutoff
        self.self_loops = self_loops

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots if self.self_loops and incoming.message.per_edge else incoming.edges

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        fade = cosine_cutoff(lengths(incoming.displacements()), self.cutoff)
        if "inverse_probability" in edges.data:  # Adding loops has moved the correction for sampling there.
            fade = fade * edges.data["inverse_probability"]
        adds_loops = self.self_loops and not incoming.message.per_edge
        return Weights(fade, unbiased=True, own=~edges.looped[: edges.num_dst] if adds_loops else None)
