"""Ego terms that read a node's memory."""

import torch
from torch import Tensor, nn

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


@filling("ego", "initial_minus_previous")
class InitialMinusPrevious(Ego):
    """a H0 minus the state before H, as in Clenshaw's recurrence. The learned a starts at `weight`.

    In the first layer of a stage there is no state before H.
    """

    linear = reads_initial = True
    requires = {"domain": "memory"}

    def __init__(self, shape: Shape, *, weight: float = 0.1) -> None:
        super().__init__()
        self.width = shape.initial
        self.weight = nn.Parameter(torch.tensor(weight))
        self.has_previous = shape.depth > 0

    def forward(self, destinations: Destinations) -> Tensor:
        initial = self.weight * destinations.h0
        return initial - destinations.memory[:, 0] if self.has_previous else initial
