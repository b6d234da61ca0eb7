"""Updates of states that move with the positions. None has dropout."""

import torch
from torch import Tensor, nn

from unified.slots.filling import Shape
from unified.slots.maps import glorot, matrices, perceptron
from unified.slots.registry import filling
from unified.slots.update.base import Update, added, require_kept, require_mixed


@filling("update", "coordinate")
class Coordinate(Update):
    """h' = MLP([h, sum of m]), and x' = x + the mean of the steps that the messages hold."""

    layouts, only_with = frozenset({"coordinates"}), {"message": ("coordinate",), "ego": ("identity",)}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_mixed(shape, shape.state + 1, "coordinate")
        self.scalars, self.width = shape.width, shape.state
        self.map = perceptron(2 * shape.width, shape.width, shape.width, function="silu")

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        (h, x), (heard, steps, count) = ego.tensor_split([self.scalars], 1), mixed.tensor_split([self.scalars, -1], 1)
        return torch.cat([self.map(torch.cat([h, heard], 1)), x + steps / torch.where(count > 0, count, 1)], 1)


@filling("update", "scalar_vector")
class ScalarVector(Update):
    """After ego + mixed, [a, b, c] = MLP([s, |V v|]); then s gains a + b <U v, V v>, and v gains c U v."""

    layouts = frozenset({"vectors"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "scalar_vector", optional=True)
        require_mixed(shape, shape.state, "scalar_vector")
        width, self.width, self.parts = shape.width, shape.state, (shape.state // shape.width, shape.width)
        self.mix, self.map = glorot(width, 2 * width), perceptron(2 * width, width, 3 * width, function="silu")

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        scalars, vectors = added(ego, mixed).unflatten(1, self.parts).tensor_split([1], 1)
        u, v = self.mix(vectors).chunk(2, 2)
        a, b, c = self.map(torch.cat([scalars, (v.square().sum(1, keepdim=True) + 1e-8).sqrt()], 2)).chunk(3, 2)
        return torch.cat([scalars + a + b * (u * v).sum(1, keepdim=True), vectors + c * u], 1).flatten(1)


@filling("update", "tensor_gate")
class TensorGate(Update):
    """Each degree of ego + mixed has its own W. Scalars then pass silu, and a tensor t becomes sigmoid(|t| + b) t."""

    layouts = frozenset({"tensors"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "tensor_gate", optional=True)
        require_mixed(shape, shape.state, "tensor_gate")
        self.width, self.weight = shape.state, matrices(3, shape.width, shape.width)
        self.bias = nn.Parameter(torch.zeros(3, shape.width))

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        degrees = added(ego, mixed).unflatten(1, (9, self.width // 9)).split([1, 3, 5], 1)
        scalars, *tensors = map(torch.matmul, degrees, self.weight)
        gated = [
            t * ((t.square().sum(1, keepdim=True) + 1e-8).sqrt() + b).sigmoid()
            for t, b in zip(tensors, self.bias[1:], strict=True)
        ]
        return torch.cat([nn.functional.silu(scalars + self.bias[0]), *gated], 1).flatten(1)


@filling("update", "residual_stack")
class ResidualStack(Update):
    """A residual block of silu(W ego + b) + mixed; then silu of one more map, plus ego; then two more blocks."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = shape.width
        require_kept(shape, width, "residual_stack")
        require_mixed(shape, width, "residual_stack")
        self.own, self.map = (perceptron(width, width, function="silu", closed=True) for _ in range(2))
        self.blocks = nn.ModuleList(perceptron(width, width, width, function="silu", closed=True) for _ in range(3))

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        x = self.own(ego) + mixed
        x = self.map(x + self.blocks[0](x)) + ego
        x = x + self.blocks[1](x)
        return x + self.blocks[2](x)
