"""A least-squares fit of graphs' labels to the sums of their nodes' features, which leaves the model the rest.

A label such as an energy is mostly a sum over atoms, far larger than the part that depends on their arrangement.
"""

from typing import Any

import torch
from torch import Tensor, nn

_GRAPHS_FOR_EACH_FEATURE = 10  # With fewer, the fit would take up noise.
MOST_FEATURES = 512


class LeastSquares(nn.Module):
    coefficients: Tensor

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(outputs, features, dtype=torch.float64))

    def summarize(self, sums: Any, values: Tensor) -> Tensor:
        """For each output, the Gram matrix of [1, sums, value] over the graphs where the value is known."""
        rows = (torch.cat([torch.ones_like(y), sums, y], 1)[y[:, 0].isfinite()] for y in values.split(1, 1))
        return torch.stack([own.T @ own for own in rows])

    def fit(self, grams: Tensor) -> None:
        """The intercept is left out, since the labels' mean is fitted afterwards."""
        counts = grams[:, :1, :1].clamp(min=1)
        centred = (grams - grams[:, :, :1] * grams[:, :1] / counts)[:, 1:, 1:]
        solved = torch.linalg.lstsq(centred[:, :-1, :-1], centred[:, :-1, -1:], rcond=1e-9, driver="gelsd").solution
        self.coefficients.copy_(solved[..., 0] * (counts[:, 0] >= _GRAPHS_FOR_EACH_FEATURE * solved.shape[1]))

    def forward(self, sums: Tensor) -> Tensor:
        return sums @ self.coefficients.T
