"""A least-squares fit of graphs' labels to the sums of their nodes' features, which leaves the model the rest.

A label such as an energy is mostly a sum over atoms, far larger than the part that depends on their arrangement.
"""

from typing import Any

import torch
from torch import Tensor, nn

_GRAPHS_FOR_EACH_FEATURE = 10  # With fewer, the fit would take up noise.
MOST_FEATURES = 512


class LeastSquares(nn.Module):
    """A linear map from a graph's summed features [graphs, features] to its labels, which is fitted and not trained."""

    coefficients: Tensor

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(outputs, features, dtype=torch.float64))

    def summarize(self, sums: Any, labels: Tensor) -> Tensor:
        """Returns, for each output, the Gram matrix of [1, sums, label] over the graphs whose label is known."""
        grams = []
        for label in labels.split(1, 1):
            rows = torch.cat([torch.ones_like(label), sums, label], 1)
            rows = rows[label[:, 0].isfinite()]
            grams.append(rows.T @ rows)
        return torch.stack(grams)

    def fit(self, grams: Tensor) -> None:
        """Solves the normal equations. The intercept is left out, since the labels' mean is fitted afterwards."""
        num_graphs = grams[:, :1, :1].clamp(min=1)
        centred = (grams - grams[:, :, :1] * grams[:, :1] / num_graphs)[:, 1:, 1:]
        solution = torch.linalg.lstsq(centred[:, :-1, :-1], centred[:, :-1, -1:], rcond=1e-9, driver="gelsd").solution
        has_enough_graphs = num_graphs[:, 0] >= _GRAPHS_FOR_EACH_FEATURE * solution.shape[1]
        self.coefficients.copy_(torch.where(has_enough_graphs, solution[..., 0], 0))

    def forward(self, sums: Tensor) -> Tensor:
        return sums @ self.coefficients.T
