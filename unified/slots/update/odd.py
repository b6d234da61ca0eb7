"""The update of states that change sign with an orientation."""

from torch import Tensor

from unified.slots.filling import Shape
from unified.slots.registry import filling
from unified.slots.update.base import Update, added, between_layers, require_kept, require_mixed


@filling("update", "odd_activation")
class OddActivation(Update):
    """dropout(tanh(ego + mixed)). It has no bias, so it commutes with a change of sign. A last layer just adds."""

    adds_ego = True
    layouts = frozenset({"scalars", "cochains"})

    def __init__(self, shape: Shape) -> None:
        require_kept(shape, shape.mixed, "odd_activation", optional=True)
        require_mixed(shape, shape.width, "odd_activation")
        super().__init__(shape)
        self.last = shape.last
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        total = added(ego, mixed)
        return total if self.last else self.dropout(total.tanh())
