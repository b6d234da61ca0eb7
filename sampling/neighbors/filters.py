"""Filters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from sampling.data.column import Column
from sampling.kernels import sieve_of


@dataclass(eq=False)
class Subgraph:
    """The nodes of some subgraphs."""

    nodes: Mapping[str, np.ndarray]
    """By type, `tag << 32 | node` in rising order. A tag says which subgraph; a lone one has 0."""
    norm: Literal["own", "ratio"] | Mapping[int, tuple[Column, Column]] = "ratio"
    """Whether degrees are the subgraph's `own`. If not, edges are scaled by the `ratio` of the degrees or, for each
    relation, by a node's factor over an edge's count."""

    @cached_property
    def sieves(self) -> dict[str, np.ndarray]:
        return {kind: sieve_of(members) for kind, members in self.nodes.items()}


@dataclass(frozen=True)
class EdgeFilter:
    """What of the graph a step may see."""

    removed: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By relation, rising edges of this host. They leave the degrees too."""
    subgraph: Subgraph | None = None
    timed: bool = False
    """A node's tag is the latest time that it may see, in a view that is ordered by time."""
    window: tuple[int, int] | None = None
    """Only the edges from this range of sources are listed, as one piece of all of them."""

    @property
    def alter_degrees(self) -> bool:
        return self.timed or bool(self.removed) or (self.subgraph is not None and self.subgraph.norm == "own")
