"""The small learned maps that fillings for states with vectors are made of."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unified.slots.geometry import feature_lengths
from unified.slots.maps import glorot

Sizes = tuple[int, int]
"""How many scalars, and how many vectors."""


class VectorPerceptron(nn.Module):
    """With u = W v, the scalars become relu(W [s, |u|] + b), and the vectors sigmoid(|W u|) W u, if it `activates`."""

    def __init__(self, before: Sizes, after: Sizes, activates: bool) -> None:
        super().__init__()
        hidden = max(before[1], after[1])
        self.activates = activates
        self.hidden = glorot(before[1], hidden)
        self.scalars = glorot(before[0] + hidden, after[0], bias=True)
        self.vectors = glorot(hidden, after[1])

    def forward(self, scalars: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(vectors)
        scalars = self.scalars(torch.cat([scalars, feature_lengths(hidden)[:, 0]], 1))
        vectors = self.vectors(hidden)
        if not self.activates:
            return scalars, vectors
        return scalars.relu(), vectors * feature_lengths(vectors).sigmoid()


class VectorPerceptrons(nn.ModuleList):
    """Several in a row, of which the last does not activate."""

    def __init__(self, sizes: Sequence[Sizes]) -> None:
        count = len(sizes) - 1
        super().__init__(VectorPerceptron(sizes[k], sizes[k + 1], k < count - 1) for k in range(count))

    def forward(self, scalars: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        for step in self:
            scalars, vectors = step(scalars, vectors)
        return scalars, vectors


def normalize_scalars(state: Tensor, width: int) -> Tensor:
    """Returns a layer norm of a state's scalars. It has no weights, since linear maps with biases follow it."""
    return nn.functional.layer_norm(state[:, :width], (width,))
