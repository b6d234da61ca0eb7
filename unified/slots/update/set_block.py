"""The update that follows the pooling of a set by attention."""

import torch
from torch import Tensor, nn

from unified.slots.filling import Shape
from unified.slots.maps import perceptron
from unified.slots.registry import filling
from unified.slots.update.base import Closing, Update, added, require_kept, require_mixed


@filling("update", "set_block")
class SetBlock(Update):
    """y = norm(ego + mixed + s) for a learned seed s, and then `activation`, with layer norm, of y + MLP(y)."""

    adds_ego = True

    def __init__(self, shape: Shape) -> None:
        require_kept(shape, shape.width, "set_block", optional=True)
        require_mixed(shape, shape.width, "set_block")
        super().__init__(shape)
        self.seed = nn.Parameter(0.1 * torch.randn(shape.width))
        self.norm = nn.LayerNorm(shape.width)
        self.feed = perceptron(shape.width, shape.width, shape.width)
        self.outer = Closing(shape.width, "relu", "layer", shape.dropout, shape.last)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        y = self.norm(added(ego, mixed) + self.seed)
        return self.outer(y, self.feed(y))
