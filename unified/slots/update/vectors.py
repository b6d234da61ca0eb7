"""Updates of states that hold scalars s and vectors v."""

import torch
from torch import Tensor, nn

from unified.slots.filling import Shape
from unified.slots.maps import Dropout, glorot
from unified.slots.registry import filling
from unified.slots.update.base import Update, require_kept, require_mixed
from unified.slots.vector_maps import VectorPerceptrons


class VectorUpdate(Update):
    """An update whose ego term and result have the parts of the layer's input."""

    layouts = frozenset({"vectors"})

    def __init__(self, shape: Shape, name: str, mixed: int) -> None:
        super().__init__(shape)
        require_kept(shape, shape.state, name)
        require_mixed(shape, mixed, name)
        self.parts = shape.parts
        self.width = shape.state


@filling("update", "join_scalars")
class JoinScalars(VectorUpdate):
    """The ego's scalars s become W [s, mixed] + b, and its vectors stay."""

    requires = {"message": "only_scalars"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "join_scalars", shape.width)
        self.map = glorot(2 * shape.width, shape.width, bias=True)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        state = self.parts.split(ego)
        return self.parts.join(scalars=self.map(torch.cat([state["scalars"], mixed], 1)), vectors=state["vectors"])


@filling("update", "gated_vectors")
class GatedVectors(VectorUpdate):
    """With [a, b, c] = W (the mix's scalars), s gains c + b <U v, V v>, and v gains a W v and the mix's vectors."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "gated_vectors", shape.state)
        self.of_scalars = glorot(shape.width, 3 * shape.width, bias=True)
        self.of_vectors = glorot(shape.width, 3 * shape.width)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        received = self.parts.split(mixed)
        a, b, c = self.of_scalars(received["scalars"]).chunk(3, 1)
        first, second, third = self.of_vectors(self.parts.split(ego)["vectors"]).chunk(3, 2)
        scalars = c + b * (first * second).sum(1)
        return ego + self.parts.join(scalars=scalars, vectors=a[:, None] * third + received["vectors"])


@filling("update", "vector_feed_forward")
class VectorFeedForward(VectorUpdate):
    """x = norm(ego + mixed), and then norm(x + two vector perceptrons of x).

    The norm scales the vectors to a mean squared length of 1, and dropout drops whole vectors.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, "vector_feed_forward", shape.state)
        width = shape.width
        self.feed = VectorPerceptrons([(width, width), (4 * width, 2 * width), (width, width)])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.dropout = Dropout(shape.dropout)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        scalars, vectors = self.parts.split(ego).values()
        scalars, vectors = self._add_and_norm(0, scalars, vectors, *self.parts.split(mixed).values())
        scalars, vectors = self._add_and_norm(1, scalars, vectors, *self.feed(scalars, vectors))
        return self.parts.join(scalars=scalars, vectors=vectors)

    def _add_and_norm(
        self, index: int, scalars: Tensor, vectors: Tensor, scalar_steps: Tensor, vector_steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        vectors = vectors + vector_steps * self.dropout(torch.ones_like(scalars))[:, None]
        mean_square = vectors.square().sum(1, keepdim=True).mean(2, keepdim=True)
        return self.norms[index](scalars + self.dropout(scalar_steps)), vectors * (mean_square + 1e-8).rsqrt()
