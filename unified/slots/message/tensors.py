"""Messages between states that hold spherical tensors."""

import math

import torch
from torch import Tensor, nn

from unified import ops
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.geometry import Radial, RadialBasis
from unified.slots.harmonics import Products, as_tensor, components_of, summed_products
from unified.slots.maps import glorot, perceptron
from unified.slots.message.edges import Ends
from unified.slots.message.geometric import Geometric
from unified.slots.registry import Count, Length, filling
from unified.slots.tensor_maps import (
    TENSOR_LAYOUTS,
    SteerableLinear,
    TensorKernel,
    TensorLinear,
    anticommutator,
    apply_gates,
    edge_harmonics,
    gated_widths,
    irreps_of,
    join_tensors,
    normalize_tensors,
    scale_tensors,
    shrink_matrices,
    split_heads,
    split_tensors,
    weigh_paths,
)


class TensorMessage(Geometric):
    """A message of one channel, which by default has the parts of a state."""

    layouts = frozenset({"tensors"})
    requires = {"channels": "single_channel"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        self.features = shape.width
        self.width = shape.state


@filling("message", "tensor_paths")
class TensorPaths(TensorMessage):
    """The Clebsch-Gordan products of h_j with the edge's harmonics, each times an MLP of its length, side by side.

    With `mix_first`, W h_j stands for h_j. Without `keep_parity` it has the paths that tell mirror images apart.
    """

    layouts = TENSOR_LAYOUTS
    offers = frozenset({"tensor_paths"})

    def __init__(
        self,
        shape: Shape,
        *,
        mix_first: bool = True,
        keep_parity: bool = True,
        basis: Radial = "bessel",
        count: Count = 8,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape)
        width = shape.width
        self.products = Products(irreps_of(shape), keep_parity)
        self.symmetry = "euclidean" if keep_parity else "rotation"
        self.width = self.products.num_results * width
        self.basis = RadialBasis(basis, count, cutoff)
        widths = [width] * len(self.products.irreps)
        self.map = TensorLinear(widths, widths) if mix_first else nn.Identity()
        # It has no biases, so it vanishes wherever the basis does.
        self.filter = nn.Sequential(glorot(count, width), nn.SiLU(), glorot(width, sum(self.products.counts) * width))

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        tensors = torch.cat(self.map(split_tensors(incoming.src, self.features)), 1)
        blocks = self.products.with_harmonics(incoming.at_sources(tensors), edge_harmonics(gaps))
        sent = weigh_paths(blocks, self.filter(self.basis(geometry.lengths(gaps))))
        return torch.cat([block.flatten(1) for block in sent], 1)[:, None]


@filling("message", "filtered_tensors")
class FilteredTensors(TensorMessage):
    """The sum of the Clebsch-Gordan products of the edge's harmonics with h_j, under a filter for each harmonic degree.

    A filter is a linear map of Gaussians of the edge's length.
    """

    linear = True

    def __init__(self, shape: Shape, *, count: Count = 20, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        self.basis = RadialBasis("gaussians", count, cutoff)
        self.filter = glorot(count, 3 * shape.width, bias=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        harmonics = edge_harmonics(gaps) / math.sqrt(4 * math.pi)
        table = as_tensor(summed_products(), harmonics)
        sources = incoming.at_sources(incoming.src).unflatten(1, (9, self.features))
        by_degree = []
        for components in map(components_of, range(3)):
            by_degree.append(torch.einsum("ef,ofi->eoi", harmonics[:, components], table[:, components]) @ sources)
        filtered = scale_tensors(by_degree, self.filter(self.basis(geometry.lengths(gaps))))
        return torch.stack(filtered).sum(0).flatten(1)[:, None]


@filling("message", "harmonics")
class Harmonics(TensorMessage):
    """The edge's nine spherical harmonics."""

    offers = frozenset({"steerable"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.width = 9

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return edge_harmonics(incoming.displacements())[:, None]


@filling("message", "weighted_harmonics")
class WeightedHarmonics(TensorMessage):
    """The edge's harmonics, times `layers` layers of a basis of its length. With `ends`, times W [s_i, s_j] + b too."""

    def __init__(
        self,
        shape: Shape,
        *,
        layers: Count = 2,
        ends: bool = False,
        basis: Radial = "gaussians",
        count: Count = 32,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape)
        width = shape.width
        self.basis = RadialBasis(basis, count, cutoff)
        self.filter = perceptron(count, *[width] * (layers - 1), 3 * width, function="silu")
        self.ends = Ends(width, 0, width) if ends else None

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        weights = self.filter(self.basis(geometry.lengths(gaps)))
        if self.ends is not None:
            weights = weights * self.ends(incoming).repeat(1, 3)
        return join_tensors(scale_tensors(split_tensors(edge_harmonics(gaps), 1), weights))[:, None]


@filling("message", "matrix_product")
class MatrixProduct(TensorMessage):
    """M Y_i + Y_i M, for states X read as 3-by-3 matrices, where Y = W X / (|X|^2 + 1) and M = MLP(length) * Y_j.

    The isotropic, the antisymmetric and the traceless symmetric part each have their own W and their own filter.
    """

    def __init__(self, shape: Shape, *, count: Count = 32, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        width = shape.width
        self.basis = RadialBasis("exponential", count, cutoff)
        self.filter = perceptron(count, width, 2 * width, 3 * width, function="silu", closed=True)
        self.map = TensorLinear([width] * 3, [width] * 3)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        mixed = join_tensors(self.map(shrink_matrices(split_tensors(incoming.src, self.features))))
        filters = self.filter(self.basis(geometry.lengths(incoming.displacements())))
        sent = scale_tensors(split_tensors(incoming.at_sources(mixed), self.features), filters)
        own = incoming.at_targets(mixed[: len(incoming.dst)]).unflatten(1, (9, self.features))
        return anticommutator(torch.cat(sent, 1), own).flatten(1)[:, None]


@filling("message", "steerable_mlp")
class SteerableMLP(TensorMessage):
    """Two gated layers of [h_i, h_j, squared length], each linear in its input's products with the edge's harmonics."""

    offers = frozenset({"steerable"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.first = SteerableLinear(2 * shape.width + 1, shape.width, gated=True)
        self.second = SteerableLinear(shape.width, shape.width, gated=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        harmonics = edge_harmonics(gaps)
        ends = incoming.at_targets(incoming.dst), incoming.at_sources(incoming.src)
        squares = nn.functional.pad(gaps.square().sum(1, keepdim=True), (0, 8))
        inputs = torch.cat([rows.unflatten(1, (9, -1)) for rows in (*ends, squares)], 2)
        return self.second(self.first(inputs, harmonics), harmonics).flatten(1)[:, None]


@filling("message", "tensor_kernel")
class TensorKernelMessage(Geometric):
    """The sum, over all paths, of (h_j times the edge's harmonics) R, where the matrix R is an MLP of its length.

    It has 1 / `divisor` of the layer's features, and `hidden` is the width of that MLP.
    """

    linear = True
    symmetry = "rotation"
    layouts = frozenset({"tensors"})
    offers = frozenset({"tensor_heads"})
    requires = {"mix": "tensor_concatenation"}

    def __init__(self, shape: Shape, *, divisor: Count = 2, hidden: Count = 16) -> None:
        super().__init__(shape)
        share = max(shape.message // divisor, 1)
        self.width = 9 * share
        self.kernel = TensorKernel(shape.width, self.channels * share, hidden)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return split_heads(self.kernel(incoming), self.channels)


@filling("message", "nonlinear_tensor_product")
class NonlinearTensorProduct(Geometric):
    """W (gate(W f) times the edge's harmonics), where f = (W h_i + W h_j) times the harmonics, times MLP(length).

    The states are first normalised. Each head's values are followed by a map of the scalars of f, for its score.
    """

    symmetry = "rotation"
    layouts = frozenset({"tensors"})
    offers = frozenset({"tensor_heads", "head_scores"})
    requires = {"mix": "tensor_concatenation", "propagation": "head_scores"}

    def __init__(self, shape: Shape, *, count: Count = 32, cutoff: Length = 5.0) -> None:
        super().__init__(shape)
        width = self.features = shape.width
        out_width = self.channels * shape.message
        self.width = 9 * shape.message
        self.products = Products(keep_parity=False)
        self.basis = RadialBasis("gaussians", count, cutoff)
        path_widths = [paths * width for paths in self.products.counts]
        self.src = TensorLinear([width] * 3, [width] * 3, bias=True)
        self.dst = TensorLinear([width] * 3, [width] * 3)
        self.filter = perceptron(count, width, sum(path_widths), function="silu")
        self.score = glorot(path_widths[0], out_width, bias=True)
        self.first = TensorLinear(path_widths, gated_widths(width), bias=True)
        self.second = TensorLinear(path_widths, [out_width] * 3, bias=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        harmonics = edge_harmonics(gaps)
        src = self.src(normalize_tensors(split_tensors(incoming.src, self.features)))
        dst = self.dst(normalize_tensors(split_tensors(incoming.dst, self.features)))
        ends = ops.edge_score(incoming.edges, join_tensors(src), join_tensors(dst)).unflatten(1, (9, self.features))
        filters = self.filter(self.basis(geometry.lengths(gaps)))
        filtered = weigh_paths(self.products.with_harmonics(ends, harmonics), filters)
        gated = torch.cat(apply_gates(self.first(filtered)), 1)
        values = self.second([block.flatten(2) for block in self.products.with_harmonics(gated, harmonics)])
        return split_heads(torch.cat([*values, self.score(filtered[0])], 1), self.channels)
