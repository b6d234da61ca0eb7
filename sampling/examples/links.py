"""The examples of link prediction: edges, and the negatives that they are set against."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import scipy  # It loads `sparse` on first use.

from partition.mixing import random_key
from partition.store.manifest import Manifest
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph
from sampling.data.stack import StackedEdges
from sampling.data.times import ordered_times
from sampling.distributed.channel import Channel
from sampling.examples.base import PlanOptions
from sampling.examples.candidates import Candidates
from sampling.examples.edges import ENDS, NUMBER, TABLE, TIME, EdgeExamples, EdgeGroup, Negatives
from sampling.examples.mixed import Companions, find_edges_between
from sampling.kernels import permutation_slice, random_integers
from sampling.neighbors.filters import Subgraph
from unified.graph import REVERSE

NegativeKind = Literal["uniform", "degree", "in_batch"]


def find_reverse_relation(manifest: Manifest, relation: int) -> int | None:
    """Returns the relation that holds this one's edges the other way round, whether the store added it or the user."""
    src_type, name, dst_type = manifest.relations[relation].key
    return manifest.find_relation((dst_type, REVERSE + name, src_type))


class _Links(EdgeExamples):
    """Edges whose existence is to be predicted."""

    def _read_edge_data(self, batch: Batch) -> None:
        """Reads nothing: a negative has no label or features, so a true edge's would give it away."""


