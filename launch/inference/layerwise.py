"""Exact inference: each layer runs over all the nodes that are needed, with all their neighbours, before the next.

A polynomial filter takes one more pass for each hop, and a sum over the whole graph one more to gather it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.inference.hosted import Hosted
from launch.models.build import needs_of
from sampling.data.chunks import Chunk, Chunker, estimate_edges_within
from sampling.data.column import Column
from sampling.data.coverage import Coverage, Nodes
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import EMPTY, ShardedGraph, Table
from sampling.neighbors.blocks import Fanout
from sampling.neighbors.draws import ALL
from sampling.neighbors.filters import EdgeFilter
from sampling.neighbors.needs import Needs
from unified import GlobalReduction, Graph, Model, UnifiedLayer
from unified.execution.ordering import first_filter_term
from unified.graph.reduction import Pending
from unified.slots.group import Group

Columns = dict[str, Column]
"""One state of every node, by type."""
Runs = Mapping[str, list[range]]
"""By type, the runs of this host's nodes to be yielded. One rank yields all of a run, in order."""

_FEATURE_MAP_BYTES = 6144  # a node's random features, with their temporaries, at the default sizes


@dataclass
class _Step:
    """What one layer is computed from."""

    depth: int
    layer: UnifiedLayer
    level: int
    """That of the nodes which need its result: see `Coverage`."""
    h: Columns
    h0: Columns
    towers: list[Columns]
    """The results of the other towers, if it ends a set of them."""
    needs: Needs
    terms: dict[Any, list[Column]] = field(default_factory=dict)
    totals: dict[Any, Tensor] = field(default_factory=dict)

    @property
    def hops(self) -> int:
        """Those that are left to read."""
        return max(0 if group.propagation in self.terms else group.propagation.hops for group in self.layer.groups())

    @property
    def divisible(self) -> bool:
        return all(group.propagation.divisible or not group.propagation.hops for group in self.layer.groups())


