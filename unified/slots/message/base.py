"""What a message is: a value for each source, or for each edge."""

from torch import Tensor

from unified.slots.filling import Filling, IncomingEdges, Shape
from unified.slots.registry import base_of


@base_of("message")
class Message(Filling):
    """Psi: what each source sends. A subclass gives `transform`.

    Args:
        shape: The layer's sizes. `self.channels` and `self.width` are set from it, and a subclass may change them.
        tied: All channels send the same, so `self.channels` is 1.
        full: A channel has the layer's whole width, and not just its share.
    """

    per_edge = False
    """It gives a row for each edge, and not for each source."""
    relational = False
    """One of it serves all relations. Otherwise each relation has its own."""
    has_matrix = False
    """It is just H W^T, for the W that `matrix` gives."""
    has_channel_maps = False
    """It is what `before_channel_maps` gives, with each channel then multiplied by its one of the `channel_maps`."""
    reads_position = False
    """Every node of a walk sends one, which depends on its `incoming.position` along the path."""

    def __init__(self, shape: Shape, tied: bool = False, full: bool = False) -> None:
        super().__init__()
        self.channels = 1 if tied else shape.channels
        self.width = shape.width if full else shape.message

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        """Maps states [rows, shape.state] to [rows, self.channels, self.width], each row by itself.

        The rows are the sources' states or, if the message is `linear` and the planner sums first, sums of them.
        """
        raise NotImplementedError

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        """If it `has_matrix`, returns W, [self.channels * self.width, shape.state]."""
        raise NotImplementedError

    def before_channel_maps(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        """If it `has_channel_maps`, returns what they are applied to, [rows, self.channels, self.width]."""
        raise NotImplementedError

    def channel_maps(self, incoming: IncomingEdges) -> Tensor:
        """If it `has_channel_maps`, returns them, [self.channels, self.width, self.width], as `by_head` takes them."""
        raise NotImplementedError

    def channel(self, h: Tensor, incoming: IncomingEdges, k: int) -> Tensor:
        """Returns channel k alone, as [rows, 1, width]."""
        return self.transform(h, incoming)[:, k : k + 1]

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return self.transform(incoming.src, incoming)


class EdgeMessage(Message):
    """Psi, where what is sent depends on the edge or on both its ends.

    A subclass gives `forward(incoming)`, which returns [edges, self.channels, self.width].
    """

    per_edge = True

    def split(self, rows: Tensor) -> Tensor:
        """Reshapes [edges, self.channels * self.width] as `forward` must return it."""
        return rows.unflatten(1, (self.channels, self.width))
