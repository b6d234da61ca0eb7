"""Which of the graph's edges a step may see."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from sampling.data.column import Column
from sampling.kernels import build_sieve


@dataclass(eq=False)
class Subgraph:
    """The nodes of one induced subgraph, or of several that are told apart by tags."""

    nodes: Mapping[str, np.ndarray]
    """For each node type, the sorted values `tag << 32 | node`. A lone subgraph has the tag 0: plain node numbers."""
    norm: Literal["subgraph", "ratio"] | Mapping[int, tuple[Column, Column]] = "ratio"
    """How sums over a node's edges are normalised.

    - `subgraph`: degrees are those inside the subgraph, as in Cluster-GCN.
    - `ratio`: degrees are the whole graph's, and an edge is scaled by that degree over the one inside the subgraph.
    - For each relation, a factor for each node and a count for each edge: an edge is scaled by its destination's factor
      over its own count, as in GraphSAINT.
    """

    @cached_property
    def sieves(self) -> dict[str, np.ndarray]:
        """For each node type, a Bloom filter of its nodes."""
        return {ntype: build_sieve(nodes) for ntype, nodes in self.nodes.items()}


@dataclass(frozen=True)
class EdgeFilter:
    """Restricts the edges that a step may draw. By default it lets all of them through."""

    removed: Mapping[int, np.ndarray] = field(default_factory=dict)
    """For each relation, the sorted numbers of local edges to leave out. They count in no degree either."""
    subgraph: Subgraph | None = None
    """If it is set, all the edges from its nodes are taken, and no others."""
    timed: bool = False
    """A node's tag is the latest time that it may see. The graph must be a view that is ordered by time."""
    window: tuple[int, int] | None = None
    """Only the edges from this range of sources are listed. Inference reads a hub's edges in pieces this way."""

    @property
    def alters_degrees(self) -> bool:
        """Whether the degrees that a model sees differ from the stored ones."""
        return self.timed or bool(self.removed) or (self.subgraph is not None and self.subgraph.norm == "subgraph")
