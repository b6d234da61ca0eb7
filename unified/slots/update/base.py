"""What an update is, and the closing step that most of them share."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.ops.affine import ACTIVATIONS, Product, affine, dropout
from unified.slots.filling import Filling, Shape
from unified.slots.maps import FUNCTIONS, Dropout, Function
from unified.slots.registry import base_of

Norm = Literal["none", "layer"]


@base_of("update")
class Update(Filling):
    """Maps the ego term, which may be None, and the mixed message to [rows, self.width]."""

    adds_ego = False
    """It reads the ego term and the mixed message only as their sum."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.width

    @property
    def closing(self) -> "Closing | None":
        """Set if it is just that of the ego term and the mixed message."""
        return None


def require_mixed(shape: Shape, width: int, name: str) -> None:
    if shape.mixed != width:
        raise WidthError(
            f"the message and mix slots give width {shape.mixed}, which the update `{name}` cannot change to "
            f"{width}; use the message `linear` or the update `mlp`"
        )


def require_kept(shape: Shape, width: int, name: str, optional: bool = False) -> None:
    if shape.kept != width and not (optional and not shape.kept):
        kept = f"keeps width {shape.kept}" if shape.kept else "keeps nothing"
        raise WidthError(
            f"the ego slot {kept}, but the update slot's `{name}` needs width {width}; use the ego `linear`"
        )


def added(ego: Tensor | None, mixed: Tensor) -> Tensor:
    return mixed if ego is None else ego + mixed


class Closing(nn.Module):
    """dropout(function(norm(ego + x + b))). A model's `last` layer has neither function nor dropout."""

    def __init__(
        self, width: int, function: Function, norm: Norm = "none", dropout: float = 0.0, last: bool = False
    ) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width) if norm == "layer" else nn.Identity()
        self.function, self.rate = FUNCTIONS[name := "none" if last else function](), 0.0 if last else dropout
        self.fused: Any = name if name in ACTIVATIONS else None

    def forward(self, ego: Tensor | None, x: Tensor) -> Tensor:
        return self.of_terms([], [x] if ego is None else [x, ego])

    def of_terms(self, products: Sequence[Product], addends: Sequence[Tensor] = ()) -> Tensor:
        rate = self.rate if self.training else 0.0
        if self.fused and isinstance(self.norm, nn.Identity):
            return affine(products, addends, self.bias, self.fused, rate)
        x = self.norm(affine(products, addends, self.bias))
        return affine([], [x], None, self.fused, rate) if self.fused else dropout(self.function(x), rate)


def between_layers(shape: Shape) -> Dropout:
    return Dropout(0.0 if shape.last else shape.dropout)
