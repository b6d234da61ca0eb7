"""Functions of distance and angle that geometric fillings expand in. Gradients reach the positions."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph import Schema
from unified.graph.indexing import upload

Radial = Literal["gaussians", "bessel", "unit_bessel", "smooth_bessel", "exponential"]


def require_three_dimensions(schema: Schema, what: str) -> None:
    if schema.dimensions not in (0, 3):
        raise LayerError(f"{what} needs positions in 3 dimensions, not {schema.dimensions}")


def lengths(vectors: Tensor) -> Tensor:
    """Returns the vectors' lengths, with finite derivatives of every order at zero."""
    squares = vectors.square().sum(-1)
    return torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)


def feature_lengths(x: Tensor, softening: float = 1e-4) -> Tensor:
    """Maps [rows, components, width] to each feature's length, [rows, 1, width], which is at least `softening`."""
    return (x.square().sum(1, keepdim=True) + softening**2).sqrt()


def directions(vectors: Tensor) -> Tensor:
    """Returns unit vectors, and zero where two nodes coincide."""
    length = lengths(vectors)[..., None]
    return vectors / torch.where(length > 0, length, 1)


def angles(first: Tensor, second: Tensor) -> Tensor:
    """Returns the angles, from 0 to pi, between vectors in 3 dimensions. Where either is zero, so is the angle."""
    first = directions(first)
    second = directions(second)
    sines = (torch.linalg.cross(first, second).square().sum(-1) + 1e-14).sqrt()
    is_undefined = lengths(first) * lengths(second) == 0
    return torch.atan2(sines, (first * second).sum(-1) + is_undefined)


def gaussians(distances: Tensor, count: int, cutoff: float) -> Tensor:
    """Returns [distances, count]: Gaussians centred evenly from 0 to the cutoff, and as wide as they are apart."""
    centres = torch.arange(count, dtype=distances.dtype, device=distances.device)
    return (-0.5 * (distances[:, None] * (max(count - 1, 1) / cutoff) - centres) ** 2).exp()


def sines(distances: Tensor, count: int, cutoff: float) -> Tensor:
    """Returns [distances, count]: sin(n pi d / cutoff) / d for n = 1, 2 ..."""
    n = torch.arange(1, count + 1, dtype=distances.dtype, device=distances.device)
    frequencies = n * (math.pi / cutoff)
    is_apart = distances[:, None] > 0
    apart = torch.where(is_apart, distances[:, None], 1)
    return torch.where(is_apart, (frequencies * apart).sin() / apart, frequencies)


def envelope(x: Tensor, power: int = 6) -> Tensor:
    """DimeNet's polynomial of degree `power` + 2: 1 at 0, and 0 with two derivatives from 1 on."""
    p = power
    return (1 - x**p * ((p + 1) * (p + 2) / 2 - p * (p + 2) * x + p * (p + 1) / 2 * x**2)) * (x < 1)


def cosine_cutoff(distances: Tensor, cutoff: float) -> Tensor:
    """Returns (cos(pi d / cutoff) + 1) / 2, and 0 beyond the cutoff."""
    return ((math.pi * (distances / cutoff).clamp(max=1)).cos() + 1) / 2


def bessel(distances: Tensor, count: int, cutoff: float) -> Tensor:
    """Returns [distances, count]: envelope(x) sin(n pi x) / x, where x = d / cutoff."""
    reach = distances / cutoff
    return envelope(reach)[:, None] * sines(reach, count, 1)


def unit_bessel(distances: Tensor, count: int, cutoff: float) -> Tensor:
    """Returns `bessel` at the scale at which, but for the envelope, each function has the norm 1 within the cutoff."""
    return math.sqrt(2 / cutoff**3) * bessel(distances, count, cutoff)


