"""Updates that are a step of a dynamical system: antisymmetric, diffusive, gated by a rate, or reversible."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.ops.affine import Product, affine
from unified.slots.filling import Shape
from unified.slots.maps import matrices
from unified.slots.registry import Length, filling
from unified.slots.update.base import Update, between_layers, require_kept, require_mixed


@filling("update", "antisymmetric_step")
class AntisymmetricStep(Update):
    """ego + step * tanh((W - W^T - gamma I) ego + mixed + b), then dropout: one step of Euler's method."""

    def __init__(self, shape: Shape, *, step: Length = 0.1, gamma: float = 0.1) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "antisymmetric_step")
        require_mixed(shape, shape.width, "antisymmetric_step")
        self.step = step
        self.gamma = gamma
        self.weight = matrices(shape.width, shape.width)
        self.bias = nn.Parameter(torch.zeros(shape.width))
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        matrix = self.weight - self.weight.T - self.gamma * torch.ones_like(self.bias).diag()
        return self.dropout(ego + self.step * affine([Product(ego, matrix)], [mixed], self.bias).tanh())


@filling("update", "diffusion_step")
class DiffusionStep(Update):
    """(1 + tanh(eps_k)) ego - elu(mixed), with a learned eps_k for each of `model.heads` shares of the width."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "diffusion_step")
        require_mixed(shape, shape.width, "diffusion_step")
        if shape.width % shape.heads:
            raise LayerError(f"model.heads is {shape.heads}, which does not divide model.hidden, {shape.width}")
        self.eps = nn.Parameter(torch.zeros(shape.heads, 1))

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        factors = (1 + self.eps.tanh()).expand(-1, self.width // len(self.eps)).flatten()
        return factors * ego - nn.functional.elu(mixed)


@filling("update", "rate_gate")
class RateGate(Update):
    """(1 - r) ego + r relu(m + b), then dropout, where mixed is [m, g] and each feature's rate r is tanh(g)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "rate_gate")
        if shape.mixed != 2 * shape.width:
            raise WidthError("the update slot's `rate_gate` needs a mix slot that stacks two groups of the full width")
        self.bias = nn.Parameter(torch.zeros(shape.width))
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        proposed, gradient = mixed.chunk(2, 1)
        return self.dropout(ego + gradient.tanh() * ((proposed + self.bias).relu() - ego))


@filling("update", "coupling")
class Coupling(Update):
    """Adds mixed + b to the first group of the ego term's columns, and moves that group to the end.

    If the message reads only the other groups, the step can be inverted.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "coupling")
        if shape.width % shape.mixed:
            raise WidthError(f"the update slot's `coupling` needs a mix slot whose width divides {shape.width}")
        self.bias = nn.Parameter(torch.zeros(shape.mixed))

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        first, others = ego.tensor_split([len(self.bias)], 1)
        return torch.cat([others, first + mixed + self.bias], 1)
