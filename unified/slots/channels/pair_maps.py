"""The channels of the linear maps of ordered pairs."""

from unified.slots.channels.base import Channels
from unified.slots.filling import Shape
from unified.slots.registry import filling


@filling("channels", "equivariant_maps")
class EquivariantMaps(Channels):
    """The 15 linear maps of a graph's ordered pairs that commute with relabelling its nodes."""

    count = 15
    even = False
    offers = frozenset({"equivariant_maps"})
    requires = {"propagation": "equivariant_maps"}

    def __init__(self, shape: Shape) -> None:
        super().__init__()
