"""The one graph type that layers take: a whole graph, or one hop of a sample.

Edges run from source rows to destination rows. For each node type the destinations are the first sources, so
a whole graph is simply the case in which every source is a destination.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from unified.errors import LayerError

RelationKey = tuple[str, str, str]
"""Source type, relation, destination type."""


@dataclass(eq=False)
class Adjacency:
    """One relation as compressed sparse columns: destination i hears `sources[offsets[i]:offsets[i + 1]]`."""

    offsets: Tensor
    sources: Tensor
    num_src: int
    in_degree: Tensor
    """Weighted in-degree in the whole graph: of the destinations or, where a layer asks, of all sources."""
    looped: Tensor
    """Whether each of those nodes has a self-loop in the whole graph."""
    boost: Tensor | None = None
    """For each destination, one over the probability that an in-edge was drawn. None: all are here."""
    data: dict[str, Tensor] = field(default_factory=dict)
    """Aligned with `sources`: any of weight, feat, time and split."""
    derived: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """Where a backend keeps what it builds from the structure, such as the transpose."""

    @property
    def num_dst(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def targets(self) -> Tensor:
        """Each edge's destination."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.sources))

    @cached_property
    def with_loops(self) -> "Adjacency":
        """The bare structure, with a self-loop added to each destination that has none in the whole graph."""
        lacking = ~self.looped[: self.num_dst]
        offsets = self.offsets + torch.nn.functional.pad(lacking.cumsum(0), (1, 0))
        sources = torch.repeat_interleave(offsets.diff())  # Every edge starts out as a loop.
        shift = (offsets - self.offsets)[self.targets]
        sources[torch.arange(len(self.sources), device=shift.device) + shift] = self.sources
        return Adjacency(offsets, sources, self.num_src, self.in_degree + ~self.looped, torch.ones_like(self.looped))

    def to(self, device: torch.device) -> "Adjacency":
        if self.offsets.device == device:
            return self
        tensors = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved, data={name: tensor.to(device) for name, tensor in self.data.items()})


@dataclass(frozen=True)
class Population:
    """The rows over which a filling's whole-graph sums run. By default, all the destinations.

    This is all that a layer knows of ranks: a trainer passes its seeds and an all-reduce, and inference passes
    totals that it has gathered in an earlier pass.
    """

    rows: int | None = None
    """How many of the leading destinations belong."""
    combine: Callable[[Tensor], Tensor] | None = None
    """Adds the sums of the members that are held elsewhere."""
    totals: Mapping[Any, Tensor] = field(default_factory=dict)

    def total(self, filling: Any, *states: Tensor) -> Tensor:
        if filling in self.totals:
            return self.totals[filling]
        sums = filling.summarize(*(state[: self.rows] for state in states))
        return sums if self.combine is None else self.combine(sums)


@dataclass(eq=False)
class Graph:
    num_src: dict[str, int]
    num_dst: dict[str, int]
    relations: dict[RelationKey, Adjacency]
    population: Population = Population()

    @classmethod
    def from_edges(cls, src: Tensor, dst: Tensor, num_nodes: int, weight: Tensor | None = None) -> "Graph":
        """A whole plain graph. Messages flow from `src` to `dst`; no reverse edges are added.

        >>> Graph.from_edges(torch.tensor([0, 1]), torch.tensor([2, 2]), 3).edges.in_degree
        tensor([0., 0., 2.])
        """
        if src.ndim != 1 or src.shape != dst.shape or (weight is not None and weight.shape != src.shape):
            raise LayerError("src, dst and weight must be vectors of one length")
        src, dst = src.long(), dst.long()
        if any(((end < 0) | (end >= num_nodes)).any() for end in (src, dst)):
            raise LayerError(f"an edge names a node outside 0 to {num_nodes - 1}")
        order = dst.argsort(stable=True)
        counts = torch.bincount(dst, minlength=num_nodes)
        edges = Adjacency(
            offsets=torch.nn.functional.pad(counts.cumsum(0), (1, 0)),
            sources=src[order],
            num_src=num_nodes,
            in_degree=counts.float() if weight is None else weight.new_zeros(num_nodes).index_add(0, dst, weight),
            looped=torch.bincount(dst[src == dst], minlength=num_nodes) > 0,
            data={} if weight is None else {"weight": weight[order]},
        )
        return cls({"node": num_nodes}, {"node": num_nodes}, {("node", "edge", "node"): edges})

    @property
    def edges(self) -> Adjacency:
        """The one relation of a plain graph."""
        (edges,) = self.relations.values()
        return edges

    def to(self, device: torch.device) -> "Graph":
        return replace(self, relations={key: edges.to(device) for key, edges in self.relations.items()})
