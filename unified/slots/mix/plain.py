"""The common fillings of the mix slot."""

from collections.abc import Iterable
from functools import reduce
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from unified.errors import LayerError, WidthError
from unified.slots.filling import ANY_LAYOUT, Destinations, Shape
from unified.slots.maps import glorot, matrices
from unified.slots.mix.base import Additive, Groups, Mix
from unified.slots.registry import filling


def _concatenate(pieces: Iterable[Tensor]) -> Tensor:
    pieces = list(pieces)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


@filling("mix", "sum")
class Sum(Mix):
    """The sum."""

    linear = True
    layouts = ANY_LAYOUT
    additive: Additive | None = "added"
    offers = frozenset({"column_by_column"})

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        return reduce(torch.add, (run.squeeze(1) if run.shape[1] == 1 else run.sum(1) for run in chain(*groups)))


@filling("mix", "mean")
class Mean(Sum):
    """The mean."""

    additive = None

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        return super().forward(groups, destinations) / sum(self.shape.groups)


@filling("mix", "concat")
class Concat(Mix):
    """Side by side. Several groups `share` the layer's width, or each fills it and they `stack` or `add`."""

    linear = True
    layouts = ANY_LAYOUT
    offers = frozenset({"concatenation"})

    def __init__(self, shape: Shape, *, groups: Literal["share", "stack", "add"] = "share") -> None:
        super().__init__(shape)
        self.groups = groups

    def shares(self, group: int) -> int:
        return sum(self.shape.groups) if self.groups == "share" else self.shape.groups[group]

    def fit(self, widths: list[int]) -> int:
        totals = [count * width for count, width in zip(self.shape.groups, widths, strict=True)]
        self.width = super().fit(totals) if self.groups == "add" else sum(totals)
        if self.groups == "share" and set(widths) == {-(-self.shape.width // self.shares(0))}:
            self.width = self.shape.width  # Where shares were rounded up, the last is cut short.
        self.additive = "beside" if set(totals) == {self.width} else None
        return self.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        rows = [_concatenate(run.flatten(1) for run in group) for group in groups]
        mixed = reduce(torch.add, rows) if self.groups == "add" else _concatenate(rows)
        return mixed if mixed.shape[1] == self.width else mixed[:, : self.width]


@filling("mix", "gate")
class Gate(Mix):
    """Each of `model.heads` heads adds up the channels with weights that are linear in the row's own state."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = glorot(shape.state, shape.heads * sum(shape.groups), bias=True)

    def shares(self, group: int) -> int:
        return self.shape.heads

    def fit(self, widths: list[int]) -> int:
        return self.shape.heads * super().fit(widths)

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        gates = self.map(destinations.h).unflatten(1, (self.shape.heads, -1))
        return (gates @ _concatenate(chain(*groups))).flatten(1)


@filling("mix", "semantic_attention")
class SemanticAttention(Mix):
    """Weighs each relation's or path's relu(C) by a softmax of q . mean of tanh(W relu(C) + b) over the whole graph."""

    by_relation = global_support = True
    requires = {"channels": "views"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.key = glorot(shape.width, shape.width, bias=True)
        self.query = matrices(1, shape.width)

    def shares(self, group: int) -> int:
        return self.shape.groups[group]

    def fit(self, widths: list[int]) -> int:
        if {count * width for count, width in zip(self.shape.groups, widths, strict=True)} != {self.shape.width}:
            raise WidthError("the mix slot's `semantic_attention` needs a message slot that fills the layer's width")
        return self.shape.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        views = torch.stack([run.flatten(1) for run in chain(*groups)], 1).relu()
        scores = destinations.graph.mean(self, destinations.ntype, self.key(views).tanh() @ self.query[0])
        return (scores.softmax(1).to(views.dtype)[..., None] * views).sum(1)


@filling("mix", "channel_attention")
class ChannelAttention(Mix):
    """The first channel C_0, plus the others under a softmax over k of a . [C_0, C_k]."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if sum(shape.groups) < 2:
            raise LayerError("the mix slot's `channel_attention` needs a channels slot of several")
        self.score = glorot(2 * shape.width, 1)

    def fit(self, widths: list[int]) -> int:
        if super().fit(widths) != self.shape.width:
            raise WidthError("the mix slot's `channel_attention` needs a message slot of the layer's width")
        return self.shape.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        first, others = _concatenate(chain(*groups)).tensor_split([1], 1)
        shares = self.score(torch.cat([first.expand_as(others), others], 2)).softmax(1)
        return first[:, 0] + (shares * others).sum(1)
