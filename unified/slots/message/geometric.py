"""Messages that read the nodes' positions."""

from itertools import product

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.harmonics import as_tensor, clebsch_gordan, spherical_harmonics
from unified.slots.line_graph import ANGLE, ATOM, BOND, require_rows
from unified.slots.maps import glorot, perceptron
from unified.slots.message.base import EdgeMessage
from unified.slots.message.edges import Ends
from unified.slots.registry import Count, Length, filling


class Geometric(EdgeMessage):
    """A message that reads the nodes' positions."""

    needs = frozenset({"positions"})


@filling("message", "continuous_filter")
class ContinuousFilter(Geometric):
    """W h_j * MLP(Gaussians of the edge's length)."""

    linear = True

    def __init__(self, shape: Shape, *, count: Count = 50, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        width = self.channels * self.width
        self.basis = (count, cutoff)
        self.map = glorot(shape.state, width)
        self.filter = perceptron(count, width, width, function="shifted_softplus")

    def forward(self, incoming: IncomingEdges) -> Tensor:
        radial = geometry.gaussians(geometry.lengths(incoming.displacements()), *self.basis)
        return self.split(incoming.at_sources(self.map(incoming.src)) * self.filter(radial))


@filling("message", "crystal")
class Crystal(Geometric):
    """sigmoid(W z + b) * softplus(V z + c), where z = [h_i, h_j, Gaussians of the edge's length]."""

    def __init__(self, shape: Shape, *, count: Count = 41, cutoff: Length = 8.0) -> None:
        super().__init__(shape)
        self.basis = (count, cutoff)
        self.ends = Ends(shape.state, count, 2 * self.channels * self.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gate, core = self.ends(
            incoming, geometry.gaussians(geometry.lengths(incoming.displacements()), *self.basis)
        ).chunk(2, 1)
        return self.split(gate.sigmoid() * nn.functional.softplus(core))


@filling("message", "relative_position")
class RelativePosition(Geometric):
    """MLP([h_j, x_j - x_i]) or, with `offset`, MLP([h_j, x_j - x_i + MLP(h_i)])."""

    symmetry = "translation"

    def __init__(self, shape: Shape, *, offset: bool = False) -> None:
        super().__init__(shape)
        self.map = perceptron(shape.state + shape.schema.dimensions, shape.width, self.channels * self.width)
        self.offset = perceptron(shape.state, shape.width, shape.schema.dimensions) if offset else None

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        if self.offset is not None:
            gaps = gaps + incoming.at_targets(self.offset(incoming.dst))
        return self.split(self.map(torch.cat([incoming.at_sources(incoming.src), gaps], 1)))


@filling("message", "coordinate")
class Coordinate(Geometric):
    """[m, MLP(m) (x_j - x_i) / |x_j - x_i|, 1], where m = MLP([h_i, h_j, |x_j - x_i|^2, e]) and x is in the state."""

    layouts = frozenset({"coordinates"})
    offers = frozenset({"coordinate_steps"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        width = shape.width
        self.parts = shape.parts
        self.width = width + shape.schema.dimensions + 1
        self.needs |= if_any_edge_features(shape)
        self.ends = Ends(width, 1 + shape.schema.edge_width, width)
        self.rest = nn.Sequential(nn.SiLU(), glorot(width, width, bias=True), nn.SiLU())
        self.step = nn.Sequential(glorot(width, width, bias=True), nn.SiLU(), glorot(width, 1))

    def forward(self, incoming: IncomingEdges) -> Tensor:
        src_coordinates = self.parts.split(incoming.src)["coordinates"]
        dst_coordinates = self.parts.split(incoming.dst)["coordinates"]
        gap = incoming.at_sources(src_coordinates) - incoming.at_targets(dst_coordinates)
        square = gap.square().sum(1, keepdim=True)
        of_edge = torch.cat([square, incoming.edge_features()], 1) if "edge_features" in self.needs else square
        sent = self.rest(self.ends(incoming, of_edge))
        return torch.cat([sent, self.step(sent) * geometry.directions(gap), torch.ones_like(square)], 1)[:, None]


@filling("message", "scalar_vector")
class ScalarVector(Geometric):
    """[a, b v_j + c (x_j - x_i) / d], where [a, b, c] = MLP(s_j) * W sines(d), for scalars s and vectors v."""

    layouts = frozenset({"vectors"})

    def __init__(self, shape: Shape, *, count: Count = 20, cutoff: Length = 5.0) -> None:
        super().__init__(shape, tied=True)
        self.parts = shape.parts
        self.width = shape.state
        self.basis = (count, cutoff)
        self.map = perceptron(shape.width, shape.width, 3 * shape.width, function="silu")
        self.filter = glorot(count, 3 * shape.width, bias=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        src = self.parts.split(incoming.src)
        gap = incoming.displacements()
        filters = self.filter(geometry.sines(geometry.lengths(gap), *self.basis))
        scalars, keep, along = (incoming.at_sources(self.map(src["scalars"])) * filters)[:, None].chunk(3, 2)
        vectors = keep * incoming.at_sources(src["vectors"]) + along * geometry.directions(gap)[..., None]
        return self.parts.join(scalars=scalars, vectors=vectors)[:, None]


PATHS = [(i, f, o) for i, f, o in product(range(3), repeat=3) if abs(i - f) <= o <= i + f and (i + f + o) % 2 == 0]
"""The degrees of input, filter and output that couple and keep parity."""


@filling("message", "tensor_product")
class TensorProduct(Geometric):
    """Clebsch-Gordan products of h_j with the edge's spherical harmonics, times MLP(Gaussians of its length)."""

    linear = True
    layouts = frozenset({"tensors"})
    requires = {"channels": "tensor_components", "mix": "concatenation"}

    def __init__(self, shape: Shape, *, count: Count = 16, cutoff: Length = 5.0) -> None:
        super().__init__(shape, full=True)
        self.basis = (count, cutoff)
        self.filter = perceptron(count, shape.width, len(PATHS) * shape.width, function="silu")

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gap = incoming.displacements()
        sizes = [1, 3, 5]
        harmonics = spherical_harmonics(geometry.directions(gap), 2).split(sizes, 1)
        tensors = self.split(incoming.at_sources(incoming.src)).split(sizes, 1)
        weights = self.filter(geometry.gaussians(geometry.lengths(gap), *self.basis)).split(self.width, 1)
        sent = [torch.zeros_like(tensor) for tensor in tensors]
        for (i, f, o), weight in zip(PATHS, weights, strict=True):
            coupled = torch.einsum("ef,ifo->eoi", harmonics[f], as_tensor(clebsch_gordan(i, f, o), gap))
            sent[o] = sent[o] + weight[:, None] * (coupled @ tensors[i])
        return torch.cat(sent, 1)


@filling("message", "directional")
class Directional(Geometric):
    """From k -> j to j -> i: bilinear in silu(W h + b) * V sines(d), and in a basis of d and the angle."""

    requires = {"domain": "edge_directions", "propagation": "plain_aggregation"}

    def __init__(
        self, shape: Shape, *, radial: Count = 6, spherical: Count = 7, bilinear: Count = 8, cutoff: Length = 5.0
    ) -> None:
        super().__init__(shape, tied=True, full=True)
        if shape.schema.node_types[0] in (ATOM, BOND, ANGLE):  # Otherwise the domain is `directed_edges`.
            require_rows(shape, "the message `directional`", BOND, "walks")
        if spherical > 12:
            raise LayerError("the message `directional` takes at most 12 spherical degrees")
        width = shape.width
        self.counts = (spherical, radial)
        self.cutoff = cutoff
        self.map = glorot(shape.state, width, bias=True)
        self.by_length = glorot(radial, width)
        self.by_angle = glorot(spherical * radial, bilinear)
        self.weight = nn.Parameter(torch.randn(width, bilinear, width) * 2 / width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.graph.lifted["gaps"].to(incoming.dst.dtype)
        reach = geometry.lengths(gaps) / self.cutoff
        towards = geometry.directions(gaps)
        fade = geometry.envelope(reach)[:, None]
        sent = nn.functional.silu(self.map(incoming.src)) * self.by_length(
            fade * geometry.sines(reach, self.counts[1], 1)
        )
        # The envelope of the paper's code has a factor 1 / reach; a floor keeps it finite where nodes coincide.
        modes = (fade / reach.clamp(min=1e-2)[:, None])[..., None] * geometry.spherical_bessel(reach, *self.counts)
        angular = geometry.legendre(
            (incoming.at_sources(towards) * incoming.at_targets(towards)).sum(1), self.counts[0]
        )
        basis = self.by_angle((incoming.at_sources(modes) * angular[..., None]).flatten(1))
        return basis[:, None] @ incoming.at_sources(torch.einsum("nl,ibl->nbi", sent, self.weight))
