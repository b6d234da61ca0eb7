"""MIX: how channels combine."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.slots.filling import ANY_LAYOUT, Destinations, Filling, Shape
from unified.slots.maps import Dropout, glorot, matrices, perceptron
from unified.slots.registry import Count, base_of, filling

Additive = Literal["added", "beside"]
Groups = Sequence[Iterable[Tensor]]
"""For each group, its channels' contributions in runs of [rows, channels, width]. They come as they are made."""


@base_of("mix")
class Mix(Filling):
    """Maps `Groups` and a `Destinations` to [rows, mixed width]."""

    by_relation = False
    """It takes each relation's contribution apart. For every other mix they are added."""
    additive: Additive | None = None
    """It only adds up its groups, whose own channels are `added` too, or laid `beside` each other."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def shares(self, group: int) -> int:
        """Into how many shares a channel of this group divides the layer's width."""
        return 1

    def fit(self, widths: list[int]) -> int:
        """The mixed width, given that of each group's messages."""
        if len(set(widths)) > 1:
            raise WidthError(
                f"the message slot gives the widths {sorted(set(widths))}, but the mix slot takes just one"
            )
        return widths[0]


def _joined(pieces: Iterable[Tensor]) -> Tensor:
    pieces = list(pieces)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


@filling("mix", "sum")
class Sum(Mix):
    """The sum."""

    linear, layouts = True, ANY_LAYOUT
    additive: Additive | None = "added"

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

    linear, layouts = True, ANY_LAYOUT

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
        rows = [_joined(run.flatten(1) for run in group) for group in groups]
        mixed = reduce(torch.add, rows) if self.groups == "add" else _joined(rows)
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
        return (self.map(destinations.h).unflatten(1, (self.shape.heads, -1)) @ _joined(chain(*groups))).flatten(1)


@filling("mix", "semantic_attention")
class SemanticAttention(Mix):
    """Weighs each relation's relu(C) by a softmax of q . mean of tanh(W relu(C) + b) over the whole graph."""

    by_relation = global_support = True
    only_with = {"channels": ("relations",)}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.key, self.query = glorot(shape.width, shape.width, bias=True), matrices(1, shape.width)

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


@filling("mix", "token_attention")
class TokenAttention(Mix):
    """A row's channels are tokens of `blocks` pre-norm Transformer blocks; the first then attends to the others."""

    def __init__(self, shape: Shape, *, blocks: Count = 1) -> None:
        super().__init__(shape)
        if shape.width % shape.heads or sum(shape.groups) < 2:
            raise LayerError(
                "the mix slot's `token_attention` needs a channels slot of several, and heads that divide the width"
            )
        self.blocks = nn.ModuleList(_TokenBlock(shape) for _ in range(blocks))
        self.norm, self.score = nn.LayerNorm(shape.width), glorot(2 * shape.width, 1)

    def fit(self, widths: list[int]) -> int:
        if super().fit(widths) != self.shape.width:
            raise WidthError("the mix slot's `token_attention` needs a message slot of the layer's width")
        return self.shape.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        tokens = _joined(chain(*groups))
        for block in self.blocks:
            tokens = block(tokens)
        own, others = self.norm(tokens).tensor_split([1], 1)
        return own[:, 0] + (self.score(torch.cat([own.expand_as(others), others], 2)).softmax(1) * others).sum(1)


class _TokenBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads, self.dropout = shape.width, shape.heads, Dropout(shape.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project, self.out = glorot(width, 3 * width, bias=True), glorot(width, width, bias=True)
        self.feed = perceptron(width, 2 * width, width, function="gelu")

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(self.norms[0](tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heard = (query @ key.mT / key.shape[-1] ** 0.5).softmax(-1) @ value
        tokens = tokens + self.dropout(self.out(heard.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.feed(self.norms[1](tokens)))
