"""The trivial model of link prediction, which prefers the nodes that have the most training edges."""

import numpy as np
import torch
from torch import Tensor, nn

from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.scratch import HostRows, shared_counters
from sampling.data.time_inputs import EVENTS_WIDTH
from sampling.distributed.route import Route
from sampling.examples.base import Examples
from sampling.examples.edges import EdgeExamples
from sampling.neighbors.history import LAST_EVENT, NEVER
from sampling.spans import find_segment, offsets_of

_EDGES_AT_ONCE = 1 << 15


class Popularity(nn.Module):
    """A decoder that scores the edge (u, v) as log(1 + edges from u) + log(1 + edges to v).

    Given the pairs' histories, it puts those that have met before all others, the most recent first.
    Building it, and `embed`, are collective.
    """

    cost = 1

    def __init__(self, training: Examples) -> None:
        super().__init__()
        assert isinstance(training, EdgeExamples)
        self._graph = graph = training.graph
        stack = graph.stack
        # The counters are those of this host's nodes, type after type. A shard is one part of one type.
        is_local = np.tile(graph.owners == graph.ranks.host, len(graph.ntypes))
        self._shard_rows = offsets_of(np.diff(stack.part_starts, append=graph.num_nodes) * is_local)
        self._counts = shared_counters(graph.ranks, 2 * int(self._shard_rows[-1])).reshape(-1, 2)
        examples = graph.ranks.local_slice(training.index.local_ids)
        for chunk in np.array_split(examples, 1 + graph.ranks.main.max(len(examples)) // _EDGES_AT_ONCE):
            for end, nodes in enumerate(training.read_homogeneous_endpoints(chunk)):
                self._count(nodes, end)
        graph.ranks.main.barrier()

    def _count(self, nodes: np.ndarray, end: int) -> None:
        """A host's ranks share the counters. A node always goes to the same rank, so no two add to one at once."""
        graph = self._graph
        hosts = graph.owners[graph.stack.find_parts(nodes)]
        ranks = np.empty(len(nodes), np.int64)
        for host, its_ranks in enumerate(graph.ranks.hosts):
            ranks[hosts == host] = np.take(its_ranks, nodes[hosts == host] % len(its_ranks))
        received, counts = np.unique(Route(nodes, ranks, graph.ranks.main).asked, return_counts=True)
        self._counts[self._find_rows(received), end] += counts.astype(np.uint32)

    def _find_rows(self, nodes: np.ndarray) -> np.ndarray:
        """Returns the rows of some local nodes among the counters, given their homogeneous numbers."""
        part_starts = self._graph.stack.part_starts
        shards = find_segment(part_starts, nodes)
        return nodes - part_starts[shards] + self._shard_rows[shards]

    def columns(self) -> dict[str, Column]:
        """Returns, by node type, each node's two counts: of the edges from it, and of those to it."""
        manifest = self._graph.manifest
        by_type = np.split(self._counts.view(np.int32), self._shard_rows[:: manifest.parts][1:-1])
        return {
            nodes.name: HostRows(self._graph, nodes.bounds).column(counts)
            for nodes, counts in zip(manifest.node_types, by_type, strict=True)
        }

    def embed(self, batch: Batch) -> Tensor:
        """Returns the two logarithms for the seeds of all ranks, in the place of a model's embeddings."""
        seeds = np.concatenate([self._graph.type_offsets[ntype] + nodes for ntype, nodes in batch.seeds.items()])
        counts = self._counts[self._find_rows(seeds)]
        if self._graph.manifest.undirected:
            counts = counts.sum(1, keepdims=True).repeat(2, 1)
        assert batch.seeds_per_rank is not None
        return self._graph.ranks.main.concat(torch.from_numpy(np.log1p(counts)).float(), batch.seeds_per_rank)

    def forward(self, src: Tensor, dst: Tensor, relations: Tensor, history: Tensor | None = None) -> Tensor:
        popularity = src[..., :1] + dst[..., 1:]
        if history is None or not history.shape[-1]:
            return popularity
        recency = history[..., LAST_EVENT::EVENTS_WIDTH].amax(-1, keepdim=True)
        return torch.where(recency > NEVER, recency - NEVER, -1 / (1 + popularity))
