"""Operators for directed graphs: walks both ways, and the proximity of nodes that share sources or targets."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph
from unified.graph.adjacency import Adjacency
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Local, Propagation, Weights, inverse
from unified.slots.propagation.fixed import Direction, normalized
from unified.slots.propagation.polynomial import Polynomial
from unified.slots.registry import filling

_MAX_WALKS = 50_000_000
_PAGERANK_TOLERANCE = 1e-10


def _average(edges: Adjacency, values: Tensor) -> Tensor:
    scale = inverse(edges.in_degree[: edges.num_dst], values)
    return Weights(edges.data.get("weight"), scale, unbiased=True).apply(edges, values)


@filling("propagation", "directed_walk")
class DirectedWalk(Polynomial):
    """P_k = (D^-1 A)^k or, with `direction: out`, the same of the transpose."""

    def __init__(self, shape: Shape, *, direction: Direction = "in") -> None:
        super().__init__(shape)
        self.needs = frozenset({"out_edges"} if direction == "out" else ())

    def apply_operator(self, graph: Graph, values: Tensor) -> Tensor:
        return _average(graph.reverse if "out_edges" in self.needs else graph.edges, values)


@filling("propagation", "proximity")
class Proximity(Propagation):
    """(A + A^T) / 2, then A D_out^-1 A^T + I and A^T D_in^-1 A + I, each normalised as by `symmetric`.

    The last two join the nodes that share a source, and those that share a target. Each has a learned factor, and is
    applied as two sparse products.
    """

    hops = 2
    fixed = linear = separate = True
    needs = frozenset({"source_degrees", "out_edges"})
    offers = frozenset({"proximities"})
    requires = {"channels": "proximities"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.factors = nn.Parameter(torch.ones(2))

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        outer, inner = incoming.destinations.graphs[-2:]
        first, by_source, by_target = [values] * 3 if values.shape[1] == 1 else values.split(1, 1)
        edges = inner.symmetrized
        yield normalized(edges, values, self_loops=True).apply(edges, first[: edges.num_src])
        yield self.factors[0] * _walk_back_and_forth(by_source, outer.reverse, inner.edges, outer.edges)
        yield self.factors[1] * _walk_back_and_forth(by_target, outer.edges, inner.reverse, outer.reverse)


def _walk_back_and_forth(values: Tensor, back: Adjacency, forth: Adjacency, outer_forth: Adjacency) -> Tensor:
    """A mean keeps the sums of rows, so the product has the degrees of `forth`, which `outer_forth` has for all."""
    scale = inverse(outer_forth.source_degrees() + 1, values, 0.5)[:, None, None]
    scaled = scale * values
    walked = Weights(forth.data.get("weight"), unbiased=True).apply(forth, _average(back, scaled))
    return (scale[: forth.num_dst] * (walked + scaled[: forth.num_dst])).to(values.dtype)


@filling("propagation", "pagerank_proximity")
class PageRankProximity(Local):
    """The symmetric normalisation of a proximity under the random walk T along out-edges, with self-loops.

    That of `order` 1 is the symmetric part of R^1/2 T R^-1/2, where R is the PageRank at the teleport `alpha`. That of
    order 2 is (T^T T + T T^T) / 2 on the pairs where neither is zero, and lists at most 50M walks.
    """

    fixed = linear = True
    on_blocks = edgewise = bipartite = False
    needs = frozenset({"out_edges"})

    def __init__(
        self, shape: Shape, *, order: Literal[1, 2] = 1, alpha: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    ) -> None:
        super().__init__(shape)
        self.hops = order
        self.alpha = alpha

    def support(self, incoming: IncomingEdges) -> Adjacency:
        edges = incoming.edges
        return edges.cached(("pagerank_proximity", self.hops, self.alpha), lambda: self._build_proximity(edges))

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        return normalized(incoming.edges, values, self_loops=False)

    def _build_proximity(self, edges: Adjacency) -> Adjacency:
        from scipy.sparse import csr_array

        count = edges.num_dst
        if not count:
            return edges
        looped = edges.with_loops
        ends = looped.sources.cpu().numpy(), looped.targets.cpu().numpy()
        weights = looped.weights().detach().double().cpu().numpy()
        out_degrees = np.bincount(ends[0], weights, count)
        walk = csr_array((weights / np.where(out_degrees > 0, out_degrees, 1)[ends[0]], ends), shape=(count, count))
        proximity = (_weigh_by_pagerank(walk, self.alpha) if self.hops == 1 else _intersect_two_steps(walk)).tocoo()
        src, dst, weight = (torch.from_numpy(array) for array in (proximity.col, proximity.row, proximity.data))
        return Adjacency.of(src, dst, count, count, weight=weight).to(edges.offsets.device)


def _weigh_by_pagerank(walk: Any, alpha: float) -> Any:
    """Only ratios of the ranks matter, so they are not scaled to a sum, and a graph does not depend on its batch."""
    backwards = walk.T.tocsr()
    ranks = arriving = np.ones(walk.shape[0])
    while arriving.max() > _PAGERANK_TOLERANCE:
        arriving = (1 - alpha) * (backwards @ arriving)
        ranks = ranks + arriving
    balanced = walk.multiply(ranks[:, None] ** 0.5).multiply(ranks**-0.5)
    return (balanced + balanced.T) / 2


def _intersect_two_steps(walk: Any) -> Any:
    degrees = np.concatenate([np.diff(walk.indptr), np.bincount(walk.indices)]).astype(np.int64)
    if (num_walks := int((degrees**2).sum())) > _MAX_WALKS:
        raise LayerError(f"`pagerank_proximity` of order 2 would list {num_walks:,} walks; the limit is {_MAX_WALKS:,}")
    by_source = walk.T @ walk
    by_target = walk @ walk.T
    return (by_source.multiply(by_target > 0) + by_target.multiply(by_source > 0)) / 2