class LayerwisePass:
    """Building it, and every public method, is collective."""

    def __init__(
        self,
        model: Model,
        graph: ShardedGraph,
        features: Mapping[str, Column],
        memory: int,
        device: torch.device,
        only: Nodes | None = None,
        fanouts: Sequence[Fanout] | None = None,
    ) -> None:
        """`memory` is for each host. `only` is the nodes of this host that are wanted.

        `fanouts` says what each hop reads, from the outputs outwards: -1 for all of a relation's edges, 0 for none.
        """
        self.model, self.graph, self.features, self.device, self.only = model.eval(), graph, features, device, only
        self.channel, self.chunker = graph.ranks.main, Chunker(graph, memory)
        towers = max(len(step.joins) + step.inside_tower for step in model.steps)
        self.room = min(self.channel.gather_json(memory)) // (2 * len(graph.ntypes) * (1 + len(model.kept) + towers))
        """For one type's states of one layer: those that are alive together may take half the budget."""
        self.coverage = Coverage(graph, None if model.global_support else only)
        self.hops = model.hops
        self.fanouts = fanouts or [ALL] * sum(self.hops)
        needs = needs_of(model, False, device)
        self.hosted = Hosted(graph, self.coverage, needs, sum(self.hops), self.chunker.budget)

    @torch.no_grad()
    def hop_features(self) -> dict[Any, list[Column]]:
        """The terms of the first layer's filters."""
        h = {kind: self._initial(kind) for kind in self.graph.ntypes}
        step = self._step(0, {0: h})
        return {group.propagation: self._terms(step, group, True) for group in step.layer.hop_filters()}

    @torch.no_grad()
    def run(
        self, watch: Callable[[float], None], runs: Runs | None = None
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields this rank's nodes with their embeddings, a chunk at a time. `watch` hears what share is done."""
        model, graph, count = self.model, self.graph, len(self.model.steps)
        alive = {0: {kind: self._initial(kind) for kind in graph.ntypes}}
        for depth in range(count):
            step, last = self._step(depth, alive), depth == count - 1
            alive = {number: columns for number, columns in alive.items() if number in model.states_read_after(depth)}
            kept = [alive[number] for number in model.kept[:-1]] if last else []
            h = alive[depth + 1] = {}
            step.terms = {group.propagation: self._terms(step, group) for group in step.layer.filters()}
            if step.hops:
                level = step.level + step.hops - 1
                step.h = {kind: self.hosted.copied(column, kind, level) for kind, column in step.h.items()}
            kinds = [kind for kind in graph.ntypes if not last or self.only is None or kind in self.only]
            for place, kind in enumerate(kinds):
                self._gather_totals(step, kind)
                wanted = self.only[kind] if last and self.only else self.coverage.nodes(step.level, kind)
                chunks = self._chunks(step, kind, step.hops, runs[kind] if runs and last else None)
                states = None if last else self._scratch(kind, (model.widths[depth + 1],), self.room)
                for done, chunk in enumerate(chunks, 1):
                    if len(nodes := chunk.nodes(wanted)) or step.hops > 1:
                        block, result = self._apply(step, kind, nodes, step.hops, chunk.piece)
                        if states:
                            states.scatter(nodes, result.cpu().numpy())
                        elif len(nodes):
                            earlier = [{kind: self._own(columns[kind], nodes)} for columns in kept]
                            yield graph.nodes(kind), nodes, model.gather(block, [*earlier, {kind: result}])[kind]
                    watch((depth + (place + done / len(chunks)) / len(kinds)) / count)
                h |= {kind: states.finish()} if states else {}

    def _step(self, depth: int, states: Mapping[int, Columns]) -> _Step:
        """`states` has, by their numbers, those that are still needed."""
        step = self.model.steps[depth]
        layer = step.layer
        h = states[step.source]
        h0 = states[step.initial] if layer.reads_initial else {}
        towers = [states[number] for number in step.joins]
        in_place = layer.reads_in_place and all(column.element == np.float32 for column in h.values())
        return _Step(depth, layer, step.hops_after, h, h0, towers, needs_of(layer, in_place, self.device))

    def _own(self, column: Column, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(column.take(nodes)).to(self.device).float()

    def _scratch(self, kind: str, shape: tuple[int, ...], room: int = 0) -> ScratchColumn:
        return ScratchColumn(self.graph, self.graph.manifest.node_type(kind).bounds, shape, room=room)

    def _divided(self, kind: str, nodes: np.ndarray, piece: int, compute: Callable[[EdgeFilter | None], Any]) -> Any:
        return self.hosted.streamed(kind, nodes, piece, compute) if piece else compute(None)

    def _store(self, kind: str, level: int, chunks: list[Chunk], compute: Callable[..., Tensor]) -> Column:
        """`compute` takes some nodes, and any limits on their edges."""
        states, wanted = self._scratch(kind, compute(EMPTY, None).shape[1:]), self.coverage.nodes(level, kind)
        for chunk in chunks:
            if len(nodes := chunk.nodes(wanted)):
                states.scatter(nodes, self._divided(kind, nodes, chunk.piece, partial(compute, nodes)).cpu().numpy())
        return states.finish()

    def _initial(self, kind: str) -> Column:
        features, needs = self.features[kind], needs_of(self.model, False, self.device)

        def encoded(nodes: np.ndarray, _: None) -> Tensor:
            block = self.hosted.blocks(kind, nodes, [], needs, self.device)[0][0]
            return self.model.encode(block, {kind: self._own(features, nodes)})[1][kind][:]

        if not self.model.encodes:
            return features
        chunks = self.chunker.cut(kind, 16 * (features.shape[0] + self.model.widths[0]), 0)
        return self._store(kind, sum(self.hops), chunks, encoded)

    def _terms(self, step: _Step, group: Group, hop_features: bool = False) -> list[Column]:
        ((kind, h),), needs, terms = step.h.items(), replace(step.needs, in_place=False), list[Column]()

        def first(nodes: np.ndarray, _: None) -> Tensor:
            block = self.hosted.blocks(kind, nodes, [], needs, self.device)[0][0]
            return first_filter_term(group, replace(block, hop_features=hop_features), self._own(h, nodes))

        def following(level: int, last: Column, nodes: np.ndarray, limits: EdgeFilter | None) -> Tensor:
            (block,), sources = self.hosted.blocks(kind, nodes, [self.fanouts[level]], needs, self.device, limits)
            rows = torch.from_numpy(self.hosted.alone.read(last, sources[kind], self.channel)).to(self.device)
            before = self._own(terms[-2], nodes) if len(terms) > 1 else None
            return group.propagation.step(len(terms), block, rows, before)  # type: ignore[operator]

        width, top = 4 * max(step.layer.in_width, group.message.channels * group.message.width), group.propagation.hops
        terms.append(self._store(kind, step.level + top, self.chunker.cut(kind, 8 * width, 0), first))
        chunks = self.chunker.cut(kind, 8 * width, 128 + 2 * width)
        for level in reversed(range(step.level, step.level + top)):
            terms.append(
                self._store(kind, level, chunks, partial(following, level, self.hosted.copied(terms[-1], kind, level)))
            )
        return terms

    def _gather_totals(self, step: _Step, kind: str) -> None:
        """One pass, and one all-reduce, for each sum. An operator's own sums come first, and need no edges."""
        edgeless = sum(group.propagation.global_support for group in step.layer.groups())

        def pending(chunk: Chunk, hops: int) -> Pending | None:
            try:
                self._apply(step, kind, chunk.nodes(None), hops, chunk.piece)
            except Pending as found:
                return found.with_traceback(None)
            return None

        while self.model.global_support and (first := pending(Chunk(), 0)):
            total, hops = first.summary.double(), 0 if edgeless > 0 else step.hops
            for chunk in self._chunks(step, kind, hops):
                found = pending(chunk, hops)
                assert found is not None
                both = torch.stack([total, found.summary.double()])
                total = both.sum(0) if first.merge is None else first.merge(both)
            step.totals[first.key] = GlobalReduction(peers=self.channel).combined(total, first.merge)
            edgeless -= 1

    def _apply(self, step: _Step, kind: str, nodes: np.ndarray, hops: int, piece: int) -> tuple[Graph, Tensor]:
        terms = {key: [self._own(column, nodes) for column in columns] for key, columns in step.terms.items()}
        initial = {kind: self._own(step.h0[kind], nodes)} if step.layer.reads_initial else None
        towers = [{kind: self._own(columns[kind], nodes)} for columns in step.towers]
        fanouts = self.fanouts[step.level : step.level + hops]
        graph = self.hosted.graph if hops > 1 else self.hosted.alone

        def compute(limits: EdgeFilter | None) -> tuple[Graph, Tensor]:
            blocks, sources = self.hosted.blocks(kind, nodes, fanouts, step.needs, self.device, limits)
            blocks = blocks if hops else blocks * max(step.hops, 1)
            blocks[-1] = replace(blocks[-1], population=GlobalReduction(totals=step.totals), terms=terms)
            rows = {name: graph.fetch(step.h[name], found, self.channel) for name, found in sources.items()}
            inputs = {name: own if step.needs.in_place else own[:].to(self.device) for name, own in rows.items()}
            return blocks[-1], self.model.advance(step.depth, blocks, inputs, initial, towers)[kind]

        return self._divided(kind, nodes, piece if hops == 1 and step.divisible else 0, compute)

    def _chunks(self, step: _Step, kind: str, hops: int, runs: list[range] | None = None) -> list[Chunk]:
        layer = step.layer
        state, messages = 4 * layer.in_width, 4 * sum(g.channels.count * g.message.width for g in layer.groups())
        node_bytes = (4 + 2 * layer.hops) * state + 8 * messages + 16 * layer.width
        node_bytes += (4 * messages + _FEATURE_MAP_BYTES) * layer.global_support
        edge_bytes = 96
        if not step.needs.in_place:
            edge_bytes += 2 * (state + messages) + 4 * messages * any(g.message.per_edge for g in layer.groups())
        return self.chunker.cut(
            kind, node_bytes, edge_bytes * estimate_edges_within(self.graph, hops - 1) if hops else 0, runs
        )
