"""Real spherical harmonics, and the Clebsch-Gordan products of tensors that turn as they do.

The basis is e3nn's: the polar axis is y, so that the harmonics of degree 1 are (x, y, z). Tensors of several degrees
lie side by side as [rows, components, width]. A table is computed at its first use, so building a layer costs nothing.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor

from unified.graph.indexing import upload

Irrep = tuple[int, int]
"""A kind of tensor: its degree, and the sign that it takes when the positions are negated."""

NATURAL: tuple[Irrep, ...] = ((0, 1), (1, -1), (2, 1))
"""The kinds that the harmonics themselves are of."""
BOTH_PARITIES: tuple[Irrep, ...] = (*NATURAL, (0, -1), (1, 1), (2, -1))


def as_tensor(table: np.ndarray, like: Tensor) -> Tensor:
    """Returns a table of constants with the dtype and the device of `like`."""
    return upload(torch.from_numpy(table).to(like.dtype), like.device)


def spherical_harmonics(directions: Tensor, degree: int) -> Tensor:
    """Maps unit vectors to their harmonics up to a degree, [rows, (degree + 1)^2], each with a mean square of 1.

    They are computed as homogeneous polynomials, so a zero vector has only the harmonic of degree 0.

    >>> spherical_harmonics(torch.tensor([[0.0, 1.0, 0.0]]), 1).square()
    tensor([[1., 0., 3., 0.]])
    """
    x, y, z = directions.unbind(1)
    square = directions.square().sum(1)
    cosine = torch.ones_like(x)
    sine = torch.zeros_like(x)
    columns = {}
    for m in range(degree + 1):
        before = torch.zeros_like(x)
        legendre = torch.full_like(x, float(math.prod(range(1, 2 * m, 2))))
        for n in range(m, degree + 1):
            scale = math.sqrt((2 if m else 1) * (2 * n + 1) * math.factorial(n - m) / math.factorial(n + m))
            columns[n, m] = scale * legendre * cosine
            if m:
                columns[n, -m] = scale * legendre * sine
            if n < degree:
                before, legendre = legendre, ((2 * n + 1) * y * legendre - (n + m) * square * before) / (n + 1 - m)
        cosine, sine = z * cosine - x * sine, z * sine + x * cosine
    return torch.stack([columns[key] for key in sorted(columns)], 1)


def _complex_coefficient(a: int, m: int, b: int, n: int, c: int) -> float:
    """Returns <a m, b n | c, m + n> by Racah's formula."""
    factorial = math.factorial
    outer = (a + b - c, a - b + c, b + c - a, a + m, a - m, b + n, b - n, c + m + n, c - m - n)
    total = 0.0
    for k in range(a + b - c + 1):
        inner = (k, a + b - c - k, a - m - k, b + n - k, c - b + m + k, c - a - n + k)
        if min(inner) >= 0:
            total += (-1) ** k / math.prod(map(factorial, inner))
    return total * math.sqrt((2 * c + 1) * math.prod(map(factorial, outer)) / factorial(a + b + c + 1))


def _complex_from_real(degree: int) -> np.ndarray:
    """Returns the unitary change of basis, with the phase that makes all the real coefficients real."""
    change = np.zeros((2 * degree + 1, 2 * degree + 1), complex)
    change[degree, degree] = 1
    for m in range(1, degree + 1):
        change[degree - m, [degree + m, degree - m]] = np.array([1, -1j]) / math.sqrt(2)
        change[degree + m, [degree + m, degree - m]] = (-1) ** m * np.array([1, 1j]) / math.sqrt(2)
    return (-1j) ** degree * change


@cache
def clebsch_gordan(a: int, b: int, c: int) -> np.ndarray:
    """Returns [2a + 1, 2b + 1, 2c + 1], which couples real tensors of the degrees a and b to one of the degree c."""
    table = np.zeros((2 * a + 1, 2 * b + 1, 2 * c + 1))
    for m, n in product(range(-a, a + 1), range(-b, b + 1)):
        if abs(m + n) <= c:
            table[a + m, b + n, c + m + n] = _complex_coefficient(a, m, b, n, c)
    changes = _complex_from_real(a), _complex_from_real(b), _complex_from_real(c).conj()
    return np.einsum("ijk,ia,jb,kc->abc", table, *changes, optimize=True).real.copy()


def can_couple(a: int, b: int, c: int) -> bool:
    return abs(a - b) <= c <= a + b


