"""The mix of heads that hold spherical tensors."""

from itertools import chain

import torch
from torch import Tensor

from unified.slots.filling import Destinations
from unified.slots.mix.base import Groups, Mix
from unified.slots.registry import filling


@filling("mix", "concat_tensors")
class ConcatTensors(Mix):
    """The channels' features side by side, within each of the nine components of their tensors."""

    linear = True
    layouts = frozenset({"tensors"})
    offers = frozenset({"tensor_concatenation"})
    requires = {"message": "tensor_heads"}

    def shares(self, group: int) -> int:
        return sum(self.shape.groups)

    def fit(self, widths: list[int]) -> int:
        return sum(count * width for count, width in zip(self.shape.groups, widths, strict=True))

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        by_component = [run.unflatten(2, (9, -1)).transpose(1, 2).flatten(2) for run in chain(*groups)]
        return torch.cat(by_component, 2).flatten(1)
