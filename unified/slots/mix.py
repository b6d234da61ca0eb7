"""MIX: how channels combine. Each maps [rows, channels, width] to [rows, mixed width]."""

from torch import Tensor, nn

from unified.slots.registry import filling


class Mix(nn.Module):
    concatenates = False
    """The channels divide the layer's width among them, rather than each having all of it."""


@filling("mix", "sum")
class Sum(Mix):
    def forward(self, contributions: Tensor) -> Tensor:
        return contributions.squeeze(1) if contributions.shape[1] == 1 else contributions.sum(1)


@filling("mix", "mean")
class Mean(Mix):
    def forward(self, contributions: Tensor) -> Tensor:
        return contributions.mean(1)


@filling("mix", "concat")
class Concat(Mix):
    concatenates = True

    def forward(self, contributions: Tensor) -> Tensor:
        return contributions.flatten(1)
