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

from launch.console import ReportProgress
from launch.inference.halo import HaloCache
from launch.models.build import derive_needs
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
class _LayerInputs:
    """All that one layer of the model is computed from."""

    depth: int
    layer: UnifiedLayer
    level: int
    """The level of the `Coverage` whose nodes need this layer's result."""
    h: Columns
    h0: Columns
    """The initial states, if the layer reads them."""
    towers: list[Columns]
    """The results of the other towers, if it ends a set of them."""
    needs: Needs
    filter_terms: dict[Any, list[Column]] = field(default_factory=dict)
    """For each polynomial filter, its term for each hop."""
    totals: dict[Any, Tensor] = field(default_factory=dict)
    """The sums over the whole graph that are known so far."""

    @property
    def hops(self) -> int:
        """How many hops the layer still has to read. A filter whose terms are ready reads none."""
        propagations = [group.propagation for group in self.layer.groups()]
        return max(0 if propagation in self.filter_terms else propagation.hops for propagation in propagations)

    @property
    def can_split_hubs(self) -> bool:
        """Whether a node's in-edges can be taken a piece at a time."""
        return all(group.propagation.divisible or not group.propagation.hops for group in self.layer.groups())


class LayerwisePass:
    """Runs a model over a store, layer by layer. Every rank must build it, and call the same public methods.

    Args:
        features: The model's inputs, by node type.
        memory: The budget of each host, in bytes.
        only: The nodes of this host that are wanted, or None for all.
        fanouts: What each hop reads, from the outputs outwards: -1 for all of a relation's edges, 0 for none.
    """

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
        self.model = model.eval()
        self.graph = graph
        self.features = features
        self.device = device
        self.only = only
        self.channel = graph.ranks.main
        self.chunker = Chunker(graph, memory)
        num_towers = max(len(step.joins) + step.inside_tower for step in model.steps)
        num_live_states = len(graph.ntypes) * (1 + len(model.kept) + num_towers)
        self.state_bytes = min(self.channel.gather_json(memory)) // (2 * num_live_states)
        """The memory for one type's states of one layer. Those that are alive together may take half the budget."""
        self.coverage = Coverage(graph, None if model.global_support else only)
        self.model_hops = sum(model.hops)
        self.fanouts = fanouts or [ALL] * self.model_hops
        self.model_needs = derive_needs(model, False, device)
        self.halo = HaloCache(graph, self.coverage, self.model_needs, self.model_hops, self.chunker.budget)

    @torch.no_grad()
    def compute_hop_features(self) -> dict[Any, list[Column]]:
        """Returns the terms of the first layer's filters, for a sampler that trains on them."""
        inputs = self._collect_inputs(0, {0: self._encode_all()})
        return {
            group.propagation: self._compute_filter_terms(inputs, group, hop_features=True)
            for group in inputs.layer.hop_filters()
        }

    @torch.no_grad()
    def run(
        self, report_progress: ReportProgress, runs: Runs | None = None
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields, a chunk at a time: a node type's table, this rank's nodes, and their embeddings [nodes, width]."""
        model = self.model
        last_depth = len(model.steps) - 1
        states = {0: self._encode_all()}  # State d + 1 is the result of the layer at depth d.
        for depth in range(len(model.steps)):
            inputs = self._collect_inputs(depth, states)
            states = {number: state for number, state in states.items() if number in model.states_read_after(depth)}
            self._prepare_layer(inputs)
            if depth < last_depth:
                states[depth + 1] = self._run_hidden_layer(inputs, report_progress)
            else:
                earlier_states = [states[number] for number in model.kept[:-1]]
                yield from self._run_last_layer(inputs, earlier_states, runs, report_progress)

    def _collect_inputs(self, depth: int, states: Mapping[int, Columns]) -> _LayerInputs:
        step = self.model.steps[depth]
        layer = step.layer
        h = states[step.source]
        h0 = states[step.initial] if layer.reads_initial else {}
        towers = [states[number] for number in step.joins]
        in_place = layer.reads_in_place and all(column.element == np.float32 for column in h.values())
        return _LayerInputs(depth, layer, step.hops_after, h, h0, towers, derive_needs(layer, in_place, self.device))

    def _prepare_layer(self, inputs: _LayerInputs) -> None:
        """Computes the terms of the layer's filters, and copies the states that it will read from other hosts."""
        for group in inputs.layer.filters():
            inputs.filter_terms[group.propagation] = self._compute_filter_terms(inputs, group)
        if inputs.hops:
            level = inputs.level + inputs.hops - 1
            inputs.h = {ntype: self.halo.cache_halo(column, ntype, level) for ntype, column in inputs.h.items()}

    def _run_hidden_layer(self, inputs: _LayerInputs, report_progress: ReportProgress) -> Columns:
        """Returns the layer's result for every node that a later layer reads."""
        ntypes = self.graph.ntypes
        results = {}
        for type_index, ntype in enumerate(ntypes):
            self._gather_totals(inputs, ntype)
            wanted = self.coverage.nodes(inputs.level, ntype)
            chunks = self._cut_chunks(inputs, ntype, inputs.hops)
            scratch = self._open_scratch(ntype, (self.model.widths[inputs.depth + 1],), self.state_bytes)
            for num_done, chunk in enumerate(chunks, 1):
                nodes = chunk.nodes(wanted)
                if len(nodes) or inputs.hops > 1:  # Several hops are collective, so an idle rank must join in.
                    _, h = self._apply_layer(inputs, ntype, nodes, inputs.hops, chunk.piece)
                    scratch.scatter(nodes, h.cpu().numpy())
                layer_share = (type_index + num_done / len(chunks)) / len(ntypes)
                report_progress((inputs.depth + layer_share) / len(self.model.steps))
            results[ntype] = scratch.finish()
        return results

    def _run_last_layer(
        self, inputs: _LayerInputs, earlier_states: list[Columns], runs: Runs | None, report_progress: ReportProgress
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields the embeddings, which join this layer's result with any `earlier_states` that the model keeps."""
        ntypes = [ntype for ntype in self.graph.ntypes if self.only is None or ntype in self.only]
        for type_index, ntype in enumerate(ntypes):
            self._gather_totals(inputs, ntype)
            wanted = self.only[ntype] if self.only else self.coverage.nodes(inputs.level, ntype)
            chunks = self._cut_chunks(inputs, ntype, inputs.hops, runs[ntype] if runs else None)
            for num_done, chunk in enumerate(chunks, 1):
                nodes = chunk.nodes(wanted)
                if len(nodes) or inputs.hops > 1:
                    block, h = self._apply_layer(inputs, ntype, nodes, inputs.hops, chunk.piece)
                    if len(nodes):
                        earlier = [{ntype: self._read_rows(state[ntype], nodes)} for state in earlier_states]
                        yield self.graph.nodes(ntype), nodes, self.model.gather(block, [*earlier, {ntype: h}])[ntype]
                layer_share = (type_index + num_done / len(chunks)) / len(ntypes)
                report_progress((inputs.depth + layer_share) / len(self.model.steps))

    def _apply_layer(
        self, inputs: _LayerInputs, ntype: str, nodes: np.ndarray, hops: int, max_edges: int
    ) -> tuple[Graph, Tensor]:
        """Returns the innermost block of these nodes, and their new states. `max_edges` is a chunk's `piece`."""
        terms = {
            propagation: [self._read_rows(term, nodes) for term in columns]
            for propagation, columns in inputs.filter_terms.items()
        }
        h0 = {ntype: self._read_rows(inputs.h0[ntype], nodes)} if inputs.layer.reads_initial else None
        towers = [{ntype: self._read_rows(tower[ntype], nodes)} for tower in inputs.towers]
        fanouts = self.fanouts[inputs.level : inputs.level + hops]
        graph = self.halo.graph if hops > 1 else self.halo.local_graph

        def compute(edge_filter: EdgeFilter | None) -> tuple[Graph, Tensor]:
            blocks, sources = self.halo.build_blocks(ntype, nodes, fanouts, inputs.needs, self.device, edge_filter)
            if not hops:  # The one block without edges stands for every hop.
                blocks = blocks * max(inputs.hops, 1)
            blocks[-1] = replace(blocks[-1], population=GlobalReduction(totals=inputs.totals), terms=terms)
            h: dict[str, Any] = {name: graph.fetch(inputs.h[name], src, self.channel) for name, src in sources.items()}
            if not inputs.needs.in_place:
                h = {name: rows[:].to(self.device) for name, rows in h.items()}
            return blocks[-1], self.model.advance(inputs.depth, blocks, h, h0, towers)[ntype]

        if max_edges and hops == 1 and inputs.can_split_hubs:
            return self.halo.compute_hub(ntype, nodes, max_edges, compute)
        return compute(None)

    def _encode_all(self) -> Columns:
        return {ntype: self._encode(ntype) for ntype in self.graph.ntypes}

    def _encode(self, ntype: str) -> Column:
        """Returns the first layer's input: the features, after any scaling and encoder."""
        features = self.features[ntype]
        if not self.model.encodes:
            return features

        def encode(nodes: np.ndarray, _: None) -> Tensor:
            (block,), _sources = self.halo.build_blocks(ntype, nodes, [], self.model_needs, self.device)
            return self.model.encode(block, {ntype: self._read_rows(features, nodes)})[1][ntype][:]

        chunks = self.chunker.cut(ntype, 16 * (features.shape[0] + self.model.widths[0]), 0)
        return self._compute_column(ntype, self.model_hops, chunks, encode)

    def _compute_filter_terms(self, inputs: _LayerInputs, group: Group, hop_features: bool = False) -> list[Column]:
        """Returns the terms of a polynomial filter. Each takes a pass over one hop, and follows from the last two."""
        ((ntype, h),) = inputs.h.items()
        needs = replace(inputs.needs, in_place=False)
        terms: list[Column] = []

        def compute_first(nodes: np.ndarray, _: None) -> Tensor:
            (block,), _sources = self.halo.build_blocks(ntype, nodes, [], needs, self.device)
            return first_filter_term(group, replace(block, hop_features=hop_features), self._read_rows(h, nodes))

        def compute_next(level: int, last: Column, nodes: np.ndarray, edge_filter: EdgeFilter | None) -> Tensor:
            (block,), sources = self.halo.build_blocks(
                ntype, nodes, [self.fanouts[level]], needs, self.device, edge_filter
            )
            last_rows = torch.from_numpy(self.halo.local_graph.read(last, sources[ntype], self.channel)).to(self.device)
            earlier_rows = self._read_rows(terms[-2], nodes) if len(terms) > 1 else None
            return group.propagation.step(len(terms), block, last_rows, earlier_rows)  # type: ignore[operator]

        row_bytes = 4 * max(inputs.layer.in_width, group.message.channels * group.message.width)
        outer_level = inputs.level + group.propagation.hops
        terms.append(self._compute_column(ntype, outer_level, self.chunker.cut(ntype, 8 * row_bytes, 0), compute_first))
        chunks = self.chunker.cut(ntype, 8 * row_bytes, 128 + 2 * row_bytes)
        for level in reversed(range(inputs.level, outer_level)):
            compute = partial(compute_next, level, self.halo.cache_halo(terms[-1], ntype, level))
            terms.append(self._compute_column(ntype, level, chunks, compute))
            del compute  # This frees its copies of the halo before the next are made.
        return terms

    def _gather_totals(self, inputs: _LayerInputs, ntype: str) -> None:
        """Finds the layer's sums over the whole graph, with one pass and one all-reduce for each.

        A layer raises `Pending`, with its nodes' share, at the first sum that it has not been given. The sums of its
        propagations come first, and need no edges.
        """
        if not self.model.global_support:
            return
        num_edgeless = sum(group.propagation.global_support for group in inputs.layer.groups())

        def run_until_pending(chunk: Chunk, hops: int) -> Pending | None:
            try:
                self._apply_layer(inputs, ntype, chunk.nodes(None), hops, chunk.piece)
            except Pending as pending:
                return pending.with_traceback(None)
            return None

        while next_sum := run_until_pending(Chunk(), 0):
            total = next_sum.summary.double()
            hops = 0 if num_edgeless > 0 else inputs.hops
            for chunk in self._cut_chunks(inputs, ntype, hops):
                share = run_until_pending(chunk, hops)
                assert share is not None
                summaries = torch.stack([total, share.summary.double()])
                total = summaries.sum(0) if next_sum.merge is None else next_sum.merge(summaries)
            inputs.totals[next_sum.key] = GlobalReduction(peers=self.channel).combined(total, next_sum.merge)
            num_edgeless -= 1

    def _compute_column(self, ntype: str, level: int, chunks: list[Chunk], compute: Callable[..., Tensor]) -> Column:
        """Returns a column of `compute(nodes, edge_filter)` for the nodes of a level."""
        scratch = self._open_scratch(ntype, compute(EMPTY, None).shape[1:])
        wanted = self.coverage.nodes(level, ntype)
        for chunk in chunks:
            nodes = chunk.nodes(wanted)
            if not len(nodes):
                continue
            if chunk.piece:
                rows = self.halo.compute_hub(ntype, nodes, chunk.piece, partial(compute, nodes))
            else:
                rows = compute(nodes, None)
            scratch.scatter(nodes, rows.cpu().numpy())
        return scratch.finish()

    def _cut_chunks(self, inputs: _LayerInputs, ntype: str, hops: int, runs: list[range] | None = None) -> list[Chunk]:
        """Returns this rank's chunks, from an estimate of what the layer holds for each node and each edge."""
        layer = inputs.layer
        state_bytes = 4 * layer.in_width
        message_bytes = 4 * sum(group.channels.count * group.message.width for group in layer.groups())
        node_bytes = (4 + 2 * layer.hops) * state_bytes + 8 * message_bytes + 16 * layer.width
        if layer.global_support:
            node_bytes += 4 * message_bytes + _FEATURE_MAP_BYTES
        if not hops:
            return self.chunker.cut(ntype, node_bytes, 0, runs)
        edge_bytes = 96
        if not inputs.needs.in_place:
            edge_bytes += 2 * (state_bytes + message_bytes)
            if any(group.message.per_edge for group in layer.groups()):
                edge_bytes += 4 * message_bytes
        return self.chunker.cut(ntype, node_bytes, edge_bytes * estimate_edges_within(self.graph, hops - 1), runs)

    def _read_rows(self, column: Column, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(column.take(nodes)).to(self.device).float()

    def _open_scratch(self, ntype: str, shape: tuple[int, ...], room: int = 0) -> ScratchColumn:
        return ScratchColumn(self.graph, self.graph.manifest.node_type(ntype).bounds, shape, room=room)
