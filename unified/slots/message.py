"""Psi: what is sent. Each maps states [rows, in_width] to messages [rows, channels, self.width]."""

from torch import Tensor, nn

from unified.slots.registry import filling, glorot


class Message(nn.Module):
    channels: int
    width: int
    linear = False
    """Psi(P H) = P Psi(H) for any fixed P."""


@filling("message", "identity")
class Identity(Message):
    """H, the same in every channel."""

    linear = True

    def __init__(self, in_width: int, channels: int, width: int) -> None:
        super().__init__()
        self.channels, self.width = channels, in_width

    def forward(self, h: Tensor) -> Tensor:
        return h[:, None].expand(-1, self.channels, -1)


@filling("message", "linear")
class Linear(Message):
    """H W_k."""

    linear = True

    def __init__(self, in_width: int, channels: int, width: int) -> None:
        super().__init__()
        self.channels, self.width = channels, width
        self.map = glorot(in_width, channels * width)

    def forward(self, h: Tensor) -> Tensor:
        return self.map(h).unflatten(1, (self.channels, self.width))
