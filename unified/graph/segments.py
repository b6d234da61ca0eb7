"""Which graph of a batch each row belongs to, and reductions over each graph's rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from unified.graph.adjacency import expand_runs, offsets_of


@dataclass(eq=False)
class Segments:
    """Says which graph of a batch each row is in. The rows of a graph are consecutive."""

    sizes: Tensor | None = None
    """How many rows each graph has. None stands for a single graph."""
    derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def index(self) -> Tensor:
        """Each row's graph, which torch-geometric calls `batch`."""
        assert self.sizes is not None
        return torch.repeat_interleave(self.sizes)

    def sum(self, x: Tensor) -> Tensor:
        """Maps [rows, ...] to each graph's sum, [graphs, ...]."""
        if self.sizes is None:
            return x.sum(0, keepdim=True)
        return x.new_zeros(len(self.sizes), *x.shape[1:]).index_add(0, self.index, x)

    def max(self, x: Tensor, empty: float = 0.0) -> Tensor:
        """Maps [rows, ...] to each graph's maximum, which is `empty` for a graph without rows."""
        if self.sizes is None and len(x):
            return x.amax(0, keepdim=True)
        result = x.new_full((1 if self.sizes is None else len(self.sizes), *x.shape[1:]), empty)
        if not len(x):
            return result + x.sum()  # Every rank must reach the same collectives on the way back.
        index = self.index.reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)
        return result.scatter_reduce(0, index, x, "amax", include_self=False)

    def spread(self, values: Tensor) -> Tensor:
        """Maps [graphs, ...] to each row's value, or to a shape that broadcasts over the rows."""
        return values if self.sizes is None else values.index_select(0, self.index)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Maps [rows, heads, m] and [rows, heads, d] to the sum of their outer products, [graphs, heads, m, d]."""
        if self.sizes is None:
            return torch.einsum("nkm,nkd->kmd", left, right)[None]
        result = left.new_zeros(len(self.sizes), *left.shape[1:], right.shape[2])
        for graphs, rows, real in self.padded:
            products = torch.einsum("gnkm,gnkd->gkmd", left[rows] * real[..., None, None], right[rows])
            result = result.index_put((graphs,), products)
        return result

    @cached_property
    def padded(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Buckets of graphs of about one size, for dense products.

        Each has the graphs' numbers, their rows as [graphs, largest size], and a mask of those that are not padding.
        """
        assert self.sizes is not None
        starts = offsets_of(self.sizes)[:-1]
        size_classes = self.sizes.float().log2().ceil()
        buckets = []
        for size in size_classes[self.sizes > 0].unique():
            graphs = (size_classes == size).nonzero()[:, 0]
            places = torch.arange(int(self.sizes[graphs].max()), device=graphs.device)
            real = places < self.sizes[graphs, None]
            buckets.append((graphs, starts[graphs, None] + places * real, real))
        return buckets

    def all_pairs(self) -> tuple[Tensor, Tensor]:
        """Returns every ordered pair of rows of one graph, by first row and then by second."""
        assert self.sizes is not None
        return expand_runs(offsets_of(self.sizes)[self.index], self.sizes[self.index])
