"""Cuts a host's nodes into runs that fit the memory budget."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sampling.data.shards import ShardedGraph

_MOST_CHUNK_BYTES = 1 << 27  # Larger chunks are no faster.


@dataclass(frozen=True)
class Chunk:
    """A run of one part's nodes of one type."""

    first: int = 0
    last: int = 0
    piece: int = 0
    """If it is one node with more in-edges than fit, how many do."""

    def nodes(self, nodes: np.ndarray | None) -> np.ndarray:
        """Its nodes, or those of them that are in a sorted array."""
        if nodes is None:
            return np.arange(self.first, self.last)
        return nodes[slice(*np.searchsorted(nodes, [self.first, self.last]))]


def estimate_edges_within(graph: ShardedGraph, hops: int, num_seeds: int = 1) -> int:
    """Guesses how many edges lie within these hops of some seeds. A neighbour's degree is above the mean."""
    num_edges = sum(relation.count for relation in graph.manifest.relations)
    mean_degree = 1 + num_edges // graph.num_nodes
    return min(num_seeds * (4 * mean_degree) ** hops, num_seeds + hops * num_edges)


class Chunker:
    def __init__(self, graph: ShardedGraph, memory: int) -> None:
        self.graph, self.budget = graph, min(memory // (4 * graph.ranks.local_size), _MOST_CHUNK_BYTES)

    def cut(self, kind: str, node_bytes: int, edge_bytes: int, runs: list[range] | None = None) -> list[Chunk]:
        """This rank's chunks, padded with empty ones so that every rank makes the same collective calls.

        Given some `runs` of this host's nodes, it cuts only those, and all the chunks of a run go to one rank.
        """
        graph, ranks, bounds = self.graph, self.graph.ranks, self.graph.manifest.node_type(kind).bounds
        turns = slice(ranks.local_rank, None, ranks.local_size)
        whole = [range(bounds[part], bounds[part + 1]) for part in graph.parts]
        own = [
            c for run in (whole if runs is None else runs[turns]) for c in self._cut(kind, run, node_bytes, edge_bytes)
        ]
        own = own[turns] if runs is None else own
        return ranks.main.pad_to_longest(own, Chunk())

    def _cut(self, kind: str, run: range, node_bytes: int, edge_bytes: int) -> Iterator[Chunk]:
        """A node that alone exceeds the budget is a chunk of its own."""
        graph, bounds = self.graph, self.graph.manifest.node_type(kind).bounds
        part, first = bisect_right(bounds, run.start) - 1, run.start
        into = [i for i, relation in enumerate(graph.manifest.relations) if relation.dst_type == kind and len(run)]

        def edges_to(node: int, end: int = 1) -> int:
            return sum(int(graph.spans[i].pieces[part][node - bounds[part], end]) for i in into)

        while first < run.stop:
            limit = first * node_bytes + edges_to(first, 0) * edge_bytes + self.budget
            last = bisect_right(
                range(run.stop), limit, first + 1, key=lambda v: (v + 1) * node_bytes + edges_to(v) * edge_bytes
            )
            fits = (edges_to(first) - edges_to(first, 0)) * edge_bytes <= self.budget
            yield Chunk(first, last, 0 if fits else max(1, self.budget // edge_bytes))
            first = last
