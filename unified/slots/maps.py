"""The small learned maps that fillings are made of."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from unified.ops.affine import dropout, linear

Function = Literal[
    "relu", "elu", "gelu", "tanh", "sigmoid", "silu", "leaky_relu", "softplus", "shifted_softplus", "none"
]


class _ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.softplus(x) - math.log(2)


FUNCTIONS: dict[Function, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.1),
    "softplus": nn.Softplus,
    "shifted_softplus": _ShiftedSoftplus,
    "none": nn.Identity,
}


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def glorot(in_width: int, out_width: int, bias: bool = False) -> nn.Linear:
    """Returns a linear map with Glorot's initial weights and a bias of zero, which runs on our matrix product."""
    layer = _Linear(in_width, out_width, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def matrices(*shape: int) -> nn.Parameter:
    """Returns a stack of matrices, each initialised as by Glorot."""
    bound = math.sqrt(6 / (shape[-2] + shape[-1]))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def perceptron(*widths: int, function: Function = "relu", closed: bool = False) -> nn.Sequential:
    """Returns linear maps with `function` between them and, if `closed`, after the last."""
    steps = [step for pair in pairwise(widths) for step in (glorot(*pair, bias=True), FUNCTIONS[function]())]
    return nn.Sequential(*(steps if closed else steps[:-1]))


class Heads(nn.Module):
    """A linear map for each head, from [rows, in_width] to [rows, heads, width]."""

    def __init__(self, in_width: int, heads: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.split = (heads, width)
        layer = glorot(in_width, heads * width, bias)
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias).unflatten(-1, self.split)
