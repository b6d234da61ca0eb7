"""phi: how the ego term and the mixed message become the next state."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.ops.activation import relu_dropout
from unified.slots.registry import filling, glorot

Function = Literal["relu", "elu", "gelu", "tanh", "none"]
Norm = Literal["none", "layer"]
_FUNCTIONS = {"relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "tanh": nn.Tanh, "none": nn.Identity}


@filling("update", "activation")
class Activation(nn.Module):
    """dropout(function(norm(ego + mixed + b))). A model's `last` layer has neither function nor dropout."""

    def __init__(
        self,
        mixed: int,
        width: int,
        dropout: float,
        last: bool,
        *,
        function: Function = "relu",
        norm: Norm = "none",
    ) -> None:
        super().__init__()
        if mixed != width:
            raise WidthError(
                f"the message and mix slots give width {mixed}, which the update `activation` cannot change to "
                f"{width}; use the message `linear` or the update `mlp`"
            )
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width) if norm == "layer" else nn.Identity()
        self.function = _FUNCTIONS["none" if last else function]()
        self.rate = 0.0 if last else dropout
        self.fused = isinstance(self.function, nn.ReLU) and norm == "none"

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        rate = self.rate if self.training else 0.0
        if self.fused:
            return relu_dropout(mixed, ego, self.bias, rate)
        total = mixed + self.bias if ego is None else ego + mixed + self.bias
        return nn.functional.dropout(self.function(self.norm(total)), rate)


@filling("update", "mlp")
class MLP(nn.Module):
    """Two linear maps of ego + mixed, each followed by `activation`. The norm is that of the first."""

    def __init__(
        self,
        mixed: int,
        width: int,
        dropout: float,
        last: bool,
        *,
        function: Function = "relu",
        norm: Norm = "none",
    ) -> None:
        super().__init__()
        self.first, self.second = glorot(mixed, width), glorot(width, width)
        self.inner = Activation(width, width, 0.0, False, function=function, norm=norm)
        self.outer = Activation(width, width, dropout, last, function=function)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        hidden = self.inner(None, self.first(mixed if ego is None else ego + mixed))
        return self.outer(None, self.second(hidden))
