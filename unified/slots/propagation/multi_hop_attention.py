"""Attention that reads more than one hop, in its scores, in its normalisation, or by being applied again."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import elu, softplus

from unified import ops
from unified.errors import WidthError
from unified.graph.adjacency import Adjacency
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import matrices
from unified.slots.propagation.attention import additive, projected
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import Length, Rate, filling

_LEAST_WEIGHT = 1e-6


@filling("propagation", "attention_diffusion")
class AttentionDiffusion(Propagation):
    """Takes `steps` steps of Z = (1 - alpha) A Z + alpha m from the messages m, towards the PageRank of attention A.

    The score is leaky_relu(a_k . tanh(m_j) + b_k . tanh(m_i)), and a node also attends to itself.
    """

    offers = frozenset({"attention"})

    def __init__(
        self,
        shape: Shape,
        *,
        steps: Annotated[int, Field(ge=1, le=64)] = 3,
        alpha: Rate = 0.15,
        slope: float = 0.2,
        dropout: Rate = 0.0,
    ) -> None:
        super().__init__(shape)
        self.hops = steps
        self.alpha = alpha
        self.slope = slope
        self.rate = dropout
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        src, dst = projected(values.tanh(), torch.stack([self.src, self.dst])).chunk(2, 1)
        diffused = values
        for graph in incoming.destinations.graphs[-self.hops :]:
            edges = graph.edges.with_loop_slots
            score = additive(src[: edges.num_src], dst[: edges.num_dst], self.slope)
            attended = ops.attend(edges, score, diffused, self.rate * self.training)
            diffused = (1 - self.alpha) * attended + self.alpha * values[: edges.num_dst]
        return diffused


@filling("propagation", "convolved_attention")
class ConvolvedAttention(Propagation):
    """A softmax of l_1 leaky_relu(a_k . c_j + b_k . c_i), where c_i = (m_i + l_2 sum of m_j) / (1 + l_2 d_i).

    Here m is the message, and a node also attends to itself. l_1 and l_2 are learned between 0 and 1: with l_1 = 0 the
    weights are equal, and with l_2 = 0 they are those of `attention`. A source's c takes a second hop.
    """

    hops = 2
    offers = frozenset({"attention"})

    def __init__(self, shape: Shape, *, slope: float = 0.2, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.slope = slope
        self.rate = dropout
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)
        self.blend = nn.Parameter(torch.zeros(2))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        outer = incoming.destinations.graphs[-2].edges
        inner = incoming.edges.with_loop_slots
        of_attention, of_neighbors = self.blend.sigmoid()
        # The scores are linear in c, so they are convolved in place of the messages. A column of ones counts d.
        scores = nn.functional.pad(projected(values, torch.stack([self.src, self.dst])), (0, 1), value=1)
        is_neighbor = (outer.sources != outer.targets).float()
        convolved = scores[: outer.num_dst] + of_neighbors * Weights(is_neighbor, unbiased=True).apply(outer, scores)
        src, dst = (of_attention * convolved[:, :-1] / convolved[:, -1:]).chunk(2, 1)
        score = additive(src, dst[: inner.num_dst], self.slope)
        return ops.attend(inner, score, values[: inner.num_src], self.rate * self.training)


def decay_at_depth(decay: float, depth: int) -> float:
    """Returns the factor that keeps a sum over the layers so far from growing with their number."""
    return math.log(decay / (depth + 1) + 1 + _LEAST_WEIGHT)


@filling("propagation", "symmetric_attention")
class SymmetricAttention(Propagation):
    """P_k = D^-1/2 S D^-1/2, for S[i, j] = softplus(a_k . elu(z_i + z_j)) on edges and self-loops, and its row sums D.

    z is the channel's share of H, times log(1 + decay / layer). A source's row sum takes a second hop.
    """

    hops = 2
    offers = frozenset({"attention"})

    def __init__(self, shape: Shape, *, decay: Length = 1.0) -> None:
        super().__init__(shape)
        if shape.state % shape.channels:
            raise WidthError("the propagation slot's `symmetric_attention` needs states that divide among the channels")
        self.factor = decay_at_depth(decay, shape.depth)
        self.vectors = matrices(shape.channels, shape.state // shape.channels)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        outer, inner = (graph.edges.with_loop_slots for graph in incoming.destinations.graphs[-2:])
        z = self.factor * incoming.src.unflatten(1, self.vectors.shape)
        outer_weights = self._weigh_edges(outer, z)
        scale = inverse(ops.aggregate(outer.by_edge, outer_weights), values, 0.5)
        weights = outer_weights if inner is outer else self._weigh_edges(inner, z)
        weights = weights * ops.at_sources(inner, scale) * ops.at_targets(inner, scale[: inner.num_dst])
        return ops.aggregate(inner, values[: inner.num_src], weights)

    def _weigh_edges(self, edges: Adjacency, z: Tensor) -> Tensor:
        """Returns S, [edges, channels]. In a sampled block, each edge is divided by its chance of being drawn."""
        ends = ops.edge_score(edges, z[: edges.num_src], z[: edges.num_dst])
        weights = softplus(projected(elu(ends), self.vectors)) + _LEAST_WEIGHT
        is_sampled = "inverse_probability" in edges.data
        return weights * edges.data["inverse_probability"][:, None] if is_sampled else weights
