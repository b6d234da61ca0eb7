"""Further scores for a softmax over in-edges, and operators that weigh edges by how alike their ends are."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, normalize, softplus

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.ops.affine import linear
from unified.ops.score import Score
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Heads, matrices
from unified.slots.propagation.attention import Attending, projected
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import Count, Rate, filling

_REJECTED_SCORE = -1e30


@filling("propagation", "tied_dot_attention")
class TiedDot(Attending):
    """The score is m_i . m_j / sqrt(width), where m is the message: one map gives queries, keys and values."""

    edgewise = False

    def __init__(self, shape: Shape, *, self_loops: bool = True, dropout: Rate = 0.0) -> None:
        super().__init__(shape, self_loops, dropout)
        self.bipartite = False
        self.scale = shape.message**-0.5

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        return Score(values, self.scale * values[: incoming.edges.num_dst])


@filling("propagation", "tanh_attention")
class Tanh(Attending):
    """The score is a_k . tanh(U h_i + V h_j)."""

    defers = True

    def __init__(self, shape: Shape, *, self_loops: bool = True, dropout: Rate = 0.0) -> None:
        super().__init__(shape, self_loops, dropout)
        self.src = Heads(shape.state, shape.channels, shape.message)
        self.dst = Heads(shape.state, shape.channels, shape.message)
        self.vectors = matrices(shape.channels, shape.message)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        ends = ops.edge_score(incoming.edges, self.src(incoming.src), self.dst(incoming.dst))
        return Score(bias=projected(ends.tanh(), self.vectors))


@filling("propagation", "edge_attention")
class EdgeAdditive(Attending):
    """The score is leaky_relu(a_k . W h_j + b_k . W h_i + c_k . V e), with the message's own maps W and V."""

    needs = frozenset({"edge_features"})
    requires = {"message": "maps_of_nodes_and_edges"}

    def __init__(self, shape: Shape, *, slope: float = 0.2, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        self.slope = slope
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)
        self.edge = matrices(shape.channels, shape.message)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        message = incoming.message
        of_sources = _score_mapped(incoming.src, message.map, self.src)
        of_destinations = _score_mapped(incoming.dst, message.map, self.dst)
        of_edges = _score_mapped(message.edge_inputs(incoming), message.edge, self.edge)
        total = ops.edge_score(incoming.edges, of_sources, of_destinations) + of_edges
        return Score(bias=leaky_relu(total, self.slope))


def _score_mapped(x: Tensor, heads: Heads, vectors: Tensor) -> Tensor:
    """Returns vectors[k] . heads(x)[:, k]. The vectors go into the matrix first, so that no row is mapped twice."""
    return linear(x, (vectors[:, None] @ heads.weight.unflatten(0, heads.split))[:, 0])


@filling("propagation", "edge_key_attention")
class EdgeKey(Attending):
    """The score is leaky_relu(a_k . leaky_relu(W [h_j, e]) + b_k . h_i)."""

    defers = True
    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape, *, slope: float = 0.01, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        self.slope = slope
        self.src = Heads(shape.state, shape.channels, shape.message)
        self.edge = Heads(shape.schema.edge_width, shape.channels, shape.message)
        self.vectors = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.state)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        keys = incoming.at_sources(self.src(incoming.src)) + self.edge(incoming.edge_features())
        of_keys = projected(leaky_relu(keys, self.slope), self.vectors)
        of_destinations = incoming.at_targets(linear(incoming.dst, self.dst))
        return Score(bias=leaky_relu(of_keys + of_destinations, self.slope))


@filling("propagation", "hard_attention")
class Hard(Propagation):
    """A softmax of g_j m_j . m_i over only the `count` sources of the highest y_j = |p . m_j| / |p|, times g_j.

    Here m is the message, and the gate g_j = sigmoid(y_j) lets p learn. A node is among its own sources.
    """

    offers = frozenset({"attention"})

    def __init__(self, shape: Shape, *, count: Count = 8, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.count = count
        self.rate = dropout
        self.direction = matrices(shape.channels, shape.message)

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        importance = projected(values, normalize(self.direction, dim=1)).abs()
        gated = importance.sigmoid()[..., None] * values
        is_chosen = _rank_in_edges(edges, incoming.at_sources(importance.detach())) < self.count
        queries = values[: edges.num_dst].expand(-1, gated.shape[1], -1)
        score = Score(gated, queries, bias=~is_chosen * _REJECTED_SCORE)
        return ops.attend(edges, score, gated, self.rate * self.training)


def _rank_in_edges(edges: Adjacency, importance: Tensor) -> Tensor:
    """Returns each edge's place among those into its destination, by falling `importance`, [edges, heads]."""
    if edges.mask is not None:
        importance = importance.masked_fill(~edges.mask[:, None], -torch.inf)
    by_importance = importance.argsort(dim=0, descending=True, stable=True)
    by_destination = by_importance.gather(0, edges.targets[by_importance].argsort(dim=0, stable=True))
    return by_destination.argsort(dim=0) - edges.offsets[edges.targets][:, None]


@filling("propagation", "signed_cosine")
class SignedCosine(Propagation):
    """P = s (b_0 I + A_hat * T * (b_1 max(S, 0) + b_2 min(S, 0))), for the cosines S of the messages at an edge's ends.

    The weights b are a softmax, and s > 0. T[i, j] = softplus(u (sqrt(d_j / d_i) - 1) + v) corrects for degrees.
    """

    divisible = True
    offers = frozenset({"attention"})
    needs = frozenset({"source_degrees"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.shares = nn.Parameter(torch.zeros(3))
        self.degree_slope = nn.Parameter(torch.tensor(0.5))
        self.degree_bias = nn.Parameter(torch.tensor(0.0))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        num_dst = edges.num_dst
        own, of_alike, of_unlike = softplus(self.scale) * self.shares.softmax(0)
        directions = normalize(values, dim=2)
        cosines = ops.edge_dot(edges, directions, directions[:num_dst])
        signed = of_alike * cosines.relu() - of_unlike * (-cosines).relu()

        scale = inverse(edges.source_degrees() + ~edges.looped, values, 0.5)
        ratios = incoming.at_targets(scale[:num_dst]) * inverse(incoming.at_sources(scale), values)
        corrections = softplus(self.degree_slope * (ratios - 1) + self.degree_bias)
        corrections = corrections * (edges.sources != edges.targets) * edges.data.get("weight", 1)
        weights = Weights(signed * corrections[:, None], scale[:num_dst], scale, unbiased=True)
        return weights.apply(edges, values) + own * values[:num_dst]
