"""The feature maps f of the propagation `kernelized`, whose P[i, j] is proportional to f(q_i) . f(k_j)."""

import math

import torch
from torch import Tensor, nn

from unified.ops.affine import linear
from unified.slots.registry import Count, Length, Registry

TINY = 1e-6


class FeatureMap(nn.Module):
    """Maps queries or keys [rows, heads, width] to features [rows, heads, any number] whose products are positive.

    It is built with the `width` of one head. Keyword-only arguments are its options.
    """

    random = False
    """It is given a `projection` [count, width] of orthogonal normal rows, which all ranks redraw alike."""
    logarithmic = False
    """It returns the logarithms of the features, which might overflow or vanish."""
    adds_identity = False
    """P is I + f(Q) f(K)^T / n, before its rows are normalised."""
    gumbel_samples = 0
    """A `logarithmic` map is averaged over this many draws of Gumbel noise on the keys, in training."""
    temperature = 1.0
    """That noise is divided by this."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        raise NotImplementedError


FEATURE_MAPS = Registry("a kernel feature map", FeatureMap)


def append_one(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones(*x.shape[:-1], 1)], -1)


@FEATURE_MAPS.register("elu")
class EluPlusOne(FeatureMap):
    """elu(x) + 1."""

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        return torch.where(x > 0, x + 1, x.clamp(max=0).exp())


@FEATURE_MAPS.register("sigmoid")
class Sigmoid(FeatureMap):
    """sigmoid(x)."""

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        return x.sigmoid()


@FEATURE_MAPS.register("relu")
class RandomReLU(FeatureMap):
    """relu of orthogonal random projections of x."""

    random = True

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        assert projection is not None
        return linear(x, projection.to(x)).relu() + 1e-3


@FEATURE_MAPS.register("positive")
class PositiveRandom(FeatureMap):
    """Performer's positive random features, whose products estimate those of softmax without bias."""

    random = logarithmic = True

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        assert projection is not None
        x = x * (x.shape[-1] ** -0.25 / math.sqrt(self.temperature))
        return linear(x, projection.to(x)) - x.square().sum(-1, keepdim=True) / 2


@FEATURE_MAPS.register("gumbel")
class Gumbel(PositiveRandom):
    """`positive` at a `temperature`. In training it is averaged over `samples` draws of Gumbel noise on the keys."""

    def __init__(self, width: int, *, temperature: Length = 0.25, samples: Count = 3) -> None:
        super().__init__(width)
        self.temperature = temperature
        self.gumbel_samples = samples


def _to_unit_length(x: Tensor) -> Tensor:
    x = x.masked_fill(x == 0, TINY)  # So that every row has a direction.
    return x * x.square().sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()


@FEATURE_MAPS.register("sgformer")
class SGFormer(FeatureMap):
    """With queries and keys of unit length, P is proportional to I + Q K^T / n."""

    adds_identity = True

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        return _to_unit_length(x)


@FEATURE_MAPS.register("difformer")
class DIFFormer(FeatureMap):
    """With queries and keys of unit length, P[i, j] is proportional to 1 + q_i . k_j."""

    def forward(self, x: Tensor, projection: Tensor | None) -> Tensor:
        return append_one(_to_unit_length(x))
