"""The step before the mix that finishes kernelized attention, once its keys and values have been summed."""

from itertools import chain

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.slots.filling import Shape, at_least_float32
from unified.slots.maps import Heads
from unified.slots.propagation.feature_maps import TINY, EluPlusOne
from unified.slots.update.before_mix import BEFORE_MIX, BeforeMix, Contributions


@BEFORE_MIX.register("query")
class Query(BeforeMix):
    """Each channel's sums of `keyed_values` become their weighted mean under the query elu(W ego + b) + 1.

    Each channel has a learned weight, which a learned softmax shares among the heads in all but the first.
    """

    takes_ego = True
    offers = frozenset({"transformer_attention"})
    requires = {"message": "keyed_values"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if not shape.kept:
            raise WidthError("`before_mix: query` makes its queries from the ego term; use the ego `identity`")
        count = sum(shape.groups)
        self.query = Heads(shape.kept, shape.heads, shape.width // shape.heads, bias=True)
        self.feature_map = EluPlusOne(shape.width // shape.heads)
        self.channel_weights = nn.Parameter(torch.ones(count, 1))
        self.head_logits = nn.Parameter(torch.zeros(count - 1, shape.heads))

    @classmethod
    def fit(cls, shape: Shape, widths: list[int]) -> tuple[tuple[int, ...], list[int]]:
        return shape.groups, [shape.width] * len(widths)

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        query = at_least_float32(self.feature_map(self.query(ego), None))
        heads, head_width = query.shape[1:]
        groups = [list(group) for group in contributions]
        answers = [
            (query[:, None, :, :, None] * run.unflatten(2, (heads, head_width, head_width + 1))).sum(3)
            for run in chain(*groups)
        ]
        sums, mass = torch.cat(answers, 1).tensor_split([-1], 3)
        weights = self.channel_weights * nn.functional.pad(self.head_logits.softmax(1), (0, 0, 1, 0), value=1)
        means = (weights[..., None] * sums / mass.clamp(min=TINY)).flatten(2)
        return [[run] for run in means.split([sum(run.shape[1] for run in group) for group in groups], 1)]
