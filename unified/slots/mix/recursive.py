"""Attention over channels that come in an order, such as hops."""

from itertools import chain

import torch
from torch import Tensor

from unified.errors import WidthError
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import FUNCTIONS, Dropout, Function, glorot
from unified.slots.mix.base import Groups, Mix
from unified.slots.registry import Rate, filling


@filling("mix", "recursive_attention")
class RecursiveAttention(Mix):
    """The channels under a softmax of s_k = function(a . [R_k, C_k] + b), where R_k is that mix of those before C_k.

    R_0 is C_0. So a channel is scored by what it would add to the earlier ones.
    """

    offers = frozenset({"attention"})

    def __init__(self, shape: Shape, *, function: Function = "sigmoid", dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.score = glorot(2 * shape.width, 1, bias=True)
        self.function = FUNCTIONS[function]()
        self.dropout = Dropout(dropout)

    def fit(self, widths: list[int]) -> int:
        if super().fit(widths) != self.shape.width:
            raise WidthError("the mix slot's `recursive_attention` needs a message slot of the layer's width")
        return self.shape.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        channels = torch.cat(list(chain(*groups)), 1)
        # A score is linear in R_k, so the recursion needs only one number of each channel.
        as_earlier, as_next = (channels @ self.score.weight.view(2, -1).T).unbind(2)
        scores = self.function(as_earlier[:, :1] + as_next[:, :1] + self.score.bias)
        for k in range(1, channels.shape[1]):
            of_earlier = (scores.softmax(1) * as_earlier[:, :k]).sum(1, keepdim=True)
            scores = torch.cat([scores, self.function(of_earlier + as_next[:, k, None] + self.score.bias)], 1)
        return (self.dropout(scores.softmax(1).to(channels.dtype))[..., None] * channels).sum(1)
