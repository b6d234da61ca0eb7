"""Sums over a whole graph, whose rows may be spread over ranks or over the chunks of an inference pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

Merge = Callable[[Tensor], Tensor]
"""Turns the stacked summaries of several sets of rows into that of their union. None stands for adding them."""


class Peers(Protocol):
    """The ranks that hold the other rows. Gradients flow through both collectives."""

    def sum(self, values: Tensor) -> Tensor: ...

    def stack(self, values: Tensor) -> Tensor: ...


class Pending(Exception):
    """Ends a forward pass at a total that is not known yet, and carries what this pass's rows add to it."""

    def __init__(self, key: Any, summary: Tensor, merge: Merge | None) -> None:
        self.key = key
        self.summary = summary
        self.merge = merge


@dataclass(frozen=True)
class GlobalReduction:
    """Computes sums over a whole graph, such as a mean for a norm or the keys of global attention.

    A graph holds one as `graph.population`, and it is all that a layer knows of ranks. By default a sum runs over all
    the destinations. A trainer names its seeds and its peers, so that the sum runs over the global batch. Inference
    gives the totals of earlier passes, and learns from `Pending` which one the next pass must gather.
    """

    rows: Mapping[str, int] | None = None
    """For each node type, how many of the leading destinations count. None stands for all."""
    peers: Peers | None = None
    totals: Mapping[Any, Tensor] | None = None
    apart: bool = False
    """Each rank holds whole graphs, so a sum over a graph needs no peer."""
    numbers: Mapping[str, np.ndarray] | None = None
    """The rows' numbers in the whole graph. Noise that is drawn from them is the same on any ranks."""

    def counted_rows(self, ntype: str) -> slice:
        """Returns the destinations that this rank adds to a sum."""
        return slice(None if self.rows is None else self.rows.get(ntype, 0))

    def total(self, key: Any, ntype: str, summarize: Callable[[slice], Tensor], merge: Merge | None = None) -> Tensor:
        """Returns a sum over all the nodes of one type.

        Args:
            key: Tells this sum from the others of the layer. A filling passes itself.
            ntype: The node type.
            summarize: Takes the destinations that count here, and returns their part of the sum.
            merge: Combines the parts, if they are not simply added.
        """
        if self.totals is not None and (key, ntype) in self.totals:
            return self.totals[key, ntype]
        summary = summarize(self.counted_rows(ntype))
        if self.totals is not None:
            raise Pending((key, ntype), summary, merge)
        return summary if self.apart else self.combined(summary, merge)

    def combined(self, summary: Tensor, merge: Merge | None) -> Tensor:
        """Returns this rank's summary merged with those of its peers."""
        if self.peers is None:
            return summary
        return self.peers.sum(summary) if merge is None else merge(self.peers.stack(summary))
