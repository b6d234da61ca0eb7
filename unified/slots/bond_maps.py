"""The small learned maps that fillings for the line graph are made of."""

import math

from torch import Tensor, nn

from unified.slots.maps import glorot, perceptron


class GatedMLP(nn.Module):
    """silu(MLP(x)) * sigmoid(MLP(x)), with two MLPs that have these widths."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.core = perceptron(*widths, function="silu", closed=True)
        self.gate = perceptron(*widths, function="silu")

    def forward(self, x: Tensor) -> Tensor:
        return self.core(x) * self.gate(x).sigmoid()


class ScaledDense(nn.Module):
    """silu(W x) / 0.6, which roughly keeps the variance of x."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.map = glorot(in_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.map(x)) / 0.6


def add_keeping_variance(*terms: Tensor) -> Tensor:
    return sum(terms[1:], terms[0]) / math.sqrt(len(terms))


class ScaledResidual(nn.Sequential):
    """(x + two `ScaledDense` layers of x) / sqrt(2)."""

    def __init__(self, width: int) -> None:
        super().__init__(ScaledDense(width, width), ScaledDense(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return add_keeping_variance(x, super().forward(x))


def low_rank(in_width: int, rank: int, width: int) -> nn.Sequential:
    """Returns a linear map that passes through `rank` numbers."""
    return nn.Sequential(glorot(in_width, rank), glorot(rank, width))
