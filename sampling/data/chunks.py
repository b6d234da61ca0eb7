"""Cuts a host's nodes into chunks that fit the memory budget, for passes over the whole graph."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sampling.data.shards import ShardedGraph
from sampling.spans import slice_between

_MAX_CHUNK_BYTES = 1 << 27  # Larger chunks are no faster.


@dataclass(frozen=True)
class Chunk:
    """The nodes from `first` up to `last`, which are of one type and one part."""

    first: int = 0
    last: int = 0
    piece: int = 0
    """If the chunk is one node with more in-edges than fit the budget, how many edges do fit. Otherwise 0."""

    def nodes(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """Returns its nodes, or those of them that are in a sorted array."""
        if wanted is None:
            return np.arange(self.first, self.last)
        return slice_between(wanted, self.first, self.last)


def estimate_edges_within(graph: ShardedGraph, hops: int, num_seeds: int = 1) -> int:
    """Guesses how many edges lie within these hops of some seeds. A neighbour's degree is above the mean."""
    num_edges = sum(relation.count for relation in graph.manifest.relations)
    mean_degree = 1 + num_edges // graph.num_nodes
    return min(num_seeds * (4 * mean_degree) ** hops, num_seeds + hops * num_edges)


def estimate_rows_reached(graph: ShardedGraph, ntype: str, fanouts: Sequence[int | Sequence[int]]) -> int:
    """Guesses how many rows a seed reaches with these fanouts, for all relations or for each, where -1 takes all."""
    manifest = graph.manifest
    reached = dict.fromkeys(graph.ntypes, 0.0) | {ntype: 1.0}
    for fanout in fanouts:
        frontier = dict(reached)
        for index, relation in enumerate(manifest.relations):
            count = fanout if isinstance(fanout, int) else fanout[index]
            degree = 4 * relation.count / max(manifest.node_type(relation.dst_type).count, 1)
            reached[relation.src_type] += frontier[relation.dst_type] * (degree if count < 0 else min(count, degree))
    return math.ceil(sum(reached.values()))


class Chunker:
    """Cuts chunks of at most `budget` bytes, given the `memory` that all of the host's ranks may use together.

    If a pass reads only one `relation`, the edges of no other count.
    """

    def __init__(self, graph: ShardedGraph, memory: int, relation: int | None = None) -> None:
        self.graph = graph
        self._relation = relation
        self.budget = min(memory // (4 * graph.ranks.local_size), _MAX_CHUNK_BYTES)

    def cut(self, ntype: str, node_bytes: int, edge_bytes: int, runs: list[range] | None = None) -> list[Chunk]:
        """Returns this rank's chunks, given what a node and an in-edge cost. Collective.

        The list is padded with empty chunks, so that every rank makes the same collective calls. If `runs` gives some
        ranges of local nodes, only those are cut, and all the chunks of one range go to one rank.
        """
        ranks = self.graph.ranks
        this_ranks_turns = slice(ranks.local_rank, None, ranks.local_size)
        chunks: list[Chunk] = []
        if runs is None:
            bounds = self.graph.manifest.node_type(ntype).bounds
            for part in self.graph.parts:
                chunks += self._cut_range(ntype, range(bounds[part], bounds[part + 1]), node_bytes, edge_bytes)
            chunks = chunks[this_ranks_turns]
        else:
            for nodes in runs[this_ranks_turns]:
                chunks += self._cut_range(ntype, nodes, node_bytes, edge_bytes)
        return ranks.main.pad_to_longest(chunks, Chunk())

    def _cut_range(self, ntype: str, nodes: range, node_bytes: int, edge_bytes: int) -> Iterator[Chunk]:
        """Cuts some nodes of one part. A node that alone exceeds the budget is a chunk of its own."""
        if not nodes:
            return
        bounds = self.graph.manifest.node_type(ntype).bounds
        part = bisect_right(bounds, nodes.start) - 1
        relations = self.graph.relations_into(ntype) if self._relation is None else [self._relation]
        spans = [self.graph.spans[relation].pieces[part] for relation in relations if edge_bytes]

        def edges_before(node: int) -> int:
            return sum(int(relation_spans[node - bounds[part], 0]) for relation_spans in spans)

        def edges_through(node: int) -> int:
            return sum(int(relation_spans[node - bounds[part], 1]) for relation_spans in spans)

        def bytes_through(node: int) -> int:
            return (node + 1) * node_bytes + edges_through(node) * edge_bytes

        first = nodes.start
        while first < nodes.stop:
            limit = first * node_bytes + edges_before(first) * edge_bytes + self.budget
            last = bisect_right(range(nodes.stop), limit, lo=first + 1, key=bytes_through)
            fits = (edges_through(first) - edges_before(first)) * edge_bytes <= self.budget
            yield Chunk(first, last, piece=0 if fits else max(1, self.budget // edge_bytes))
            first = last
