"""Keeps every state of a layer-wise pass, and computes again the rows that a request changes and needs.

A node is *touched* if it is new or has gained an in-edge. A state's *reach* is how many hops from a touched node one of
its rows can change. A request goes back from the nodes that are asked for, and at each state reads the rows out of
reach and plans those within it. It then goes forward, and computes them with the functions of the pass itself.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launch.inference.layerwise import LayerwisePass, Runs, States, _LayerInputs
from launch.inference.live.work import MeteredEdgeSampler, WorkMeter
from launch.inference.states import ChunkInputs, ChunkReads, State
from sampling.data.column import Column
from sampling.data.extension import Additions, PatchedColumn
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.neighbors.blocks import BlockSampler, Frontier
from sampling.neighbors.bundles import NODE_BITS
from sampling.neighbors.draws import EdgeRequest
from sampling.spans import isin_sorted, span_lengths
from unified import Graph

_ONLY_NEW_NODES = -1  # the reach of the inputs
_EDGES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class _Recipe:
    """How the rows of one state are computed from those of earlier ones."""

    reads: ChunkReads
    compute: Callable[[ChunkInputs], Tensor]
    reach: int


class _PlannedChunk(NamedTuple):
    nodes: np.ndarray
    blocks: list[Graph]
    sources: Frontier


class KeptStates(LayerwisePass):
    """A pass on one host's CPU that keeps its states in scratch files, and stops before the last layer's result."""

    def keep_all(self) -> None:
        """Makes the pass. It must come before `embed`."""
        self.state_bytes = 0
        self._recipes: dict[Any, _Recipe] = {}
        """By state, in the order in which they were computed."""
        self._last_recipes: dict[str, _Recipe] = {}
        self._is_encoding = False
        for _ in self.run(lambda share: None):
            pass

    def _encode_all(self) -> States:
        self._is_encoding = True
        states = super()._encode_all()
        self._is_encoding = False
        return states

    def _note_state(self, state: State, reads: ChunkReads, compute: Callable[[ChunkInputs], Tensor]) -> None:
        self._recipes[state] = self._build_recipe(reads, compute)

    def _run_last_layer(
        self, inputs: _LayerInputs, earlier_states: list[States], runs: Runs | None, report_progress: Any
    ) -> Iterator[Any]:
        for ntype in self.graph.ntypes:
            self._gather_totals(inputs, ntype)
            self._last_recipes[ntype] = self._build_recipe(*self._plan_embeddings(inputs, earlier_states, ntype))
        return iter(())

    def _build_recipe(self, reads: ChunkReads, compute: Callable[[ChunkInputs], Tensor]) -> _Recipe:
        def find_reach(states: Mapping[Any, State]) -> int:
            reaches = [self._recipes[state].reach for state in states.values() if state in self._recipes]
            return max(reaches, default=_ONLY_NEW_NODES)

        reach = find_reach(reads.sources)
        if reads.fanouts:
            reads_degrees = reads.needs.source_degrees or reads.needs.out_degrees
            reach = max(reach, 0 if reads_degrees else _ONLY_NEW_NODES) + len(reads.fanouts)
        elif not self._is_encoding:  # Even a layer that reads no edges is told how many a node has.
            reach = max(reach, 0)
        return _Recipe(reads, compute, max(reach, find_reach(reads.destinations)))

    @torch.no_grad()
    def embed(
        self,
        graph: ShardedGraph,
        additions: Additions,
        features: Mapping[str, Column],
        ntype: str,
        nodes: np.ndarray,
        is_at_hand: np.ndarray,
        meter: WorkMeter,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Computes the embeddings of some sorted nodes, but for those that are at hand and cannot have changed.

        Args:
            graph: The view that the pass read, with the `additions`.
            features: The inputs that it read, with those of the new nodes.

        Returns:
            Which of the nodes were computed, and their embeddings.
        """
        last = self._last_recipes[ntype]
        distances = _Distances(graph, additions, ntype, nodes, last.reach, meter)
        is_computed = ~is_at_hand | distances.is_within(last.reach, ntype, nodes)
        wanted: dict[Any, list[np.ndarray]] = {}
        last_chunks = _plan_chunks(graph, last, nodes[is_computed], wanted, meter)
        plans = {}
        for state, recipe in reversed(self._recipes.items()):
            if state in wanted:
                rows = np.unique(np.concatenate(wanted.pop(state)))
                changed = rows[distances.is_within(recipe.reach, recipe.reads.ntype, rows)]
                if len(changed):
                    plans[state] = changed, _plan_chunks(graph, recipe, changed, wanted, meter)

        patched: dict[Any, Column] = {self.features[name]: column for name, column in features.items()}
        for state, (changed, chunks) in reversed(plans.items()):
            patched[state] = PatchedColumn(state, changed, _compute_chunks(self._recipes[state], chunks, patched))
        if not last_chunks:
            return is_computed, np.empty((0, self.model.width), np.float32)
        return is_computed, _compute_chunks(last, last_chunks, patched)