def smooth_bessel(distances: Tensor, count: int, cutoff: float) -> Tensor:
    """Returns [distances, count]: orthonormal sums of sines that vanish with two derivatives at the cutoff."""
    waves = sines((distances / cutoff).clamp(max=1), count + 1, 1)
    functions: list[Tensor] = []
    remainder = 1.0
    for n in range(count):
        pair = (n + 2) * waves[:, n] + (n + 1) * waves[:, n + 1]
        function = (-1) ** n * math.sqrt(2 / ((n + 1) ** 2 + (n + 2) ** 2)) * pair
        overlap = (n * (n + 2)) ** 2 / (4 * (n + 1) ** 4 + 1) / remainder
        remainder = 1 - overlap
        if functions:
            function = function + math.sqrt(overlap) * functions[-1]
        functions.append(function / math.sqrt(remainder))
    return torch.stack(functions, 1)


def exponential(distances: Tensor, count: int, cutoff: float) -> Tensor:
    """Returns [distances, count]: Gaussians of exp(-5 d / cutoff), times the cosine cutoff."""
    lowest = math.exp(-5)
    centres = torch.linspace(lowest, 1, count, dtype=distances.dtype, device=distances.device)
    gaps = ((-5 / cutoff * distances).exp()[:, None] - centres) * (count / (2 * (1 - lowest)))
    return cosine_cutoff(distances, cutoff)[:, None] * (-(gaps**2)).exp()


_RADIAL_BASES = {
    "gaussians": gaussians,
    "bessel": bessel,
    "unit_bessel": unit_bessel,
    "smooth_bessel": smooth_bessel,
    "exponential": exponential,
}


@dataclass(frozen=True)
class RadialBasis:
    """Maps lengths, [edges], to `count` functions of them, [edges, count]."""

    name: Radial
    count: int
    cutoff: float

    def __call__(self, distances: Tensor) -> Tensor:
        return _RADIAL_BASES[self.name](distances, self.count, self.cutoff)


def legendre(cosines: Tensor, count: int) -> Tensor:
    """The spherical harmonics of order 0, for degrees 0, 1 ..."""
    terms = [torch.ones_like(cosines), cosines]
    for n in range(2, count):
        terms.append(((2 * n - 1) * cosines * terms[-1] - (n - 1) * terms[-2]) / n)
    return torch.stack([term * math.sqrt((2 * n + 1) / (4 * math.pi)) for n, term in enumerate(terms[:count])], 1)


@cache
def _bessel_roots(degrees: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first roots of each spherical Bessel function, and the factors that make each mode's norm 1."""
    from scipy.optimize import brentq
    from scipy.special import spherical_jn

    roots = [np.pi * np.arange(1, count + degrees)]
    for n in range(1, degrees):  # Each degree's roots lie between those of the one before.
        roots.append(
            np.array(
                [
                    brentq(lambda x, n=n: spherical_jn(n, x), *ends)
                    for ends in zip(roots[-1], roots[-1][1:], strict=False)
                ]
            )
        )
    first_roots = np.stack([row[:count] for row in roots])
    return first_roots, np.sqrt(2) / np.abs(spherical_jn(np.arange(1, degrees + 1)[:, None], first_roots))


def spherical_bessel(x: Tensor, degrees: int, count: int) -> Tensor:
    """Returns [len(x), degrees, count]: the modes of the unit ball that vanish on its surface."""
    roots, factors = (upload(torch.from_numpy(array), x.device) for array in _bessel_roots(degrees, count))
    modes = []
    for n in range(degrees):
        z = x.double()[:, None] * roots[n]
        far = z.clamp(min=1)  # The recurrence loses all its digits near 0, where the series is quick.
        before = far.cos() / far
        value = far.sin() / far
        for k in range(n):
            before, value = value, (2 * k + 1) / far * value - before
        series = term = z**n / math.prod(range(1, 2 * n + 2, 2))
        for k in range(1, 8):
            term = -term * z**2 / (2 * k * (2 * n + 2 * k + 1))
            series = series + term
        modes.append(torch.where(z < 1, series, value) * factors[n])
    return torch.stack(modes, 1).to(x.dtype)
