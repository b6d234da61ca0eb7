"""Banks of filters, whose channels are other polynomials of M than the terms of the recurrence."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph.indexing import upload
from unified.slots.filling import Shape
from unified.slots.propagation.bases import BASES
from unified.slots.propagation.fitted_filters import bernstein_values, chebyshev_fit
from unified.slots.propagation.polynomial import LoopWeight, Operator, Polynomial, channel_of
from unified.slots.registry import Length, filling


@filling("propagation", "higher_terms")
class HigherTerms(Polynomial):
    """P_k = B_(k+1)(M): the terms of `polynomial` without the identity. A single channel is one hop."""

    requires: Mapping[str, str] = {}

    def __init__(
        self,
        shape: Shape,
        *,
        operator: Operator = "renormalized",
        basis: Annotated[Any, AfterValidator(BASES.check)] = "power",
        self_loop: LoopWeight = 1.0,
    ) -> None:
        super().__init__(
            replace(shape, channels=shape.channels + 1), operator=operator, basis=basis, self_loop=self_loop
        )

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        for k, term in enumerate(islice(terms, 1, None)):
            yield channel_of(term, k)


class FilterBank(Polynomial):
    """P_k is the sum over j of T[k, j] B_j(M). A subclass gives T."""

    def mixing(self, like: Tensor) -> Tensor:
        """Returns T, [channels, hops + 1], on the device of `like`."""
        raise NotImplementedError

    def combine(self, terms: Iterable[Tensor]) -> Iterator[Tensor]:
        stacked = torch.stack(list(terms))
        mixing = self.mixing(stacked).to(stacked.dtype)
        if stacked.shape[2] == 1:
            yield from torch.tensordot(mixing, stacked, 1)
        else:
            yield from (mixing.T[:, None, :, None] * stacked).sum(0).split(1, 1)


@filling("propagation", "beta_wavelets")
class BetaWavelets(FilterBank):
    """P_k = (L / 2)^k (I - L / 2)^(K - k) / Beta(k + 1, K - k + 1), for L = L_sym: K + 1 bands, from low to high."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, operator="laplacian", basis="chebyshev")
        nodes, fit = chebyshev_fit(self.hops)
        self.wavelets = shape.channels * (fit @ bernstein_values(self.hops, nodes)).T

    def mixing(self, like: Tensor) -> Tensor:
        return upload(torch.from_numpy(self.wavelets).contiguous(), like.device)


@filling("propagation", "cayley")
class Cayley(FilterBank):
    """I, and then the real and the imaginary part of each power of (h L - i I) (h L + i I)^-1, for a learned `zoom` h.

    L is L_sym, and each inverse is that many of Jacobi's `iterations`. A power thus reads one more hop than that.
    """

    requires: Mapping[str, str] = {}

    def __init__(self, shape: Shape, *, zoom: Length = 1.0, iterations: Annotated[int, Field(ge=0, le=15)] = 3) -> None:
        self.order = shape.channels // 2
        if not self.order:
            raise LayerError("the propagation slot's `cayley` needs a channels slot of several, such as three `heads`")
        super().__init__(replace(shape, channels=self.order * (iterations + 1) + 1), operator="laplacian")
        self.count = shape.channels
        self.iterations = iterations
        self.zoom = nn.Parameter(torch.tensor(zoom))

    def mixing(self, like: Tensor) -> Tensor:
        """Runs the iterations on polynomials of M = I - L, held as their real and their imaginary coefficients."""
        h = self.zoom
        identity = nn.functional.pad(h.new_ones(1), (0, self.hops))
        power = torch.stack([identity, torch.zeros_like(identity)])

        def times_m(polynomial: Tensor) -> Tensor:
            return nn.functional.pad(polynomial[:, :-1], (1, 0))

        def times_h_minus_i(polynomial: Tensor) -> Tensor:
            real, imaginary = polynomial
            return torch.stack([h * real + imaginary, h * imaginary - real])

        def over_diagonal(polynomial: Tensor) -> Tensor:
            return times_h_minus_i(polynomial) / (h * h + 1)

        rows = [identity]
        for _ in range(self.order):
            power = start = over_diagonal(times_h_minus_i(power) - h * times_m(power))
            for _ in range(self.iterations):
                power = start + over_diagonal(h * times_m(power))
            rows += power.unbind()
        return torch.stack(rows[: self.count])
