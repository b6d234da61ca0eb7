"""Exact inference for a model that takes whole graphs: a batch of a set's graphs at a time, or the one graph."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from sampling.batch import Needs
from sampling.blocks import BlockSampler
from sampling.column import Column
from sampling.draws import Drawer
from sampling.shards import GRAPHS, NONE, ShardedGraph, Table
from unified import Model


@dataclass
class GraphwisePass:
    model: Model
    needs: Needs
    graph: ShardedGraph
    features: Mapping[str, Column]
    size: int
    """How many graphs at a time."""
    device: torch.device

    @torch.no_grad()
    def run(self, watch: Callable[[float], None]) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields rising rows of this host with their embeddings; with pooling, the graphs' too. Collective."""
        graph, channel, own = self.graph, self.graph.ranks.main, self._batches()
        sampler, count = BlockSampler(Drawer(graph, channel, data=self.needs.edge_data), self.needs), len(own)
        turns = max(channel.gather_json(count))
        for done, graphs in zip_longest(range(1, turns + 1), own, fillvalue=NONE):
            block, nodes = sampler.whole(graph.whole_runs(np.asarray(graphs)))
            rows = {k: graph.fetch(self.features[k], nodes[k], channel)[:].to(self.device) for k in graph.kinds}
            if done <= count:
                embeddings = self.model.embed_nodes([block := block.to(self.device)], rows)
                for kind, found in embeddings.items():
                    here = graph.host_of(graph.nodes(kind), nodes[kind]) == graph.ranks.host
                    yield graph.nodes(kind), nodes[kind][here], found[torch.from_numpy(here)]
                if self.model.pool is not None:
                    yield GRAPHS, np.asarray(graphs), self.model.pooled(block, embeddings)
            watch(float(done) / turns)

    def _batches(self) -> list[np.ndarray]:
        """This rank's. Where the store is one graph, a rank of each host computes it, and keeps the host's nodes."""
        graph, ranks, batches = self.graph, self.graph.ranks, [np.zeros(1, np.int64)]
        if graph.manifest.graphs:
            bounds = graph.manifest.graphs.bounds
            starts = [
                (first, bounds[p + 1]) for p in graph.parts for first in range(bounds[p], bounds[p + 1], self.size)
            ]
            batches = [np.arange(first, min(first + self.size, last)) for first, last in starts]
        return batches[ranks.local_rank :: ranks.local_size]
