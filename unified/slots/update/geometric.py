"""Updates of states that move with the positions. None has dropout."""

import torch
from torch import Tensor, nn

from unified.slots.filling import Shape
from unified.slots.geometry import feature_lengths
from unified.slots.maps import glorot, matrices, perceptron
from unified.slots.registry import filling
from unified.slots.update.base import Update, added, require_kept, require_mixed


@filling("update", "coordinate")
class Coordinate(Update):
    """h' = MLP([h, sum of m]), and x' = x + the mean of the steps that the messages hold."""

    layouts = frozenset({"coordinates"})
    requires = {"message": "coordinate_steps", "ego": "whole_state"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_mixed(shape, shape.state + 1, "coordinate")
        self.parts = shape.parts
        self.width = shape.state
        self.map = perceptron(2 * shape.width, shape.width, shape.width, function="silu")

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        state = self.parts.split(ego)
        sums, count = mixed.tensor_split([-1], 1)
        received = self.parts.split(sums)
        return self.parts.join(
            scalars=self.map(torch.cat([state["scalars"], received["scalars"]], 1)),
            coordinates=state["coordinates"] + received["coordinates"] / torch.where(count > 0, count, 1),
        )


@filling("update", "scalar_vector")
class ScalarVector(Update):
    """After ego + mixed, [a, b, c] = MLP([s, |V v|]); then s gains a + b <U v, V v>, and v gains c U v."""

    layouts = frozenset({"vectors"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "scalar_vector", optional=True)
        require_mixed(shape, shape.state, "scalar_vector")
        self.parts = shape.parts
        self.width = shape.state
        self.mix = glorot(shape.width, 2 * shape.width)
        self.map = perceptron(2 * shape.width, shape.width, 3 * shape.width, function="silu")

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        state = self.parts.split(added(ego, mixed))
        scalars = state["scalars"][:, None]
        u, v = self.mix(state["vectors"]).chunk(2, 2)
        a, b, c = self.map(torch.cat([scalars, feature_lengths(v)], 2)).chunk(3, 2)
        return self.parts.join(scalars=scalars + a + b * (u * v).sum(1, keepdim=True), vectors=state["vectors"] + c * u)


@filling("update", "tensor_gate")
class TensorGate(Update):
    """Each degree of ego + mixed has its own W. Scalars then pass silu, and a tensor t becomes sigmoid(|t| + b) t."""

    layouts = frozenset({"tensors"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, "tensor_gate", optional=True)
        require_mixed(shape, shape.state, "tensor_gate")
        self.parts = shape.parts
        self.width = shape.state
        self.weight = matrices(3, shape.width, shape.width)
        self.bias = nn.Parameter(torch.zeros(3, shape.width))

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        state = self.parts.split(added(ego, mixed))
        scalars = state["scalars"][:, None] @ self.weight[0]
        vectors = state["vectors"] @ self.weight[1]
        tensors = state["tensors"] @ self.weight[2]
        return self.parts.join(
            scalars=nn.functional.silu(scalars + self.bias[0]),
            vectors=vectors * (feature_lengths(vectors) + self.bias[1]).sigmoid(),
            tensors=tensors * (feature_lengths(tensors) + self.bias[2]).sigmoid(),
        )


@filling("update", "residual_stack")
class ResidualStack(Update):
    """A residual block of silu(W ego + b) + mixed; then silu of one more map, plus ego; then two more blocks.

    With `widen`, silu(V mixed) stands for mixed, which may then be narrower.
    """

    def __init__(self, shape: Shape, *, widen: bool = False) -> None:
        super().__init__(shape)
        width = shape.width
        require_kept(shape, width, "residual_stack")
        if not widen:
            require_mixed(shape, width, "residual_stack")
        self.own, self.map = (perceptron(width, width, function="silu", closed=True) for _ in range(2))
        self.blocks = nn.ModuleList(perceptron(width, width, width, function="silu", closed=True) for _ in range(3))
        self.widen = nn.Sequential(glorot(shape.mixed, width), nn.SiLU()) if widen else nn.Identity()

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        x = self.own(ego) + self.widen(mixed)
        x = self.map(x + self.blocks[0](x)) + ego
        x = x + self.blocks[1](x)
        return x + self.blocks[2](x)
