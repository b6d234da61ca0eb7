"""The common fillings of the channels slot."""

from typing import Annotated

from pydantic import Field

from unified.slots.channels.base import Channels
from unified.slots.filling import Shape
from unified.slots.registry import Count, filling


@filling("channels", "one")
class One(Channels):
    """A single channel."""

    offers = frozenset({"single_channel"})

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
    offers = frozenset({"polynomial_terms"})
    requires = {"propagation": "polynomial_terms"}

    def __init__(self, shape: Shape, *, degree: Annotated[int, Field(ge=1, le=64)] = 2) -> None:
        super().__init__()
        self.count = degree + 1


@filling("channels", "relations")
class Relations(Channels):
    """One channel for each relation into a row's type, or with `heads`, `model.heads`. `only` names one relation."""

    by_relation = True
    offers = frozenset({"relations", "views"})

    def __init__(self, shape: Shape, *, heads: bool = False, only: str | None = None) -> None:
        super().__init__()
        self.count = shape.heads if heads else 1
        self.relation = only


@filling("channels", "aggregators")
class Aggregators(Channels):
    """Each of four aggregators under each of three scalings by degree."""

    count = 12
    even = False
    offers = frozenset({"aggregators"})
    requires = {"propagation": "aggregators"}

    def __init__(self, shape: Shape) -> None:
        super().__init__()


@filling("channels", "tensor_components")
class TensorComponents(Channels):
    """The nine components of the spherical tensors of degrees 0, 1 and 2."""

    count = 9
    even = False
    layouts = frozenset({"tensors"})
    offers = frozenset({"tensor_components"})

    def __init__(self, shape: Shape) -> None:
        super().__init__()
