"""What an update is, and the closing step that most of them share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from unified.errors import WidthError
from unified.ops.affine import ACTIVATIONS, Product, affine, dropout
from unified.slots.bundled import CopiesByRun
from unified.slots.filling import Destinations, Filling, Shape
from unified.slots.maps import FUNCTIONS, Dropout, Function
from unified.slots.norms import standardize_rows
from unified.slots.registry import base_of
from unified.slots.update.before_mix import BEFORE_MIX

Norm = Literal["none", "layer"]


@base_of("update", before_mix=(Annotated[Any, AfterValidator(BEFORE_MIX.resolve)], None))
class Update(Filling):
    """phi: turns the ego term and the mixed message into the next state, each row by itself.

    A subclass gives `forward(ego, mixed)`, which returns [destinations, self.width]. `ego` is [destinations,
    shape.kept], or None if the layer keeps nothing, and `mixed` is [destinations, shape.mixed].
    """

    adds_ego = False
    """It reads the ego term and the mixed message only as their sum."""
    writes_memory = False
    """It returns `shape.parts.join(scalars=..., memory=...)`, of which `self.width` counts only the scalars."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.width

    def configure(self, shape: Shape, before_mix: Any) -> None:
        """Every update has the option `before_mix`. The layer builds that step, since it runs ahead of this one."""

    def apply_at(self, destinations: Destinations, ego: Tensor | None, mixed: Tensor) -> Tensor:
        """Calls `forward`. An update that also sums over the destinations' graph gives this method instead."""
        return self(ego, mixed)

    def forward_by_type(self, updates: CopiesByRun, ego: Tensor | None, mixed: Tensor) -> Tensor:
        """If it `takes_bundles`, returns what each node type's copy gives for its own run of the rows."""
        raise NotImplementedError

    @property
    def closing(self) -> "Closing | None":
        """The `Closing` that is all of this update, if one is. The planner then fuses it with the products."""
        return None


def require_mixed(shape: Shape, width: int, name: str) -> None:
    """Checks that the mix gives this width, for the update called `name`."""
    if shape.mixed != width:
        raise WidthError(
            f"the message and mix slots give width {shape.mixed}, which the update `{name}` cannot change to "
            f"{width}; use the message `linear` or the update `mlp`"
        )


def require_kept(shape: Shape, width: int, name: str, optional: bool = False) -> None:
    """Checks that the ego term has this width or, if it is `optional`, that there is none."""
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
        name = "none" if last else function
        self.function = FUNCTIONS[name]()
        self.rate = 0.0 if last else dropout
        self.fused: Any = name if name in ACTIVATIONS else None

    def forward(self, ego: Tensor | None, x: Tensor) -> Tensor:
        return self.of_terms([], [x] if ego is None else [x, ego])

    def of_terms(self, products: Sequence[Product], addends: Sequence[Tensor] = ()) -> Tensor:
        """Closes the sum of these products and addends, in one pass over memory where it can."""
        rate = self.rate if self.training else 0.0
        if self.fused and isinstance(self.norm, nn.Identity):
            return affine(products, addends, self.bias, self.fused, rate)
        x = self.norm(affine(products, addends, self.bias))
        return self._activate([x])

    def of_terms_by_run(self, closings: CopiesByRun, addends: Sequence[Tensor]) -> Tensor:
        """Closes each run of rows with its own one of some `closings` that have this one's form."""
        terms = [*addends, closings.spread("bias")]
        if isinstance(self.norm, nn.LayerNorm):
            standardized = standardize_rows(affine([], terms))
            terms = [standardized * closings.spread("norm.weight"), closings.spread("norm.bias")]
        return self._activate(terms)

    def _activate(self, terms: Sequence[Tensor]) -> Tensor:
        rate = self.rate if self.training else 0.0
        if self.fused:
            return affine([], terms, None, self.fused, rate)
        return dropout(self.function(affine([], terms)), rate)


def between_layers(shape: Shape) -> Dropout:
    """Returns the dropout that ends a layer, which a model's last layer does without."""
    return Dropout(0.0 if shape.last else shape.dropout)
