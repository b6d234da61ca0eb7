"""Updates that add each layer's result to a running sum, with a weight that keeps deep models from smoothing it out."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from unified.errors import WidthError
from unified.slots.filling import Shape
from unified.slots.maps import FUNCTIONS, Dropout, Function, matrices
from unified.slots.propagation.multi_hop_attention import decay_at_depth
from unified.slots.registry import Length, filling
from unified.slots.update.base import Update, require_kept, require_mixed


@filling("update", "decayed_residual")
class DecayedResidual(Update):
    """ego + c dropout(function(mixed)), with c = 1 in the first layer, and then log(1 + decay / (layer + 1)^power)."""

    def __init__(self, shape: Shape, *, function: Function = "elu", decay: Length = 1.0, power: Length = 3.0) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "decayed_residual")
        require_mixed(shape, shape.width, "decayed_residual")
        self.factor = math.log(1 + decay / (shape.depth + 2) ** power) if shape.depth else 1.0
        self.function = FUNCTIONS[function]()
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return ego + self.factor * self.dropout(self.function(mixed))


@filling("update", "hop_attention")
class HopAttention(Update):
    """H' = H + g mixed, where each head has its own g = w . elu([mixed, z]) + b. The memory becomes mixed.

    z is H times log(1 + decay / layer). The layer that `starts` the sum has H' = g mixed, and no z. A model's last
    layer ends in elu and dropout.
    """

    writes_memory = True
    requires = {"ego": "memory"}

    def __init__(self, shape: Shape, *, decay: Length = 1.0, starts: bool = False) -> None:
        super().__init__(shape)
        require_mixed(shape, shape.width, "hop_attention")
        if shape.kept != 2 * shape.width or shape.width % shape.heads:
            raise WidthError(
                "the update slot's `hop_attention` needs a memory of `rows: 1`, and an equal share for each head"
            )
        self.parts = shape.parts
        self.by_head = (shape.heads, shape.width // shape.heads)
        self.factor = decay_at_depth(decay, shape.depth)
        self.of_hop = matrices(*self.by_head)
        self.of_sum = None if starts else matrices(*self.by_head)
        self.bias = nn.Parameter(torch.ones(shape.heads))
        self.ending = nn.Sequential(nn.ELU(), Dropout(shape.dropout)) if shape.last else nn.Identity()

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        hop = mixed.unflatten(1, self.by_head)
        gates = (elu(hop) * self.of_hop).sum(2) + self.bias
        if self.of_sum is None:
            total = gates[..., None] * hop
        else:
            earlier = self.parts.split(ego)["scalars"].unflatten(1, self.by_head)
            gates = gates + (elu(self.factor * earlier) * self.of_sum).sum(2)
            total = earlier + gates[..., None] * hop
        return self.parts.join(scalars=self.ending(total.flatten(1)), memory=mixed)
