"""The small learned maps that fillings are made of."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

Function = Literal["relu", "elu", "gelu", "tanh", "silu", "leaky_relu", "softplus", "shifted_softplus", "none"]

_LARGE_PRODUCT = 1 << 25  # multiply-adds


class _ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.softplus(x) - math.log(2)


FUNCTIONS: dict[Function, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.1),
    "softplus": nn.Softplus,
    "shifted_softplus": _ShiftedSoftplus,
    "none": nn.Identity,
}


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Large products of inference go to oneDNN, since torch's default, MKL, leaves AVX-512 unused on AMD's CPUs."""
    plain = x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 and not torch.is_grad_enabled()
    plain = plain and not torch.is_autocast_enabled("cpu")
    if plain and len(x) * weight.numel() >= _LARGE_PRODUCT and torch.backends.mkldnn.is_available():
        return nn.functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return nn.functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias)


def glorot(in_width: int, out_width: int, bias: bool = False) -> nn.Linear:
    linear = _Linear(in_width, out_width, bias)
    nn.init.xavier_uniform_(linear.weight)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


def matrices(*shape: int) -> nn.Parameter:
    """A stack of matrices, each initialised as by Glorot."""
    bound = math.sqrt(6 / (shape[-2] + shape[-1]))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def perceptron(*widths: int, function: Function = "relu", closed: bool = False) -> nn.Sequential:
    """Linear maps with `function` between them and, if `closed`, after the last."""
    steps = [step for pair in pairwise(widths) for step in (glorot(*pair, bias=True), FUNCTIONS[function]())]
    return nn.Sequential(*(steps if closed else steps[:-1]))


class Heads(nn.Module):
    """[rows, in_width] to [rows, heads, width]."""

    def __init__(self, in_width: int, heads: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.split, linear = (heads, width), glorot(in_width, heads * width, bias)
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias).unflatten(-1, self.split)
