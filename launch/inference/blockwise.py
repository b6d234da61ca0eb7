"""Exact outputs of a module that declares nothing: each chunk of nodes is given its whole receptive field."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from launch.inference.layerwise import Runs
from launch.models import Traits
from launch.training.network import call
from sampling.blocks import BlockSampler
from sampling.chunks import Chunker, reach
from sampling.column import Column
from sampling.coverage import Nodes
from sampling.draws import ALL, Drawer
from sampling.shards import ShardedGraph, Table

_ROW_BYTES = 4096  # a guess at what the module holds for each row, beside its features


@dataclass
class BlockwisePass:
    module: nn.Module
    traits: Traits
    graph: ShardedGraph
    features: Mapping[str, Column]
    memory: int
    device: torch.device
    only: Nodes | None = None

    @torch.no_grad()
    def run(
        self, watch: Callable[[float], None], runs: Runs | None = None
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """As `LayerwisePass.run`."""
        graph, channel, hops, needs = self.graph, self.graph.ranks.main, len(self.traits.hops), self.traits.needs
        sampler = BlockSampler(Drawer(graph, channel, data=needs.edge_data), needs)
        row_bytes = _ROW_BYTES + 8 * max(column.shape[0] for column in self.features.values())
        for kind in self.only or graph.kinds:
            chunks = Chunker(graph, self.memory).cut(
                kind, row_bytes, row_bytes * reach(graph, hops - 1), runs[kind] if runs else None
            )
            for done, chunk in enumerate(chunks, 1):
                nodes = chunk.among(self.only[kind] if self.only else None)
                blocks, inputs = sampler.expand({kind: nodes}, [ALL] * hops)
                rows = {k: graph.fetch(self.features[k], inputs[k], channel)[:].to(self.device) for k in graph.kinds}
                if len(nodes):
                    found = call(self.module.eval(), [block.to(self.device) for block in blocks], rows)
                    yield graph.nodes(kind), nodes, found[kind] if isinstance(found, Mapping) else found
                watch(done / len(chunks))
