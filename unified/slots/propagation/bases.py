"""The polynomial bases and the coefficient rules of the propagation `polynomial`, whose P_k is c_k B_k(M)."""

from functools import reduce
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from unified.errors import LayerError
from unified.slots.registry import Length, Registry

Exponent = Annotated[float, Field(gt=-1)]
Teleport = Annotated[float, Field(ge=0, le=1)]


class Basis:
    """A family of polynomials with B_0 = I and a three-term recurrence. Keyword-only arguments are its options."""

    offers: frozenset[str] = frozenset()
    """Properties that a coefficient rule can require."""

    def recurrence(self, k: int) -> tuple[float, float, float]:
        """Returns (u, v, w) such that B_k = (u M + v) B_(k-1) + w B_(k-2), for k from 1."""
        raise NotImplementedError


class CoefficientRule:
    """Gives the coefficients c_0 to c_degree of a filter. Keyword-only arguments are its options."""

    learned = False
    """Its values are parameters of the model, which start at `initial_values`."""
    requires: str | None = None
    """A property that the basis must offer."""

    def __init__(self, degree: int) -> None:
        self.degree = degree

    def initial_values(self) -> np.ndarray:
        """Returns the degree + 1 coefficients or, if it is `learned`, the parameters' first values."""
        return np.ones(self.degree + 1)

    def coefficients(self, theta: Tensor) -> Tensor:
        """If it is `learned`, maps the parameters to the coefficients, [degree + 1]."""
        return theta


BASES = Registry("a polynomial basis", Basis)
COEFFICIENT_RULES = Registry("a coefficient rule", CoefficientRule)


@BASES.register("power")
class Power(Basis):
    """B_k = M^k."""

    def recurrence(self, k: int) -> tuple[float, float, float]:
        return 1, 0, 0


@BASES.register("high_pass")
class HighPass(Basis):
    """B_k = (I - M)^k: the powers of the operator's Laplacian."""

    def recurrence(self, k: int) -> tuple[float, float, float]:
        return -1, 1, 0


@BASES.register("chebyshev")
class Chebyshev(Basis):
    """Chebyshev's polynomials of -M, which for the operator `laplacian` is L_sym - I."""

    offers = frozenset({"chebyshev_terms"})

    def recurrence(self, k: int) -> tuple[float, float, float]:
        return (-1, 0, 0) if k == 1 else (-2, 0, -1)


@BASES.register("jacobi")
class Jacobi(Basis):
    """Jacobi's polynomials of M, with the exponents `a` and `b`."""

    def __init__(self, *, a: Exponent = 1.0, b: Exponent = 1.0) -> None:
        self.a = a
        self.b = b

    def recurrence(self, k: int) -> tuple[float, float, float]:
        a, b = self.a, self.b
        if k == 1:
            return (a + b + 2) / 2, (a - b) / 2, 0
        total = 2 * k + a + b
        scale = 2 * k * (k + a + b) * (total - 2)
        return (
            (total - 1) * total * (total - 2) / scale,
            (total - 1) * (a * a - b * b) / scale,
            -2 * (k + a - 1) * (k + b - 1) * total / scale,
        )


@COEFFICIENT_RULES.register("ones")
class Ones(CoefficientRule):
    """Every coefficient is 1."""


@COEFFICIENT_RULES.register("last")
class Last(CoefficientRule):
    """Only the highest term counts."""

    def initial_values(self) -> np.ndarray:
        return (np.arange(self.degree + 1) == self.degree) * 1.0


@COEFFICIENT_RULES.register("mean")
class Mean(CoefficientRule):
    """Term 0 weighs `alpha`, and the others share the rest equally."""

    def __init__(self, degree: int, *, alpha: Teleport = 0.1) -> None:
        super().__init__(degree)
        self.alpha = alpha

    def initial_values(self) -> np.ndarray:
        return np.where(np.arange(self.degree + 1), (1 - self.alpha) / self.degree, self.alpha)


