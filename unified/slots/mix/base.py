"""What every filling of the mix slot has."""

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor

from unified.errors import WidthError
from unified.slots.bundled import BundledNodes
from unified.slots.filling import Filling, Shape
from unified.slots.registry import base_of

Additive = Literal["added", "beside"]
Groups = Sequence[Iterable[Tensor]]
"""For each group, its channels' contributions in runs of [rows, channels, width]. They come as they are made."""


@base_of("mix")
class Mix(Filling):
    """MIX: combines the channels' contributions. It has no residual, and no weight that a channel could carry itself.

    A subclass gives `forward(groups, destinations)`, which returns [destinations, the width that `fit` gave].
    """

    by_relation = False
    """It takes each relation's contribution apart. For every other mix they are added."""
    additive: Additive | None = None
    """It only adds up its groups, whose own channels are `added` too, or laid `beside` each other."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def shares(self, group: int) -> int:
        """Returns n, such that each channel of this group should have 1 / n of the layer's width."""
        return 1

    def fit(self, widths: list[int]) -> int:
        """Returns the width of the result, given that of each group's messages."""
        if len(set(widths)) > 1:
            raise WidthError(
                f"the message slot gives the widths {sorted(set(widths))}, but the mix slot takes just one"
            )
        return widths[0]

    def mix_bundle(self, nodes: BundledNodes, own: Tensor, views: Tensor, targets: Tensor) -> Tensor:
        """If it is `by_relation` and `takes_bundles`, mixes a group that reads no edges with one of relations.

        Args:
            nodes: The destinations of all the types.
            own: The first group's contributions, [destinations, channels, width].
            views: The second's, [lists, channels, width]. A destination's other relations have contributed 0.
            targets: Each list's destination.
        """
        raise NotImplementedError