def _plan_chunks(
    graph: ShardedGraph, recipe: _Recipe, nodes: np.ndarray, wanted: dict[Any, list[np.ndarray]], meter: WorkMeter
) -> list[_PlannedChunk]:
    """Builds the blocks for some rows of a state, and adds to `wanted` the rows that they read of other states."""
    reads = recipe.reads
    meter.count(len(nodes))
    costs = np.ones(len(nodes), np.int64)
    for relation in graph.relations_into(reads.ntype) if reads.fanouts else []:
        costs += span_lengths(graph.spans[relation].take(nodes))
    cuts = 1 + np.flatnonzero(np.diff(costs.cumsum() // _EDGES_AT_ONCE))
    edge_sampler = MeteredEdgeSampler(graph, graph.ranks.main, data=reads.needs.edge_data, meter=meter)
    sampler = BlockSampler(edge_sampler, reads.needs.copied())
    chunks = []
    for own_nodes in np.split(nodes, cuts) if len(nodes) else []:
        blocks, sources = sampler.expand({reads.ntype: own_nodes}, reads.fanouts or [0])
        blocks[-1] = replace(blocks[-1], num_dst={reads.ntype: len(own_nodes)})
        chunks.append(_PlannedChunk(own_nodes, blocks, sources))
        for ntype, state in reads.sources.items():
            wanted.setdefault(state, []).append(sources[ntype])
        for state in reads.destinations.values():
            wanted.setdefault(state, []).append(own_nodes)
    return chunks


def _compute_chunks(recipe: _Recipe, chunks: list[_PlannedChunk], patched: Mapping[Any, Column]) -> np.ndarray:
    def read(state: Any, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(patched.get(state, state).take(nodes)).float()

    results = []
    for nodes, blocks, sources in chunks:
        source_rows = {ntype: read(state, sources[ntype]) for ntype, state in recipe.reads.sources.items()}
        destination_rows = {key: read(state, nodes) for key, state in recipe.reads.destinations.items()}
        results.append(recipe.compute(ChunkInputs(blocks, source_rows, destination_rows)).float())
    return torch.cat(results).numpy()


class _Distances:
    """How many hops lead from the nearest touched node to the nodes around some that are asked for.

    A store may have no out-edges, so it searches back from those nodes for `radius` hops. A state that lies k hops
    before the embeddings has a reach of at most `radius` - k, so every path that matters is found.
    """

    def __init__(
        self, graph: ShardedGraph, additions: Additions, ntype: str, nodes: np.ndarray, radius: int, meter: WorkMeter
    ) -> None:
        self._graph = graph
        relations = graph.manifest.relations
        sampler = MeteredEdgeSampler(graph, graph.ranks.main, meter=meter)
        touched = [self._tag(relations[index].dst_type, edges["dst"]) for index, edges in additions.edges.items()]
        for name, ids in additions.ids.items():
            touched.append(self._tag(name, graph.manifest.node_type(name).count + np.arange(len(ids))))
        frontier = np.unique(np.concatenate(touched))

        src, dst = [EMPTY], [EMPTY]
        reached = unexplored = self._tag(ntype, nodes)
        for _ in range(radius if len(frontier) else 0):
            num_known = len(src)
            for index, relation in enumerate(relations):
                targets = unexplored[unexplored >> 32 == graph.ntypes.index(relation.dst_type)]
                if len(targets):
                    (draw,) = sampler.draw([EdgeRequest(index, targets & NODE_BITS)])
                    src.append(self._tag(relation.src_type, draw.edges["src"]))
                    dst.append(targets.repeat(np.diff(draw.offsets)))
            unexplored = np.setdiff1d(np.concatenate([EMPTY, *src[num_known:]]), reached)
            reached = np.union1d(reached, unexplored)

        self._within = [frontier]
        """For each number of hops, the sorted nodes that are no further."""
        all_src, all_dst = np.concatenate(src), np.concatenate(dst)
        while len(self._within) <= radius and len(all_src):
            is_crossed = isin_sorted(all_src, self._within[-1])
            if not is_crossed.any():
                break
            self._within.append(np.union1d(self._within[-1], all_dst[is_crossed]))
            all_src, all_dst = all_src[~is_crossed], all_dst[~is_crossed]

    def _tag(self, ntype: str, nodes: np.ndarray) -> np.ndarray:
        """Returns numbers that are unique across types."""
        return self._graph.ntypes.index(ntype) << 32 | nodes.astype(np.int64)

    def is_within(self, reach: int, ntype: str, nodes: np.ndarray) -> np.ndarray:
        if reach == _ONLY_NEW_NODES:
            return nodes >= self._graph.manifest.node_type(ntype).count
        return isin_sorted(self._tag(ntype, nodes), self._within[min(reach, len(self._within) - 1)])
