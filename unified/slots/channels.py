"""K: what k ranges over."""

from typing import Annotated

from pydantic import Field

from unified.graph import RelationKey, Schema
from unified.slots.filling import ANY_LAYOUT, Filling, Shape
from unified.slots.registry import Count, base_of, filling


@base_of("channels")
class Channels(Filling):
    count = 1
    linear, layouts = True, ANY_LAYOUT
    even = True
    """Where they divide the layer's width, it must divide evenly."""
    by_relation = False
    """There are `count` channels for each relation."""
    relation: str | None = None

    def relations(self, schema: Schema) -> list[RelationKey]:
        """Those that it reads."""
        return [key for key in schema.relations if self.relation in (None, key[1])][: None if self.by_relation else 1]


@filling("channels", "one")
class One(Channels):
    """A single channel."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()


@filling("channels", "heads")
class Heads(Channels):
    """`count` channels of the same form: heads, kernels, bases or stacks. By default, `model.heads`."""

    def __init__(self, shape: Shape, *, count: Count | None = None) -> None:
        super().__init__()
        self.count = count or shape.heads


@filling("channels", "hops")
class Hops(Channels):
    """The terms 0 to `degree` of a polynomial filter."""

    even = False
    only_with = {"propagation": ("polynomial", "magnetic")}

    def __init__(self, shape: Shape, *, degree: Annotated[int, Field(ge=1, le=64)] = 2) -> None:
        super().__init__()
        self.count = degree + 1


@filling("channels", "relations")
class Relations(Channels):
    """One channel for each relation into a row's type, or with `heads`, `model.heads`. `only` names one relation."""

    by_relation = True

    def __init__(self, shape: Shape, *, heads: bool = False, only: str | None = None) -> None:
        super().__init__()
        self.count, self.relation = shape.heads if heads else 1, only


@filling("channels", "aggregators")
class Aggregators(Channels):
    """Each of four aggregators under each of three scalings by degree."""

    count, even = 12, False
    only_with = {"propagation": ("degree_scaled",)}

    def __init__(self, shape: Shape) -> None:
        super().__init__()


@filling("channels", "tensor_components")
class TensorComponents(Channels):
    """The nine components of the spherical tensors of degrees 0, 1 and 2."""

    count, even, layouts = 9, False, frozenset({"tensors"})

    def __init__(self, shape: Shape) -> None:
        super().__init__()
