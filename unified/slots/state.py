"""The named parts of a row's state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class StateParts:
    """Names the parts of a state, such as `scalars` and `vectors`, and gives each its shape.

    A state is one matrix with a row for each node, which is how it is sampled, stored and sent between ranks. Its
    parts lie side by side in that matrix.

    >>> parts = StateParts.of({"scalars": (4,), "vectors": (3, 4)})
    >>> parts.split(torch.zeros(10, parts.width))["vectors"].shape
    torch.Size([10, 3, 4])
    """

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, shapes: Mapping[str, tuple[int, ...]]) -> "StateParts":
        return cls(tuple(shapes.items()))

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def split(self, state: Tensor) -> dict[str, Tensor]:
        """Returns a view of each part of [rows, self.width], in the shape [rows, *its shape]."""
        columns = state.split([math.prod(shape) for _, shape in self.shapes], 1)
        return {name: part.unflatten(1, shape) for (name, shape), part in zip(self.shapes, columns, strict=True)}

    def join(self, **parts: Tensor) -> Tensor:
        """Returns the state [rows, self.width] that has these parts."""
        return torch.cat([parts[name].flatten(1) for name, _ in self.shapes], 1)
