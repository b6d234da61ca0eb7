"""Updates of states that hold spherical tensors. None has dropout."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.slots.filling import Shape
from unified.slots.geometry import feature_lengths
from unified.slots.harmonics import Products, multiply_tensors, summed_products
from unified.slots.maps import FUNCTIONS, glorot, perceptron
from unified.slots.registry import Count, Length, filling
from unified.slots.symmetric_powers import compute_symmetric_powers, list_paths
from unified.slots.tensor_maps import (
    TENSOR_LAYOUTS,
    SteerableLinear,
    TensorLinear,
    anticommutator,
    apply_gates,
    gated_widths,
    irreps_of,
    join_tensors,
    matrix_norms,
    normalize_tensors,
    scale_tensors,
    shrink_matrices,
    split_tensors,
)
from unified.slots.update.base import Update, added, require_kept, require_mixed


class TensorUpdate(Update):
    """An update whose result has the parts of the layer's input."""

    layouts = frozenset({"tensors"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.features = shape.width
        self.width = shape.state

    def split(self, state: Tensor) -> list[Tensor]:
        return split_tensors(state, self.features)


class PathMixer(nn.Module):
    """Maps the sums of the message `tensor_paths` to tensors of the given widths, with a matrix for each path."""

    def __init__(self, shape: Shape, out_widths: list[int], bias: bool = False) -> None:
        super().__init__()
        candidates = [Products(irreps_of(shape), keep_parity) for keep_parity in (True, False)]
        fitting = [products for products in candidates if products.num_results * shape.width == shape.mixed]
        if not fitting:
            raise WidthError("the update slot needs the mix slot to give one channel of the message `tensor_paths`")
        self.products = fitting[0]
        self.map = TensorLinear([count * shape.width for count in self.products.counts], out_widths, bias)

    def forward(self, mixed: Tensor) -> list[Tensor]:
        blocks = self.products.split(mixed.unflatten(1, (self.products.num_results, -1)))
        return self.map([block.flatten(2) for block in blocks])


def _require_state_widths(shape: Shape, name: str, needs_ego: bool = False) -> None:
    require_kept(shape, shape.state, name, optional=not needs_ego)
    require_mixed(shape, shape.state, name)


@filling("update", "norm_gate")
class NormGate(TensorUpdate):
    """Of t = ego + W mixed, scalars become f(t + b) and other tensors f(|t| + b) t, for the shifted softplus f."""

    requires = {"message": "tensor_paths"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "norm_gate", optional=True)
        self.paths = PathMixer(shape, [shape.width] * 3)
        self.bias = nn.Parameter(torch.zeros(3, shape.width))
        self.function = FUNCTIONS["shifted_softplus"]()

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        scalars, *others = self.split(added(ego, join_tensors(self.paths(mixed))))
        gated = [t * self.function(feature_lengths(t) + bias) for t, bias in zip(others, self.bias[1:], strict=True)]
        return join_tensors([self.function(scalars + self.bias[0]), *gated])


@filling("update", "scalar_gate")
class ScalarGate(TensorUpdate):
    """Of ego + W mixed, scalars pass silu and pseudoscalars tanh, and further scalars g gate the rest: silu(g) t."""

    layouts = TENSOR_LAYOUTS
    requires = {"message": "tensor_paths", "ego": "by_element"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        widths = gated_widths(shape.width, irreps_of(shape))
        if shape.kept != shape.state + widths[0] - shape.width:
            raise LayerError("the update slot's `scalar_gate` needs the ego slot's option `append: gates`")
        self.paths = PathMixer(shape, widths)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        state, gates = ego.tensor_split([self.width], 1)
        scalars, *others = self.split(state)
        kept = [torch.cat([scalars, gates[:, None]], 2), *others]
        totals = [own + received for own, received in zip(kept, self.paths(mixed), strict=True)]
        return join_tensors(apply_gates(totals, nn.functional.silu))


@filling("update", "symmetric_powers")
class SymmetricPowers(TensorUpdate):
    """ego + W B, where B sums the tensor products of one, two and three copies of A = V mixed, feature by feature.

    Each product's weight is linear in the node's element, which the ego appends.
    """

    requires = {"message": "tensor_paths", "ego": "by_element"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = shape.width
        if shape.kept <= shape.state:
            raise LayerError("the update slot's `symmetric_powers` needs the ego slot's option `append: elements`")
        self.counts = [len(list_paths(degree)) for degree in range(3)]
        self.paths = PathMixer(shape, [width] * 3)
        self.by_element = glorot(shape.kept - shape.state, sum(self.counts) * width)
        self.map = TensorLinear([width] * 3, [width] * 3)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        state, elements = ego.tensor_split([self.width], 1)
        powers = compute_symmetric_powers(torch.cat(self.paths(mixed), 1))
        weights = self.by_element(elements).unflatten(1, (1, -1, self.features)).split(self.counts, 2)
        sums = [(power * weight).sum(2) for power, weight in zip(powers, weights, strict=True)]
        return state + join_tensors(self.map(sums))


@filling("update", "tensor_square")
class TensorSquare(TensorUpdate):
    """ego + W gate(W (mixed + mixed times W mixed)), with Clebsch-Gordan products, and gates from the scalars."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        _require_state_widths(shape, "tensor_square")
        self.maps = nn.ModuleList(glorot(shape.width, shape.width) for _ in range(3))
        self.gates = glorot(shape.width, 3 * shape.width, bias=True)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        x = mixed.unflatten(1, (9, self.features))
        x = self.maps[1](x + multiply_tensors(summed_products(), x, self.maps[0](x)))
        gated = scale_tensors(self.split(x.flatten(1)), self.gates(x[:, 0]).sigmoid())
        return added(ego, self.maps[2](torch.cat(gated, 1)).flatten(1))


@filling("update", "norm_nonlinearity")
class NormNonlinearity(TensorUpdate):
    """relu(norm(|t|)) t / |t|, for each kind of tensor t = W [mixed, ego]. The layer norm is over the lengths.

    |t|^2 is raised by the square of `softening`, so that forces stay bounded where a tensor passes through zero.
    """

    requires = {"mix": "tensor_concatenation"}

    def __init__(self, shape: Shape, *, softening: Length = 0.01) -> None:
        super().__init__(shape)
        self.softening = softening
        require_kept(shape, shape.state, "norm_nonlinearity")
        self.map = TensorLinear([shape.mixed // 9 + shape.width] * 3, [shape.width] * 3)
        self.norms = nn.ModuleList(nn.LayerNorm(shape.width) for _ in range(3))

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        pairs = zip(split_tensors(mixed, mixed.shape[1] // 9), self.split(ego), strict=True)
        results = []
        for tensor, norm in zip(self.map([torch.cat(pair, 2) for pair in pairs]), self.norms, strict=True):
            lengths = feature_lengths(tensor, self.softening)
            results.append(norm(lengths).relu() * tensor / lengths)
        return join_tensors(results)


@filling("update", "tensor_feed_forward")
class TensorFeedForward(TensorUpdate):
    """x = ego + W mixed, and then x + W gate(W norm(x)), with a W and a layer norm for each kind of tensor."""

    def __init__(self, shape: Shape, *, expansion: Count = 2) -> None:
        super().__init__(shape)
        _require_state_widths(shape, "tensor_feed_forward")
        widths = [shape.width] * 3
        self.out = TensorLinear(widths, widths, bias=True)
        self.first = TensorLinear(widths, gated_widths(expansion * shape.width), bias=True)
        self.second = TensorLinear([expansion * shape.width] * 3, widths, bias=True)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        x = added(ego, join_tensors(self.out(self.split(mixed))))
        return x + join_tensors(self.second(apply_gates(self.first(normalize_tensors(self.split(x))))))


@filling("update", "steerable_mlp")
class SteerableMLP(TensorUpdate):
    """ego + two layers of [ego, m], each linear in its input's products with harmonics a. Gates follow the first.

    The mix gives m and then a.
    """

    requires = {"message": "steerable", "mix": "concatenation"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "steerable_mlp")
        require_mixed(shape, shape.state + 9, "steerable_mlp")
        self.first = SteerableLinear(2 * shape.width, shape.width, gated=True)
        self.second = SteerableLinear(shape.width, shape.width, gated=False)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        received, means = mixed.tensor_split([self.width], 1)
        harmonics = nn.functional.pad(means[:, 1:], (1, 0), value=1)  # An isolated node has the constant one too.
        inputs = torch.cat([rows.unflatten(1, (9, self.features)) for rows in (ego, received)], 2)
        return ego + self.second(self.first(inputs, harmonics), harmonics).flatten(1)


@filling("update", "scaled_matrices")
class ScaledMatrices(TensorUpdate):
    """Each part of the 3-by-3 matrices X = ego + mixed has its own W, and is scaled by an MLP of norm(|X|^2)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        _require_state_widths(shape, "scaled_matrices")
        width = shape.width
        self.norm = nn.LayerNorm(width)
        self.scales = perceptron(width, 2 * width, 3 * width, function="silu", closed=True)
        self.map = TensorLinear([width] * 3, [width] * 3)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        tensors = self.split(added(ego, mixed))
        squares = torch.cat(matrix_norms(tensors), 1).sum(1)
        return join_tensors(scale_tensors(self.map(tensors), self.scales(self.norm(squares))))


@filling("update", "matrix_polynomial")
class MatrixPolynomial(TensorUpdate):
    """f(ego) + D + D^2 for 3-by-3 matrices, where D = W f(mixed) and f(X) = X / (|X|^2 + 1)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        _require_state_widths(shape, "matrix_polynomial", needs_ego=True)
        self.map = TensorLinear([shape.width] * 3, [shape.width] * 3)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        change = torch.cat(self.map(shrink_matrices(self.split(mixed))), 1)
        return join_tensors(shrink_matrices(self.split(ego))) + (change + anticommutator(change, change) / 2).flatten(1)


@filling("update", "matrix_norms")
class MatrixNorms(TensorUpdate):
    """The scalars of ego + mixed become silu(W norm(n) + b), for the squared norms n of each 3-by-3 matrix's parts."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        _require_state_widths(shape, "matrix_norms")
        self.norm = nn.LayerNorm(3 * shape.width)
        self.map = perceptron(3 * shape.width, shape.width, function="silu", closed=True)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        tensors = self.split(added(ego, mixed))
        return join_tensors([self.map(self.norm(torch.cat(matrix_norms(tensors), 2))), *tensors[1:]])
