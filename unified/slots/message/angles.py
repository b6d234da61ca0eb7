"""Messages of the domain `line_graph` that go from bond to bond, and read the angles between them."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified import ops
from unified.graph.indexing import gather_rows
from unified.slots import geometry
from unified.slots.bond_maps import GatedMLP, ScaledDense, low_rank
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.geometry import RadialBasis
from unified.slots.harmonics import components_of
from unified.slots.line_graph import ATOM, BOND, line_graph_of, require_rows
from unified.slots.maps import glorot, perceptron
from unified.slots.message.base import EdgeMessage
from unified.slots.message.bonds import ALONG_EDGES, around_angles
from unified.slots.registry import Count, Length, filling

Degrees = Annotated[int, Field(ge=1, le=12)]


def _circular_basis(modes: Tensor, cosines: Tensor) -> Tensor:
    """Multiplies radial functions, [rows, degrees, count], by the harmonics of order 0 of one angle."""
    return (modes * geometry.legendre(cosines, modes.shape[1])[..., None]).flatten(1)


def _spherical_basis(modes: Tensor, harmonics: Tensor) -> Tensor:
    """Multiplies such functions by the harmonics of every order, [rows, degrees^2]."""
    by_degree = [harmonics[:, components_of(n), None] * modes[:, n : n + 1] for n in range(modes.shape[1])]
    return torch.cat(by_degree, 1).flatten(1)


@filling("message", "directional_product")
class DirectionalProduct(EdgeMessage):
    """From k -> j to j -> i: silu(W (silu(W h + b) * W sines(d))) * W (a basis of d and the angle), at half the width.

    With `torsion`, it is also multiplied by W (a basis of d, the angle and the torsion). The maps of the bases have
    a low `rank`.
    """

    requires = ALONG_EDGES

    def __init__(
        self,
        shape: Shape,
        *,
        torsion: bool = False,
        radial: Count = 6,
        spherical: Degrees = 7,
        rank: Count = 8,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape, tied=True)
        require_rows(shape, "the message `directional_product`", BOND, "walks")
        width = shape.width
        self.width = max(width // 2, 1)
        self.degrees = spherical
        self.basis = RadialBasis("bessel", radial, cutoff)
        self.map = perceptron(width, width, function="silu", closed=True)
        self.by_length = low_rank(radial, rank, width)
        self.narrow = glorot(width, self.width)
        self.by_angle = low_rank(spherical * radial, rank, self.width)
        self.by_torsion = low_rank(spherical**2 * radial, rank, self.width) if torsion else None
        if torsion:
            geometry.require_three_dimensions(shape.schema, "a torsion")
            self.needs = frozenset({"positions"})
            self.symmetry = "rotation"

    def forward(self, incoming: IncomingEdges) -> Tensor:
        line_graph = line_graph_of(incoming)
        filtered = self.map(incoming.src) * self.by_length(line_graph.expand_lengths(self.basis))
        sent = incoming.at_sources(nn.functional.silu(self.narrow(filtered)))
        modes = line_graph.expand_in_modes(self.degrees, self.basis.count, self.basis.cutoff)
        if self.by_torsion is None:
            # DimeNet measures the angle between the bonds' directions, and its envelope has a factor 1 / reach.
            reach = line_graph.lengths / self.basis.cutoff
            modes = incoming.at_sources(modes * (geometry.envelope(reach) / reach.clamp(min=1e-2))[:, None, None])
            return (sent * self.by_angle(_circular_basis(modes, -line_graph.cosines)))[:, None]
        modes = incoming.at_sources(modes)
        of_angle = self.by_angle(_circular_basis(modes, line_graph.cosines))
        of_torsion = self.by_torsion(_spherical_basis(modes, line_graph.torsion_harmonics(self.degrees)))
        return (sent * of_angle * of_torsion)[:, None]


@filling("message", "spherical_bilinear")
class SphericalBilinear(EdgeMessage):
    """From b -> a to c -> a: bilinear in f(f(h) * W sines(d_ba)) and in a basis of d_ca and the angle.

    Each f is a dense layer. With `dihedrals` it comes from each d -> b, times W (a basis of d_ba and the angle at b),
    and the last basis also has the dihedral angle.
    """

    offers = frozenset({"symmetric_pairs"})
    requires = {"domain": "line_graph", "propagation": "symmetric_pairs"}

    def __init__(
        self,
        shape: Shape,
        *,
        dihedrals: bool = False,
        radial: Count = 6,
        spherical: Degrees = 7,
        rank: Count = 8,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape, tied=True)
        require_rows(shape, "the message `spherical_bilinear`", BOND, "shared_target")
        if dihedrals:
            geometry.require_three_dimensions(shape.schema, "a dihedral angle")
        width = shape.width
        self.dihedrals = dihedrals
        self.degrees = spherical
        self.basis = RadialBasis("unit_bessel", radial, cutoff)
        self.map = ScaledDense(width, width)
        self.by_length = low_rank(radial, rank, width)
        self.narrow = ScaledDense(width, self.width)
        self.by_far_angle = low_rank(spherical * radial, rank, self.width) if dihedrals else nn.Identity()
        self.by_angles = glorot(spherical ** (1 + dihedrals) * radial, rank)
        self.bilinear = glorot(rank * self.width, self.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        line_graph = line_graph_of(incoming)
        filtered = self.map(incoming.src) * self.by_length(line_graph.expand_lengths(self.basis))
        sent = incoming.at_sources(self.narrow(filtered))
        fade = self.basis.cutoff**-1.5 * geometry.envelope(line_graph.lengths / self.basis.cutoff)[:, None, None]
        modes = fade * line_graph.expand_in_modes(self.degrees, self.basis.count, self.basis.cutoff)
        if self.dihedrals:
            middle = line_graph.angles.sources[incoming.edges.data["via"]]
            directions = line_graph.directions
            far_cosines = -(gather_rows(directions, middle) * incoming.at_sources(directions)).sum(1)
            sent = sent * self.by_far_angle(_circular_basis(gather_rows(modes, middle), far_cosines))
            basis = _spherical_basis(incoming.at_targets(modes), line_graph.dihedral_harmonics(self.degrees))
        else:
            basis = _circular_basis(incoming.at_targets(modes), line_graph.cosines)
        return self.bilinear((self.by_angles(basis)[..., None] * sent[:, None]).flatten(1))[:, None]


@filling("message", "three_body")
class ThreeBody(EdgeMessage):
    """From k -> i to j -> i: a basis of d_ki and the angle, times sigmoid(W h_k + b), faded by both bonds' lengths.

    The fading ends at `three_body_cutoff`.
    """

    requires = ALONG_EDGES

    def __init__(
        self,
        shape: Shape,
        *,
        radial: Count = 3,
        spherical: Degrees = 3,
        cutoff: Length = 5.0,
        three_body_cutoff: Length = 4.0,
    ) -> None:
        super().__init__(shape, tied=True)
        require_rows(shape, "the message `three_body`", BOND, "shared_target")
        self.width = spherical * radial
        self.modes = (spherical, radial, cutoff)
        self.cutoff = three_body_cutoff
        self.gate = glorot(shape.state, self.width, bias=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        line_graph = line_graph_of(incoming)
        fade = geometry.envelope(line_graph.lengths / self.cutoff, 3)[:, None]
        gates = fade * ops.at_sources(line_graph.bonds, self.gate(incoming.destinations.states[ATOM]).sigmoid())
        basis = _circular_basis(incoming.at_sources(line_graph.expand_in_modes(*self.modes)), line_graph.cosines)
        return (basis * incoming.at_sources(gates) * incoming.at_targets(fade))[:, None]


@filling("message", "gated_angles")
class GatedAngles(EdgeMessage):
    """A gated MLP of the states of both bonds, the angle and its vertex, times W (a Bessel basis) of each bond."""

    requires = ALONG_EDGES

    def __init__(self, shape: Shape, *, count: Count = 9, cutoff: Length = 3.0) -> None:
        super().__init__(shape, tied=True, full=True)
        require_rows(shape, "the message `gated_angles`", BOND)
        self.basis = RadialBasis("unit_bessel", count, cutoff)
        self.map = GatedMLP(4 * shape.state, shape.width, shape.width)
        self.filter = glorot(count, shape.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        filters = self.filter(line_graph_of(incoming).expand_lengths(self.basis))
        sent = self.map(around_angles(incoming, incoming.edge_features()))
        return (sent * incoming.at_sources(filters) * incoming.at_targets(filters))[:, None]
