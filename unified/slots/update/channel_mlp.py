"""A step before the mix that gives each channel a perceptron of its own."""

from itertools import chain

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.slots.filling import Shape
from unified.slots.maps import FUNCTIONS, Dropout, Function, matrices
from unified.slots.update.before_mix import BEFORE_MIX, BeforeMix, Contributions


@BEFORE_MIX.register("channel_mlp")
class ChannelMLP(BeforeMix):
    """Each channel C_k becomes W_k dropout(function(C_k + b_k)) + c_k. With a linear message, that is an MLP each."""

    def __init__(self, shape: Shape, *, function: Function = "relu") -> None:
        super().__init__(shape)
        count = sum(shape.groups)
        self.inner_bias = nn.Parameter(torch.zeros(count, shape.width))
        self.function = FUNCTIONS[function]()
        self.dropout = Dropout(shape.dropout)
        self.weight = matrices(count, shape.width, shape.width)
        self.bias = nn.Parameter(torch.zeros(count, shape.width))

    @classmethod
    def fit(cls, shape: Shape, widths: list[int]) -> tuple[tuple[int, ...], list[int]]:
        if set(widths) != {shape.width}:
            raise WidthError("`before_mix: channel_mlp` needs message and mix slots that give channels the full width")
        return shape.groups, widths

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        groups = [list(group) for group in contributions]
        hidden = self.dropout(self.function(torch.cat(list(chain(*groups)), 1) + self.inner_bias))
        mapped = torch.einsum("nkc,kcd->nkd", hidden, self.weight) + self.bias
        return [[run] for run in mapped.split([sum(run.shape[1] for run in group) for group in groups], 1)]
