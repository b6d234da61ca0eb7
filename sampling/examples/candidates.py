"""The nodes among which the ends of held-out edges are ranked, and which of them are known to be right too."""

import numpy as np
import scipy  # It loads `sparse` on first use.

from sampling.data.shards import EMPTY, ShardedGraph
from sampling.data.times import ordered_times
from sampling.kernels import permutation_slice, random_integers
from sampling.neighbors.draws import EdgeRequest, EdgeSampler
from sampling.neighbors.filters import Subgraph
from sampling.neighbors.lookup import find_induced_edges
from sampling.spans import expand_ranges, span_lengths

MAX_NODES_TO_RANK_ALL = 50_000
_BYTES_PER_TRUE_EDGE = 64
_KEY = 0  # Candidates do not follow the run's seed, so that runs compare.


class Candidates:
    """Each node type has a pool of candidates: all its nodes, or `count` of them that are drawn once.

    If `timed`, the pool is large, and each edge draws `count` of its own from the nodes that exist at its time.
    Building it is collective.
    """

    def __init__(self, graph: ShardedGraph, relations: list[int], count: int | None, timed: bool) -> None:
        self.graph = graph
        self.pools: dict[str, np.ndarray] = {}
        self._count = count or 0
        self._timed = timed
        self._pool_times: dict[str, np.ndarray] = {}
        for nodes in graph.manifest.node_types:
            size = min(nodes.count, MAX_NODES_TO_RANK_ALL if timed else count or nodes.count)
            pool = np.sort(permutation_slice(0, size, nodes.count, _KEY))
            self.pools[nodes.name] = pool
            if timed and "time" in nodes.columns:
                times = graph.read(graph.node_column(nodes.name, "time"), pool, graph.ranks.main)
                self._pool_times[nodes.name] = ordered_times(graph, times)
        self._pool_subgraph = Subgraph(self.pools)
        self._into_pool = {}
        most_true_edges = 0
        requests = [EdgeRequest(index, self.pools[graph.manifest.relations[index].dst_type]) for index in relations]
        draws = EdgeSampler(graph, graph.ranks.main, data=("time",) if timed else ()).draw(requests)
        for request, draw in zip(requests, draws, strict=True):
            pool_indices = np.arange(len(request.nodes)).repeat(np.diff(draw.offsets))
            times = ordered_times(graph, draw.edges["time"]) if timed else np.zeros_like(pool_indices)
            self._into_pool[request.relation] = _PoolEdges(draw.edges["src"], pool_indices, times)
            most_true_edges = max(most_true_edges, self._bound_true_edges(request.relation))
        self.example_bytes = _BYTES_PER_TRUE_EDGE * graph.ranks.main.max(most_true_edges)
        """The most that `mask_true_edges` takes for one example."""

    def _bound_true_edges(self, index: int) -> int:
        """Returns about the most edges of a relation that join one node to a pool."""
        graph = self.graph
        src_type = graph.manifest.relations[index].src_type
        all_spans = graph.lists[index].spans.pieces.values()
        in_degree = max((span_lengths(spans).max(initial=0) for spans in all_spans), default=0)
        from_pool = int(in_degree) * len(self.pools[src_type]) // max(1, graph.manifest.node_type(src_type).count)
        return max(from_pool, self._into_pool[index].largest_degree)

    def draw_for_examples(self, ntype: str, examples: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns [examples, count]: each timed example's own candidates, as indices into the pool."""
        counters = examples[:, None] * self._count + np.arange(self._count)
        if ntype not in self._pool_times:
            return random_integers(len(self.pools[ntype]), _KEY, counters)
        oldest_first = self._pool_times[ntype].argsort(kind="stable")
        num_existing = np.searchsorted(self._pool_times[ntype][oldest_first], times, "right")
        return oldest_first[random_integers(num_existing[:, None], _KEY, counters)]

    def mask_true_edges(
        self, ntype: str, end: int, relations: np.ndarray, ends: np.ndarray, times: np.ndarray
    ) -> "scipy.sparse.csr_array":
        """Returns [edges, pool]: whether the edge, with this candidate at this end, is in the store under any split.

        `ends` is [edges, 2], and `end` is 0 for the source or 1 for the destination. A timed edge counts only at its
        own time, since a partner of another day is a wrong answer today. Without times, `times` is all zeros.
        """
        rows, columns = [EMPTY], [EMPTY]
        for index in np.unique(relations):
            edges = np.flatnonzero(relations == index)
            src, dst = ends[edges].T
            if end == 0:
                counts, pool_indices, known_times = self._find_edges_from_pool(index, np.unique(dst)).look_up(dst)
            else:
                counts, pool_indices, known_times = self._into_pool[index].look_up(src)
            edges = edges.repeat(counts)
            is_simultaneous = known_times == times[edges]
            rows.append(edges[is_simultaneous])
            columns.append(pool_indices[is_simultaneous])
        coordinates = np.concatenate(rows), np.concatenate(columns)
        shape = len(ends), len(self.pools[ntype])
        return scipy.sparse.csr_array((np.ones(len(coordinates[0]), bool), coordinates), shape=shape)

    def _find_edges_from_pool(self, index: int, dst: np.ndarray) -> "_PoolEdges":
        graph = self.graph
        counts, edges = find_induced_edges(graph, index, graph.spans[index].take(dst), self._pool_subgraph)
        pool = self.pools[graph.manifest.relations[index].src_type]
        pool_indices = np.searchsorted(pool, graph.edge_column(index, "src").take(edges))
        if self._timed:
            times = ordered_times(graph, graph.edge_column(index, "time").take(edges))
        else:
            times = np.zeros_like(pool_indices)
        return _PoolEdges(dst.repeat(counts), pool_indices, times)


class _PoolEdges:
    """Edges between any nodes and a pool's, indexed by the end that is outside the pool."""

    def __init__(self, nodes: np.ndarray, pool_indices: np.ndarray, times: np.ndarray) -> None:
        order = nodes.argsort(kind="stable")
        self._nodes = nodes[order].astype(np.int64)
        self._pool_indices = pool_indices[order]
        self._times = times[order]

    @property
    def largest_degree(self) -> int:
        return int(np.unique(self._nodes, return_counts=True)[1].max(initial=0))

    def look_up(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns how many edges each node has, and for each edge its other end's index in the pool and its time."""
        first = np.searchsorted(self._nodes, nodes)
        counts = np.searchsorted(self._nodes, nodes + 1) - first
        edges = expand_ranges(first, counts)
        return counts, self._pool_indices[edges], self._times[edges]
