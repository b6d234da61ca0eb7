"""Updates of the models in which bonds have states. None has dropout."""

import math

import torch
from torch import Tensor, nn

from unified.errors import WidthError
from unified.slots.bond_maps import GatedMLP, ScaledDense, ScaledResidual, add_keeping_variance
from unified.slots.filling import Shape
from unified.slots.harmonics import Products
from unified.slots.maps import glorot, perceptron
from unified.slots.registry import Count, Length, filling
from unified.slots.tensor_maps import TensorLinear
from unified.slots.update.base import Update, require_kept, require_mixed


class BondUpdate(Update):
    """An update of the domain `line_graph`, whose ego term has the layer's width."""

    requires = {"domain": "line_graph"}

    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, name)


@filling("update", "gated_layer")
class GatedLayer(BondUpdate):
    """ego + silu(W mixed + b) * sigmoid(V mixed + c)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "gated_layer")
        self.map = GatedMLP(shape.mixed, shape.width)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return ego + self.map(mixed)


@filling("update", "normed_step")
class NormedStep(BondUpdate):
    """ego + silu(norm(W ego + b + mixed))."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "normed_step")
        require_mixed(shape, shape.width, "normed_step")
        self.map = glorot(shape.width, shape.width, bias=True)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return ego + nn.functional.silu(self.norm(self.map(ego) + mixed))


@filling("update", "scaled_blocks")
class ScaledBlocks(BondUpdate):
    """(ego + a dense layer and then residual `blocks` of mixed) / sqrt(2). Each part is scaled to keep the variance."""

    def __init__(self, shape: Shape, *, blocks: Count = 1) -> None:
        super().__init__(shape, "scaled_blocks")
        self.map = ScaledDense(shape.mixed, shape.width)
        self.blocks = nn.Sequential(*(ScaledResidual(shape.width) for _ in range(blocks)))

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        return add_keeping_variance(ego, self.blocks(self.map(mixed)))


@filling("update", "symmetric_blocks")
class SymmetricBlocks(BondUpdate):
    """R(ego + R(f(ego) + the sum of f(C) over the channels C)), for residual blocks R and dense layers f.

    The channels come in pairs, from a bond and from its reverse. Each sum is scaled to keep the variance.
    """

    requires = {"domain": "line_graph", "propagation": "symmetric_pairs", "mix": "concatenation"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "symmetric_blocks")
        channels = sum(shape.groups)
        if shape.mixed % channels:
            raise WidthError("the update slot's `symmetric_blocks` needs a mix slot with channels of one width")
        self.own = ScaledDense(shape.width, shape.width)
        self.widen = nn.ModuleList(ScaledDense(shape.mixed // channels, shape.width) for _ in range(channels))
        self.before = ScaledResidual(shape.width)
        self.after = ScaledResidual(shape.width)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        wide = [widen(channel) for widen, channel in zip(self.widen, mixed.chunk(len(self.widen), 1), strict=True)]
        total = add_keeping_variance(self.own(ego), *map(add_keeping_variance, wide[::2], wide[1::2]))
        return self.after(add_keeping_variance(ego, self.before(total)))


@filling("update", "edge_tensor_product")
class EdgeTensorProduct(Update):
    """The tensors become W T, for the Clebsch-Gordan products T of the ego's tensors with the mix's.

    The scalars x become (x + a u MLP([x, the scalars of T])) / sqrt(1 + a^2), for the envelope u and the `step` a.
    """

    layouts = frozenset({"edge_tensors"})

    def __init__(self, shape: Shape, *, step: Length = 0.5) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "edge_tensor_product")
        require_mixed(shape, shape.state, "edge_tensor_product")
        width = shape.width
        self.parts = shape.parts
        self.width = shape.state
        self.step = step
        self.products = Products()
        path_widths = [count * width for count in self.products.counts]
        self.latent = perceptron(width + path_widths[0], width, width, function="silu")
        self.map = TensorLinear(path_widths, [width] * 3)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        state = self.parts.split(ego)
        blocks = self.products.with_tensors(state["tensors"], self.parts.split(mixed)["tensors"])
        paths = [block.flatten(2) for block in blocks]
        change = state["envelope"] * self.latent(torch.cat([state["scalars"], paths[0][:, 0]], 1))
        scalars = (state["scalars"] + self.step * change) / math.hypot(1, self.step)
        return self.parts.join(scalars=scalars, tensors=torch.cat(self.map(paths), 1), envelope=state["envelope"])
