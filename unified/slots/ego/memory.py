"""Ego terms that read a node's memory."""

import torch
from torch import Tensor

from unified.slots.ego.base import Ego
from unified.slots.filling import Destinations, Shape
from unified.slots.registry import filling


@filling("ego", "with_memory")
class WithMemory(Ego):
    """H and the memory, side by side, for an update that writes the memory."""

    linear = True
    offers = frozenset({"memory"})
    requires = {"domain": "memory"}

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.parts.width

    def forward(self, destinations: Destinations) -> Tensor:
        return torch.cat([destinations.h, destinations.memory.flatten(1)], 1)
