"""The channels of the propagation `proximity`."""

from unified.slots.channels.base import Channels
from unified.slots.filling import Shape
from unified.slots.registry import filling


@filling("channels", "proximities")
class Proximities(Channels):
    """Three ways for nodes of a directed graph to be close: an edge, a shared source, and a shared target."""

    count = 3
    even = False
    offers = frozenset({"proximities"})
    requires = {"propagation": "proximities"}

    def __init__(self, shape: Shape) -> None:
        super().__init__()