@COEFFICIENT_RULES.register("pagerank")
class PageRank(CoefficientRule):
    """c_k = alpha (1 - alpha)^k, and the highest term takes what is left of 1."""

    def __init__(self, degree: int, *, alpha: Teleport = 0.1) -> None:
        super().__init__(degree)
        self.alpha = alpha

    def initial_values(self) -> np.ndarray:
        k = np.arange(self.degree + 1)
        return (1 - self.alpha) ** k * np.where(k < self.degree, self.alpha, 1)


@COEFFICIENT_RULES.register("learned")
class Learned(PageRank):
    """The coefficients are learned, and start as those of `pagerank`."""

    learned = True


@COEFFICIENT_RULES.register("even")
class Even(CoefficientRule):
    """The odd terms have the coefficient 0. The others' are learned, and start as alpha (1 - alpha)^k."""

    learned = True

    def __init__(self, degree: int, *, alpha: Teleport = 0.1) -> None:
        super().__init__(degree)
        self.alpha = alpha

    def initial_values(self) -> np.ndarray:
        return self.alpha * (1 - self.alpha) ** np.arange(0, self.degree + 1, 2)

    def coefficients(self, theta: Tensor) -> Tensor:
        return torch.stack([theta, torch.zeros_like(theta)], 1).flatten()[: self.degree + 1]


@COEFFICIENT_RULES.register("free")
class Free(CoefficientRule):
    """The coefficients are learned, and start at 1."""

    learned = True


@COEFFICIENT_RULES.register("heat")
class Heat(CoefficientRule):
    """In the powers of M, the filter is K Euler steps of heat diffusion for a `time` T: (I - T / K (I - M))^K."""

    def __init__(self, degree: int, *, time: Length = 5.0) -> None:
        super().__init__(degree)
        if time > degree:
            raise LayerError(
                f"the coefficients `heat` are unstable for the time {time}; raise the degree to at least that"
            )
        self.step = time / degree

    def initial_values(self) -> np.ndarray:
        return reduce(np.convolve, [np.array([1 - self.step, self.step])] * self.degree)


class _FilteredPageRank(CoefficientRule):
    """The filter is degree - 1 steps of Z = r M Z + alpha Z0, from Z0 = (p I + q M) H."""

    def __init__(self, degree: int, alpha: float, p: float, q: float, r: float) -> None:
        super().__init__(degree)
        k = np.arange(degree)
        self.values = np.convolve([p, q], r**k * np.where(k < degree - 1, alpha, 1))

    def initial_values(self) -> np.ndarray:
        return self.values


@COEFFICIENT_RULES.register("low_pass_pagerank")
class LowPassPageRank(_FilteredPageRank):
    """Iterates towards (F + (1 / alpha - 1) L)^-1 F, for the low-pass F = mu I + (1 - mu) M and L = I - M."""

    def __init__(self, degree: int, *, alpha: Teleport = 0.1, mu: Annotated[float, Field(ge=0.5, le=1)] = 0.9) -> None:
        scale = 1 + alpha * mu - alpha
        super().__init__(degree, alpha, mu / scale, (1 - mu) / scale, (1 - 2 * alpha + alpha * mu) / scale)


@COEFFICIENT_RULES.register("high_pass_pagerank")
class HighPassPageRank(_FilteredPageRank):
    """Iterates towards (F + (1 / alpha - 1) L)^-1 F, for the high-pass F = I + beta L and L = I - M."""

    def __init__(self, degree: int, *, alpha: Teleport = 0.1, beta: Length = 0.5) -> None:
        scale = 1 + alpha * beta
        super().__init__(degree, alpha, (1 + beta) / scale, -beta / scale, (scale - alpha) / scale)


@COEFFICIENT_RULES.register("product")
class Product(CoefficientRule):
    """c_k is the product of tanh(theta_0) to tanh(theta_k), for a learned theta."""

    learned = True

    def coefficients(self, theta: Tensor) -> Tensor:
        return theta.tanh().cumprod(0)
