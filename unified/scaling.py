"""Scales each feature by statistics of the training rows. They are buffers, so they travel with the weights."""

from typing import Literal

import torch
from torch import Tensor, nn

Scaling = Literal["none", "standardize", "minmax"]


class Scaler(nn.Module):
    """A feature that is constant in training is shifted to 0 and not scaled. Nothing is clipped.

    >>> scaler = Scaler("minmax", 1)
    >>> scaler.fit(scaler.summarize(torch.tensor([[0.0], [10.0]]))[None])
    >>> scaler(torch.tensor([[5.0]]))
    tensor([[0.5000]])
    """

    shift: Tensor
    spread: Tensor

    def __init__(self, kind: Scaling, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def summarize(self, rows: Tensor) -> Tensor:
        """[5, width]: the count, mean, variance, least and greatest of each feature."""
        if not len(rows):
            return torch.tensor([0, 0, 0, torch.inf, -torch.inf]).double()[:, None].expand(5, rows.shape[1])
        rows = rows.double()
        mean = rows.mean(0)
        return torch.stack([torch.full_like(mean, len(rows)), mean, rows.var(0, correction=0), *rows.aminmax(dim=0)])

    def fit(self, summaries: Tensor) -> None:
        """From the stacked summaries of all the sets of training rows."""
        counts, means, variances, lows, highs = summaries.unbind(1)
        shares, low, high = counts / counts.sum(0), lows.amin(0), highs.amax(0)
        mean = (shares * means).sum(0)
        deviation = (shares * (variances + (means - mean) ** 2)).sum(0).sqrt()
        shift, spread = (low, high - low) if self.kind == "minmax" else (mean, deviation)
        self.shift.copy_(shift)
        self.spread.copy_(torch.where(high > low, spread, 1))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.shift) / self.spread
