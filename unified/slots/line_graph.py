"""A graph's edges as bonds, the angles between them, and the geometry of both.

Each is computed at its first use in a forward pass, and then shared by all the layers.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from unified import ops
from unified.errors import LayerError
from unified.graph import Graph
from unified.graph.adjacency import Adjacency, expand_runs
from unified.graph.indexing import gather_rows
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.harmonics import spherical_harmonics

ATOM = "atom"
BOND = "bond"
ANGLE = "angle"
MAX_PATHS = 20_000_000

Angles = Literal["walks", "shared_target"]
"""Which bonds a bond j -> i makes an angle with: each k -> j, or each k -> i."""

_Derived = TypeVar("_Derived")


def require_rows(shape: Shape, what: str, rows: str, angles: Angles | None = None) -> None:
    """Checks the options of the domain `line_graph`, which its schema tells."""
    ntype, relation, _ = shape.schema.relations[0]
    if ntype != rows:
        raise LayerError(f"{what} needs the domain slot's option `rows: {rows}s`")
    if angles not in (None, relation):
        raise LayerError(f"{what} needs the domain slot's option `angles: {angles}`")


def line_graph_of(incoming: IncomingEdges) -> "LineGraph":
    return incoming.graph.lifted["line_graph"]


def _list_runs(edges: Adjacency, rows: Tensor, what: str) -> tuple[Tensor, Tensor]:
    """Pairs each of the `rows` with every edge into it. Returns the positions among `rows`, and the edges."""
    counts = edges.offsets.diff()[rows]
    if counts.sum() > MAX_PATHS:
        raise LayerError(f"these graphs have over {MAX_PATHS:,} {what}; the line graph is meant for small graphs")
    return expand_runs(edges.offsets[rows], counts)


def _normals(axes: Tensor, arms: Tensor) -> Tensor:
    """Returns the unit normal of the plane of two unit vectors. It fades to zero as they become parallel."""
    normals = torch.linalg.cross(axes, arms)
    return normals * (normals.square().sum(1, keepdim=True) + 1e-12).rsqrt()


class LineGraph:
    """The bonds are a whole graph's directed edges, in their order. A self-loop makes no angle."""

    def __init__(self, graph: Graph, angles: Angles, dtype: torch.dtype) -> None:
        self.bonds = graph.edges
        self.kind = angles
        pos = graph.positions()
        self.vectors = (ops.at_targets(self.bonds, pos) - ops.at_sources(self.bonds, pos)).to(dtype)
        self.lengths = geometry.lengths(self.vectors)
        self.directions = geometry.directions(self.vectors)
        self._derived: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    def _cached(self, key: Any, build: Callable[[], _Derived]) -> _Derived:
        if key not in self._derived:
            self._derived[key] = build()
        return self._derived[key]

    @cached_property
    def angles(self) -> Adjacency:
        """The edges between the bonds. The two bonds of an angle have three different atoms."""
        j = self.bonds.sources
        i = self.bonds.targets
        vertices, far_ends = (j, i) if self.kind == "walks" else (i, j)
        bond, other = _list_runs(self.bonds, vertices, "angles")
        kept = (j[other] != far_ends[bond]) & (j != i)[other] & (j != i)[bond]
        return Adjacency.of(other[kept], bond[kept], len(self), len(self))

    @cached_property
    def vertices(self) -> Tensor:
        """The atom that the two bonds of each angle share."""
        return self.bonds.targets[self.angles.sources]

    @cached_property
    def arms(self) -> tuple[Tensor, Tensor]:
        """The unit vectors from each angle's vertex along its source bond, and along its destination bond."""
        own = ops.at_targets(self.angles, self.directions)
        return -ops.at_sources(self.angles, self.directions), own if self.kind == "walks" else -own

    @cached_property
    def cosines(self) -> Tensor:
        """The cosine of each angle."""
        return (self.arms[0] * self.arms[1]).sum(1)

    @cached_property
    def reverse(self) -> Adjacency:
        """Joins each bond j -> i to those from i to j."""
        bond, other = _list_runs(self.bonds, self.bonds.sources, "angles")
        kept = self.bonds.sources[other] == self.bonds.targets[bond]
        return Adjacency.of(other[kept], bond[kept], len(self), len(self))

    @cached_property
    def dihedrals(self) -> Adjacency:
        """Joins d -> b to c -> a through each bond b -> a, for four different atoms. `via` has the angle at a."""
        sources = self.bonds.sources
        middle = self.angles.sources
        own = self.angles.targets
        angle, outer = _list_runs(self.bonds, sources[middle], "dihedral angles")
        inner_atoms = torch.stack([sources[middle], self.vertices, sources[own]])
        kept = (sources[outer] != inner_atoms[:, angle]).all(0)
        return Adjacency.of(outer[kept], own[angle[kept]], len(self), len(self), via=angle[kept])

    def expand_lengths(self, basis: geometry.RadialBasis) -> Tensor:
        """Returns [bonds, basis.count]."""
        return self._cached(basis, lambda: basis(self.lengths))

    def expand_in_modes(self, degrees: int, count: int, cutoff: float) -> Tensor:
        """Returns [bonds, degrees, count]: the spherical Bessel functions of the lengths, which end at the cutoff."""
        reach = (self.lengths / cutoff).clamp(max=1)
        return self._cached(("modes", degrees, count, cutoff), lambda: geometry.spherical_bessel(reach, degrees, count))

    def torsion_harmonics(self, degrees: int) -> Tensor:
        """Returns [angles, degrees^2]: the harmonics of each angle k -> j -> i, and of its torsion.

        The torsion is the turn about j -> i from k to the next of j's other neighbours.
        """

        def build() -> Tensor:
            arms, axes = self.arms
            normals = _normals(axes, arms)
            angle, other = _list_runs(self.angles, self.angles.targets, "pairs of angles")
            atoms = self.bonds.sources[self.angles.sources]
            differs = atoms[angle] != atoms[other]
            pairs = Adjacency.of(other[differs], angle[differs], len(atoms), len(atoms))
            starts = ops.at_targets(pairs, normals)
            ends = ops.at_sources(pairs, normals)
            sines = (torch.linalg.cross(starts, ends) * ops.at_targets(pairs, axes)).sum(1)
            cosines = (starts * ends).sum(1)
            turns = torch.atan2(sines, cosines + (sines.square() + cosines.square() < 1e-12))
            rest_of_circle = torch.where(turns > 0, 2 * math.pi - turns, -turns)
            torsions = -ops.maximum(pairs.by_edge, rest_of_circle[:, None])[:, 0]
            return self._polar_harmonics(slice(None), torsions.cos(), torsions.sin(), degrees)

        return self._cached(("torsions", degrees), build)

    def dihedral_harmonics(self, degrees: int) -> Tensor:
        """Returns [dihedrals, degrees^2]: the harmonics of the angle at a, and of the unsigned dihedral angle."""

        def build() -> Tensor:
            via = self.dihedrals.data["via"]
            axes, arms = (gather_rows(rows, via) for rows in self.arms)
            near = _normals(axes, arms)
            far = _normals(axes, -ops.at_sources(self.dihedrals, self.directions))
            sines = (torch.linalg.cross(near, far) * axes).sum(1).abs()
            return self._polar_harmonics(via, (near * far).sum(1), sines, degrees)

        return self._cached(("dihedrals", degrees), build)

    def _polar_harmonics(self, angles: Tensor | slice, cosines: Tensor, sines: Tensor, degrees: int) -> Tensor:
        """Returns the orthonormal harmonics at some of the angles, and at azimuths with these cosines and sines."""
        polar = torch.stack([self.cosines, geometry.lengths(torch.linalg.cross(*self.arms))], 1)
        heights, radii = (polar[angles] if isinstance(angles, slice) else gather_rows(polar, angles)).unbind(1)
        points = torch.stack([radii * sines, heights, radii * cosines], 1)
        return spherical_harmonics(points, degrees - 1) / math.sqrt(4 * math.pi)
