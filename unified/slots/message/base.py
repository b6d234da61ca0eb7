"""What a message is: a value for each source, or for each edge."""

from torch import Tensor

from unified.slots.filling import Filling, IncomingEdges, Shape
from unified.slots.registry import base_of


@base_of("message")
class Message(Filling):
    """Maps the sources' states to [sources, channels, self.width]. A subclass gives `transform`."""

    per_edge = False
    relational = False
    """One of it serves all relations. Otherwise each relation has its own."""
    has_matrix = False
    """It is just H W^T, for the W that `matrix` gives."""

    def __init__(self, shape: Shape, tied: bool = False, full: bool = False) -> None:
        """If `tied`, all channels send the same. If `full`, a channel has the layer's width and not just its share."""
        super().__init__()
        self.channels, self.width = 1 if tied else shape.channels, shape.width if full else shape.message

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        raise NotImplementedError

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        """[channels * width, the states' width]."""
        raise NotImplementedError

    def channel(self, h: Tensor, incoming: IncomingEdges, k: int) -> Tensor:
        """Channel k alone, as [rows, 1, width]."""
        return self.transform(h, incoming)[:, k : k + 1]

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return self.transform(incoming.src, incoming)


class EdgeMessage(Message):
    """Maps a `IncomingEdges` to [edges, channels, self.width]. A subclass gives `forward`."""

    per_edge = True

    def split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.channels, self.width))
