"""An LSTM that runs over the layers, with its cell in each node's memory."""

from torch import Tensor

from unified.errors import WidthError
from unified.slots.filling import Shape
from unified.slots.maps import FUNCTIONS, Function, glorot
from unified.slots.registry import filling
from unified.slots.update.base import Update, between_layers


@filling("update", "lstm")
class LSTM(Update):
    """c' = f * c + i * g and H' = o * tanh(c'), where the cell c is the memory.

    The gates i, f and o and the candidate g are maps of function(mixed) and, if it is `recurrent`, of H too.
    """

    writes_memory = True
    requires = {"ego": "memory"}

    def __init__(self, shape: Shape, *, function: Function = "none", recurrent: bool = True) -> None:
        super().__init__(shape)
        if shape.kept != 2 * shape.width:
            raise WidthError("the update slot's `lstm` needs a domain slot whose memory has `rows: 1`")
        self.parts = shape.parts
        self.function = FUNCTIONS[function]()
        self.of_input = glorot(shape.mixed, 4 * shape.width, bias=True)
        self.of_state = glorot(shape.width, 4 * shape.width) if recurrent else None
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        own = self.parts.split(ego)
        gates = self.of_input(self.function(mixed))
        if self.of_state is not None:
            gates = gates + self.of_state(own["scalars"])
        admit, keep, candidate, emit = gates.chunk(4, 1)
        cell = keep.sigmoid() * own["memory"][:, 0] + admit.sigmoid() * candidate.tanh()
        return self.parts.join(scalars=self.dropout(emit.sigmoid() * cell.tanh()), memory=cell)
