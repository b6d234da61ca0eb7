"""Exact inference: each layer runs over all the nodes that are needed, with all their neighbours, before the next.

A polynomial filter or a path takes one more pass for each hop, and a sum over the whole graph one more to gather it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.console import ReportProgress
from launch.inference.budget import PassBudget
from launch.inference.chunk_costs import estimate_chunk_costs, estimate_walk_edge_bytes
from launch.inference.halo import HaloCache
from launch.inference.states import ChunkInputs, ChunkReads, State, StateKeeper
from launch.models.build import derive_needs
from sampling.data.chunks import Chunk, estimate_edges_within
from sampling.data.column import Column
from sampling.data.coverage import Coverage, Nodes
from sampling.data.shards import ShardedGraph, Table
from sampling.neighbors.blocks import Fanout
from sampling.neighbors.draws import ALL
from sampling.neighbors.needs import Needs
from unified import GlobalReduction, Model, UnifiedLayer
from unified.execution.ordering import first_filter_term
from unified.graph import RelationKey
from unified.graph.reduction import Pending
from unified.slots.filling import Destinations
from unified.slots.group import Group, pick
from unified.slots.propagation.stepwise import Stepwise

States = dict[str, State]
"""One state of every node, by type."""
Runs = Mapping[str, list[range]]
"""By type, the runs of this host's nodes to be yielded. One rank yields all of a run, in order."""
_Results = Iterator[tuple[np.ndarray, Tensor | None]]

_SMALL_STATE_BYTES = 1 << 20  # Such a state is not worth a file, and a graph may have hundreds of node types.


