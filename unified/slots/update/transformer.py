"""Updates that come with attention: gates, norms and feed-forward blocks."""

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.slots.filling import Shape
from unified.slots.maps import Dropout, Function, glorot, perceptron
from unified.slots.registry import Count, filling
from unified.slots.update.base import Closing, Update, between_layers, require_kept, require_mixed


def _between(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    """Under autocast the three may differ in type, which `lerp` does not allow."""
    return torch.lerp(start, end.to(start.dtype), share.to(start.dtype))


@filling("update", "feed_forward")
class FeedForward(Update):
    """x = norm(ego + W mixed + b), and then norm(x + MLP(x))."""

    def __init__(self, shape: Shape, *, function: Function = "relu", expansion: Count = 2) -> None:
        super().__init__(shape)
        width = shape.width
        require_kept(shape, width, "feed_forward")
        self.out, self.feed = (
            glorot(shape.mixed, width, bias=True),
            perceptron(width, expansion * width, width, function=function),
        )
        self.norms, self.dropout = nn.ModuleList(nn.LayerNorm(width) for _ in range(2)), Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        x = self.norms[0](ego + self.dropout(self.out(mixed)))
        return self.norms[1](x + self.dropout(self.feed(x)))


@filling("update", "two_branches")
class TwoBranches(Update):
    """x = norm(ego + first group + b) + norm(ego + W second group + c), and then norm(x + MLP(x))."""

    only_with = {"mix": ("concat",)}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = shape.width
        require_kept(shape, width, "two_branches")
        if shape.mixed != 2 * width:
            raise WidthError("the update slot's `two_branches` needs two groups, and the mix slot's `groups: stack`")
        self.bias, self.out = nn.Parameter(torch.zeros(width)), glorot(width, width, bias=True)
        self.feed, self.dropout = perceptron(width, 2 * width, width), Dropout(shape.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        first, second = mixed.chunk(2, 1)
        x = self.norms[0](ego + self.dropout(first + self.bias)) + self.norms[1](ego + self.dropout(self.out(second)))
        return self.norms[2](x + self.dropout(self.feed(x)))


@filling("update", "gated_residual")
class GatedResidual(Update):
    """`activation`, with layer norm, of g ego + (1 - g) mixed, where g = sigmoid(w . [mixed, ego, mixed - ego])."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "gated_residual")
        require_mixed(shape, shape.width, "gated_residual")
        self.gate, self.outer = (
            glorot(3 * shape.width, 1),
            Closing(shape.width, "relu", "layer", shape.dropout, shape.last),
        )

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return self.outer(None, _between(mixed, ego, self.gate(torch.cat([mixed, ego, mixed - ego], 1)).sigmoid()))


@filling("update", "skip_gate")
class SkipGate(Update):
    """a (W gelu(mixed) + b) + (1 - a) ego, for one learned a between 0 and 1."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "skip_gate")
        self.out, self.skip = glorot(shape.mixed, shape.width, bias=True), nn.Parameter(torch.ones(1))
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return _between(ego, self.dropout(self.out(nn.functional.gelu(mixed))), self.skip.sigmoid())


@filling("update", "product")
class Product(Update):
    """relu(W (norm(mixed) * (ego + beta)) + b), which raises the degree of the polynomial that the model is."""

    def __init__(self, shape: Shape, *, beta: float = 0.9) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "product")
        self.beta, self.norm = beta, nn.LayerNorm(shape.mixed)
        self.out, self.dropout = glorot(shape.mixed, shape.width, bias=True), between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return self.dropout(self.out(self.norm(mixed) * (ego + self.beta)).relu())
