"""B: what a row keeps of itself. Each is built from the widths of H, of H0 and of the mixed message."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.ops.rows import Rows
from unified.slots.registry import filling, glorot


class Ego(nn.Module):
    """Called with H, H0 and the number of destinations, which are their first rows."""

    width: int
    reads_initial = False


@filling("ego", "none")
class Nothing(Ego):
    def __init__(self, state: int, initial: int, mixed: int) -> None:
        super().__init__()
        self.width = mixed

    def forward(self, h: Tensor | Rows, h0: Tensor | Rows | None, count: int) -> None:
        return None


@filling("ego", "identity")
class Identity(Ego):
    """H."""

    def __init__(self, state: int, initial: int, mixed: int) -> None:
        super().__init__()
        self.width = state

    def forward(self, h: Tensor | Rows, h0: Tensor | Rows | None, count: int) -> Tensor:
        return h[:count]


@filling("ego", "linear")
class Linear(Ego):
    """H W."""

    def __init__(self, state: int, initial: int, mixed: int) -> None:
        super().__init__()
        self.width, self.map = mixed, glorot(state, mixed)

    def forward(self, h: Tensor | Rows, h0: Tensor | Rows | None, count: int) -> Tensor:
        return self.map(h[:count])


@filling("ego", "scaled")
class Scaled(Ego):
    """(1 + eps) H."""

    def __init__(self, state: int, initial: int, mixed: int, *, eps: float = 0.0, learn: bool = True) -> None:
        super().__init__()
        self.width, self.eps = state, nn.Parameter(torch.tensor(eps), requires_grad=learn)

    def forward(self, h: Tensor | Rows, h0: Tensor | Rows | None, count: int) -> Tensor:
        return (1 + self.eps) * h[:count]


@filling("ego", "initial")
class Initial(Ego):
    """weight * H0."""

    reads_initial = True

    def __init__(self, state: int, initial: int, mixed: int, *, weight: float = 1.0) -> None:
        super().__init__()
        self.width, self.weight = initial, weight

    def forward(self, h: Tensor | Rows, h0: Tensor | Rows | None, count: int) -> Tensor:
        if h0 is None:
            raise LayerError("the ego filling `initial` needs h0")
        return self.weight * h0[:count]
