"""Channels that range over the control points of a spline."""

from typing import Annotated

from pydantic import Field

from unified.errors import LayerError
from unified.slots.channels.base import Channels
from unified.slots.filling import Shape
from unified.slots.registry import filling

_MAX_CONTROL_POINTS = 4096


@filling("channels", "spline_grid")
class SplineGrid(Channels):
    """A grid of control points, with `size` of them along each dimension of the positions."""

    even = False
    needs = frozenset({"positions"})
    offers = frozenset({"spline_grid"})
    requires = {"propagation": "spline_grid"}

    def __init__(self, shape: Shape, *, size: Annotated[int, Field(ge=2, le=64)] = 3) -> None:
        super().__init__()
        self.count = size**shape.schema.dimensions
        if self.count > _MAX_CONTROL_POINTS:
            raise LayerError(f"a `spline_grid` has at most {_MAX_CONTROL_POINTS:,} points, and this has {self.count:,}")
