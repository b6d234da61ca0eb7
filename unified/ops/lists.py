"""The structure of a `Bundle`, in the forms in which the primitives take it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.graph.bundle import Bundle
from unified.graph.indexing import can_read_values, sort_by_end
from unified.graph.runs import Runs
from unified.ops import cpu

_MAX_EMPTY_SHARE = 0.2  # On a CPU, the lists without a drawn edge are left out once they are more than this.


@dataclass(eq=False)
class Lists:
    """The lists of some relations, one relation after another. A list is a destination's in-edges in one relation."""

    edges: Adjacency
    """Its destinations are the lists. It has no degrees and no data."""
    targets: Tensor
    """Each list's destination."""
    num_dst: int
    runs: Runs
    edge_runs: Runs
    """These two divide the lists and the edges by relation."""
    kept: Tensor | None = None
    """Which of the bundle's lists these are, if some empty ones were left out."""

    @classmethod
    def of(cls, bundle: Bundle, keeps_empty: bool = False) -> "Lists":
        """Returns a bundle's lists, with a run for each relation of its table. The edges keep their order."""
        edges = bundle.edges
        offsets = edges.offsets
        targets = bundle.targets
        first_lists = bundle.first_lists
        kept = None
        if can_read_values(offsets) and not keeps_empty:
            with_edges = np.flatnonzero(np.diff(offsets.numpy()))
            if len(with_edges) < (1 - _MAX_EMPTY_SHARE) * len(targets):
                kept = torch.from_numpy(with_edges)
                offsets = torch.cat([offsets[kept], offsets[-1:]])
                targets = targets[kept]
                first_lists = np.searchsorted(with_edges, first_lists)
        structure = edges.with_structure(offsets, edges.sources, edges.num_src)
        runs = Runs(first_lists, offsets.device)
        edge_runs = Runs(bundle.first_edges, offsets.device)
        return cls(structure, targets, sum(bundle.num_dst.values()), runs, edge_runs, kept)

    @cached_property
    def present(self) -> "Lists":
        """The same lists, with runs only for the relations `self.runs.filled`."""
        edge_offsets = np.append(self.edge_runs.offsets[self.runs.filled], self.edge_runs.num_rows)
        return replace(self, runs=self.runs.without_empty(), edge_runs=Runs(edge_offsets, self.runs.device))

    def between(self, first: int, last: int) -> "Lists":
        """Returns the lists of some consecutive runs."""
        start, stop = self.runs.offsets[[first, last]].tolist()
        first_edge, last_edge = self.edge_runs.offsets[[first, last]].tolist()
        offsets = self.edges.offsets[start : stop + 1] - first_edge
        edges = self.edges.with_structure(offsets, self.edges.sources[first_edge:last_edge], self.edges.num_src)
        runs = self.runs.between(first, last)
        return Lists(edges, self.targets[start:stop], self.num_dst, runs, self.edge_runs.between(first, last))

    @cached_property
    def lists_by_destination(self) -> Adjacency:
        """Edges from each list to its destination."""
        return group_rows(self.targets, self.num_dst)

    @cached_property
    def lists_by_relation(self) -> Adjacency:
        """Each list as an edge from its destination to its relation."""
        return self.runs.as_edges(self.targets, self.num_dst)

    @cached_property
    def edges_by_relation(self) -> Adjacency:
        """Each edge as one from its source to its relation."""
        return self.edge_runs.as_edges(self.edges.sources, self.edges.num_src)

    @cached_property
    def edges_by_destination(self) -> tuple[Adjacency, Tensor]:
        """The edges of all the relations as one, and the position that each has in `edges`."""
        grouped = group_rows(self.targets.index_select(0, self.edges.targets), self.num_dst)
        sources = self.edges.sources.index_select(0, grouped.sources)
        return grouped.with_structure(grouped.offsets, sources, self.edges.num_src), grouped.sources

    def at_destinations(self, x: Tensor) -> Tensor:
        """Returns, for each list, its destination's row of `x`."""
        return ops.at_sources(self.lists_by_relation, x)

    def sum_into_destinations(self, rows: Tensor, weight: Tensor | None = None) -> Tensor:
        """Sums a row for each list into a row for each destination. `weight` is as `ops.aggregate` takes it."""
        by_destination = self.lists_by_destination
        return ops.aggregate(by_destination, rows, None if weight is None else permute(weight, by_destination.sources))


def group_rows(targets: Tensor, num_dst: int) -> Adjacency:
    """Returns an edge from each row i to `targets[i]`. A sum over these has a fixed order, where a scatter has none."""
    none = torch.empty(0, device=targets.device)
    if targets.is_cpu:  # Our counting sort is several times as fast as torch's sort.
        offsets, _, order = cpu.transpose(Adjacency(torch.tensor([0, len(targets)]), targets, num_dst, none, none))
    else:
        offsets, order = sort_by_end(targets, num_dst)
    return Adjacency(offsets, order, len(targets), none, none.bool())


def permute(rows: Tensor, order: Tensor) -> Tensor:
    """Returns `rows[order]` for a permutation, with a gradient that is a gather and not a scattered sum."""
    if not rows.requires_grad:
        return rows.index_select(0, order)
    return place_rows(rows, place_rows(torch.arange(len(order), device=order.device), order))


def place_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Moves row r to places[r]. The gradient is a gather, where that of a gather would be a scattered sum."""
    return rows.new_empty(rows.shape).index_copy(0, places, rows)
