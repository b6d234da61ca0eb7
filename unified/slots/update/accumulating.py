"""Updates that build something up in one row of a node's memory: a residual sum, a fingerprint, a gate, a velocity."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.slots.filling import Shape
from unified.slots.maps import glorot
from unified.slots.registry import Count, Length, filling
from unified.slots.update.base import Closing, Update, between_layers, require_mixed


class Accumulating(Update):
    """An update of H and one row of memory, from a mixed message of the same width. A subclass gives `advance`."""

    writes_memory = True
    requires = {"ego": "memory"}

    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__(shape)
        if shape.kept != 2 * shape.width:
            raise WidthError(f"the update slot's `{name}` needs a domain slot whose memory has `rows: 1`")
        require_mixed(shape, shape.width, name)

    def advance(self, h: Tensor, memory: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the next H and the next memory. All have the shape [destinations, width]."""
        raise NotImplementedError

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        h, memory = ego.chunk(2, 1)
        return torch.cat(self.advance(h, memory, mixed), 1)


@filling("update", "pre_activation")
class PreActivation(Accumulating):
    """r' = r + MLP(H + mixed) and H' = dropout(relu(norm(r'))), where the residual sum r is the memory.

    So the norm and the activation come before each later convolution, and the sum passes them by.
    """

    def __init__(self, shape: Shape, *, expansion: Count = 2) -> None:
        super().__init__(shape, "pre_activation")
        hidden = expansion * shape.width
        self.first = glorot(shape.width, hidden)
        self.inner = Closing(hidden, "relu", "layer")
        self.second = glorot(hidden, shape.width, bias=True)
        self.norm = nn.LayerNorm(shape.width)
        self.dropout = between_layers(shape)

    def advance(self, h: Tensor, memory: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        total = memory + self.second(self.inner(None, self.first(h + mixed)))
        return self.dropout(self.norm(total).relu()), total


@filling("update", "fingerprint")
class Fingerprint(Accumulating):
    """H' = relu(W H + mixed + b), and the memory gains softmax(V H' + c). A model's last layer gives the memory."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "fingerprint")
        self.is_last = shape.last
        self.own = glorot(shape.width, shape.width, bias=True)
        self.index = glorot(shape.width, shape.width, bias=True)
        self.dropout = between_layers(shape)

    def advance(self, h: Tensor, memory: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        h = (self.own(h) + mixed).relu()
        fingerprint = memory + self.index(h).softmax(1)
        return fingerprint if self.is_last else self.dropout(h), fingerprint


@filling("update", "ordered_gate")
class OrderedGate(Accumulating):
    """H' = norm(g' H + (1 - g') mixed), where g' = g + (1 - g) cumsum(softmax(W [H, mixed] + b)) and g is the memory.

    Each entry of the gate serves a `chunk` of features, and a chunk that has closed stays closed in later layers.
    """

    def __init__(self, shape: Shape, *, chunk: Count = 4) -> None:
        super().__init__(shape, "ordered_gate")
        if shape.width % chunk:
            raise LayerError(f"the `chunk` of `ordered_gate` is {chunk}, which does not divide the width {shape.width}")
        self.chunk = chunk
        self.split = glorot(2 * shape.width, shape.width // chunk, bias=True)
        self.norm = nn.LayerNorm(shape.width)
        self.dropout = between_layers(shape)

    def advance(self, h: Tensor, memory: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        closing = self.split(torch.cat([h, mixed], 1)).softmax(1).cumsum(1)
        gate = memory + (1 - memory) * closing[..., None].expand(-1, -1, self.chunk).flatten(1)
        return self.dropout(self.norm(mixed + gate * (h - mixed))), gate


@filling("update", "oscillator")
class Oscillator(Accumulating):
    """y' = y + step (relu(mixed + b) - gamma H - alpha y) and H' = H + step y', where the velocity y is the memory."""

    def __init__(self, shape: Shape, *, step: Length = 1.0, alpha: float = 0.5, gamma: float = 1.0) -> None:
        super().__init__(shape, "oscillator")
        self.step = step
        self.alpha = alpha
        self.gamma = gamma
        self.force = Closing(shape.width, "relu")
        self.dropout = between_layers(shape)

    def advance(self, h: Tensor, memory: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        velocity = memory + self.step * (self.force(None, mixed) - self.gamma * h - self.alpha * memory)
        return self.dropout(h + self.step * velocity), self.dropout(velocity)
