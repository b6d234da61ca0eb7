"""The ego term of a state of friends and foes."""

import torch
from torch import Tensor

from unified.ops.affine import linear
from unified.slots.ego.base import Ego
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import matrices
from unified.slots.message.split_states import halve_widths
from unified.slots.registry import filling


@filling("ego", "balance")
class Balance(Ego):
    """[W f, V e] for a state [f, e] of friends and foes, or [W h, V h] in a first layer."""

    linear = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.width
        self.is_first = shape.depth == 0
        self.weight = matrices(2, *halve_widths(shape))

    @property
    def matrix(self) -> Tensor:
        return self.weight.flatten(0, 1) if self.is_first else torch.block_diag(*self.weight)

    def forward(self, destinations: Destinations) -> Tensor:
        return linear(destinations.h, self.matrix)