def components_of(degree: int) -> slice:
    """Returns where the harmonics of one degree lie among those of all degrees."""
    return slice(degree**2, (degree + 1) ** 2)


def multiply_tensors(table: np.ndarray, first: Tensor, second: Tensor) -> Tensor:
    """Applies a bilinear map, [results, m, n], to each feature of [rows, m, width] and [rows, n, width]."""
    rows, _, width = first.shape
    # With the components first, the table is one matrix product, and not one for each row.
    outer = first.transpose(0, 1).flatten(1)[:, None] * second.transpose(0, 1).flatten(1)
    results = as_tensor(table, outer).flatten(1) @ outer.flatten(0, 1)
    return results.unflatten(1, (rows, width)).transpose(0, 1)


@dataclass(frozen=True)
class Products:
    """Every path by which a tensor of one of the `irreps`, times a harmonic, gives another of them.

    Without `keep_parity`, paths such as the cross product are included, and the results only respect rotations.
    """

    irreps: tuple[Irrep, ...] = NATURAL
    keep_parity: bool = True
    degree: int = 2
    """The highest of the harmonics."""

    @cached_property
    def paths(self) -> list[list[tuple[int, int]]]:
        """For each kind of result, the position of each path's input among the `irreps`, and its harmonic's degree."""
        return [
            [
                (position, by)
                for (position, (before, parity)), by in product(enumerate(self.irreps), range(self.degree + 1))
                if can_couple(before, by, after) and (parity * (-1) ** by == wanted or not self.keep_parity)
            ]
            for after, wanted in self.irreps
        ]

    @cached_property
    def sizes(self) -> list[int]:
        """How many components each kind has."""
        return [2 * degree + 1 for degree, _ in self.irreps]

    @cached_property
    def counts(self) -> list[int]:
        """How many paths lead to each kind."""
        return [len(paths) for paths in self.paths]

    @cached_property
    def num_results(self) -> int:
        """How many components all the paths give."""
        return sum(size * count for size, count in zip(self.sizes, self.counts, strict=True))

    def split(self, results: Tensor) -> list[Tensor]:
        """Maps [rows, num_results, width] to [rows, components, paths, width] for each kind."""
        shapes = list(zip(self.sizes, self.counts, strict=True))
        blocks = results.split([size * count for size, count in shapes], 1)
        return [block.unflatten(1, shape) for block, shape in zip(blocks, shapes, strict=True)]

    def with_harmonics(self, tensors: Tensor, harmonics: Tensor) -> list[Tensor]:
        """Multiplies [rows, components, width] by [rows, harmonics] along every path. `split` gives the shapes."""
        table = as_tensor(_tabulate(self), harmonics)
        matrices = (harmonics @ table.flatten(0, 1).T).unflatten(1, table.shape[:2])
        return self.split(matrices.to(tensors.dtype) @ tensors)

    def with_tensors(self, tensors: Tensor, others: Tensor) -> list[Tensor]:
        """As `with_harmonics`, where each feature has a second factor of its own, [rows, harmonics, width]."""
        return self.split(multiply_tensors(_tabulate(self), tensors, others))


@cache
def _tabulate(products: Products) -> np.ndarray:
    """Returns [num_results, components, harmonics]."""
    starts = [0, *accumulate(products.sizes)]
    blocks = []
    for (after, _), paths in zip(products.irreps, products.paths, strict=True):
        block = np.zeros((2 * after + 1, len(paths), starts[-1], (products.degree + 1) ** 2))
        for number, (position, by) in enumerate(paths):
            coefficients = clebsch_gordan(products.irreps[position][0], by, after)
            block[:, number, starts[position] : starts[position + 1], components_of(by)] = coefficients.transpose(
                2, 0, 1
            )
        blocks.append(block.reshape(-1, *block.shape[2:]))
    return np.concatenate(blocks)


@cache
def summed_products() -> np.ndarray:
    """Returns [9, 9, 9]: for each result, the sum of all the paths that keep parity, with the textbook signs."""
    table = np.zeros((9, 9, 9))
    for a, b, c in product(range(3), repeat=3):
        if can_couple(a, b, c) and (a + b + c) % 2 == 0:
            coefficients = (-1) ** ((a + b - c) // 2) * clebsch_gordan(a, b, c)
            table[components_of(c), components_of(a), components_of(b)] = coefficients.transpose(2, 0, 1)
    return table
