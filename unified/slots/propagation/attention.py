"""Local operators that depend on the states. Those that normalise by a softmax read no edge weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.ops.affine import by_head, dropout, linear
from unified.ops.rows import Rows, dense
from unified.ops.score import Score
from unified.slots.edge_inputs import EdgeInputs
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Heads, glorot, matrices
from unified.slots.propagation.base import Local, Weights, inverse
from unified.slots.registry import Count, Rate, filling


@dataclass
class Softmax(Weights):
    """Weights that are computed as they are applied."""

    score: Score = Score()  # noqa: RUF009  (immutable)
    rate: float = 0.0
    """Of the dropout on the weights."""
    message_rate: float = 0.0
    """Of the dropout on the messages, which comes after they have been scored."""

    def apply(self, edges: Adjacency, values: Tensor | Rows, per_edge: bool = False) -> Tensor:
        messages = dropout(dense(values), self.message_rate)
        if per_edge:
            return ops.attend(edges.by_edge, Score(bias=ops.scores(edges, self.score)), messages, self.rate)
        return ops.attend(edges, self.score, messages, self.rate)


class Attending(Local):
    """P_k[i, j] is the softmax, over the edges into i, of a score. A subclass gives `score`.

    Args:
        shape: The layer's sizes.
        self_loops: A node also attends to itself, through a loop that is added where it has none.
        dropout: The rate of dropout on the attention weights.
    """

    message_rate = 0.0
    """The rate of dropout on the messages, once they have been scored. With one, it must not declare `defers`."""

    def __init__(self, shape: Shape, self_loops: bool = False, dropout: float = 0.0) -> None:
        super().__init__(shape)
        self.self_loops = self_loops
        self.bipartite = not self_loops
        self.dropout = nn.Dropout(dropout)

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots if self.self_loops else incoming.edges

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        """Returns the score of each edge and head. `values` has the messages, as in `Propagation.propagate`."""
        raise NotImplementedError

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        score = self.score(incoming, values)
        return Softmax(score=score, rate=self.dropout.p * self.training, message_rate=self.message_rate * self.training)


def additive(src: Tensor, dst: Tensor, slope: float) -> Score:
    """Returns the score leaky_relu(src[j, k] + dst[i, k])."""
    return Score(src[..., None], dst[..., None], src.new_ones(src.shape[1], 1), slope=slope)


def projected(values: Tensor, vectors: Tensor) -> Tensor:
    """Multiplies each channel of [rows, channels or 1, width] by its vector in each set of them, in one product."""
    sets = vectors.reshape(-1, *vectors.shape[-2:])
    return linear(values.flatten(1), torch.cat([s if values.shape[1] == 1 else torch.block_diag(*s) for s in sets]))


@filling("propagation", "attention")
class Additive(Attending):
    """The score is leaky_relu(a_k . m_j + b_k . m_i), where m is the message.

    Training puts `dropout` on the weights, and `message_dropout` on the messages once they have been scored.
    """

    edgewise = False
    defers = True

    def __init__(
        self,
        shape: Shape,
        *,
        self_loops: bool = True,
        slope: float = 0.2,
        dropout: Rate = 0.0,
        message_dropout: Rate = 0.0,
    ) -> None:
        super().__init__(shape, self_loops, dropout)
        self.message_rate = message_dropout
        self.defers = not message_dropout
        self.slope = slope
        self.bipartite = False
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        vectors = torch.stack([self.src, self.dst])
        if incoming.deferred is not None:
            vectors = (vectors[:, :, None] @ incoming.deferred.unflatten(0, self.src.shape))[:, :, 0]
        # One product for all the sources costs less than the gradient of a slice of them.
        src, dst = projected(values, vectors).chunk(2, 1)
        return additive(src, dst[: incoming.edges.num_dst], self.slope)


@filling("propagation", "dynamic_attention")
class Dynamic(Attending):
    """The score is a_k . leaky_relu(m_j + W h_i) or, with `edges`, a_k . leaky_relu(W [h_j, h_i, e] + b)."""

    def __init__(
        self, shape: Shape, *, self_loops: bool = True, edges: bool = False, slope: float = 0.2, dropout: Rate = 0.0
    ) -> None:
        super().__init__(shape, self_loops, dropout)
        size = shape.channels, shape.message
        self.slope = slope
        self.edgewise = edges
        self.needs = frozenset({"edge_features"} if edges else ())
        self.dst = Heads(shape.state, *size)
        self.vectors = matrices(*size)
        if edges and shape.schema.edge_width:
            self.src = Heads(shape.state, *size)
            self.edge = Heads(shape.schema.edge_width, *size, bias=True)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        dst = self.dst(incoming.dst)
        if not self.edgewise:
            return Score(values.expand(-1, dst.shape[1], -1), dst, self.vectors, slope=self.slope)
        total = ops.edge_score(incoming.edges, self.src(incoming.src), dst) + self.edge(incoming.edge_features())
        return Score(bias=projected(nn.functional.leaky_relu(total, self.slope), self.vectors))


@filling("propagation", "edge_state_attention")
class EdgeStateAttention(Attending):
    """The score is a_k . e'_k, for the edge's new state e' = leaky_relu(W [h_j, h_i, e] + b). Later layers read e'."""

    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape, *, slope: float = 0.01, dropout: Rate = 0.0) -> None:
        super().__init__(shape, dropout=dropout)
        self.slope = slope
        self.edge_state_width = shape.channels * shape.message
        self.src = Heads(shape.state, shape.channels, shape.message)
        self.dst = Heads(shape.state, shape.channels, shape.message)
        self.edge = Heads(shape.schema.edge_width, shape.channels, shape.message, bias=True)
        self.vectors = matrices(shape.channels, shape.message)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        ends = ops.edge_score(incoming.edges, self.src(incoming.src), self.dst(incoming.dst))
        states = nn.functional.leaky_relu(ends + self.edge(incoming.edge_features()), self.slope)
        incoming.update_edge_states(states.flatten(1))
        return Score(bias=projected(states, self.vectors))


@filling("propagation", "cosine_attention")
class Cosine(Attending):
    """The score is beta_k cos(h_i, h_j)."""

    defers = True

    def __init__(self, shape: Shape, *, self_loops: bool = True, dropout: Rate = 0.0) -> None:
        super().__init__(shape, self_loops, dropout)
        self.beta = nn.Parameter(torch.ones(shape.channels))

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        src, dst = (nn.functional.normalize(h, dim=1)[:, None] for h in (incoming.src, incoming.dst))
        return Score(bias=self.beta * ops.edge_dot(incoming.edges, src, dst))


@filling("propagation", "dot_attention")
class Dot(Attending):
    """The score is q_i . k_j / sqrt(width). Edge features, where the graph has them, are added to the keys.

    Where edges have ages, those features also have cos(w age + b) at this many learned `time_frequencies` w.
    """

    defers = True

    def __init__(
        self,
        shape: Shape,
        *,
        self_loops: bool = False,
        edges: bool = True,
        dropout: Rate = 0.0,
        time_frequencies: Count | None = None,
    ) -> None:
        super().__init__(shape, self_loops, dropout)
        size = (shape.channels, shape.message)
        self.scale = shape.message**-0.5
        self.query = Heads(shape.state, *size, bias=True)
        self.key = Heads(shape.state, *size)
        self.needs = if_any_edge_features(shape, edges)
        self.edge = None
        if self.needs:
            self.edge_inputs = EdgeInputs(shape, time_frequencies or 0)
            self.edge = Heads(self.edge_inputs.width, *size)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        query = self.query(incoming.dst) * self.scale
        bias = None
        if self.edge is not None:  # The map goes on the queries, so that the edges' rows stay as narrow as they are.
            asked = by_head(query, self.edge.weight.unflatten(0, self.edge.split).mT)
            bias = ops.edge_dot(incoming.edges.by_edge, self.edge_inputs(incoming)[:, None], asked)
        return Score(self.key(incoming.src), query, bias=bias)


@filling("propagation", "gated_attention")
class Gated(Dot):
    """Softmax of q_i . k_j, times a gate for each head: sigmoid(W [h_i, max of W' h_j, mean of h_j] + b)."""

    def __init__(self, shape: Shape, *, gate_width: Count = 64, dropout: Rate = 0.0) -> None:
        super().__init__(shape, edges=False, dropout=dropout)
        self.scale = 1.0
        self.pool = glorot(shape.state, gate_width, bias=True)
        self.gate = glorot(2 * shape.state + gate_width, shape.channels, bias=True)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        mean = ops.aggregate(edges, incoming.src, None, inverse(edges.sampled_in_degree, values))
        gates = self.gate(torch.cat([incoming.dst, ops.maximum(edges, self.pool(incoming.src)), mean], 1)).sigmoid()
        return gates[..., None] * super().propagate(incoming, values)


@filling("propagation", "signed_attention")
class Signed(Local):
    """P_k[i, j] = tanh(a_k . h_j + b_k . h_i) A[i, j] / sqrt(d_i d_j)."""

    bipartite = False
    defers = True
    needs = frozenset({"source_degrees"})

    def __init__(self, shape: Shape, *, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.src = glorot(shape.state, shape.channels)
        self.dst = glorot(shape.state, shape.channels)
        self.dropout = nn.Dropout(dropout)

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        scale = inverse(incoming.edges.source_degrees(), values, 0.5)
        signs = self.dropout(ops.edge_score(edges, self.src(incoming.src), self.dst(incoming.dst)).tanh())
        signs = signs * edges.data["weight"][:, None] if "weight" in edges.data else signs
        return Weights(signs, scale[: edges.num_dst], scale, unbiased=True)


@filling("propagation", "assignment")
class Assignment(Local):
    """P_k[i, j] is the softmax over k of u_k . (h_j - h_i) + c_k, over the number of i's neighbours and itself."""

    bipartite = False
    defers = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = glorot(shape.state, shape.channels, bias=True)

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        whole = incoming.graph.edges
        shares = ops.edge_score(edges, self.map(incoming.src), self.map.bias - self.map(incoming.dst)).softmax(1)
        shares = shares * edges.data["inverse_probability"][:, None] if "inverse_probability" in edges.data else shares
        return Weights(shares, inverse(whole.counts + ~whole.looped[: whole.num_dst], values))
