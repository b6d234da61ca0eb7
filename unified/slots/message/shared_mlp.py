"""The perceptron that decoupled filters apply before they propagate."""

from torch import Tensor

from unified.ops.affine import Product
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Function, glorot
from unified.slots.message.base import Message
from unified.slots.registry import filling
from unified.slots.update.base import Closing


@filling("message", "shared_mlp")
class SharedMLP(Message):
    """function(W2 dropout(relu(W1 H + b1)) + b2), of the layer's width, and the same in every channel."""

    def __init__(self, shape: Shape, *, function: Function = "none") -> None:
        super().__init__(shape, tied=True, full=True)
        self.first = glorot(shape.state, shape.width)
        self.second = glorot(shape.width, shape.width)
        self.inner = Closing(shape.width, "relu", dropout=shape.dropout)
        self.outer = Closing(shape.width, function)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        hidden = self.inner.of_terms([Product(h, self.first.weight)])
        return self.outer.of_terms([Product(hidden, self.second.weight)])[:, None]
