"""What only the pairs of a node and itself keep."""

import torch
from torch import Tensor, nn

from unified.slots.ego.base import Ego
from unified.slots.filling import Destinations, Shape
from unified.slots.registry import filling


@filling("ego", "diagonal_bias")
class DiagonalBias(Ego):
    """A learned vector for the pairs (i, i), and zeros for the others."""

    requires = {"domain": "ordered_pairs"}

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.width
        self.bias = nn.Parameter(torch.zeros(shape.width))

    def forward(self, destinations: Destinations) -> Tensor:
        i, j = destinations.graph.lifted["ends"]
        return (i == j)[:, None] * self.bias
