"""Cuts a host's nodes into runs that fit the memory budget."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sampling.shards import ShardedGraph

_MOST_CHUNK_BYTES = 1 << 28  # Larger chunks are no faster.


@dataclass(frozen=True)
class Chunk:
    """A run of one part's nodes of one type."""

    kind: str = ""
    part: int = -1
    first: int = 0
    last: int = 0

    def among(self, nodes: np.ndarray | None) -> np.ndarray:
        """Its nodes, or those of them that are in a sorted array."""
        if nodes is None:
            return np.arange(self.first, self.last)
        return nodes[slice(*np.searchsorted(nodes, [self.first, self.last]))]


def reach(graph: ShardedGraph, hops: int) -> int:
    """A guess at how many edges lie within these hops of a node. Its neighbours have more than the mean."""
    degree = 1 + sum(relation.count for relation in graph.manifest.relations) // graph.count
    return (4 * degree) ** hops


class Chunker:
    def __init__(self, graph: ShardedGraph, memory: int) -> None:
        self.graph, self.budget = graph, min(memory // (4 * graph.ranks.local_size), _MOST_CHUNK_BYTES)

    def cut(self, kind: str, node_bytes: int, edge_bytes: int) -> list[Chunk]:
        """This rank's chunks, padded with empty ones so that every rank makes the same collective calls."""
        graph, ranks, chunks = self.graph, self.graph.ranks, []
        bounds = graph.manifest.node_type(kind).bounds
        into = [
            spans
            for spans, relation in zip(graph.spans, graph.manifest.relations, strict=True)
            if relation.dst_type == kind
        ]
        for part in graph.parts:
            runs = self._runs(bounds[part + 1] - bounds[part], [s.pieces[part] for s in into], node_bytes, edge_bytes)
            chunks += [Chunk(kind, part, bounds[part] + first, bounds[part] + last) for first, last in runs]
        own = chunks[ranks.local_rank :: ranks.local_size]
        return own + [Chunk()] * (max(ranks.main.gather_json(len(own))) - len(own))

    def _runs(self, count: int, spans: list[np.ndarray], node_bytes: int, edge_bytes: int) -> Iterator[tuple[int, int]]:
        """A node that alone exceeds the budget is a run of its own."""

        def bytes_to(node: int, end: int = 1) -> int:
            return (node + end) * node_bytes + sum(int(span[node, end]) for span in spans) * edge_bytes

        first = 0
        while first < count:
            last = bisect_right(range(count), bytes_to(first, 0) + self.budget, first + 1, key=bytes_to)
            yield first, last
            first = last
