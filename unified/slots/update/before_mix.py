"""The part of an update that comes before the mix, for layers that transform their channels before combining them.

GPS normalises its local and its global branch before it adds them, and NAGphormer runs a Transformer over its hops
before it weighs them. Such work has weights and residuals, which a mix may not have, so it belongs to the update.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.slots.filling import Filling, Shape
from unified.slots.maps import FUNCTIONS, Dropout, Function, glorot, perceptron
from unified.slots.registry import Count, Registry
from unified.slots.token_blocks import SoftmaxBlock, TanhBlock

Contributions = Sequence[Iterable[Tensor]]


class BeforeMix(Filling):
    """Maps the ego term and each group's contributions to the contributions that the mix combines."""

    takes_ego = False
    """It uses up the ego term, so the rest of the update is given none. Each node type then has its own."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    @classmethod
    def fit(cls, shape: Shape, widths: list[int]) -> tuple[tuple[int, ...], list[int]]:
        """Given the width of each group's messages, returns how many channels, of what width, each of its own has."""
        return shape.groups, widths

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        raise NotImplementedError


BEFORE_MIX = Registry("a step before the mix", BeforeMix)


@BEFORE_MIX.register("activation")
class ChannelActivation(BeforeMix):
    """Each channel C becomes function(C)."""

    def __init__(self, shape: Shape, *, function: Function = "relu") -> None:
        super().__init__(shape)
        self.function = FUNCTIONS[function]()

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        return [[self.function(run) for run in group] for group in contributions]


@BEFORE_MIX.register("soft_selection")
class SoftSelection(BeforeMix):
    """Each channel C_k becomes softmax(a)_k C_k / |C_k|, for learned a."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.logits = nn.Parameter(torch.zeros(sum(shape.groups)))

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        groups = [list(group) for group in contributions]
        shares = iter(self.logits.softmax(0)[:, None].split([run.shape[1] for run in chain(*groups)]))
        return [[next(shares) * _to_unit_length(run) for run in group] for group in groups]


def _to_unit_length(x: Tensor) -> Tensor:
    """Unlike `normalize`, it has finite second derivatives at 0, which is what an isolated node receives."""
    return x * x.square().sum(-1, keepdim=True).clamp(min=1e-12).rsqrt()


class _Branches(BeforeMix):
    """A branch is a run of channels that fills the layer's width. Usually that is one group."""

    takes_ego = True
    requires = {"mix": "concatenation"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.width = shape.width
        self.count = len(shape.groups)

    @classmethod
    def fit(cls, shape: Shape, widths: list[int]) -> tuple[tuple[int, ...], list[int]]:
        total = sum(channels * width for channels, width in zip(shape.groups, widths, strict=True))
        count, left_over = divmod(total, shape.width)
        if not count or left_over >= sum(shape.groups):  # Shares that were rounded up leave less than that over.
            raise WidthError(
                f"the update slot's `before_mix` needs branches of width {shape.width}, and the message slot gives "
                f"{total} in all; use the message `linear`"
            )
        return (1,) * count, [shape.width] * count

    def branches(self, contributions: Contributions) -> Sequence[Tensor]:
        side_by_side = torch.cat([run.flatten(1) for run in chain(*contributions)], 1)
        return side_by_side.split(self.width, 1)[: self.count]


def _require_ego(shape: Shape, name: str, optional: bool) -> None:
    if shape.kept != shape.width and not (optional and not shape.kept):
        raise WidthError(f"`before_mix: {name}` needs an ego term of width {shape.width}; use the ego `linear`")


@BEFORE_MIX.register("mlp")
class BranchMLP(_Branches):
    """Each branch C becomes MLP(ego + C), with an MLP of its own that ends in `function` if it is `closed`.

    With `eps`, each branch is a GIN: it learns an eps of its own, and reads (1 + eps) ego + C.
    """

    def __init__(self, shape: Shape, *, function: Function = "relu", closed: bool = True, eps: bool = False) -> None:
        super().__init__(shape)
        _require_ego(shape, "mlp", optional=not eps)
        widths = [shape.width] * 3
        self.maps = nn.ModuleList(perceptron(*widths, function=function, closed=closed) for _ in range(self.count))
        self.eps = nn.Parameter(torch.zeros(self.count)) if eps else None

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        inputs = [branch if ego is None else ego + branch for branch in self.branches(contributions)]
        if self.eps is not None:
            inputs = [x + eps * ego for x, eps in zip(inputs, self.eps, strict=True)]
        return [[mlp(x)[:, None]] for mlp, x in zip(self.maps, inputs, strict=True)]


@BEFORE_MIX.register("residual_norm")
class ResidualNorm(_Branches):
    """The first branch C becomes norm(ego + C + b), and each later one norm(ego + W C + b)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        _require_ego(shape, "residual_norm", optional=False)
        self.bias = nn.Parameter(torch.zeros(shape.width))
        self.maps = nn.ModuleList(glorot(shape.width, shape.width, bias=True) for _ in range(self.count - 1))
        self.norms = nn.ModuleList(nn.LayerNorm(shape.width) for _ in range(self.count))
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        results = []
        for index, branch in enumerate(self.branches(contributions)):
            branch = self.maps[index - 1](branch) if index else branch + self.bias
            results.append([self.norms[index](ego + self.dropout(branch))[:, None]])
        return results


@BEFORE_MIX.register("transformer")
class ChannelTransformer(BeforeMix):
    """A row's channels are the tokens of `blocks` pre-norm Transformer blocks, which a layer norm follows.

    With `attention: tanh`, channel k weighs tanh(q . k) times a learned bias that starts at 1 / (k + 1), each channel
    has its own perceptron ahead of its query and key, and no norm follows.
    """

    offers = frozenset({"transformer_attention"})

    def __init__(self, shape: Shape, *, blocks: Count = 1, attention: Literal["softmax", "tanh"] = "softmax") -> None:
        super().__init__(shape)
        if shape.width % shape.heads:
            raise LayerError(f"model.heads is {shape.heads}, which does not divide model.hidden, {shape.width}")
        sizes = (shape.width, shape.heads, shape.dropout)
        is_softmax = attention == "softmax"
        self.blocks = nn.ModuleList(
            SoftmaxBlock(*sizes) if is_softmax else TanhBlock(*sizes, sum(shape.groups)) for _ in range(blocks)
        )
        self.norm = nn.LayerNorm(shape.width) if is_softmax else nn.Identity()

    @classmethod
    def fit(cls, shape: Shape, widths: list[int]) -> tuple[tuple[int, ...], list[int]]:
        if set(widths) != {shape.width}:
            raise WidthError("`before_mix: transformer` needs message and mix slots that give channels the full width")
        return shape.groups, widths

    def forward(self, ego: Tensor | None, contributions: Contributions) -> Contributions:
        groups = [list(group) for group in contributions]
        tokens = torch.cat(list(chain(*groups)), 1)
        for block in self.blocks:
            tokens = block(tokens)
        runs = iter(self.norm(tokens).split([run.shape[1] for run in chain(*groups)], 1))
        return [[next(runs) for _ in group] for group in groups]
