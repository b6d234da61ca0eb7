"""Messages that every node of a walk sends, and that depend on its position along the meta-path."""

import math

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Heads
from unified.slots.message.base import Message
from unified.slots.registry import filling


class ByPosition(Message):
    linear = reads_position = True
    requires = {"channels": "meta_paths"}


@filling("message", "position_linear")
class PositionLinear(ByPosition):
    """H W_p, with a matrix for each position p along each meta-path, its two ends included."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        num_positions = len(shape.paths[shape.copy or 0]) + 1
        self.maps = nn.ModuleList(Heads(shape.state, self.channels, self.width) for _ in range(num_positions))

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return self.maps[incoming.position](h)


@filling("message", "rotation")
class Rotation(ByPosition):
    """The complex state [real, imaginary], turned by the learned angles of each relation that lies ahead on the path.

    It is the same in every channel.
    """

    relational = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        if shape.state % 2:
            raise WidthError(f"the message slot's `rotation` needs states of an even width, not {shape.state}")
        self.width = shape.state
        self.relations = shape.schema.relations
        self.angles = nn.Parameter(torch.empty(len(self.relations), shape.state // 2).uniform_(-math.pi, math.pi))

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        ahead = [self.angles[self.relations.index(key)] for key in incoming.path[incoming.position :]]
        if not ahead:
            return h[:, None]
        angle = torch.stack(ahead).sum(0)
        real, imaginary = h.chunk(2, 1)
        turned = [real * angle.cos() - imaginary * angle.sin(), real * angle.sin() + imaginary * angle.cos()]
        return torch.cat(turned, 1)[:, None]
