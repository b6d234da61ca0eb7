"""What a message is: a value for each source, or for each edge."""

from torch import Tensor

from unified.ops.lists import Lists
from unified.slots.bundled import BundledEdges, BundleWeights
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

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        """If it `takes_bundles`, returns each destination's weighted sum of the messages of all its relations.

        The result is [destinations, channels or 1, self.width]. One that `has_matrix` need only give `stack_matrices`.
        """
        return self.sum_by_matrices(incoming, incoming.lists.present, weights, incoming.matrices)

    def stack_matrices(self, incoming: BundledEdges) -> Tensor:
        """Returns the `matrix` of each of `incoming.relations`, [relations, channels * width, shape.state]."""
        raise NotImplementedError

    def stack_own_matrices(self, incoming: BundledEdges) -> Tensor:
        """Returns the same for the messages that the destinations would send along those relations."""
        return incoming.matrices

    def sum_by_matrices(self, incoming: BundledEdges, lists: Lists, weights: BundleWeights, matrices: Tensor) -> Tensor:
        """Returns what `sum_bundle` does, given a `matrix` for each run of `lists`."""
        if weights.edge is None or not weights.has_channels:
            total = incoming.sum_products(lists, weights, incoming.nodes.source, matrices.mT[:, None])
            return total.view(len(total), self.channels, self.width)
        by_channel = matrices.unflatten(1, (self.channels, self.width)).expand(-1, weights.edge.shape[1], -1, -1)
        return incoming.sum_products(lists, weights, incoming.nodes.src[:, None], by_channel.mT)


class EdgeMessage(Message):
    """Psi, where what is sent depends on the edge or on both its ends.

    A subclass gives `forward(incoming)`, which returns [edges, self.channels, self.width].
    """

    per_edge = True

    def split(self, rows: Tensor) -> Tensor:
        """Reshapes [edges, self.channels * self.width] as `forward` must return it."""
        return rows.unflatten(1, (self.channels, self.width))
