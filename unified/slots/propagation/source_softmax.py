"""Weighted means over in-edges whose weights depend on the sources alone, as in pooling a set."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified.ops.score import Score
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import glorot, matrices
from unified.slots.propagation.attention import Attending, projected
from unified.slots.registry import Rate, filling


@filling("propagation", "source_attention")
class SourceAttention(Attending):
    """The score is leaky_relu(a_k . h_j + c_k) or, with `keys: messages`, a_k . leaky_relu(m_j): a learned query."""

    edgewise = False

    def __init__(
        self, shape: Shape, *, keys: Literal["states", "messages"] = "states", slope: float = 0.2, dropout: Rate = 0.0
    ) -> None:
        super().__init__(shape, dropout=dropout)
        self.slope = slope
        self.map = glorot(shape.state, shape.channels, bias=True) if keys == "states" else None
        if self.map is None:
            self.vectors = matrices(shape.channels, shape.message)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        if self.map is None:
            scores = projected(nn.functional.leaky_relu(values, self.slope), self.vectors)
        else:
            scores = nn.functional.leaky_relu(self.map(incoming.src), self.slope)
        return Score(bias=incoming.at_sources(scores))


@filling("propagation", "degree_weighted_mean")
class DegreeWeightedMean(Attending):
    """P[i, j] is d_j^power over the sum of those of i's sources, where d is the out-degree in the relation."""

    linear = defers = True
    needs = frozenset({"out_degrees"})

    def __init__(self, shape: Shape, *, power: float = -0.5) -> None:
        super().__init__(shape)
        self.power = power
        self.count = shape.channels

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        degrees = incoming.edges.out_degrees()
        degrees = degrees.to(torch.promote_types(degrees.dtype, values.dtype))
        scores = self.power * torch.where(degrees > 0, degrees, 1).log()
        return Score(bias=incoming.at_sources(scores[:, None].repeat(1, self.count)))
