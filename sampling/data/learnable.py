"""Learned rows for the nodes of a type that has no features. Each rank keeps and updates a share of its host's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from partition.mixing import fractions
from sampling.data.column import Column
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import ShardedGraph
from sampling.distributed.route import Route
from sampling.kernels import relabel
from sampling.spans import find_segment, offsets_of

_RUN_VALUES = 1 << 22
_FIRST_RANGE = 0.1


@dataclass(frozen=True)
class RowRange:
    """Some consecutive nodes of a part, and where a rank keeps their rows."""

    nodes: range
    rows: slice


@dataclass
class Lookup:
    rows: Tensor
    """Those of the distinct nodes. After a backward pass they have their gradients."""
    places: Tensor
    route: Route


class EmbeddingTable:
    """The rows stay in host memory. Whatever takes nodes of other ranks is collective."""

    def __init__(self, graph: ShardedGraph, kind: str, width: int, key: int | None) -> None:
        """A row starts as a function of the key and the node, or with no key as zeros."""
        self.graph, self.kind, self.width, ranks = graph, kind, width, graph.ranks
        bounds, cuts, owners = graph.manifest.node_type(kind).bounds, [], []
        for part, host in enumerate(graph.owners):
            own = ranks.hosts[host]
            cuts += [bounds[part] + (bounds[part + 1] - bounds[part]) * i // len(own) for i in range(len(own))]
            owners += own
        self._cuts, self._owners = np.array([*cuts, bounds[-1]]), np.array(owners)
        self._starts = offsets_of(np.diff(self._cuts) * (self._owners == ranks.rank))
        self.weight = nn.Parameter(torch.zeros(int(self._starts[-1]), width))
        for run in self.runs() if key is not None else []:
            values = fractions(key, np.arange(run.nodes.start * width, run.nodes.stop * width)).reshape(-1, width)
            self.weight.data[run.rows] = torch.from_numpy(_FIRST_RANGE * (2 * values - 1))

    def runs(self) -> Iterator[RowRange]:
        """This rank's nodes, in runs that are small enough to copy."""
        most = max(1, _RUN_VALUES // self.width)
        for cell in np.flatnonzero(self._owners == self.graph.ranks.rank):
            first, last = self._cuts[cell : cell + 2].tolist()
            for start in range(first, last, most):
                nodes, row = range(start, min(start + most, last)), int(self._starts[cell]) + start - first
                yield RowRange(nodes, slice(row, row + len(nodes)))

    def _places(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(nodes + (self._starts - self._cuts)[find_segment(self._cuts, nodes)])

    def look_up(self, nodes: np.ndarray, device: torch.device) -> Lookup:
        distinct, places = relabel(nodes)
        route = Route(distinct, self._owners[find_segment(self._cuts, distinct)], self.graph.ranks.main)
        rows = route.reply(self.weight.data.index_select(0, self._places(route.asked)).numpy())[route.places]
        return Lookup(torch.from_numpy(rows).to(device).requires_grad_(), torch.from_numpy(places).to(device), route)

    def collect(self, lookup: Lookup, scale: float) -> None:
        """Sends the gradients to the rows' owners, where their sum becomes the weight's sparse gradient."""
        grad = torch.zeros_like(lookup.rows) if lookup.rows.grad is None else lookup.rows.grad
        received = torch.from_numpy(lookup.route.send(grad.cpu().numpy())).mul_(scale)
        places = self._places(lookup.route.asked)[None]
        self.weight.grad = torch.sparse_coo_tensor(
            places, received, self.weight.shape, check_invariants=False
        ).coalesce()

    def column(self) -> Column:
        """The rows as they now are, in the form in which a host holds stored features."""
        made = ScratchColumn(self.graph, self.graph.manifest.node_type(self.kind).bounds, (self.width,))
        for run in self.runs():
            made.write(run.nodes.start, self.weight.data[run.rows].numpy())
        return made.finish()
