"""Exact inference: each layer runs over all nodes and all their neighbours before the next begins."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.inference.states import States
from sampling.batch import Needs
from sampling.column import Column
from sampling.neighbor import ALL, NeighborSampler
from sampling.shards import ShardedGraph
from unified import Model, Population, UnifiedLayer, ops
from unified.ops.rows import Rows

_MOST_CHUNK_BYTES = 1 << 28  # Larger chunks are no faster.


@dataclass(frozen=True)
class Chunk:
    """A run of one part's nodes."""

    part: int = -1
    first: int = 0
    last: int = 0

    def among(self, nodes: np.ndarray | None) -> np.ndarray:
        """Its nodes, or those of them that are in a sorted array."""
        if nodes is None:
            return np.arange(self.first, self.last)
        return nodes[slice(*np.searchsorted(nodes, [self.first, self.last]))]


class LayerwisePass:
    def __init__(self, model: Model, graph: ShardedGraph, node_type: str, memory: int, device: torch.device) -> None:
        """`memory` is for each host, and sets the size of a chunk."""
        self.model, self.graph, self.node_type, self.device = model, graph, node_type, device
        self.channel, self.features = graph.ranks.main, graph.node_column(node_type, "feat")
        self.chunk_bytes = min(memory // (4 * graph.ranks.local_size), _MOST_CHUNK_BYTES)

    @torch.no_grad()
    def run(
        self, watch: Callable[[float], None], only: np.ndarray | None = None
    ) -> Iterator[tuple[Chunk, np.ndarray, Tensor]]:
        """Yields this rank's nodes with their embeddings, a chunk at a time. Collective.

        `only` is the sorted nodes of this host that are wanted. `watch` hears what share of the work is done.
        """
        self.model.eval()
        layers, width = self.model.layers, self.model.config.hidden
        h = h0 = self._encoded() if self.model.encodes else self.features
        for depth, layer in enumerate(layers):
            states = States(self.graph, self.node_type, width) if depth < len(layers) - 1 else None
            chunks = self._chunks(layer, h)
            population = self._population(layer, h, chunks)
            for done, chunk in enumerate(chunks, 1):
                nodes = chunk.among(None if states else only)
                result = self._apply(layer, nodes, h, h0, population)
                if len(nodes) and states:
                    states.write(chunk.part, chunk.first, result)
                elif len(nodes):
                    yield chunk, nodes, result
                watch((depth + done / len(chunks)) / len(layers))
            if states:
                h = states.finish()

    def _in_place(self, layer: UnifiedLayer, h: Column) -> bool:
        return layer.reads_in_place and ops.reads_in_place(self.device) and h.element == np.float32

    def _own(self, column: Column, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(column.take(nodes)).to(self.device).float()

    def _encoded(self) -> Column:
        states = States(self.graph, self.node_type, self.model.initial_width)
        for chunk in self._chunks(self.model.layers[0], self.features):
            if chunk.last:
                states.write(chunk.part, chunk.first, self.model.encode(self._own(self.features, chunk.among(None)))[:])
        return states.finish()

    def _population(self, layer: UnifiedLayer, h: Column, chunks: list[Chunk]) -> Population:
        """One more pass, and one all-reduce, give each whole-graph sum exactly."""
        totals: dict[Any, Tensor] = {}
        for chunk in chunks if layer.global_support else []:
            for filling, sums in layer.summarize(self._own(h, chunk.among(None))).items():
                totals[filling] = sums.double() + totals.get(filling, 0)
        return Population(totals={filling: self.channel.sum(sums) for filling, sums in totals.items()})

    def _apply(self, layer: UnifiedLayer, nodes: np.ndarray, h: Column, h0: Column, population: Population) -> Tensor:
        in_place = self._in_place(layer, h)
        sampler = NeighborSampler(self.graph, Needs(source_degrees=layer.source_degrees), self.channel)
        block, sources = sampler.hop({self.node_type: nodes}, ALL if layer.hops else 0, 0, distinct=not in_place)
        rows = self.graph.fetch(h, sources[self.node_type], self.channel)
        inputs: Tensor | Rows = rows if in_place else rows[:].to(self.device)
        initial = self._own(h0, nodes) if layer.ego.reads_initial else None
        return layer(replace(block.to(self.device), population=population), inputs, initial)

    def _chunks(self, layer: UnifiedLayer, h: Column) -> list[Chunk]:
        """This rank's chunks, padded with empty ones so that every rank makes the same collective calls."""
        state = 4 * h.shape[0]
        messages = 4 * sum(message.channels * message.width for _, message in layer.groups())
        node_bytes = 4 * state + 8 * messages + 16 * self.model.config.hidden
        edge_bytes = 64 + 2 * state * self.graph.spans_hosts
        if not self._in_place(layer, h):
            edge_bytes += 2 * (state + messages)
        (spans,), ranks = self.graph.spans, self.graph.ranks
        chunks = []
        for part, span in spans.pieces.items():
            base = int(spans.bounds[part])
            for first, last in _runs(span, node_bytes, edge_bytes * layer.hops, self.chunk_bytes):
                chunks.append(Chunk(part, base + first, base + last))
        own = chunks[ranks.local_rank :: ranks.local_size]
        return own + [Chunk()] * (max(self.channel.gather_json(len(own))) - len(own))


def _runs(spans: np.ndarray, node_bytes: int, edge_bytes: int, budget: int) -> Iterator[tuple[int, int]]:
    """Cuts nodes into runs that fit the budget. A node that alone exceeds it is a run of its own."""

    def bytes_through(node: int) -> int:
        return (node + 1) * node_bytes + int(spans[node, 1]) * edge_bytes

    first = 0
    while first < len(spans):
        spent = first * node_bytes + int(spans[first, 0]) * edge_bytes
        last = bisect_right(range(len(spans)), spent + budget, first + 1, key=bytes_through)
        yield first, last
        first = last
