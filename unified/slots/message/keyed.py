"""A message that carries a key with its value, so that kernelized attention can be summed along edges."""

from torch import Tensor

from unified.errors import LayerError
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Heads
from unified.slots.message.base import Message
from unified.slots.propagation.feature_maps import EluPlusOne, append_one
from unified.slots.registry import filling


@filling("message", "keyed_values")
class KeyedValues(Message):
    """For each of `model.heads` heads, the outer product of elu(k_j) + 1 and [v_j, 1], the same in every channel."""

    offers = frozenset({"keyed_values"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        head_width, left_over = divmod(shape.width, shape.heads)
        if left_over:
            raise LayerError(f"model.heads is {shape.heads}, which does not divide model.hidden, {shape.width}")
        self.width = shape.width * (head_width + 1)
        self.key = Heads(shape.state, shape.heads, head_width, bias=True)
        self.value = Heads(shape.state, shape.heads, head_width, bias=True)
        self.feature_map = EluPlusOne(head_width)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        keys = self.feature_map(self.key(h), None)
        return (keys[..., None] * append_one(self.value(h))[:, :, None]).flatten(1)[:, None]
