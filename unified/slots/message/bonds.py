"""Messages of the domain `line_graph` that start the bonds and the angles, or that go from the bonds to the atoms."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.indexing import gather_rows
from unified.slots import geometry
from unified.slots.bond_maps import GatedMLP
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.geometry import Radial, RadialBasis
from unified.slots.line_graph import ANGLE, ATOM, BOND, line_graph_of, require_rows
from unified.slots.maps import Function, glorot, perceptron
from unified.slots.message.base import EdgeMessage, Message
from unified.slots.registry import Count, Length, filling
from unified.slots.tensor_maps import edge_harmonics, scale_tensors, split_tensors

_OF_ROWS = {"domain": "line_graph"}
ALONG_EDGES = {"domain": "line_graph", "propagation": "own_edges"}
"""What a message requires if it reads the geometry of the view's edges, to which no loop may then be added."""


def _atoms_at_ends(incoming: IncomingEdges) -> list[Tensor]:
    """Returns the states of each bond's destination and source, in a layer whose rows are the bonds."""
    bonds = line_graph_of(incoming).bonds
    atoms = incoming.destinations.states[ATOM]
    assert isinstance(atoms, Tensor)
    return [ops.at_targets(bonds, atoms), ops.at_sources(bonds, atoms)]


def around_angles(incoming: IncomingEdges, angles: Tensor) -> Tensor:
    """Returns, for each angle, the states of its destination bond, its source bond, itself and its vertex."""
    line_graph = line_graph_of(incoming)
    atoms, bonds = (incoming.destinations.states[rows] for rows in (ATOM, BOND))
    assert isinstance(atoms, Tensor) and isinstance(bonds, Tensor)
    ends = ops.at_targets(line_graph.angles, bonds), ops.at_sources(line_graph.angles, bonds)
    return torch.cat([*ends, angles, gather_rows(atoms, line_graph.vertices)], 1)


@filling("message", "bond_embedding")
class BondEmbedding(Message):
    """For a bond j -> i, `layers` layers of a `basis` of its length or, with `ends`, of [h_i, h_j, that basis]."""

    requires = _OF_ROWS

    def __init__(
        self,
        shape: Shape,
        *,
        ends: bool = True,
        layers: Count = 1,
        function: Function = "silu",
        basis: Radial = "bessel",
        count: Count = 6,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape, tied=True, full=True)
        require_rows(shape, "the message `bond_embedding`", BOND)
        self.ends = ends
        self.basis = RadialBasis(basis, count, cutoff)
        self.map = perceptron(2 * shape.state * ends + count, *[shape.width] * layers, function=function, closed=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        radial = line_graph_of(incoming).expand_lengths(self.basis)
        return self.map(torch.cat([*_atoms_at_ends(incoming), radial], 1) if self.ends else radial)[:, None]


@filling("message", "bond_and_atoms")
class BondAndAtoms(Message):
    """For a bond j -> i with the state e, [h_i, h_j, e]."""

    requires = _OF_ROWS

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        require_rows(shape, "the message `bond_and_atoms`", BOND)
        self.width = 3 * shape.state

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return torch.cat([*_atoms_at_ends(incoming), incoming.src], 1)[:, None]


@filling("message", "angle_embedding")
class AngleEmbedding(Message):
    """For an angle, `layers` layers of `count` Gaussians of its cosine, or of its Fourier terms up to that order."""

    requires = _OF_ROWS

    def __init__(
        self,
        shape: Shape,
        *,
        layers: Count = 1,
        function: Function = "silu",
        basis: Literal["gaussians", "fourier"] = "gaussians",
        count: Count = 20,
    ) -> None:
        super().__init__(shape, tied=True, full=True)
        require_rows(shape, "the message `angle_embedding`", ANGLE)
        self.basis = basis
        self.count = count
        in_width = count if basis == "gaussians" else 2 * count
        self.map = perceptron(in_width, *[shape.width] * layers, function=function, closed=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        line_graph = line_graph_of(incoming)
        if self.basis == "gaussians":
            return self.map(geometry.gaussians(line_graph.cosines + 1, self.count, 2))[:, None]
        angles = geometry.angles(*line_graph.arms)[:, None]
        phases = angles * torch.arange(1, self.count + 1, device=angles.device)
        return self.map(torch.cat([phases.sin(), phases.cos()], 1) / math.sqrt(math.pi))[:, None]


@filling("message", "angle_update")
class AngleUpdate(Message):
    """For an angle, a gated layer of the states of its two bonds, of itself and of its vertex."""

    requires = _OF_ROWS

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True, full=True)
        require_rows(shape, "the message `angle_update`", ANGLE)
        self.map = GatedMLP(4 * shape.state, shape.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return self.map(around_angles(incoming, incoming.src))[:, None]


@filling("message", "filtered_bonds")
class FilteredBonds(EdgeMessage):
    """e * W (a `basis` of the bond's length), for the bond's state e."""

    requires = ALONG_EDGES

    def __init__(self, shape: Shape, *, basis: Radial = "bessel", count: Count = 6, cutoff: Length = 5.0) -> None:
        super().__init__(shape, tied=True, full=True)
        require_rows(shape, "the message `filtered_bonds`", ATOM)
        self.basis = RadialBasis(basis, count, cutoff)
        self.filter = glorot(count, shape.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return (incoming.edge_features() * self.filter(line_graph_of(incoming).expand_lengths(self.basis)))[:, None]


@filling("message", "gated_bonds")
class GatedBonds(EdgeMessage):
    """A gated MLP of [h_i, h_j, e], times W (a `basis` of the bond's length).

    With `update_bonds`, another such term is first added to the bond's state e.
    """

    requires = ALONG_EDGES

    def __init__(
        self,
        shape: Shape,
        *,
        update_bonds: bool = False,
        basis: Radial = "unit_bessel",
        count: Count = 9,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape, tied=True, full=True)
        require_rows(shape, "the message `gated_bonds`", ATOM)
        width = shape.width
        self.edge_state_width = width * update_bonds
        self.basis = RadialBasis(basis, count, cutoff)
        self.maps = nn.ModuleList(GatedMLP(3 * width, width, width) for _ in range(1 + update_bonds))
        self.filters = nn.ModuleList(glorot(count, width) for _ in self.maps)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        radial = line_graph_of(incoming).expand_lengths(self.basis)
        ends = incoming.at_targets(incoming.dst), incoming.at_sources(incoming.src)
        bonds = incoming.edge_features()
        if self.edge_state_width:
            bonds = bonds + self.maps[0](torch.cat([*ends, bonds], 1)) * self.filters[0](radial)
            incoming.update_edge_states(bonds)
        return (self.maps[-1](torch.cat([*ends, bonds], 1)) * self.filters[-1](radial))[:, None]


@filling("message", "edge_harmonics")
class EdgeHarmonics(Message):
    """An edge's tensors are its harmonics times W (its scalars), with a W for each degree. The other parts are zero."""

    layouts = frozenset({"edge_tensors"})
    requires = {"domain": "edge_tensors", "channels": "single_channel"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        self.parts = shape.parts
        self.width = shape.state
        self.map = glorot(shape.width, 3 * shape.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        scalars = self.parts.split(incoming.src)["scalars"]
        harmonics = split_tensors(edge_harmonics(-line_graph_of(incoming).vectors), 1)
        tensors = torch.cat(scale_tensors(harmonics, self.map(scalars)), 1).flatten(1)
        return nn.functional.pad(tensors, (scalars.shape[1], 1))[:, None]
