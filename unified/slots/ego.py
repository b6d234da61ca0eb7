"""B: what a row keeps of itself."""

import torch
from torch import Tensor, nn

from unified.slots.filling import ANY_LAYOUT, Destinations, Filling, Shape
from unified.slots.maps import glorot
from unified.slots.registry import base_of, filling


@base_of("ego")
class Ego(Filling):
    """Maps a `Destinations` to [destinations, self.width]."""

    width: int
    reads_initial = False

    @property
    def matrix(self) -> Tensor | None:
        """W, if it is just H W^T."""
        return None


@filling("ego", "none")
class Nothing(Ego):
    """Nothing."""

    width, linear, layouts = 0, True, ANY_LAYOUT

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    def forward(self, destinations: Destinations) -> None:
        return None


@filling("ego", "identity")
class Identity(Ego):
    """H."""

    linear, layouts = True, ANY_LAYOUT

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.state

    def forward(self, destinations: Destinations) -> Tensor:
        return destinations.h


@filling("ego", "linear")
class Linear(Ego):
    """H W."""

    linear = True

    def __init__(self, shape: Shape, *, bias: bool = False) -> None:
        super().__init__()
        self.width, self.map, self.linear = shape.width, glorot(shape.state, shape.width, bias), not bias

    @property
    def matrix(self) -> Tensor | None:
        return self.map.weight if self.linear else None

    def forward(self, destinations: Destinations) -> Tensor:
        return self.map(destinations.h)


@filling("ego", "scaled")
class Scaled(Ego):
    """(1 + eps) H."""

    linear = True

    def __init__(self, shape: Shape, *, eps: float = 0.0, learn: bool = True) -> None:
        super().__init__()
        self.width, self.eps = shape.state, nn.Parameter(torch.tensor(eps), requires_grad=learn)

    def forward(self, destinations: Destinations) -> Tensor:
        return (1 + self.eps) * destinations.h


@filling("ego", "initial")
class Initial(Ego):
    """weight * H0 or, with `transform`, weight * H0 V."""

    linear = reads_initial = True

    def __init__(self, shape: Shape, *, weight: float = 1.0, transform: bool = False) -> None:
        super().__init__()
        self.width, self.weight = shape.width if transform else shape.initial, weight
        self.map = glorot(shape.initial, shape.width) if transform else nn.Identity()

    def forward(self, destinations: Destinations) -> Tensor:
        return self.weight * self.map(destinations.h0)


@filling("ego", "modulated")
class Modulated(Ego):
    """relu(gamma(h) * W h + beta(h)): the message `modulated`, from a row to itself."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.width
        self.map, self.film = glorot(shape.state, shape.width), glorot(shape.state, 2 * shape.width)

    def forward(self, destinations: Destinations) -> Tensor:
        beta, gamma = self.film(destinations.h).chunk(2, 1)
        return (gamma * self.map(destinations.h) + beta).relu()
