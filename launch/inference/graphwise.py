"""Exact inference for a model that takes whole graphs: a batch of a set's graphs at a time, or the one graph."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sampling.data.chunks import Chunk
from sampling.data.column import Column
from sampling.data.coverage import Nodes
from sampling.data.shards import EMPTY, GRAPHS, ShardedGraph, Table
from sampling.neighbors.blocks import BlockSampler
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.needs import Needs
from sampling.spans import isin_sorted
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
    only: Nodes | None = None

    @torch.no_grad()
    def run(
        self, watch: Callable[[float], None], runs: list[range] | None = None
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields rising rows of this host with their embeddings; with pooling, the graphs' too. Collective.

        One rank yields all of each of the `runs` of this host's graphs.
        """
        graph, channel, own = self.graph, self.graph.ranks.main, self._batches(runs)
        sampler = BlockSampler(EdgeSampler(graph, channel, data=self.needs.edge_data), self.needs)
        turns = channel.pad_to_longest(own, EMPTY)
        for done, graphs in enumerate(turns, 1):
            block, nodes = sampler.build_graph_batch(graph.graph_spans_by_type(graphs))
            rows = {k: graph.fetch(self.features[k], nodes[k], channel)[:].to(self.device) for k in graph.ntypes}
            if len(graphs):
                states = self.model.compute_states([block := block.to(self.device)], rows)
                for kind, found in self.model.node_embeddings(states).items():
                    kept = graph.host_of(graph.nodes(kind), nodes[kind]) == graph.ranks.host
                    kept &= self.only is None or isin_sorted(nodes[kind], self.only.get(kind, EMPTY))
                    yield graph.nodes(kind), nodes[kind][kept], found[torch.from_numpy(kept)]
                if self.model.pool is not None:
                    yield GRAPHS, graphs, self.model.graph_embeddings(block, states)
            watch(done / len(turns))

    def _batches(self, runs: list[range] | None) -> list[np.ndarray]:
        """This rank's. Where the store is one graph, a rank of each host computes it, and keeps the host's nodes."""
        graph, ranks, wanted = self.graph, self.graph.ranks, None
        if graph.manifest.graphs is None:
            return [np.zeros(1, np.int64)] * (ranks.local_rank == 0)
        if self.only is not None:
            wanted = np.unique(
                np.concatenate([graph.node_column(k, "graph").take(own) for k, own in self.only.items()])
            )
        runs = [range(*graph.manifest.graphs.bounds[p : p + 2]) for p in graph.parts] if runs is None else runs
        own = [Chunk(run.start, run.stop).nodes(wanted) for run in runs[ranks.local_rank :: ranks.local_size]]
        return [graphs[first : first + self.size] for graphs in own for first in range(0, len(graphs), self.size)]