@dataclass
class TrainingLinks(_Links):
    """Training edges, which leave the graph of their step. They share their negatives, unless they have times."""

    messages: ShardedGraph
    """The view that holds no held-out edge."""
    negatives: NegativeKind
    count: int
    """The number of negatives for each end of an edge."""
    companions: Mapping[int, list[int]]
    """For each target relation, the relations whose edges between the same two nodes would give a target away."""

    def _choose_negatives(
        self, groups: list[EdgeGroup], subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> list[Negatives]:
        # A counter names one random draw. With times, each edge has a row of them, and otherwise all share one row.
        shared = np.arange(self.count)[None]
        if self.negatives == "uniform" and not options.timed:
            ntypes = {ntype for group in groups for ntype in group.ntypes}
            drawn = {ntype: self._draw_uniformly(ntype, subgraph, key, shared) for ntype in ntypes}
            return [Negatives([drawn[ntype] for ntype in group.ntypes], are_by_type=True) for group in groups]
        all_ends = [group.edges[:, ENDS] for group in groups]  # In a subgraph these are a sample by degree already.
        if self.negatives == "degree" and subgraph is None:
            all_ends = self._draw_random_edges(groups, key, options)
        all_negatives = []
        for group, ends in zip(groups, all_ends, strict=True):
            counters = group.edges[:, NUMBER, None] * self.count + shared if options.timed else shared
            if self.negatives == "uniform":
                negatives = Negatives([self._draw_uniformly(ntype, subgraph, key, counters) for ntype in group.ntypes])
            else:
                negatives = Negatives(self._draw_from_endpoints(ends, key, counters, options.timed))
            if options.timed:
                times = group.edges[group.is_on_rank, TIME]
                negatives.excluded = [
                    self._mask_later_nodes(ntype, nodes[group.is_on_rank], times, options.channel)
                    for ntype, nodes in zip(group.ntypes, negatives.nodes, strict=True)
                ]
            all_negatives.append(negatives)
        return all_negatives

    def _draw_uniformly(self, ntype: str, subgraph: Subgraph | None, key: int, counters: np.ndarray) -> np.ndarray:
        """Returns a node of the type for each counter: any node, or any of the subgraph's."""
        type_key = random_key(key, self.graph.ntypes.index(ntype))
        if subgraph is None:
            return random_integers(self.graph.manifest.node_type(ntype).count, type_key, counters)
        nodes = subgraph.nodes[ntype]
        return nodes[random_integers(len(nodes), type_key, counters)]

    def _draw_random_edges(self, groups: list[EdgeGroup], key: int, options: PlanOptions) -> list[np.ndarray]:
        """Returns, for each group, the ends [edges, 2] of a random training edge for each negative. Collective."""
        positions = []
        for group in groups:
            first, last = self.index.table_positions[[group.tables.start, group.tables.stop]]
            count = self.count * (len(group.edges) if options.timed else 1)
            positions.append(np.sort(first + random_integers(last - first, key, np.arange(count))))
        examples = self.graph.ranks.local_slice(self.index.take_local(np.concatenate(positions)))
        ends = self._gather_edges(examples, options.channel)[:, ENDS]
        return np.split(ends, np.cumsum([len(each) for each in positions])[:-1])

    def _draw_from_endpoints(self, ends: np.ndarray, key: int, counters: np.ndarray, timed: bool) -> list[np.ndarray]:
        """Draws each end's negatives among the same ends of some edges."""
        pools = [ends.ravel(), ends.ravel()] if self.graph.manifest.undirected else list(ends.T)
        if timed:
            return [pool[random_integers(len(pool), key + 1, counters)] for pool in pools]
        return [pool[None, permutation_slice(0, min(self.count, len(pool)), len(pool), key)] for pool in pools]

    def _mask_later_nodes(
        self, ntype: str, negatives: np.ndarray, times: np.ndarray, channel: Channel
    ) -> "scipy.sparse.csr_array":
        """Returns a mask of each edge's negatives that do not exist yet at its time. Collective."""
        graph = self.graph
        if "time" not in graph.manifest.node_type(ntype).columns:
            return scipy.sparse.csr_array(negatives.shape, dtype=bool)
        created = ordered_times(graph, graph.read(graph.node_column(ntype, "time"), negatives.ravel(), channel))
        return scipy.sparse.csr_array(created.reshape(negatives.shape) > times[:, None])

    @cached_property
    def _companions(self) -> Companions:
        return Companions(self.graph, self.companions)

    def _find_edges_to_remove(self, edges: np.ndarray) -> Mapping[int, np.ndarray]:
        """Returns the edges that join the ends of any of the step's targets, in either direction."""
        _, relations, src, dst = self._companions.expand(self.relations[edges[:, TABLE]], *edges[:, ENDS].T)
        removed = find_edges_between(self.messages, relations, src, dst)
        return StackedEdges(self.messages.stack, np.unique(relations).tolist(), removed)


@dataclass
class RankedLinks(_Links):
    """Held-out edges, each end of which is ranked among candidates. Those that make a true edge are excluded."""

    candidates: Candidates

    @property
    def planning_bytes(self) -> int:
        return self.candidates.example_bytes

    def _choose_negatives(
        self, groups: list[EdgeGroup], subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> list[Negatives]:
        candidates = self.candidates
        edges = np.concatenate([group.edges[group.is_on_rank] for group in groups])
        relations = self.relations[edges[:, TABLE]]
        masks = [candidates.mask_true_edges(end, relations, edges[:, ENDS], edges[:, TIME]) for end in range(2)]
        all_negatives = []
        for group in groups:
            start, stop = np.searchsorted(edges[:, TABLE], [group.tables.start, group.tables.stop])
            negatives = Negatives(are_by_type=not options.timed)
            for ntype, mask in zip(group.ntypes, masks, strict=True):
                pool = candidates.pools[ntype]
                is_true = _take_rows(mask, start, stop, len(pool))
                if options.timed:
                    drawn = candidates.draw_for_examples(ntype, group.edges[:, NUMBER], group.edges[:, TIME])
                    rows = np.arange(stop - start)[:, None]
                    negatives.nodes.append(pool[drawn])
                    negatives.excluded.append(is_true[rows, drawn[group.is_on_rank]] if len(rows) else is_true[:, :0])
                else:
                    negatives.nodes.append(pool[None])
                    negatives.excluded.append(is_true)
            all_negatives.append(negatives)
        return all_negatives


def _take_rows(mask: "scipy.sparse.csr_array", start: int, stop: int, width: int) -> "scipy.sparse.csr_array":
    """Returns `mask[start:stop, :width]`, for rows that have nothing further right. Slicing is several times slower."""
    offsets = mask.indptr[start : stop + 1]
    entries = slice(offsets[0], offsets[-1])
    arrays = mask.data[entries], mask.indices[entries], offsets - offsets[0]
    return scipy.sparse.csr_array(arrays, shape=(stop - start, width))
