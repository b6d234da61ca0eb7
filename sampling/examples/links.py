"""The examples of link prediction: edges, and the negatives that they are set against."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy  # It loads `sparse` on first use.

from partition.mixing import random_key
from partition.store.manifest import Manifest, Relation
from sampling.batch import Batch
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.data.times import ordered_times
from sampling.distributed.channel import Channel
from sampling.examples.base import PlanOptions
from sampling.examples.candidates import Candidates
from sampling.examples.edges import ENDS, NUMBER, TABLE, TIME, EdgeExamples, EdgeGroup, Negatives
from sampling.kernels import permutation_slice, random_integers
from sampling.neighbors.filters import Subgraph
from sampling.neighbors.lookup import find_edges_between
from unified.graph import REVERSE

NegativeKind = Literal["uniform", "degree", "in_batch"]


def find_reverse_relation(manifest: Manifest, relation: int) -> int | None:
    """Returns the relation that holds this one's edges the other way round, whether the store added it or the user."""
    src_type, name, dst_type = manifest.relations[relation].key
    return manifest.find_relation((dst_type, REVERSE + name, src_type))


def orient_pairs(
    origin: Relation, wanted: Relation, src: np.ndarray, dst: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the ways in which pairs of the `origin` relation can be edges of the `wanted` one, by their types."""
    orientations = []
    if (origin.src_type, origin.dst_type) == (wanted.src_type, wanted.dst_type):
        orientations.append((src, dst))
    if (origin.dst_type, origin.src_type) == (wanted.src_type, wanted.dst_type):
        orientations.append((dst, src))
    return orientations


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
        self, group: EdgeGroup, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> Negatives:
        # A counter names one random draw. With times, each edge has a row of them, and otherwise all share one row.
        rows = group.edges[:, NUMBER, None] if options.timed else np.zeros((1, 1), np.int64)
        counters = rows * self.count + np.arange(self.count)
        if self.negatives == "uniform":
            nodes = [self._draw_uniformly(ntype, subgraph, key, counters) for ntype in group.ntypes]
        else:
            nodes = self._draw_from_endpoints(group, subgraph, key, counters, options)
        if not options.timed:
            return Negatives(nodes)
        times = group.edges[group.is_on_rank, TIME]
        excluded = [
            self._mask_later_nodes(ntype, negatives[group.is_on_rank], times, options.channel)
            for ntype, negatives in zip(group.ntypes, nodes, strict=True)
        ]
        return Negatives(nodes, excluded)

    def _draw_uniformly(self, ntype: str, subgraph: Subgraph | None, key: int, counters: np.ndarray) -> np.ndarray:
        """Returns a node of the type for each counter: any node, or any of the subgraph's."""
        type_key = random_key(key, self.graph.ntypes.index(ntype))
        if subgraph is None:
            return random_integers(self.graph.manifest.node_type(ntype).count, type_key, counters)
        nodes = subgraph.nodes[ntype]
        return nodes[random_integers(len(nodes), type_key, counters)]

    def _draw_from_endpoints(
        self, group: EdgeGroup, subgraph: Subgraph | None, key: int, counters: np.ndarray, options: PlanOptions
    ) -> list[np.ndarray]:
        """Draws each end's negatives among the endpoints of the batch's edges or, by `degree`, of random edges."""
        ends = group.edges[:, ENDS]  # In a subgraph these are a sample by degree already.
        if self.negatives == "degree" and subgraph is None:
            first, last = self.index.table_positions[[group.tables.start, group.tables.stop]]
            positions = np.sort(first + random_integers(last - first, key, np.arange(counters.size)))
            random_edges = self.graph.ranks.local_slice(self.index.take_local(positions))
            ends = self._gather_edges(random_edges, options.channel)[:, ENDS]
        pools = [ends.ravel(), ends.ravel()] if self.graph.manifest.undirected else list(ends.T)
        if options.timed:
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

    def _find_edges_to_remove(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the edges that join the ends of any of the step's targets, in either direction, by relation."""
        relations = self.graph.manifest.relations
        removed: dict[int, list[np.ndarray]] = {}
        for table, (_, target) in enumerate(self.index.tables):
            src, dst = edges[edges[:, TABLE] == table, ENDS].T
            for companion in self.companions[target]:
                pieces = removed.setdefault(companion, [EMPTY])
                if len(src):
                    for pair in orient_pairs(relations[target], relations[companion], src, dst):
                        pieces.append(find_edges_between(self.messages, companion, *pair))
        return {relation: np.unique(np.concatenate(pieces)) for relation, pieces in removed.items()}


@dataclass
class RankedLinks(_Links):
    """Held-out edges, each end of which is ranked among candidates. Those that make a true edge are excluded."""

    candidates: Candidates

    @property
    def planning_bytes(self) -> int:
        return self.candidates.example_bytes

    def _choose_negatives(
        self, group: EdgeGroup, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> Negatives:
        rank_edges = group.edges[group.is_on_rank]
        relations = np.array([relation for _, relation in self.index.tables])[rank_edges[:, TABLE]]
        negatives = Negatives()
        for end, ntype in enumerate(group.ntypes):
            pool = self.candidates.pools[ntype]
            is_true = self.candidates.mask_true_edges(ntype, end, relations, rank_edges[:, ENDS], rank_edges[:, TIME])
            if options.timed:
                drawn = self.candidates.draw_for_examples(ntype, group.edges[:, NUMBER], group.edges[:, TIME])
                rows = np.arange(len(rank_edges))[:, None]
                negatives.nodes.append(pool[drawn])
                negatives.excluded.append(is_true[rows, drawn[group.is_on_rank]] if len(rows) else is_true[:, :0])
            else:
                negatives.nodes.append(pool[None])
                negatives.excluded.append(is_true)
        return negatives
