"""The norms that fillings hold inside a layer."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from unified.graph import Graph

_EPS = 1e-5
_MOMENTUM = 0.1


def standardize_rows(x: Tensor) -> Tensor:
    """Layer norm without a scale or a shift, for which the linear map that follows it stands in."""
    return nn.functional.layer_norm(x, x.shape[-1:])


class BatchNorm(nn.Module):
    """Normalises over the batch of all the ranks. Where that has under two rows, the running statistics serve."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, affine: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width), requires_grad=affine)
        self.bias = nn.Parameter(torch.zeros(width), requires_grad=affine)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, x: Tensor, graph: Graph, ntype: str) -> Tensor:
        mean = self.mean
        variance = self.variance
        if self.training:
            all_ranks = replace(graph.population, apart=False)
            count, total, squares = all_ranks.total(self, ntype, lambda rows: _power_sums(x[rows].double()))
            is_enough = count > 1  # It stays on the device, so that the host need not wait for it.
            count = count.clamp(min=2)
            batch_mean = total / count
            batch_variance = (squares / count - batch_mean**2).clamp(min=0)
            mean = torch.where(is_enough, batch_mean, self.mean)
            variance = torch.where(is_enough, batch_variance, self.variance)
            unbiased = torch.where(is_enough, batch_variance * count / (count - 1), self.variance)
            self.mean.lerp_(mean.detach().to(self.mean), _MOMENTUM)
            self.variance.lerp_(unbiased.detach().to(self.mean), _MOMENTUM)
        return torch.addcmul(self.bias, x - mean.to(x), (variance.to(x) + _EPS).rsqrt() * self.weight)

    def undo(self, x: Tensor) -> Tensor:
        """Returns the rows that the running statistics would map to `x`."""
        return (x - self.bias) / self.weight * (self.variance + _EPS).sqrt() + self.mean


def _power_sums(x: Tensor) -> Tensor:
    return torch.stack([x.new_full(x.shape[1:], len(x)), x.sum(0), (x * x).sum(0)])
