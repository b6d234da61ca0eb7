"""Mixes with which each row weighs the channels by what they have brought it."""

from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import FUNCTIONS, Function, matrices
from unified.slots.mix.base import Groups, Mix
from unified.slots.registry import filling


@filling("mix", "channel_gate")
class ChannelGate(Mix):
    """The sum of g_k C_k, where a row's gates g come from its scores s_k = function(a_k . C_k + b_k).

    The `gate` is the `sigmoid` of each score, the `softmax` of all, or `coupled`: n softmax(sigmoid(s) W / n) for n
    channels. With `tied` the channels share a and b. With `with_first`, a score also has the term a' . C_0.
    """

    offers = frozenset({"attention"})

    def __init__(
        self,
        shape: Shape,
        *,
        gate: Literal["sigmoid", "softmax", "coupled"] = "sigmoid",
        function: Function = "none",
        tied: bool = True,
        with_first: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(shape)
        count = sum(shape.groups)
        num_scorers = 1 if tied else count
        self.gate = gate
        self.function = FUNCTIONS[function]()
        self.vectors = matrices(num_scorers, shape.width)
        self.first_vectors = matrices(num_scorers, shape.width) if with_first else None
        self.bias = nn.Parameter(torch.zeros(num_scorers)) if bias else None
        self.coupling = matrices(count, count) if gate == "coupled" else None
        self.built_for = shape.groups

    def fit(self, widths: list[int]) -> int:
        if super().fit(widths) != self.shape.width or sum(self.shape.groups) != sum(self.built_for):
            raise WidthError("the mix slot's `channel_gate` needs a message slot of the layer's width")
        return self.shape.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        channels = torch.cat(list(chain(*groups)), 1)
        scores = (channels * self.vectors).sum(2)
        if self.first_vectors is not None:
            scores = scores + channels[:, 0] @ self.first_vectors.T
        if self.bias is not None:
            scores = scores + self.bias
        gates = self._open_gates(self.function(scores))
        return (gates.to(channels.dtype)[..., None] * channels).sum(1)

    def _open_gates(self, scores: Tensor) -> Tensor:
        if self.coupling is not None:
            count = len(self.coupling)
            return count * (scores.sigmoid() @ self.coupling / count).softmax(1)
        return scores.sigmoid() if self.gate == "sigmoid" else scores.softmax(1)
