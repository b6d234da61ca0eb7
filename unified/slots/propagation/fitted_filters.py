"""Coefficient rules that give a filter by its values, and fit those in Chebyshev's basis."""

import math
from typing import Annotated

import numpy as np
import torch
from numpy.polynomial import chebyshev
from pydantic import Field
from torch import Tensor

from unified.graph.indexing import upload
from unified.slots.propagation.bases import COEFFICIENT_RULES, CoefficientRule
from unified.slots.registry import Length


def chebyshev_fit(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns Chebyshev's nodes as eigenvalues of L_sym, and the map from a filter's values there to coefficients."""
    k = np.arange(degree + 1)
    nodes = -np.cos((k + 0.5) * np.pi / (degree + 1))
    return nodes + 1, chebyshev.chebvander(nodes, degree).T * np.where(k, 2, 1)[:, None] / (degree + 1)


def bernstein_values(degree: int, frequencies: np.ndarray) -> np.ndarray:
    """Returns Bernstein's polynomials on [0, 2], as [frequencies, degree + 1]."""
    k = np.arange(degree + 1)
    half = frequencies[:, None] / 2
    return np.array([float(math.comb(degree, i)) for i in k]) * half**k * (1 - half) ** (degree - k)


class _AtChebyshevNodes(CoefficientRule):
    """The filter's values at Chebyshev's nodes are linear in theta, and are fitted in Chebyshev's basis."""

    learned = True
    requires = "chebyshev_terms"

    def __init__(self, degree: int) -> None:
        super().__init__(degree)
        self.nodes, fit = chebyshev_fit(degree)
        self.to_chebyshev = fit @ self.values_at(self.nodes)

    def values_at(self, nodes: np.ndarray) -> np.ndarray:
        """Returns what each parameter adds to the filter's value at each node, [nodes, parameters]."""
        raise NotImplementedError

    def coefficients(self, theta: Tensor) -> Tensor:
        return upload(torch.from_numpy(self.to_chebyshev).to(theta.dtype), theta.device) @ theta


class _NotNegative(_AtChebyshevNodes):
    """Each parameter stands for the filter's value at one frequency, and passes through relu."""

    def __init__(self, degree: int, *, teleport: Annotated[float, Field(gt=0, le=1)] = 1.0) -> None:
        super().__init__(degree)
        self.teleport = teleport

    def frequencies(self) -> np.ndarray:
        """Returns the eigenvalue of L_sym that each parameter stands for."""
        return self.nodes

    def initial_values(self) -> np.ndarray:
        return self.teleport / (1 - (1 - self.teleport) * (1 - self.frequencies()))

    def coefficients(self, theta: Tensor) -> Tensor:
        return super().coefficients(theta.relu())


@COEFFICIENT_RULES.register("bernstein")
class Bernstein(_NotNegative):
    """The filter is a sum of Bernstein's polynomials with learned weights that are not negative.

    They start as the response of PageRank with this `teleport`. At 1 that is flat, and the filter is the identity.
    """

    def frequencies(self) -> np.ndarray:
        return np.linspace(0, 2, self.degree + 1)

    def values_at(self, nodes: np.ndarray) -> np.ndarray:
        return bernstein_values(self.degree, nodes)


@COEFFICIENT_RULES.register("interpolated")
class Interpolated(_NotNegative):
    """The filter's values at Chebyshev's nodes are learned, and are not negative. They start as for `bernstein`."""

    def values_at(self, nodes: np.ndarray) -> np.ndarray:
        return np.eye(len(nodes))


@COEFFICIENT_RULES.register("gaussian_bands")
class GaussianBands(_AtChebyshevNodes):
    """The filter is a learned sum of exp(-low lambda^2) and exp(-high (lambda - 2)^2), as Chebyshev's nodes see it.

    It starts as the first. A sharper band needs a higher degree.
    """

    def __init__(self, degree: int, *, low: Length = 8.0, high: Length = 8.0) -> None:
        self.sharpness = np.array([low, high])
        super().__init__(degree)

    def initial_values(self) -> np.ndarray:
        return np.array([1.0, 0.0])

    def values_at(self, nodes: np.ndarray) -> np.ndarray:
        return np.exp(-self.sharpness * (nodes[:, None] - np.array([0, 2])) ** 2)
