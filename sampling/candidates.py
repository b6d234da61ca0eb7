"""The nodes among which the ends of held-out edges are ranked, and which of them are known to be right too."""

import numpy as np
from scipy.sparse import csr_array

from sampling.draws import Ask, Drawer, Scope, induced
from sampling.kernels import below, shuffled
from sampling.runs import expand
from sampling.shards import NONE, ShardedGraph

MOST_TO_RANK_ALL = 50_000
_KEY = 0  # Candidates do not follow the run's seed, so that runs compare.


class Candidates:
    """A type has all its nodes, or `count` of them that are drawn once. Building it is collective."""

    def __init__(self, graph: ShardedGraph, relations: list[int], count: int | None, timed: bool) -> None:
        """If `timed`, each edge has `count` of its own, out of many."""
        self.graph, self._count, self.pools = graph, count or 0, {}
        for nodes in graph.manifest.node_types:
            size = min(nodes.count, MOST_TO_RANK_ALL if timed else count or nodes.count)
            self.pools[nodes.name] = np.sort(shuffled(0, size, nodes.count, _KEY))
        asks = [Ask(index, self.pools[graph.manifest.relations[index].dst_type]) for index in relations]
        self._scope, self._into_pool = Scope(self.pools), {}
        for ask, draw in zip(asks, Drawer(graph, graph.ranks.main).draw(asks), strict=True):
            places = np.arange(len(ask.nodes)).repeat(np.diff(draw.offsets))
            self._into_pool[ask.relation] = _Lists(draw.edges["src"], places)

    def picks(self, kind: str, examples: np.ndarray) -> np.ndarray:
        """Each example's own places in the pool."""
        return below(len(self.pools[kind]), _KEY, examples[:, None] * self._count + np.arange(self._count))

    def known(self, kind: str, end: int, relations: np.ndarray, ends: np.ndarray) -> csr_array:
        """[edges, pool]: whether the edge, with this candidate at this end, is in the store under any split."""
        rows, columns = [NONE], [NONE]
        for index in np.unique(relations):
            own = np.flatnonzero(relations == index)
            lists = self._into_pool[index] if end else self._out_of_pool(index, np.unique(ends[own, 1]))
            lengths, places = lists.of(ends[own, 1 - end])
            rows.append(own.repeat(lengths))
            columns.append(places)
        where = np.concatenate(rows), np.concatenate(columns)
        return csr_array((np.ones(len(where[0]), bool), where), shape=(len(ends), len(self.pools[kind])))

    def _out_of_pool(self, index: int, targets: np.ndarray) -> "_Lists":
        graph = self.graph
        counts, edges = induced(graph, index, graph.spans[index].take(targets), self._scope)
        pool = self.pools[graph.manifest.relations[index].src_type]
        return _Lists(targets.repeat(counts), np.searchsorted(pool, graph.edge_column(index, "src").take(edges)))


class _Lists:
    """For some nodes, the places in a pool of those that they are joined to."""

    def __init__(self, nodes: np.ndarray, places: np.ndarray) -> None:
        order = nodes.argsort(kind="stable")
        self._nodes, self._places = nodes[order].astype(np.int64), places[order]

    def of(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, last = (np.searchsorted(self._nodes, nodes + more) for more in (0, 1))
        return last - first, self._places[expand(first, last - first)]