@dataclass
class _LayerInputs:
    """All that one layer of the model is computed from."""

    depth: int
    layer: UnifiedLayer
    level: int
    """The level of the `Coverage` whose nodes need this layer's result."""
    h: States
    h0: States
    """The initial states, if the layer reads them."""
    towers: list[States]
    """The results of the other towers, if it ends a set of them."""
    needs: Needs
    filter_terms: dict[Any, list[State]] = field(default_factory=dict)
    """For each polynomial filter, its term for each hop."""
    path_terms: dict[Any, list[States]] = field(default_factory=dict)
    """For each `Stepwise` propagation, the terms that it makes its result of."""
    totals: dict[Any, Tensor] = field(default_factory=dict)
    """The sums over the whole graph that are known so far."""

    @property
    def hops(self) -> int:
        """How many hops the layer still has to read. A filter whose terms are ready reads none."""
        propagations = [group.propagation for group in self.layer.groups()]
        ready = self.filter_terms.keys() | self.path_terms.keys()
        return max(0 if propagation in ready else propagation.hops for propagation in propagations)

    def terms_of(self, ntype: str) -> dict[Any, list[State]]:
        """Returns, by propagation, the terms that are ready for the nodes of one type."""
        by_path = self.path_terms.items()
        return self.filter_terms | {key: [term[ntype] for term in terms if ntype in term] for key, terms in by_path}

    @property
    def walk_edge_bytes(self) -> int:
        """What an edge costs, if the layer's two hops can be taken a piece at a time. Otherwise 0."""
        return estimate_walk_edge_bytes(self.layer) if self.hops == 2 else 0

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
        features: Mapping[str, State],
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
        self.totals: dict[int, dict[Any, Tensor]] = {}
        """By depth, the sums over the whole graph that `run` has found."""
        num_towers = max(len(step.joins) + step.inside_tower for step in model.steps)
        num_live_states = len(graph.ntypes) * (1 + len(model.kept) + num_towers)
        self.state_bytes = min(self.channel.gather_json(memory)) // (2 * num_live_states)
        """The host's memory for one type's states of one layer. Those that are alive together may take half."""
        self.coverage = Coverage(graph, None if model.global_support else only)
        self.model_hops = sum(model.hops)
        self.fanouts = fanouts or [ALL] * self.model_hops
        self.model_needs = derive_needs(model, False, device)
        budget = PassBudget(graph, memory, device, max(model.width, *model.widths), has_halo=True)
        self._in_place_growth = budget.in_place_growth
        self._halo = HaloCache(graph, self.coverage, self.model_needs, self.model_hops, budget.host_bytes)
        self.keeper = StateKeeper(graph, self.coverage, self._halo, budget)

    @torch.no_grad()
    def compute_hop_features(self) -> dict[Any, list[Any]]:
        """Returns the terms of the first layer's filters as columns on the host, for a sampler that trains on them."""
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
            self.totals[depth] = inputs.totals
            self._prepare_layer(inputs)
            if depth < last_depth:
                states[depth + 1] = self._run_hidden_layer(inputs, report_progress)
            else:
                earlier_states = [states[number] for number in model.kept[:-1]]
                yield from self._run_last_layer(inputs, earlier_states, runs, report_progress)

    def _collect_inputs(self, depth: int, states: Mapping[int, States]) -> _LayerInputs:
        step = self.model.steps[depth]
        layer = step.layer
        h = states[step.source]
        h0 = states[step.initial] if layer.reads_initial else {}
        towers = [states[number] for number in step.joins]
        in_place = layer.reads_in_place and all(
            isinstance(state, Column) and state.lies_in_place and state.element == np.float32 for state in h.values()
        )
        return _LayerInputs(depth, layer, step.hops_after, h, h0, towers, derive_needs(layer, in_place, self.device))

    def _prepare_layer(self, inputs: _LayerInputs) -> None:
        """Computes the terms of the layer's filters, and brings the states that it reads along edges within reach."""
        for group in inputs.layer.filters():
            inputs.filter_terms[group.propagation] = self._compute_filter_terms(inputs, group)
        for group in inputs.layer.groups():
            if isinstance(group.propagation, Stepwise):
                for copy in range(len(group.channels.paths)):
                    inputs.path_terms[pick(group.propagations, copy)] = self._compute_path_terms(inputs, group, copy)
        if inputs.hops:
            level = inputs.level + inputs.hops - 1
            inputs.h = {ntype: self.keeper.prepare_sources(state, ntype, level) for ntype, state in inputs.h.items()}

    def _run_hidden_layer(self, inputs: _LayerInputs, report_progress: ReportProgress) -> States:
        """Returns the layer's result for every node that a later layer reads."""
        states = {}
        for ntype in self.graph.ntypes:
            self._gather_totals(inputs, ntype)
            wanted = self.coverage.nodes(inputs.level, ntype)
            chunks = self._cut_chunks(inputs, ntype, inputs.hops)
            reads = self._list_reads(inputs, ntype, inputs.hops)
            compute = partial(self._apply_layer, inputs, reads)
            results = self.keeper.run(reads, chunks, wanted, compute)
            results = self._report(results, len(chunks), inputs.depth, ntype, self.graph.ntypes, report_progress)
            states[ntype] = self.keeper.keep(ntype, (self.model.widths[inputs.depth + 1],), results, self.state_bytes)
            self._note_state(states[ntype], reads, compute)
        return states

    def _note_state(self, state: State, reads: ChunkReads, compute: Callable[[ChunkInputs], Tensor]) -> None:
        """Is told how each state was computed. Live inference calls `compute` again later, on any blocks."""

    def _run_last_layer(
        self, inputs: _LayerInputs, earlier_states: list[States], runs: Runs | None, report_progress: ReportProgress
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields the embeddings, which join this layer's result with any `earlier_states` that the model keeps."""
        ntypes = [ntype for ntype in self.graph.ntypes if self.only is None or ntype in self.only]
        for ntype in ntypes:
            self._gather_totals(inputs, ntype)
            wanted = self.only[ntype] if self.only else self.coverage.nodes(inputs.level, ntype)
            chunks = self._cut_chunks(inputs, ntype, inputs.hops, runs[ntype] if runs else None)
            reads, embed = self._plan_embeddings(inputs, earlier_states, ntype)
            results = self.keeper.run(replace(reads, follows_shards=not runs), chunks, wanted, embed)
            for nodes, embeddings in self._report(results, len(chunks), inputs.depth, ntype, ntypes, report_progress):
                if embeddings is not None:
                    yield self.graph.nodes(ntype), nodes, embeddings

    def _plan_embeddings(
        self, inputs: _LayerInputs, earlier_states: list[States], ntype: str
    ) -> tuple[ChunkReads, Callable[[ChunkInputs], Tensor]]:
        """Returns what the embeddings of a chunk are computed from, and the function that computes them."""
        reads = self._list_reads(inputs, ntype, inputs.hops)
        earlier_reads = {("earlier", number): state[ntype] for number, state in enumerate(earlier_states)}
        reads = replace(reads, destinations={**reads.destinations, **earlier_reads})

        def embed(chunk: ChunkInputs) -> Tensor:
            kept = [*(chunk.destinations[key] for key in earlier_reads), self._apply_layer(inputs, reads, chunk)]
            return self.model.gather(chunk.blocks[-1], [{ntype: rows} for rows in kept])[ntype]

        return reads, embed

    def _report(
        self, results: _Results, count: int, depth: int, ntype: str, ntypes: list[str], report_progress: ReportProgress
    ) -> _Results:
        """Passes on the `count` results of a layer for one of the `ntypes`, and reports the progress after each."""
        for num_done, result in enumerate(results, 1):
            yield result
            layer_share = (ntypes.index(ntype) + num_done / count) / len(ntypes)
            report_progress((depth + layer_share) / len(self.model.steps))

    def _list_reads(self, inputs: _LayerInputs, ntype: str, hops: int) -> ChunkReads:
        """Returns what the layer reads for a chunk, if it is given these many hops."""
        destinations: dict[Any, State] = {("tower", number): tower[ntype] for number, tower in enumerate(inputs.towers)}
        if inputs.layer.reads_initial:
            destinations["initial"] = inputs.h0[ntype]
        for propagation, terms in inputs.terms_of(ntype).items():
            destinations |= {(propagation, hop): term for hop, term in enumerate(terms)}
        fanouts = self.fanouts[inputs.level : inputs.level + hops]
        walk_edge_bytes = inputs.walk_edge_bytes if hops else 0
        reads = ChunkReads(ntype, inputs.needs, fanouts, inputs.h, destinations, inputs.can_split_hubs, walk_edge_bytes)
        return replace(reads, prunes=inputs.layer.runs_on_bundles)

    def _apply_layer(self, inputs: _LayerInputs, reads: ChunkReads, chunk: ChunkInputs) -> Tensor:
        """Returns the new states of a chunk's nodes."""
        ntype = reads.ntype
        rows = chunk.destinations
        terms = {
            propagation: [rows[propagation, hop] for hop in range(len(states))]
            for propagation, states in inputs.terms_of(ntype).items()
        }
        h0 = {ntype: rows["initial"]} if inputs.layer.reads_initial else None
        towers = [{ntype: rows["tower", number]} for number in range(len(inputs.towers))]
        # The one block without edges stands for every hop.
        *outer_blocks, block = chunk.blocks if reads.fanouts else chunk.blocks * max(inputs.hops, 1)
        block = replace(block, population=GlobalReduction(totals=inputs.totals), terms=terms)
        return self.model.advance(inputs.depth, [*outer_blocks, block], chunk.sources, h0, towers)[ntype]

    def _encode_all(self) -> States:
        states: States = {}
        shape = None  # All the types have the first one's.
        for ntype in self.graph.ntypes:
            states[ntype] = self._encode(ntype, shape)
            shape = states[ntype].shape
        return states

    def _encode(self, ntype: str, shape: Sequence[int] | None) -> State:
        """Returns the first layer's input: the features, after any scaling and encoder."""
        features = self.features[ntype]
        if not self.model.encodes:
            return features

        def encode(chunk: ChunkInputs) -> Tensor:
            return self.model.encode(chunk.blocks[0], chunk.destinations)[1][ntype][:]

        chunks = self.keeper.cut(ntype, 16 * (features.shape[0] + self.model.widths[0]))
        reads = ChunkReads(ntype, self.model_needs, destinations={ntype: features}, prunes=True)
        return self._compute_state(reads, self.model_hops, chunks, encode, shape=shape)

    def _compute_filter_terms(self, inputs: _LayerInputs, group: Group, hop_features: bool = False) -> list[State]:
        """Returns the terms of a polynomial filter. Each takes a pass over one hop, and follows from the last two."""
        ((ntype, h),) = inputs.h.items()
        needs = replace(inputs.needs, in_place=False)
        terms: list[State] = []

        def compute_first(chunk: ChunkInputs) -> Tensor:
            block = replace(chunk.blocks[0], hop_features=hop_features)
            return first_filter_term(group, block, inputs.layer.domain.scalars_of(chunk.destinations["h"]))

        def compute_next(hop: int, chunk: ChunkInputs) -> Tensor:
            rows = chunk.sources[ntype], chunk.destinations.get("before last")
            return group.propagation.step(hop, chunk.blocks[0], *rows)  # type: ignore[operator]

        row_bytes = 4 * max(inputs.layer.in_width, group.message.channels * group.message.width)
        outer_level = inputs.level + group.propagation.hops
        reads = ChunkReads(ntype, needs, destinations={"h": h})
        chunks = self.keeper.cut(ntype, 8 * row_bytes)
        terms.append(self._compute_state(reads, outer_level, chunks, compute_first, on_host=hop_features))
        chunks = self.keeper.cut(ntype, 8 * row_bytes, 128 + 2 * row_bytes)
        for level in reversed(range(inputs.level, outer_level)):
            sources = {ntype: self.keeper.prepare_sources(terms[-1], ntype, level)}
            before_last = {"before last": terms[-2]} if len(terms) > 1 else {}
            reads = ChunkReads(ntype, needs, [self.fanouts[level]], sources, before_last)
            compute = partial(compute_next, len(terms))
            terms.append(self._compute_state(reads, level, chunks, compute, on_host=hop_features))
            del sources, reads  # This frees their copies of the rows before the next are made.
        return terms

    def _compute_path_terms(self, inputs: _LayerInputs, group: Group, copy: int) -> list[States]:
        """Returns the terms that a `Stepwise` propagation keeps. Each takes a pass over one hop for each type."""
        propagation = pick(group.propagations, copy)
        row_bytes = 4 * max(inputs.layer.in_width, group.channels.count * (group.message.width + 1))

        def compute_term(k: int, ntype: str, chunk: ChunkInputs) -> Tensor:
            block = replace(chunk.blocks[0], terms={propagation: []})
            incoming = group.along_path(Destinations([block], ntype, {ntype: chunk.destinations["h"]}, None), copy)
            return propagation.step(k, incoming, chunk.sources) if k else propagation.start(incoming.message(incoming))

        terms: list[States] = []
        for k in range(propagation.steps + 1):
            level = inputs.level + propagation.steps - k
            last = terms[-1] if terms else {}
            sources = {ntype: self.keeper.prepare_sources(state, ntype, level) for ntype, state in last.items()}
            fanouts = [self._narrow_fanout(self.fanouts[level], propagation.relations_at(k))] if k else []
            term = {}
            for ntype in propagation.types_at(k):
                reads = ChunkReads(ntype, inputs.needs, fanouts, sources, {"h": inputs.h[ntype]})
                chunks = self.keeper.cut(ntype, 8 * row_bytes, 128 + 2 * row_bytes if k else 0)
                term[ntype] = self._compute_state(reads, level, chunks, partial(compute_term, k, ntype))
            terms = [*terms, term] if propagation.keeps_every_term and k > 1 else [term]
        return terms

    def _narrow_fanout(self, fanout: Fanout, relations: Collection[RelationKey]) -> Fanout:
        """Returns a fanout that reads no other relations than these."""
        stored = self.graph.manifest.relations
        counts = [fanout] * len(stored) if isinstance(fanout, int) else fanout
        return tuple(count if relation.key in relations else 0 for relation, count in zip(stored, counts, strict=True))

    def _gather_totals(self, inputs: _LayerInputs, ntype: str) -> None:
        """Finds the layer's sums over the whole graph, with one pass and one all-reduce for each.

        A layer raises `Pending`, with its nodes' share, at the first sum that it has not been given. The sums of its
        propagations come first, and need no edges.
        """
        if not self.model.global_support:
            return
        num_edgeless = sum(group.propagation.global_support for group in inputs.layer.groups())

        def run_until_pending(reads: ChunkReads, chunk: ChunkInputs) -> Pending | None:
            try:
                self._apply_layer(inputs, reads, chunk)
            except Pending as pending:
                return pending.with_traceback(None)
            return None

        edgeless = self._list_reads(inputs, ntype, 0)
        while next_sum := self.keeper.probe(edgeless, partial(run_until_pending, edgeless)):
            total = next_sum.summary.double()
            hops = 0 if num_edgeless > 0 else inputs.hops
            reads = self._list_reads(inputs, ntype, hops)
            chunks = self._cut_chunks(inputs, ntype, hops)
            for nodes, share in self.keeper.run(reads, chunks, None, partial(run_until_pending, reads)):
                if len(nodes):
                    assert share is not None
                    summaries = torch.stack([total, share.summary.double()])
                    total = summaries.sum(0) if next_sum.merge is None else next_sum.merge(summaries)
            inputs.totals[next_sum.key] = GlobalReduction(peers=self.channel).combined(total, next_sum.merge)
            num_edgeless -= 1

    def _compute_state(
        self,
        reads: ChunkReads,
        level: int,
        chunks: list[Chunk],
        compute: Callable[[ChunkInputs], Tensor],
        on_host: bool = False,
        shape: Sequence[int] | None = None,
    ) -> State:
        """Returns a state that has the result of `compute` for the nodes of a level. `shape` is that of a row."""
        if shape is None:
            shape = self.keeper.probe(reads, compute).shape[1:]
        results = self.keeper.run(reads, chunks, self.coverage.nodes(level, reads.ntype), compute)
        state = self.keeper.keep(reads.ntype, shape, results, min(self.state_bytes, _SMALL_STATE_BYTES), on_host)
        self._note_state(state, reads, compute)
        return state

    def _cut_chunks(self, inputs: _LayerInputs, ntype: str, hops: int, runs: list[range] | None = None) -> list[Chunk]:
        """Returns this rank's chunks, from an estimate of what the layer holds for each node and each edge."""
        num_relations = len(self.graph.relations_into(ntype))
        is_bundled = inputs.layer.runs_on_bundles and self._halo.bundles(inputs.needs)
        costs = estimate_chunk_costs(inputs.layer, inputs.needs.in_place, num_relations, is_bundled)
        if not hops:
            return self.keeper.cut(ntype, costs.node, runs=runs, list_bytes=costs.list)
        if inputs.walk_edge_bytes:
            return self.keeper.cut(ntype, costs.node, inputs.walk_edge_bytes, 2, runs)
        growth = self._in_place_growth if inputs.needs.in_place else 1
        node_bytes, edge_bytes, list_bytes = (cost // growth for cost in costs)
        reach = estimate_edges_within(self.graph, hops - 1)
        return self.keeper.cut(ntype, node_bytes, edge_bytes, reach, runs, list_bytes)
