"""Messages for states whose columns fall into parts: friends and foes, reversible groups, or a stalk's dimensions."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.ops.affine import linear
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Dropout, glorot, matrices
from unified.slots.message.base import Message
from unified.slots.registry import Count, filling


def halve_widths(shape: Shape) -> tuple[int, int]:
    """Returns the width of half of the next state, and that of what it reads: half of H, or all in a first layer."""
    if shape.width % 2 or (shape.depth and shape.state % 2):
        raise LayerError("a state of friends and foes has two halves, so model.hidden must be even")
    return shape.width // 2, shape.state // 2 if shape.depth else shape.state


@filling("message", "balance")
class Balance(Message):
    """[W f, V e] for a state [f, e] of friends and foes. Along a `negative` edge they cross: [W e, V f].

    A first layer sends [W h, 0], or along a negative edge [0, W h].
    """

    linear = has_matrix = True

    def __init__(self, shape: Shape, *, negative: bool = False) -> None:
        super().__init__(shape, tied=True, full=True)
        self.negative = negative
        self.weight = matrices(2 if shape.depth else 1, *halve_widths(shape))

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        if len(self.weight) == 1:
            half = self.width // 2
            return nn.functional.pad(self.weight[0], (0, 0, half, 0) if self.negative else (0, 0, 0, half))
        blocks = torch.block_diag(*self.weight)
        return blocks.roll(self.weight.shape[2], 1) if self.negative else blocks

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return linear(h, self.matrix(incoming))[:, None]


@filling("message", "last_group")
class LastGroup(Message):
    """W dropout(relu(norm(y))), where y is the last of the `groups` of H's columns: see the update `coupling`.

    In the first of every `groups` layers, y is the sum of all the groups but the first.
    """

    def __init__(self, shape: Shape, *, groups: Count = 2) -> None:
        super().__init__(shape, tied=True)
        if groups < 2 or shape.width % groups:
            raise LayerError(f"`last_group` needs 2 or more groups that divide model.hidden, and has {groups}")
        if shape.state != shape.width:
            raise WidthError(f"the message slot's `last_group` needs states of width {shape.width}, not {shape.state}")
        self.width = shape.width // groups
        self.groups = groups
        self.first_read = groups - 1 if shape.depth % groups else 1
        self.norm = nn.LayerNorm(self.width)
        self.dropout = Dropout(shape.dropout)
        self.map = glorot(self.width, self.width)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        read = h.unflatten(1, (self.groups, self.width))[:, self.first_read :].sum(1)
        return self.map(self.dropout(self.norm(read).relu()))[:, None]


@filling("message", "stalk_linear")
class StalkLinear(Message):
    """W1 dropout(X) W2, where X is a state as a matrix with a row for each channel. Both start as identities."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if shape.state != self.channels * self.width:
            raise WidthError("the message slot's `stalk_linear` needs states that the mix slot divides among channels")
        self.dropout = Dropout(shape.dropout)
        self.left = nn.Parameter(torch.eye(self.channels))
        self.right = nn.Parameter(torch.eye(self.width))

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return linear(self.dropout(h), torch.kron(self.left, self.right)).unflatten(1, (self.channels, self.width))
