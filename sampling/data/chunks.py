"""Cuts a host's nodes into chunks that fit the memory budget, for passes over the whole graph."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sampling.data.shards import ShardedGraph
from sampling.spans import slice_between

_MAX_CHUNK_BYTES = 1 << 27  # Larger chunks are no faster.
_LIST_BYTES = 160  # a list's numbers, while a bundle is drawn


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
    num_edges = int(graph.stack.first_edges[-1])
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

    def cut_lists(self, list_bytes: int, edge_bytes: int) -> list[Chunk]:
        """Works like `cut`, but over the relation's neighbour lists. Their chunks run on through adjacent parts."""
        assert self._relation is not None
        lists = self.graph.lists[self._relation]
        chunks: list[Chunk] = []
        for local in lists.list_local_ranges():
            chunks += self._cut_by_cost(local, list_bytes, edge_bytes, partial(lists.count_edges_before, local))
        ranks = self.graph.ranks
        # Each relation starts at another rank, so that they share the work of many small relations.
        first_turn = (ranks.local_rank - self._relation) % ranks.local_size
        return ranks.main.pad_to_longest(chunks[first_turn :: ranks.local_size], Chunk())

    def cut(
        self, ntype: str, node_bytes: int, edge_bytes: int, runs: list[range] | None = None, list_bytes: int = 0
    ) -> list[Chunk]:
        """Returns this rank's chunks, given what a node, an in-edge and a list of a bundle cost. Collective.

        The list is padded with empty chunks, so that every rank makes the same collective calls. If `runs` gives some
        ranges of local nodes, only those are cut, and all the chunks of one range go to one rank.
        """
        ranks = self.graph.ranks
        this_ranks_turns = slice(ranks.local_rank, None, ranks.local_size)
        cut_range = partial(self._cut_range, ntype, node_bytes, edge_bytes, list_bytes)
        chunks: list[Chunk] = []
        if runs is None:
            bounds = self.graph.manifest.node_type(ntype).bounds
            for part in self.graph.parts:
                chunks += cut_range(range(bounds[part], bounds[part + 1]))
            chunks = chunks[this_ranks_turns]
        else:
            for nodes in runs[this_ranks_turns]:
                chunks += cut_range(nodes)
        return ranks.main.pad_to_longest(chunks, Chunk())

    def _cut_range(
        self, ntype: str, node_bytes: int, edge_bytes: int, list_bytes: int, nodes: range
    ) -> Iterator[Chunk]:
        """Cuts some nodes of one part. A node that alone exceeds the budget is a chunk of its own."""
        if not nodes:
            return
        graph = self.graph
        if self._relation is None and graph.lists_by_node is not None:
            offset = graph.type_offsets[ntype]
            lists_before, edges_before = graph.lists_by_node.count_before(offset + nodes.start, offset + nodes.stop)
            yield from self._cut_by_cost(
                nodes,
                node_bytes,
                edge_bytes,
                lambda node: int(edges_before[node - nodes.start]),
                lambda node: int(lists_before[node - nodes.start]) * (_LIST_BYTES + list_bytes),
            )
            return
        part = bisect_right(graph.manifest.node_type(ntype).bounds, nodes.start) - 1
        relations = graph.relations_into(ntype) if self._relation is None else [self._relation]
        all_lists = [graph.lists[relation] for relation in relations if edge_bytes]

        def count_edges_before(node: int) -> int:
            return sum(lists.count_edges_before_node(part, node) for lists in all_lists)

        yield from self._cut_by_cost(nodes, node_bytes, edge_bytes, count_edges_before)

    def _cut_by_cost(
        self,
        rows: range,
        row_bytes: int,
        edge_bytes: int,
        count_edges_before: Callable[[int], int],
        list_bytes_before: Callable[[int], int] = lambda row: 0,
    ) -> Iterator[Chunk]:
        """Cuts some nodes or lists. The edges that a view hides count too."""

        def bytes_before(row: int) -> int:
            return row * row_bytes + count_edges_before(row) * edge_bytes + list_bytes_before(row)

        first = rows.start
        total = bytes_before(rows.stop)
        while first < rows.stop:
            limit = bytes_before(first) + self.budget
            last = rows.stop
            if total > limit:
                last = bisect_right(range(rows.stop), limit, lo=first + 2, key=bytes_before) - 1
            num_edges = count_edges_before(first + 1) - count_edges_before(first)
            fits = num_edges * edge_bytes <= self.budget
            yield Chunk(first, last, piece=0 if fits else max(1, self.budget // edge_bytes))
            first = last
