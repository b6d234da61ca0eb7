"""The common fillings of the ego slot."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph.bundle import Bundle
from unified.slots.ego.base import Ego
from unified.slots.filling import ANY_LAYOUT, Destinations, Shape
from unified.slots.maps import Dropout, glorot
from unified.slots.registry import filling


@filling("ego", "none")
class Nothing(Ego):
    """Nothing."""

    width = 0
    linear = True
    layouts = ANY_LAYOUT

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    def forward(self, destinations: Destinations) -> None:
        return None


@filling("ego", "identity")
class Identity(Ego):
    """H."""

    linear = takes_bundles = True
    layouts = ANY_LAYOUT
    offers = frozenset({"whole_state"})

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.state

    def forward(self, destinations: Destinations) -> Tensor:
        return destinations.h


@filling("ego", "linear")
class Linear(Ego):
    """H W. With `dropout`, training first puts `model.dropout` on H."""

    linear = True
    layouts = frozenset({"scalars", "cochains"})

    def __init__(self, shape: Shape, *, bias: bool = False, dropout: bool = False) -> None:
        super().__init__()
        if bias and "cochains" in dict(shape.parts.shapes):
            raise LayerError("the ego's `bias` would make the domain's cochains depend on their orientation")
        self.width = shape.width
        self.map = glorot(shape.state, shape.width, bias)
        self.dropout = Dropout(shape.dropout if dropout else 0.0)
        self.linear = not bias

    @property
    def matrix(self) -> Tensor | None:
        return self.map.weight if self.linear and not self.dropout.p else None

    def forward(self, destinations: Destinations) -> Tensor:
        return self.map(self.dropout(destinations.h))


@filling("ego", "scaled")
class Scaled(Ego):
    """(1 + eps) H."""

    linear = True

    def __init__(self, shape: Shape, *, eps: float = 0.0, learn: bool = True) -> None:
        super().__init__()
        self.width = shape.state
        self.eps = nn.Parameter(torch.tensor(eps), requires_grad=learn)

    def forward(self, destinations: Destinations) -> Tensor:
        return (1 + self.eps) * destinations.h


@filling("ego", "self_loop")
class SelfLoop(Ego):
    """H / (1 + d), for a row's in-degree d over all relations: a self-loop's term under symmetric normalisation."""

    linear = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.state

    def forward(self, destinations: Destinations) -> Tensor:
        h = destinations.h
        degree = h.new_ones(len(h))
        relations = destinations.graph.relations
        if isinstance(relations, Bundle):
            return h / (degree + relations.sum_degrees(destinations.ntype, weighted=True))[:, None]
        for (_, _, dst_type), edges in relations.items():
            if dst_type == destinations.ntype:
                degree = degree + edges.in_degree[: len(h)]
        return h / degree[:, None]


@filling("ego", "initial")
class Initial(Ego):
    """weight * H0 or, with `transform`, weight * H0 V. With `learn`, the weight is a parameter."""

    linear = reads_initial = True

    def __init__(self, shape: Shape, *, weight: float = 1.0, transform: bool = False, learn: bool = False) -> None:
        super().__init__()
        self.width = shape.width if transform else shape.initial
        self.weight = nn.Parameter(torch.tensor(weight)) if learn else weight
        self.map = glorot(shape.initial, shape.width) if transform else nn.Identity()

    def forward(self, destinations: Destinations) -> Tensor:
        return self.weight * self.map(destinations.h0)


@filling("ego", "modulated")
class Modulated(Ego):
    """relu(gamma(h) * W h + beta(h)): the message `modulated`, from a row to itself."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = shape.width
        self.map = glorot(shape.state, shape.width)
        self.film = glorot(shape.state, 2 * shape.width)

    def forward(self, destinations: Destinations) -> Tensor:
        beta, gamma = self.film(destinations.h).chunk(2, 1)
        return (gamma * self.map(destinations.h) + beta).relu()
