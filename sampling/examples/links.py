"""Links."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from partition.mixing import random_key
from partition.store.manifest import Manifest, Relation
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.data.times import ordered_times
from sampling.distributed.channel import Channel
from sampling.examples.base import PlanOptions
from sampling.examples.candidates import Candidates
from sampling.examples.edges import _ENDS, _NUMBER, _TABLE, _TIME, EdgeExamples, _Group
from sampling.kernels import permutation_slice, random_integers
from sampling.neighbors.filters import Subgraph
from sampling.neighbors.lookup import find_edges_between
from unified.graph import REVERSE

NegativeKind = Literal["uniform", "degree", "in_batch"]


def find_reverse_relation(manifest: Manifest, relation: int) -> int | None:
    """The relation that holds this one's edges the other way round, whether the store added it or the user."""
    keys = [found.key for found in manifest.relations]
    src_type, name, dst_type = keys[relation]
    return keys.index(key) if (key := (dst_type, REVERSE + name, src_type)) in keys else None


def orient_pairs(
    given: Relation, wanted: Relation, src: np.ndarray, dst: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the ways in which pairs of the `given` relation can be edges of the `wanted` one, by their types."""
    forwards = [(src, dst)] if given.key[::2] == wanted.key[::2] else []
    backwards = [(dst, src)] if given.key[::2] == wanted.key[::-2] else []
    return forwards + backwards


class _Links(EdgeExamples):
    """Edges to be predicted, of which nothing but the ends is given."""

    def _given(self, own: np.ndarray) -> dict:
        return {}


@dataclass
class TrainingLinks(_Links):
    """A step's edges leave its graph. They share their negatives, unless each has a time of its own."""

    messages: ShardedGraph
    """The view that holds no held-out edge."""
    negatives: NegativeKind
    count: int
    companions: Mapping[int, list[int]]
    """For each target relation, the relations whose edges between the same two nodes would give a target away."""

    def _rivals(
        self, group: _Group, mine: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> tuple[list[np.ndarray], list]:
        negatives = self._draw_negatives(group, subgraph, key, options)
        if not options.timed:
            return negatives, []
        times = group.rows[mine, _TIME]
        ends = zip(group.kinds, negatives, strict=True)
        return negatives, [self._find_later(ntype, nodes[mine], times, options.channel) for ntype, nodes in ends]

    def _find_later(self, ntype: str, negatives: np.ndarray, times: np.ndarray, channel: Channel) -> csr_array:
        """Marks each edge's negatives that do not exist yet at its time. They count for nothing. Collective."""
        graph = self.graph
        if "time" not in graph.manifest.node_type(ntype).columns:
            return csr_array(negatives.shape, dtype=bool)
        created = ordered_times(graph, graph.read(graph.node_column(ntype, "time"), negatives.ravel(), channel))
        return csr_array(created.reshape(negatives.shape) > times[:, None])

    def _draw_negatives(
        self, group: _Group, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> list[np.ndarray]:
        graph, owners = self.graph, group.rows[:, _NUMBER, None] if options.timed else np.zeros((1, 1), np.int64)
        draws = owners * self.count + np.arange(self.count)
        if self.negatives == "uniform":
            keys = [random_key(key, graph.ntypes.index(kind)) for kind in group.kinds]
            sizes = [len(subgraph.nodes[k]) if subgraph else graph.manifest.node_type(k).count for k in group.kinds]
            places = [random_integers(size, own, draws) for size, own in zip(sizes, keys, strict=True)]
            return [subgraph.nodes[k][own] if subgraph else own for k, own in zip(group.kinds, places, strict=True)]
        ends = group.rows[:, _ENDS]  # In a subgraph these are a sample by degree already.
        if self.negatives == "degree" and subgraph is None:
            first, last = self.index.starts[[group.tables.start, group.tables.stop]]
            numbers = self.index.at(np.sort(first + random_integers(last - first, key, np.arange(draws.size))))[1]
            ends = self._gathered(graph.ranks.local_slice(numbers), options.channel)[:, _ENDS]
        pools = [ends.ravel()] * 2 if graph.manifest.undirected else list(ends.T)
        if options.timed:
            return [pool[random_integers(len(pool), key + 1, draws)] for pool in pools]
        return [pool[None, permutation_slice(0, min(self.count, len(pool)), len(pool), key)] for pool in pools]

    def _removed(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the edges that join the ends of any of the step's targets, in either direction, by relation."""
        relations = self.graph.manifest.relations
        removed: dict[int, list[np.ndarray]] = {}
        for table, (_, target) in enumerate(self.index.tables):
            ends = edges[edges[:, _TABLE] == table, _ENDS].T
            for index in self.companions[target]:
                pairs = orient_pairs(relations[target], relations[index], *ends) if ends.size else []
                removed.setdefault(index, [EMPTY]).extend(
                    find_edges_between(self.messages, index, *pair) for pair in pairs
                )
        return {index: np.unique(np.concatenate(found)) for index, found in removed.items()}


@dataclass
class RankedLinks(_Links):
    """Held-out edges, each end of which is ranked among candidates."""

    candidates: Candidates

    def _rivals(
        self, group: _Group, mine: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> tuple[list[np.ndarray], list]:
        own, rivals, known = group.rows[mine], [], []
        relations = np.array([index for _, index in self.index.tables])[own[:, _TABLE]]
        for end, kind in enumerate(group.kinds):
            pool = self.candidates.pools[kind]
            edges = self.candidates.known(kind, end, relations, own[:, _ENDS], own[:, _TIME])
            if options.timed:
                picks = self.candidates.picks(kind, group.rows[:, _NUMBER], group.rows[:, _TIME])
                rivals.append(pool[picks])
                known.append(edges[np.arange(len(own))[:, None], picks[mine]] if len(own) else edges[:, :0])
            else:
                rivals.append(pool[None])
                known.append(edges)
        return rivals, known
