"""Sums over a whole graph: over each graph of a batch, over ranks, or over the chunks of an inference pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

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

    def total(self, key: Any, ntype: str, summarize: Callable[[slice], Tensor], merge: Merge | None = None) -> Tensor:
        """`summarize` is given the rows that belong. `key` tells this sum from the others of the model."""
        if self.totals is not None and (key, ntype) in self.totals:
            return self.totals[key, ntype]
        summary = summarize(slice(None if self.rows is None else self.rows.get(ntype, 0)))
        if self.totals is not None:
            raise Pending((key, ntype), summary, merge)
        return summary if self.apart else self.combined(summary, merge)

    def combined(self, summary: Tensor, merge: Merge | None) -> Tensor:
        if self.peers is None:
            return summary
        return self.peers.sum(summary) if merge is None else merge(self.peers.stack(summary))
