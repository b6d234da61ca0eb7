"""Operators that take two steps, from nodes to their hyperedges and back. All hyperedges weigh the same."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency, expand_runs
from unified.graph.indexing import gather_rows, sort_by_end, sum_by_index
from unified.slots.domain.lifted import require_few
from unified.slots.filling import IncomingEdges, Shape, at_least_float32
from unified.slots.maps import matrices
from unified.slots.propagation.attention import additive, projected
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.propagation.fixed import normalized
from unified.slots.registry import Rate, filling

_TIE = 1e-5
"""Two distances are equal if their squares differ by less than this share of the squared lengths of the rows."""


def _mean(edges: Adjacency, values: Tensor) -> Tensor:
    return Weights(None, inverse(edges.in_degree, values)).apply(edges, values)


class ThroughHyperedges(Propagation):
    hops = 2
    requires = {"domain": "hyperedges"}


@filling("propagation", "incidence")
class Incidence(ThroughHyperedges):
    """Each hyperedge takes the mean of its nodes, and each node the mean or, without `average`, the sum of those.

    For a node i in d_i hyperedges, `degrees` says what that mean divides by: d_i (`own`); sqrt(d_i d_j) for the part
    that comes from j (`symmetric`); or sqrt(d_i d_e), where d_e is the mean degree of a hyperedge's nodes (`mean`).
    """

    fixed = linear = True

    def __init__(
        self, shape: Shape, *, average: bool = True, degrees: Literal["own", "symmetric", "mean"] = "own"
    ) -> None:
        super().__init__(shape)
        self.average = average
        self.degrees = degrees

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        members = incoming.graph.lifted["members"]
        back = members.transposed
        if not self.average:
            return Weights().apply(back, _mean(members, values))
        if self.degrees == "own":
            return _mean(back, _mean(members, values))
        scale = inverse(back.in_degree, values, 0.5)
        if self.degrees == "symmetric":
            of_hyperedges = Weights(dst=inverse(members.in_degree, values), src=scale).apply(members, values)
            return Weights(dst=scale).apply(back, of_hyperedges)
        mean_degree = _mean(members, back.in_degree.to(scale)[:, None])[:, 0]
        return Weights(dst=scale, src=inverse(mean_degree, values, 0.5)).apply(back, _mean(members, values))


@filling("propagation", "hyperedge_attention")
class HyperedgeAttention(ThroughHyperedges):
    """A node i weighs the means m_e of its hyperedges by a softmax of leaky_relu(a_k . m_e + b_k . m_i).

    With `both_ways`, those weights are the incidence matrix H of both steps, in H B^-1 H^T, where B has the sums of its
    columns. A hyperedge that is a node's neighbourhood is then scored by that node's message, in place of the mean.
    """

    def __init__(self, shape: Shape, *, both_ways: bool = False, slope: float = 0.2, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.both_ways = both_ways
        self.slope = slope
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)
        self.dropout = nn.Dropout(dropout)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        members = incoming.graph.lifted["members"]
        centres = incoming.graph.lifted["centres"]
        back = members.transposed
        keys = projected(values, self.src)
        keys = gather_rows(keys, centres) if self.both_ways and centres is not None else _mean(members, keys)
        score = additive(keys, projected(values, self.dst), self.slope)
        if not self.both_ways:
            return ops.attend(back, score, _mean(members, values), self.dropout.p * self.training)
        attention = ops.edge_softmax(back, ops.scores(back, score))
        order = back.cached("by hyperedge", lambda: sort_by_end(back.sources, back.num_src)[1])
        totals = sum_by_index(attention, back.sources, back.num_src)
        shares = gather_rows(attention * inverse(totals, attention)[back.sources], order)
        of_hyperedges = ops.aggregate(back.transposed, values, shares)
        return ops.aggregate(back, of_hyperedges, self.dropout(attention))


@filling("propagation", "farthest_pairs")
class FarthestPairs(ThroughHyperedges):
    """D^-1/2 (A + I) D^-1/2, where A joins the two nodes of each hyperedge e whose messages lie farthest apart.

    It also joins those two to the hyperedge's other nodes, and each of these edges weighs 1 / (2 |e| - 3). Where pairs
    tie, A is the mean over them. Finding the pair takes time for every two nodes of a hyperedge.
    """

    mixes_columns = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        members = incoming.graph.lifted["members"]
        places, nodes = members.cached("pairs", lambda: _list_pairs(members))
        hyperedges = members.targets[places.targets]
        with torch.no_grad():
            rows = at_least_float32(values).flatten(1)
            squares = rows.square().sum(1)
            lengths = squares[nodes.sources] + squares[members.sources][nodes.targets]
            products = ops.edge_dot(nodes, rows[:, None], rows[members.sources, None])[:, 0]
            distances = lengths - 2 * products
            farthest = distances.new_zeros(members.num_dst).scatter_reduce(0, hyperedges, distances, "amax")
            is_chosen = (distances >= farthest[hyperedges] - _TIE * lengths).to(rows)
        chance = is_chosen / sum_by_index(is_chosen, hyperedges, members.num_dst).clamp(min=1)[hyperedges]
        ends = torch.cat([places.sources, places.targets])
        chance_as_end = sum_by_index(chance.repeat(2), ends, len(members.sources))
        chance_as_edge = chance_as_end[places.sources] + chance_as_end[places.targets] - chance
        kept = chance_as_edge.nonzero()[:, 0]
        weight = chance_as_edge[kept] / (2 * members.in_degree[hyperedges[kept]] - 3)
        u = nodes.sources[kept]
        v = members.sources[places.targets[kept]]
        count = members.num_src
        edges = Adjacency.of(torch.cat([u, v]), torch.cat([v, u]), count, count, weight=weight.repeat(2))
        return normalized(edges, values, self_loops=True).apply(edges, values)


def _list_pairs(members: Adjacency) -> tuple[Adjacency, Adjacency]:
    """Gives each membership an edge from each earlier one of its hyperedge. The second result has their nodes."""
    starts = members.offsets[members.targets]
    num_earlier = members.by_edge.sources - starts
    require_few(num_earlier.sum(), "pairs within hyperedges")
    later, earlier = expand_runs(starts, num_earlier)
    count = len(starts)
    places = Adjacency.of(earlier, later, count, count)
    return places, Adjacency.of(members.sources[earlier], later, members.num_src, count)
