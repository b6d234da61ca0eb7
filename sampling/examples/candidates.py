"""The nodes among which the ends of held-out edges are ranked, and which of them are known to be right too."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import scipy  # It loads `sparse` on first use.

from sampling.data.scratch import HostFile
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.data.times import ordered_times
from sampling.examples.mixed import NodeSet, count_edges_at_once
from sampling.examples.split_index import JoinedColumn
from sampling.kernels import permutation_slice, random_integers
from sampling.spans import expand_ranges, find_segment, isin_sorted, offsets_of, span_lengths

MAX_NODES_TO_RANK_ALL = 50_000
_BYTES_PER_TRUE_EDGE = 64
_BUCKETS = 262_139  # a prime
_KEY = 0  # Candidates do not follow the run's seed, so that runs compare.

TrueEdges = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Stored edges that share one end with some examples: each one's example, its other end's index in the pool, and its
time."""


class Candidates:
    """Each node type has a pool of candidates: all its nodes, or `count` of them that are drawn once.

    If `timed`, the pool is large, and each edge draws `count` of its own from the nodes that exist at its time.
    Building it is collective, and takes no more than a host's `memory`.
    """

    def __init__(self, graph: ShardedGraph, relations: list[int], count: int | None, timed: bool, memory: int) -> None:
        self.graph = graph
        self.pools: dict[str, np.ndarray] = {}
        self._count = count or 0
        self._by_time: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """For a type with times, its pool's indices from the oldest on, and their times."""
        for nodes in graph.manifest.node_types:
            size = min(nodes.count, MAX_NODES_TO_RANK_ALL if timed else count or nodes.count)
            pool = np.sort(permutation_slice(0, size, nodes.count, _KEY))
            self.pools[nodes.name] = pool
            if timed and "time" in nodes.columns:
                times = ordered_times(graph, graph.read(graph.node_column(nodes.name, "time"), pool, graph.ranks.main))
                self._by_time[nodes.name] = times.argsort(kind="stable"), np.sort(times)
        self._members = NodeSet(graph, self.pools)
        self._largest_pool = max(map(len, self.pools.values()))

        self._times = JoinedColumn(graph, [graph.edges(index) for index in relations], "time") if timed else None
        self._shifts = np.zeros(len(graph.manifest.relations), np.int64)
        """What turns the stacked numbers of each relation's edges into their rows of `_times`."""
        counts = np.diff(graph.stack.first_edges)[relations]
        self._shifts[relations] = offsets_of(counts)[:-1] - graph.stack.first_edges[relations]

        size = 1 + count_edges_at_once(graph, memory) // graph.ranks.size  # Every rank gets the edges of all.
        self._into_pools = _EdgeIndex(graph, self._iterate_edges_into_pools(relations, size))
        most_true_edges = max(self._into_pools.largest_degree, *map(self._bound_edges_from_pool, relations))
        self.example_bytes = _BYTES_PER_TRUE_EDGE * graph.ranks.main.max(most_true_edges)
        """The most that `mask_true_edges` takes for one example."""

    def _iterate_edges_into_pools(self, relations: list[int], size: int) -> Iterator[np.ndarray]:
        """Yields this rank's share of those edges, as `_EdgeIndex` takes them, up to `size` at a time."""
        stack = self.graph.stack
        for tables, nodes in self._iterate_listed_candidates(relations, size):
            spans = stack.find_spans(tables, nodes)
            offsets = offsets_of(span_lengths(spans))
            pool_indices = self._members.find_positions(stack.dst_types[tables], nodes)
            for start in range(0, offsets[-1], size):
                positions = np.arange(start, min(start + size, offsets[-1]))
                rows = find_segment(offsets, positions)
                edges = spans[rows, 0] + positions - offsets[rows]
                keys = tables[rows] << 32 | stack.edge_column("src").take(edges)
                yield np.stack([keys, pool_indices[rows], self._read_times(tables[rows], edges)], 1)

    def _iterate_listed_candidates(self, relations: list[int], size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields this rank's candidates that may have in-edges, and the relation of each, about `size` at a time."""
        graph = self.graph
        local_pools = {ntype: graph.local_rows(graph.nodes(ntype), pool) for ntype, pool in self.pools.items()}
        waiting = []
        num_waiting = 0
        for index in relations:
            nodes = local_pools[graph.manifest.relations[index].dst_type]
            listed = graph.lists[index].nodes
            if listed is not None and listed.num_local_rows < len(nodes):  # The shorter is looked up in the longer.
                with_edges = np.concatenate([EMPTY, *listed.pieces.values()])
                nodes = with_edges[isin_sorted(with_edges, nodes)]
            nodes = graph.ranks.local_slice(nodes)
            waiting.append(np.stack([np.full(len(nodes), index), nodes]))
            num_waiting += len(nodes)
            if num_waiting >= size or index == relations[-1]:
                tables, nodes = np.concatenate(waiting, 1)
                yield tables, nodes
                waiting.clear()
                num_waiting = 0

    def _read_times(self, relations: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Returns the ordered times of some stacked edges, or zeros if the examples have none."""
        if self._times is None:
            return np.zeros_like(edges)
        return ordered_times(self.graph, self._times.take(edges + self._shifts[relations]))

    def _bound_edges_from_pool(self, index: int) -> int:
        """Returns about the most edges of a relation that lead from a pool to one node."""
        graph = self.graph
        src_type = graph.manifest.relations[index].src_type
        all_spans = graph.lists[index].spans.pieces.values()
        in_degree = max((span_lengths(spans).max(initial=0) for spans in all_spans), default=0)
        return int(in_degree) * len(self.pools[src_type]) // max(1, graph.manifest.node_type(src_type).count)

    def draw_for_examples(self, ntype: str, examples: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns [examples, count]: each timed example's own candidates, as indices into the pool."""
        counters = examples[:, None] * self._count + np.arange(self._count)
        if ntype not in self._by_time:
            return random_integers(len(self.pools[ntype]), _KEY, counters)
        oldest_first, sorted_times = self._by_time[ntype]
        num_existing = np.searchsorted(sorted_times, times, "right")
        return oldest_first[random_integers(num_existing[:, None], _KEY, counters)]

    def mask_true_edges(
        self, end: int, relations: np.ndarray, ends: np.ndarray, times: np.ndarray
    ) -> "scipy.sparse.csr_array":
        """Returns [edges, largest pool]: whether the edge, with this candidate at this end, is in the store at all.

        `ends` is [edges, 2], and `end` is 0 for the source or 1 for the destination. A timed edge counts only at its
        own time, since a partner of another day is a wrong answer today. Without times, `times` is all zeros.
        """
        src, dst = np.ascontiguousarray(ends.T)
        if end == 0:
            rows, columns, known_times = self._find_edges_from_pools(relations, dst)
        else:
            rows, columns, known_times = self._into_pools.look_up(relations << 32 | src)
        is_simultaneous = known_times == times[rows]
        coordinates = rows[is_simultaneous], columns[is_simultaneous]
        shape = len(ends), self._largest_pool
        return scipy.sparse.csr_array((np.ones(len(coordinates[0]), bool), coordinates), shape=shape)

    def _find_edges_from_pools(self, relations: np.ndarray, dst: np.ndarray) -> TrueEdges:
        stack = self.graph.stack
        keys, places = np.unique(relations << 32 | dst, return_inverse=True)  # A hub's edges are searched once.
        relations, dst = np.divmod(keys, 1 << 32)
        counts, edges = self._members.select_edges(relations, stack.find_spans(relations, dst))
        relations = relations.repeat(counts)
        pool_indices = self._members.find_positions(stack.src_types[relations], stack.edge_column("src").take(edges))
        times = self._read_times(relations, edges)
        found = expand_ranges(offsets_of(counts)[places], counts[places])
        return np.arange(len(places)).repeat(counts[places]), pool_indices[found], times[found]


class _EdgeIndex:
    """The edges into the pools, by their sources. They may be all of the graph's, so they lie in a scratch file.

    It is a few *runs*, each of which is sorted by itself. Building it is collective.
    """

    def __init__(self, graph: ShardedGraph, chunks: Iterator[np.ndarray]) -> None:
        """A chunk is [edges, 3]: the key `relation << 32 | source`, the destination's index in its pool, the time."""
        ranks = graph.ranks
        file = HostFile(ranks)
        offsets = [0]
        degrees = np.zeros(_BUCKETS, np.int64)  # Keys that share a bucket add up, which only overestimates.
        while len(edges := np.concatenate(ranks.main.gather(next(chunks, EMPTY.reshape(0, 3))))):
            run = edges[edges[:, 0].argsort()].T
            with ranks.fail_together():
                if ranks.local_rank == 0:
                    file.write(8 * offsets[-1], run)
            offsets.append(offsets[-1] + run.size)
            np.add.at(degrees, run[0] % _BUCKETS, 1)
        self.largest_degree = int(degrees.max())
        """No key has more edges."""
        values = file.finish(np.int64)
        self._runs = [values[start:stop].reshape(3, -1) for start, stop in pairwise(offsets)]

    def look_up(self, wanted: np.ndarray) -> TrueEdges:
        found = [(EMPTY, EMPTY, EMPTY)]
        for keys, pool_indices, times in self._runs:
            first = np.searchsorted(keys, wanted)
            counts = np.searchsorted(keys, wanted, "right") - first
            edges = expand_ranges(first, counts)
            found.append((np.arange(len(wanted)).repeat(counts), pool_indices[edges], times[edges]))
        rows, pool_indices, times = map(np.concatenate, zip(*found, strict=True))
        return rows, pool_indices, times
