"""Which graph of a batch each row belongs to, and reductions over each graph's rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from unified.graph.adjacency import expand_runs, offsets_of


@dataclass(eq=False)
class Segments:
    """Which graph of a batch each row is in. The rows of a graph are consecutive. By default all are in one."""

    sizes: Tensor | None = None
    derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def index(self) -> Tensor:
        assert self.sizes is not None
        return torch.repeat_interleave(self.sizes)

    def sum(self, x: Tensor) -> Tensor:
        """[graphs, ...]."""
        if self.sizes is None:
            return x.sum(0, keepdim=True)
        return x.new_zeros(len(self.sizes), *x.shape[1:]).index_add(0, self.index, x)

    def max(self, x: Tensor, empty: float = 0.0) -> Tensor:
        if self.sizes is None and len(x):
            return x.amax(0, keepdim=True)
        result = x.new_full((1 if self.sizes is None else len(self.sizes), *x.shape[1:]), empty)
        if not len(x):
            return result + x.sum()  # Every rank must reach the same collectives on the way back.
        index = self.index.reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)
        return result.scatter_reduce(0, index, x, "amax", include_self=False)

    def spread(self, values: Tensor) -> Tensor:
        """Each graph's value, in a shape that broadcasts over the rows."""
        return values if self.sizes is None else values.index_select(0, self.index)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """[rows, heads, m] and [rows, heads, d] to the sum of their outer products, [graphs, heads, m, d]."""
        if self.sizes is None:
            return torch.einsum("nkm,nkd->kmd", left, right)[None]
        result = left.new_zeros(len(self.sizes), *left.shape[1:], right.shape[2])
        for graphs, rows, real in self.padded:
            products = torch.einsum("gnkm,gnkd->gkmd", left[rows] * real[..., None, None], right[rows])
            result = result.index_put((graphs,), products)
        return result

    @cached_property
    def padded(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Graphs of about one size, their rows, and which of those are not padding. At most half are."""
        assert self.sizes is not None
        starts, classes, found = offsets_of(self.sizes)[:-1], self.sizes.float().log2().ceil(), []
        for size in classes[self.sizes > 0].unique():
            graphs = (classes == size).nonzero()[:, 0]
            places = torch.arange(int(self.sizes[graphs].max()), device=graphs.device)
            real = places < self.sizes[graphs, None]
            found.append((graphs, starts[graphs, None] + places * real, real))
        return found

    def all_pairs(self) -> tuple[Tensor, Tensor]:
        """Every ordered pair of rows of one graph, by first row and then by second."""
        assert self.sizes is not None
        return expand_runs(offsets_of(self.sizes)[self.index], self.sizes[self.index])
