"""Sums over a whole graph: over each graph of a batch, over ranks, or over the chunks of an inference pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from unified.adjacency import expand_runs, offsets_of
from unified.ops.affine import by_head

Merge = Callable[[Tensor], Tensor]
"""Turns the stacked summaries of several sets of rows into that of their union. None stands for adding them."""


class Peers(Protocol):
    """The ranks that hold the other rows. Gradients flow through both."""

    def sum(self, values: Tensor) -> Tensor: ...

    def stack(self, values: Tensor) -> Tensor: ...


class Pending(Exception):
    """Ends a forward pass at a total that is not known yet, with what its rows add to it."""

    def __init__(self, key: Any, summary: Tensor, merge: Merge | None) -> None:
        self.key, self.summary, self.merge = key, summary, merge


@dataclass(frozen=True)
class Population:
    """The rows over which whole-graph sums run. By default, all the destinations.

    This is all that a layer knows of ranks. A trainer passes its seeds and its peers. Inference passes the totals
    of earlier passes, and learns from `Pending` which one the next pass must gather.
    """

    rows: Mapping[str, int] | None = None
    """For each type, how many of the leading destinations belong."""
    peers: Peers | None = None
    totals: Mapping[Any, Tensor] | None = None
    apart: bool = False
    """Each rank holds whole graphs, so a sum over a graph needs no peer."""
    numbers: Mapping[str, np.ndarray] | None = None
    """Those of its rows in the whole graph. Noise that is drawn from them is the same on any ranks."""

    def total(self, key: Any, kind: str, summarize: Callable[[slice], Tensor], merge: Merge | None = None) -> Tensor:
        """`summarize` is given the rows that belong. `key` tells this sum from the others of the model."""
        if self.totals is not None and (key, kind) in self.totals:
            return self.totals[key, kind]
        summary = summarize(slice(None if self.rows is None else self.rows.get(kind, 0)))
        if self.totals is not None:
            raise Pending((key, kind), summary, merge)
        return summary if self.apart else self.combined(summary, merge)

    def combined(self, summary: Tensor, merge: Merge | None) -> Tensor:
        if self.peers is None:
            return summary
        return self.peers.sum(summary) if merge is None else merge(self.peers.stack(summary))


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

    def times(self, left: Tensor, matrices: Tensor) -> Tensor:
        """Each row of [rows, heads, m] times its graph's matrices, of [graphs, heads, m, d]."""
        if self.sizes is None:
            return by_head(left, matrices[0].mT)
        result = left.new_zeros(*left.shape[:2], matrices.shape[3])
        for graphs, rows, real in self.padded:
            result = result.index_put(
                (rows[real],), torch.einsum("gnkm,gkmd->gnkd", left[rows], matrices[graphs])[real]
            )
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
