"""Exact inference: each layer runs over all nodes and all their neighbours before the next begins.

A polynomial filter takes one more pass for each hop, and a sum over the whole graph one more to gather it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.models import needs_of
from sampling.blocks import BlockSampler
from sampling.chunks import Chunk, Chunker, reach
from sampling.column import Column
from sampling.draws import ALL, Drawer
from sampling.scratch import Scratch
from sampling.shards import ShardedGraph, Table
from unified import Graph, Model, Population, UnifiedLayer
from unified.plan import Group
from unified.population import Pending

Columns = dict[str, Column]
"""One state of every node, by type."""

_FEATURE_MAP_BYTES = 6144  # a node's random features, with their temporaries, at the default sizes


@dataclass
class _Step:
    """What one layer is computed from."""

    depth: int
    layer: UnifiedLayer
    h: Columns
    h0: Columns
    terms: dict[Any, list[Column]] = field(default_factory=dict)
    totals: dict[Any, Tensor] = field(default_factory=dict)

    @property
    def hops(self) -> int:
        """Those that are left to read."""
        return max(0 if group.propagation in self.terms else group.propagation.hops for group in self.layer.groups())

    @property
    def in_place(self) -> bool:
        return self.layer.reads_in_place and all(column.element == np.float32 for column in self.h.values())


class LayerwisePass:
    def __init__(self, model: Model, graph: ShardedGraph, features: Columns, memory: int, device: torch.device) -> None:
        """`memory` is for each host, and sets the size of a chunk."""
        self.model, self.graph, self.device = model, graph, device
        self.channel, self.chunker = graph.ranks.main, Chunker(graph, memory)
        self.kinds, self.features = graph.kinds, features

    @torch.no_grad()
    def hop_features(self) -> dict[Any, list[Column]]:
        """The terms of the first layer's filters, for every node. Collective."""
        layer, h = self.model.eval().layers[0], {kind: self._initial(kind) for kind in self.kinds}
        return {group.propagation: self._terms(_Step(0, layer, h, h), group, True) for group in layer.hop_filters()}

    @torch.no_grad()
    def run(
        self, watch: Callable[[float], None], only: dict[str, np.ndarray] | None = None
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields this rank's nodes with their embeddings, a chunk at a time, type after type. Collective.

        `only` is the sorted nodes of this host that are wanted. `watch` hears what share of the work is done.
        """
        model, layers = self.model.eval(), self.model.layers
        h = h0 = {kind: self._initial(kind) for kind in self.kinds}
        kept = [h0] * (0 in model.kept)
        for depth, layer in enumerate(layers):
            step, last, h = _Step(depth, layer, h, h0), depth == len(layers) - 1, {}
            step.terms = {group.propagation: self._terms(step, group) for group in layer.filters()}
            for kind in only if last and only else self.kinds:
                chunks = self._chunks(step, kind)
                self._gather_totals(step, kind, chunks)
                states = None if last else self._scratch(kind, (layer.width,))
                for done, chunk in enumerate(chunks, 1):
                    nodes = chunk.among(only[kind] if last and only else None)
                    block, result = self._apply(step, kind, nodes, ALL)
                    if states:
                        states.write(chunk.first, result.cpu().numpy())
                    elif len(nodes):
                        earlier = [{kind: self._own(columns[kind], nodes)} for columns in kept]
                        yield self.graph.nodes(kind), nodes, model.gather(block, [*earlier, {kind: result}])[kind]
                    watch((depth + (self.kinds.index(kind) + done / len(chunks)) / len(self.kinds)) / len(layers))
                h |= {kind: states.finish()} if states else {}
            kept += [h] * (depth + 1 in model.kept)

    def _own(self, column: Column, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(column.take(nodes)).to(self.device).float()

    def _blocks(
        self, layer: UnifiedLayer, kind: str, nodes: np.ndarray, fanouts: list[int], in_place: bool = False
    ) -> tuple[list[Graph], dict[str, np.ndarray]]:
        """The last has destinations of this type alone."""
        needs = needs_of(layer, in_place, self.device)
        sampler = BlockSampler(Drawer(self.graph, self.channel, data=needs.edge_data), needs)
        blocks, sources = sampler.expand({kind: nodes}, fanouts)
        blocks[-1] = replace(blocks[-1], num_dst={kind: len(nodes)})
        return [block.to(self.device) for block in blocks], sources

    def _fetch(self, column: Column, nodes: np.ndarray) -> Tensor:
        return self.graph.fetch(column, nodes, self.channel)[:].reshape(len(nodes), *column.shape).to(self.device)

    def _scratch(self, kind: str, shape: tuple[int, ...]) -> Scratch:
        return Scratch(self.graph, self.graph.manifest.node_type(kind).bounds, shape)

    def _store(self, kind: str, chunks: list[Chunk], compute: Callable[[np.ndarray], Tensor]) -> Column:
        states = self._scratch(kind, compute(Chunk().among(None)).shape[1:])
        for chunk in chunks:
            states.write(chunk.first, compute(chunk.among(None)).cpu().numpy())
        return states.finish()

    def _initial(self, kind: str) -> Column:
        features = self.features[kind]

        def encoded(nodes: np.ndarray) -> Tensor:
            (block,), _ = self._blocks(self.model.layers[0], kind, nodes, [0])
            return self.model.encode(block, {kind: self._own(features, nodes)})[1][kind][:]

        if not self.model.encodes:
            return features
        return self._store(kind, self.chunker.cut(kind, 16 * (features.shape[0] + self.model.widths[0]), 0), encoded)

    def _terms(self, step: _Step, group: Group, hop_features: bool = False) -> list[Column]:
        ((kind, h),), terms = step.h.items(), list[Column]()

        def term(k: int, nodes: np.ndarray) -> Tensor:
            (block,), sources = self._blocks(step.layer, kind, nodes, [ALL if k else 0])
            if not k:
                return group.first_term(replace(block, hop_features=hop_features), self._own(h, nodes))
            before = self._own(terms[-2], nodes) if k > 1 else None
            return group.propagation.step(k, block, self._fetch(terms[-1], sources[kind]), before)  # type: ignore[operator]

        width = 4 * max(step.layer.in_width, group.message.channels * group.message.width)
        chunks = self.chunker.cut(kind, 8 * width, 128 + width * (2 + 2 * self.graph.spans_hosts))
        for k in range(group.propagation.hops + 1):
            terms.append(self._store(kind, chunks, partial(term, k)))
        return terms

    def _gather_totals(self, step: _Step, kind: str, chunks: list[Chunk]) -> None:
        """One pass, and one all-reduce, for each sum. An operator's own sums come first, and need no edges."""
        edgeless = sum(group.propagation.global_support for group in step.layer.groups())

        def pending(chunk: Chunk, fanout: int) -> Pending | None:
            try:
                self._apply(step, kind, chunk.among(None), fanout)
            except Pending as found:
                return found.with_traceback(None)
            return None

        while self.model.global_support and (first := pending(Chunk(), 0)):
            total = first.summary.double()
            for chunk in chunks:
                found = pending(chunk, 0 if edgeless > 0 else ALL)
                assert found is not None
                both = torch.stack([total, found.summary.double()])
                total = both.sum(0) if first.merge is None else first.merge(both)
            step.totals[first.key] = Population(peers=self.channel).combined(total, first.merge)
            edgeless -= 1

    def _apply(self, step: _Step, kind: str, nodes: np.ndarray, fanout: int) -> tuple[Graph, Tensor]:
        blocks, sources = self._blocks(step.layer, kind, nodes, [fanout] * step.hops or [0], step.in_place)
        terms = {key: [self._own(column, nodes) for column in columns] for key, columns in step.terms.items()}
        blocks[-1] = replace(blocks[-1], population=Population(totals=step.totals), terms=terms)
        rows = {name: self.graph.fetch(step.h[name], found, self.channel) for name, found in sources.items()}
        in_place = needs_of(step.layer, step.in_place, self.device).in_place
        inputs = {name: own if in_place else own[:].to(self.device) for name, own in rows.items()}
        initial = {kind: self._own(step.h0[kind], nodes)} if step.layer.reads_initial else None
        return blocks[-1], self.model.advance(step.depth, blocks, inputs, initial)[kind]

    def _chunks(self, step: _Step, kind: str) -> list[Chunk]:
        layer = step.layer
        state, messages = 4 * layer.in_width, 4 * sum(g.channels.count * g.message.width for g in layer.groups())
        node_bytes = (4 + 2 * layer.hops) * state + 8 * messages + 16 * layer.width
        node_bytes += (4 * messages + _FEATURE_MAP_BYTES) * layer.global_support
        edge_bytes = 64 + 2 * state * self.graph.spans_hosts
        if not needs_of(layer, step.in_place, self.device).in_place:
            edge_bytes += 2 * (state + messages) + 4 * messages * any(g.message.per_edge for g in layer.groups())
        return self.chunker.cut(kind, node_bytes, edge_bytes * reach(self.graph, step.hops - 1) if step.hops else 0)
