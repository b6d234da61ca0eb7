"""Learnable embeddings for a node type that has no features. Each rank keeps and updates a share of its host's."""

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

_VALUES_AT_ONCE = 1 << 22
_INITIAL_RANGE = 0.1


@dataclass(frozen=True)
class RowRange:
    """Some consecutive nodes of a part, and where a rank keeps their rows."""

    nodes: range
    rows: slice


@dataclass
class Lookup:
    """The embeddings of a batch's nodes, which are `rows[places]`, and the way back for their gradients."""

    rows: Tensor
    """[distinct nodes, width]. After a backward pass they have their gradients."""
    places: Tensor
    route: Route


class EmbeddingTable:
    """An embedding for each node of one type, in host memory. Each part is cut into a shard for each rank of its host.

    `look_up`, `collect` and `column` are collective.
    """

    def __init__(self, graph: ShardedGraph, ntype: str, width: int, key: int | None) -> None:
        """A row starts as a function of the key and the node, or with no key as zeros."""
        self.graph = graph
        self.kind = ntype
        self.width = width
        bounds = graph.manifest.node_type(ntype).bounds
        shard_starts = []
        shard_ranks = []
        for part, host in enumerate(graph.owners):
            host_ranks = graph.ranks.hosts[host]
            part_size = bounds[part + 1] - bounds[part]
            shard_starts += [bounds[part] + part_size * i // len(host_ranks) for i in range(len(host_ranks))]
            shard_ranks += host_ranks
        self._shard_bounds = np.array([*shard_starts, bounds[-1]])
        self._shard_ranks = np.array(shard_ranks)
        sizes_on_rank = np.where(self._shard_ranks == graph.ranks.rank, np.diff(self._shard_bounds), 0)
        self._row_offsets = offsets_of(sizes_on_rank)
        self.weight = nn.Parameter(torch.zeros(int(self._row_offsets[-1]), width))
        """The rows of this rank's shards."""
        if key is not None:
            self._initialize(key)

    def _initialize(self, key: int) -> None:
        for row_range in self.runs():
            counters = np.arange(row_range.nodes.start * self.width, row_range.nodes.stop * self.width)
            uniform = fractions(key, counters).reshape(-1, self.width)
            self.weight.data[row_range.rows] = torch.from_numpy(_INITIAL_RANGE * (2 * uniform - 1))

    def runs(self) -> Iterator[RowRange]:
        """Yields this rank's nodes, in ranges that are small enough to copy."""
        max_rows = max(1, _VALUES_AT_ONCE // self.width)
        for shard in np.flatnonzero(self._shard_ranks == self.graph.ranks.rank):
            first, last = self._shard_bounds[shard : shard + 2].tolist()
            for start in range(first, last, max_rows):
                nodes = range(start, min(start + max_rows, last))
                first_row = int(self._row_offsets[shard]) + start - first
                yield RowRange(nodes, slice(first_row, first_row + len(nodes)))

    def _find_rows(self, nodes: np.ndarray) -> Tensor:
        """Returns the rows of `weight` that hold these nodes of this rank."""
        shards = find_segment(self._shard_bounds, nodes)
        return torch.from_numpy(nodes + (self._row_offsets - self._shard_bounds)[shards])

    def look_up(self, nodes: np.ndarray, device: torch.device) -> Lookup:
        """Fetches the embeddings of any nodes from the ranks that keep them."""
        distinct, places = relabel(nodes)
        owners = self._shard_ranks[find_segment(self._shard_bounds, distinct)]
        route = Route(distinct, owners, self.graph.ranks.main)
        answers = self.weight.data.index_select(0, self._find_rows(route.asked))
        rows = route.reply(answers.numpy())[route.places]
        return Lookup(torch.from_numpy(rows).to(device).requires_grad_(), torch.from_numpy(places).to(device), route)

    def collect(self, lookup: Lookup, scale: float) -> None:
        """Sends the gradients to the rows' owners, where their sum times `scale` becomes the sparse `weight.grad`."""
        grad = torch.zeros_like(lookup.rows) if lookup.rows.grad is None else lookup.rows.grad
        received = torch.from_numpy(lookup.route.send(grad.cpu().numpy())).mul_(scale)
        indices = self._find_rows(lookup.route.asked)[None]
        sparse_grad = torch.sparse_coo_tensor(indices, received, self.weight.shape, check_invariants=False)
        self.weight.grad = sparse_grad.coalesce()

    def column(self) -> Column:
        """Returns a copy of the embeddings as they now are, in the form in which a host holds stored features."""
        scratch = ScratchColumn(self.graph, self.graph.manifest.node_type(self.kind).bounds, (self.width,))
        for row_range in self.runs():
            scratch.write(row_range.nodes.start, self.weight.data[row_range.rows].numpy())
        return scratch.finish()
