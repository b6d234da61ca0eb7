"""The small maps that fillings for spherical tensors are made of.

They pass a state around as a list, with [rows, components, width] for each kind of tensor, and the scalars first.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Layout, Shape
from unified.slots.harmonics import (
    BOTH_PARITIES,
    NATURAL,
    Irrep,
    Products,
    clebsch_gordan,
    multiply_tensors,
    spherical_harmonics,
)
from unified.slots.maps import glorot

TENSOR_LAYOUTS: frozenset[Layout] = frozenset({"tensors", "parity_tensors"})

_SIZES = (1, 3, 5)
_FROBENIUS = (3, 2 / 3, 2 / 15)
"""For each degree, the squared norm of the 3-by-3 matrix that one of its components stands for."""


def irreps_of(shape: Shape) -> tuple[Irrep, ...]:
    """Returns the kinds of tensor that a layer's states hold."""
    return BOTH_PARITIES if "pseudoscalars" in dict(shape.parts.shapes) else NATURAL


def split_tensors(state: Tensor, width: int) -> list[Tensor]:
    """Takes a state, [rows, components * width], apart."""
    stacked = state.unflatten(1, (-1, width))
    return list(stacked.split(list(_SIZES) * (stacked.shape[1] // sum(_SIZES)), 1))


def join_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """The inverse of `split_tensors`."""
    return torch.cat(list(tensors), 1).flatten(1)


def scale_tensors(tensors: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    """Multiplies each kind of tensor by its share of the columns of [rows, kinds * width]."""
    return [tensor * factor for tensor, factor in zip(tensors, factors[:, None].chunk(len(tensors), 2), strict=True)]


def weigh_paths(blocks: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """Multiplies what `Products` gave by [rows, paths * width]. Each result has its paths side by side."""
    shares = weights[:, None].split([block.shape[2] * block.shape[3] for block in blocks], 2)
    return [block.flatten(2) * share for block, share in zip(blocks, shares, strict=True)]


def edge_harmonics(gaps: Tensor, degree: int = 2) -> Tensor:
    return spherical_harmonics(geometry.directions(gaps), degree)


def apply_gates(tensors: Sequence[Tensor], function: Callable[[Tensor], Tensor] = torch.sigmoid) -> list[Tensor]:
    """Scalars pass silu, pseudoscalars tanh, and any other tensor is multiplied by the `function` of its gate.

    The gates follow the scalars' own features in the first tensor, which has the width that `gated_widths` gives.
    """
    scalars, *gates = tensors[0].split(tensors[1].shape[2], 2)
    others = [tensor.tanh() if tensor.shape[1] == 1 else tensor * function(gates.pop(0)) for tensor in tensors[1:]]
    return [nn.functional.silu(scalars), *others]


def gated_widths(width: int, irreps: Sequence[Irrep] = NATURAL) -> list[int]:
    """Returns the width of each kind of tensor that `apply_gates` turns into one of this width."""
    num_gates = sum(degree > 0 for degree, _ in irreps)
    return [(1 + num_gates) * width] + [width] * (len(irreps) - 1)


def normalize_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A layer norm for each kind of tensor, in which only the scalars are centred. It has no weights."""
    centred = [tensors[0] - tensors[0].mean(2, keepdim=True), *tensors[1:]]
    return [tensor * (tensor.square().mean((1, 2), keepdim=True) + 1e-5).rsqrt() for tensor in centred]


class TensorLinear(nn.ModuleList):
    """A linear map of the features of each kind of tensor. Only the scalars can have a bias."""

    def __init__(self, in_widths: Sequence[int], out_widths: Sequence[int], bias: bool = False) -> None:
        widths = enumerate(zip(in_widths, out_widths, strict=True))
        super().__init__(glorot(before, after, bias and not kind) for kind, (before, after) in widths)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [linear(tensor) for linear, tensor in zip(self, tensors, strict=True)]


class SteerableLinear(nn.Module):
    """A linear map of all the products of some tensors with a row's harmonics. With `gated`, gates follow it."""

    def __init__(self, in_width: int, width: int, gated: bool) -> None:
        super().__init__()
        self.products = Products()
        self.gated = gated
        in_widths = [count * in_width for count in self.products.counts]
        self.map = TensorLinear(in_widths, gated_widths(width) if gated else [width] * 3, bias=True)

    def forward(self, tensors: Tensor, harmonics: Tensor) -> Tensor:
        """Maps [rows, 9, in_width] and [rows, 9] to [rows, 9, width]."""
        results = self.map([block.flatten(2) for block in self.products.with_harmonics(tensors, harmonics)])
        return torch.cat(apply_gates(results) if self.gated else results, 1)


class TensorKernel(nn.Module):
    """The sum, over all paths, of (h_j times the edge's harmonics) R, where the matrix R is an MLP of its length."""

    def __init__(self, in_width: int, width: int, hidden: int) -> None:
        super().__init__()
        self.products = Products(keep_parity=False, degree=4)
        self.in_width = in_width
        self.width = width
        self.radial = nn.Sequential(
            nn.Linear(1, hidden),  # Its biases must not be zero, or the norm would take the length away.
            nn.LayerNorm(hidden),
            nn.ReLU(),
            glorot(hidden, hidden, bias=True),
            nn.LayerNorm(hidden),
            nn.ReLU(),
            glorot(hidden, sum(self.products.counts) * in_width * width, bias=True),
        )

    def forward(self, incoming: IncomingEdges) -> Tensor:
        """Returns [edges, 9, width]."""
        gaps = incoming.displacements()
        sources = incoming.at_sources(incoming.src).unflatten(1, (-1, self.in_width))
        blocks = self.products.with_harmonics(sources, edge_harmonics(gaps, self.products.degree))
        matrices = self.radial(geometry.lengths(gaps)[:, None]).unflatten(1, (-1, self.width))
        by_kind = matrices.split([count * self.in_width for count in self.products.counts], 1)
        return torch.cat([block.flatten(2) @ matrix for block, matrix in zip(blocks, by_kind, strict=True)], 1)


def split_heads(tensors: Tensor, heads: int) -> Tensor:
    """Maps [rows, components, heads * share] to [rows, heads, components * share]."""
    return tensors.unflatten(2, (heads, -1)).transpose(1, 2).flatten(2)


def matrix_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Reads the degrees 0, 1 and 2 as the parts of 3-by-3 matrices, and returns each part's squared norm.

    The parts are a multiple of the identity, an antisymmetric matrix, and a symmetric one with no trace.
    """
    return [scale * tensor.square().sum(1, keepdim=True) for scale, tensor in zip(_FROBENIUS, tensors, strict=True)]


def shrink_matrices(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns X / (|X|^2 + 1) for each such matrix X."""
    divisor = 1 + sum(matrix_norms(tensors))
    return [tensor / divisor for tensor in tensors]


def anticommutator(first: Tensor, second: Tensor) -> Tensor:
    """Returns X Y + Y X for such matrices, each as [rows, 9, width]."""
    return multiply_tensors(_tabulate_anticommutator(), first, second)


@cache
def _tabulate_anticommutator() -> np.ndarray:
    """The harmonics of a unit vector v stand for the identity, the cross product with v, and v v^T - I / 3."""
    identity = np.eye(3)
    antisymmetric = np.cross(identity[:, None], identity).transpose(0, 2, 1) / math.sqrt(3)
    symmetric = clebsch_gordan(1, 1, 2).transpose(2, 0, 1) * math.sqrt(_FROBENIUS[2])
    basis = np.concatenate([identity[None], antisymmetric, symmetric])
    products = np.einsum("aij,bjk,cik->cab", basis, basis, basis) / np.repeat(_FROBENIUS, _SIZES)[:, None, None]
    return products + products.transpose(0, 2, 1)
