"""Messages that are made of the source's memory."""

import math

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError, WidthError
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Dropout, matrices
from unified.slots.message.base import EdgeMessage, Message
from unified.slots.registry import Count, Rate, filling


@filling("message", "memory")
class Memory(Message):
    """The first row of the memory, of which each channel sends its own share."""

    requires = {"domain": "memory"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if not dict(shape.parts.shapes)["memory"][0]:
            raise LayerError("the message slot's `memory` needs a domain slot with a number of `rows`, not `all`")
        if self.channels * self.width != shape.state:
            raise WidthError("the message slot's `memory` needs the mix slot's `concat`, so that each has a share")

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return incoming.src_memory[:, 0].unflatten(1, (self.channels, self.width)).contiguous()


class _GroupedLinear(nn.Module):
    """A linear map with a block-diagonal matrix."""

    def __init__(self, in_width: int, width: int, groups: int) -> None:
        super().__init__()
        self.weight = matrices(groups, in_width // groups, width // groups)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        by_group = x.unflatten(-1, self.weight.shape[:2])
        return torch.einsum("...gc,gcd->...gd", by_group, self.weight).flatten(-2) + self.bias


@filling("message", "layer_attention")
class LayerAttention(EdgeMessage):
    """The sum of a_l V h_j^l over the source's state and those in its memory, under a_l = softmax(Q h_i . K h_j^l).

    The scores are divided by the root of the width. The softmax has one more score of 0, so that a node can refuse all
    of a neighbour's states. Q, K and V have biases, and are block-diagonal with this many `groups`.
    """

    offers = frozenset({"attention"})
    requires = {"domain": "memory"}

    def __init__(self, shape: Shape, *, groups: Count = 1, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        width = self.channels * self.width
        if shape.state % groups or width % groups:
            raise LayerError(f"the {groups} `groups` of `layer_attention` do not divide model.hidden, {shape.state}")
        self.query = _GroupedLinear(shape.state, width, groups)
        self.key = _GroupedLinear(shape.state, width, groups)
        self.value = _GroupedLinear(shape.state, width, groups)
        self.dropout = Dropout(dropout)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        states = torch.cat([incoming.src[:, None], incoming.src_memory], 1)
        num_states = states.shape[1]
        as_heads = (num_states * self.channels, self.width)  # Each state's channels are scored as further heads.
        keys = self.key(states).flatten(1).unflatten(1, as_heads)
        queries = self.query(incoming.dst).repeat(1, num_states).unflatten(1, as_heads)
        scores = ops.edge_dot(incoming.edges, keys, queries / math.sqrt(self.width))
        scores = scores.unflatten(1, (num_states, self.channels))
        shares = nn.functional.pad(scores, (0, 0, 0, 1)).softmax(1)[:, :num_states]
        values = incoming.at_sources(self.value(states)).unflatten(2, (self.channels, self.width))
        return (self.dropout(shares.to(values.dtype))[..., None] * values).sum(1)
