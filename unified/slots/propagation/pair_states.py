"""Transformer attention that reads a state for each edge, and updates it. Under `joined_nodes`, every pair has one.

The first layer of a stage makes those states from the edges' features. A model's last layer leaves them as they are,
since nothing would read the new ones.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from unified import ops
from unified.ops.affine import by_head
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Dropout, Heads, glorot, matrices
from unified.slots.norms import BatchNorm, standardize_rows
from unified.slots.propagation.base import Propagation
from unified.slots.registry import Count, filling
from unified.slots.update.transformer import FeedForward, TransformerNorm

_SCORE_LIMIT = 5


class WithEdgeStates(Propagation):
    """Attention whose edges have states of the given `width`. With 0 they have none."""

    on_blocks = False
    offers = frozenset({"transformer_attention"})

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__(shape)
        self.edge_state_width = 0 if shape.last else width
        self.query = Heads(shape.state, shape.channels, shape.message, bias=True)
        self.key = Heads(shape.state, shape.channels, shape.message, bias=True)
        has_states = shape.depth > 0 and shape.schema.edge_width == width
        self.embed = nn.Identity() if has_states or not width else glorot(shape.schema.edge_width, width, bias=True)

    def read_edge_states(self, incoming: IncomingEdges) -> Tensor:
        return self.embed(incoming.edge_features())


@filling("propagation", "edge_product_attention")
class EdgeProductAttention(WithEdgeStates):
    """A softmax over in-edges of the sum of w = q_i * k_j * (W e) / sqrt(width), with e where there are edge features.

    The edge's state e is then updated from w by a `feed_forward` block of its own, with this `norm`.
    """

    def __init__(self, shape: Shape, *, norm: TransformerNorm = "batch") -> None:
        width = shape.channels * shape.message if shape.schema.edge_width else 0
        super().__init__(shape, width)
        self.needs = if_any_edge_features(shape)
        self.edge = Heads(width, shape.channels, shape.message) if width else None
        of_edges = replace(shape, width=width, kept=width, mixed=width)
        self.edge_update = FeedForward(of_edges, norm=norm) if self.edge_state_width else None

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        query = self.query(incoming.dst) / math.sqrt(values.shape[2])
        products = incoming.at_targets(query) * incoming.at_sources(self.key(incoming.src))
        if self.edge is not None:
            states = self.read_edge_states(incoming)
            products = products * self.edge(states)
            if self.edge_update is not None:
                incoming.update_edge_states(self.edge_update(states, products.flatten(1), incoming.destinations))
        return ops.aggregate(incoming.edges, values, ops.edge_softmax(incoming.edges, products.sum(2)))


@filling("propagation", "edge_gated_attention")
class EdgeGatedAttention(WithEdgeStates):
    """P_k[i, j] = g log(1 + the sum of g into i) softmax(s), where s = clip(q_i . k_j / sqrt(width)) + b.

    The bias b and the sigmoid gate g are maps of the edge's state, which has `edge_width`, and is then updated from s
    by a `feed_forward` block of its own. Every map reads a layer norm of the states.
    """

    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape, *, edge_width: Count = 16) -> None:
        super().__init__(shape, edge_width)
        self.bias = glorot(edge_width, shape.channels, bias=True)
        self.gate = glorot(edge_width, shape.channels, bias=True)
        of_edges = replace(shape, width=edge_width, kept=edge_width, mixed=shape.channels)
        self.edge_update = None if shape.last else FeedForward(of_edges, function="elu", expansion=1, norm_first=True)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        h = standardize_rows(incoming.dst)
        states = self.read_edge_states(incoming)
        normalized = standardize_rows(states)
        products = ops.edge_dot(edges, self.key(h), self.query(h)) / math.sqrt(values.shape[2])
        scores = products.clamp(-_SCORE_LIMIT, _SCORE_LIMIT) + self.bias(normalized)
        gates = self.gate(normalized).sigmoid()
        if self.edge_update is not None:
            incoming.update_edge_states(self.edge_update(states, scores, incoming.destinations))
        centrality = ops.aggregate(edges.by_edge, gates).log1p()
        return centrality[..., None] * ops.aggregate(edges, values, gates * ops.edge_softmax(edges, scores))


@filling("propagation", "relative_attention")
class RelativeAttention(WithEdgeStates):
    """A softmax over in-edges of a_k . r, where r = relu(rho((q_i + k_j) * W e) + U e) and rho is the signed root.

    Each edge adds V_k r to its message. Its state e becomes the batch norm of e + O r.
    """

    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape) -> None:
        size = (shape.channels, shape.message)
        width = shape.channels * shape.message
        super().__init__(shape, width)
        self.factor = Heads(width, *size, bias=True)
        self.shift = Heads(width, *size, bias=True)
        self.vectors = matrices(*size)
        self.edge_value = matrices(*size, shape.message)
        if self.edge_state_width:
            self.edge_out = glorot(width, width)
            self.edge_norm = BatchNorm(width)
            self.dropout = Dropout(shape.dropout)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        states = self.read_edge_states(incoming)
        products = ops.edge_score(edges, self.key(incoming.src), self.query(incoming.dst)) * self.factor(states)
        roots = products.sign() * products.abs().clamp(min=1e-12).sqrt()  # The root's slope at 0 is infinite.
        relative = (roots + self.shift(states)).relu()
        if self.edge_state_width:
            updated = states + self.dropout(self.edge_out(relative.flatten(1)))
            incoming.update_edge_states(self.edge_norm(updated, incoming.graph, incoming.destinations.ntype))
        attention = ops.edge_softmax(edges, torch.einsum("ekd,kd->ek", relative, self.vectors))
        of_edges = by_head(ops.aggregate(edges.by_edge, relative, attention), self.edge_value)
        return ops.aggregate(edges, values, attention) + of_edges
