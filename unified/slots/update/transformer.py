"""Updates that come with attention: gates, norms and feed-forward blocks."""

import torch
from torch import Tensor, nn

from unified.slots.filling import Shape
from unified.slots.maps import Dropout, Function, glorot, perceptron
from unified.slots.registry import Count, filling
from unified.slots.update.base import Closing, Update, added, between_layers, require_kept, require_mixed


def _interpolate(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    """`torch.lerp`, for arguments whose types may differ under autocast."""
    return torch.lerp(start, end.to(start.dtype), share.to(start.dtype))


@filling("update", "feed_forward")
class FeedForward(Update):
    """x = norm(ego + W mixed + b), and then norm(x + MLP(x))."""

    def __init__(self, shape: Shape, *, function: Function = "relu", expansion: Count = 2) -> None:
        super().__init__(shape)
        width = shape.width
        require_kept(shape, width, "feed_forward")
        self.out = glorot(shape.mixed, width, bias=True)
        self.feed = perceptron(width, expansion * width, width, function=function)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        x = self.norms[0](ego + self.dropout(self.out(mixed)))
        return self.norms[1](x + self.dropout(self.feed(x)))


@filling("update", "residual_mlp")
class ResidualMLP(Update):
    """norm(x + MLP(x)), where x = ego + mixed."""

    adds_ego = True

    def __init__(self, shape: Shape, *, function: Function = "relu", expansion: Count = 2) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "residual_mlp", optional=True)
        require_mixed(shape, shape.width, "residual_mlp")
        self.feed = perceptron(shape.width, expansion * shape.width, shape.width, function=function)
        self.norm = nn.LayerNorm(shape.width)
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        x = added(ego, mixed)
        return self.norm(x + self.dropout(self.feed(x)))


@filling("update", "gated_residual")
class GatedResidual(Update):
    """`activation`, with layer norm, of g ego + (1 - g) mixed, where g = sigmoid(w . [mixed, ego, mixed - ego])."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "gated_residual")
        require_mixed(shape, shape.width, "gated_residual")
        self.gate = glorot(3 * shape.width, 1)
        self.outer = Closing(shape.width, "relu", "layer", shape.dropout, shape.last)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return self.outer(None, _interpolate(mixed, ego, self.gate(torch.cat([mixed, ego, mixed - ego], 1)).sigmoid()))


@filling("update", "skip_gate")
class SkipGate(Update):
    """a (W gelu(mixed) + b) + (1 - a) ego, for one learned a between 0 and 1."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "skip_gate")
        self.out = glorot(shape.mixed, shape.width, bias=True)
        self.skip = nn.Parameter(torch.ones(1))
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return _interpolate(ego, self.dropout(self.out(nn.functional.gelu(mixed))), self.skip.sigmoid())


@filling("update", "product")
class Product(Update):
    """relu(W (norm(mixed) * (ego + beta)) + b), which raises the degree of the polynomial that the model is."""

    def __init__(self, shape: Shape, *, beta: float = 0.9) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "product")
        self.beta = beta
        self.norm = nn.LayerNorm(shape.mixed)
        self.out = glorot(shape.mixed, shape.width, bias=True)
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return self.dropout(self.out(self.norm(mixed) * (ego + self.beta)).relu())
