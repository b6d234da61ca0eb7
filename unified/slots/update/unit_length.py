"""An update whose embeddings have unit length."""

from torch import Tensor, nn

from unified.slots.filling import Shape
from unified.slots.maps import Function
from unified.slots.registry import filling
from unified.slots.update.base import Closing, Update, require_kept, require_mixed


@filling("update", "unit_output")
class UnitOutput(Update):
    """dropout(function(ego + mixed + b)). A model's last layer scales ego + mixed + b to unit length instead."""

    adds_ego = True

    def __init__(self, shape: Shape, *, function: Function = "relu") -> None:
        require_kept(shape, shape.mixed, "unit_output", optional=True)
        require_mixed(shape, shape.width, "unit_output")
        super().__init__(shape)
        self.last = shape.last
        self.outer = Closing(shape.width, function, "none", shape.dropout, shape.last)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        result = self.outer(ego, mixed)
        return nn.functional.normalize(result, dim=1) if self.last else result
