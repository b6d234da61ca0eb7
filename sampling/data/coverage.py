"""Which nodes a pass must compute, hop by hop from those that are wanted, and which remote rows they read."""

from collections.abc import Iterator, Mapping

import numpy as np

from sampling.data.scratch import HostFile, shared_counters
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.route import Route
from sampling.kernels import mark_sources
from sampling.spans import slice_between

Nodes = Mapping[str, np.ndarray]
"""Sorted node numbers, by type."""

_NODES_AT_ONCE = 1 << 20
_MAX_SHARE = 0.5  # Past this share of the graph, computing every node costs little more than finding out which.


class Coverage:
    """The k-hop neighbourhoods of some nodes. They are found on demand and kept on disk.

    Level 0 is the wanted nodes, and each further level adds the sources of the last. None stands for all the nodes.
    """

    def __init__(self, graph: ShardedGraph, wanted: Nodes | None) -> None:
        """`wanted` has this host's nodes."""
        self.graph = graph
        self._levels = [wanted]
        self._halos: list[Nodes] = []

    def nodes(self, level: int, ntype: str) -> np.ndarray | None:
        """Returns this host's nodes of a level, or None if it has all of them. Collective."""
        while len(self._levels) <= level and self._levels[-1] is not None:
            self._add_level()
        nodes = self._levels[min(level, len(self._levels) - 1)]
        return None if nodes is None else nodes.get(ntype, EMPTY)

    def halo(self, level: int, ntype: str) -> np.ndarray:
        """Returns the remote sources of this host's nodes of a level. Collective."""
        if not self.graph.is_multi_host:
            return EMPTY
        self.nodes(level + 1, ntype)  # Adding a level finds the halo of the one before it.
        if level >= len(self._halos) and len(self._halos) < len(self._levels):  # The last level is all the nodes.
            self._halos.append(self._list_marked(self._mark_with_sources(None), local=False))
        return self._halos[min(level, len(self._halos) - 1)][ntype]

    def _add_level(self) -> None:
        graph = self.graph
        marks = self._mark_with_sources(self._levels[-1])
        if graph.is_multi_host:
            halo = self._list_marked(marks, local=False)
            self._halos.append(halo)
            self._mark_on_owners(halo, marks)
        nodes = self._list_marked(marks, local=True)
        num_local = sum(len(numbers) for numbers in nodes.values())
        total = sum(graph.ranks.main.gather_json(num_local if graph.ranks.local_rank == 0 else 0))
        self._levels.append(nodes if total <= _MAX_SHARE * graph.num_nodes else None)

    def _mark_on_owners(self, halo: Nodes, marks: np.ndarray) -> None:
        """Tells other hosts which of their nodes this one reads, and marks the nodes that they read here."""
        graph = self.graph
        channel = graph.ranks.main
        for ntype, remote in halo.items():
            rank_nodes = graph.ranks.local_slice(remote)
            bounds = graph.manifest.node_type(ntype).bounds
            for nodes in np.array_split(rank_nodes, 1 + channel.max(len(rank_nodes)) // _NODES_AT_ONCE):
                route = Route(nodes, graph.peers(bounds, nodes), channel)
                marks[graph.type_offsets[ntype] + route.asked] = 1

    def _iterate_ranges(self, ntype: str, parts: list[int]) -> Iterator[tuple[int, int]]:
        bounds = self.graph.manifest.node_type(ntype).bounds
        for part in parts:
            for first in range(bounds[part], bounds[part + 1], _NODES_AT_ONCE):
                yield first, min(first + _NODES_AT_ONCE, bounds[part + 1])

    def _mark_with_sources(self, wanted: Nodes | None) -> np.ndarray:
        """Returns a flag for every node of the graph, which is set for these local nodes and their sources."""
        graph = self.graph
        marks = shared_counters(graph.ranks, graph.num_nodes)
        for ntype in graph.ntypes:
            for first, last in self._iterate_ranges(ntype, graph.parts):
                if wanted is None:
                    host_nodes = np.arange(first, last)
                else:
                    host_nodes = slice_between(wanted.get(ntype, EMPTY), first, last)
                nodes = graph.ranks.local_slice(host_nodes)
                marks[graph.type_offsets[ntype] + nodes] = 1
                self._mark_sources(ntype, nodes, marks)
        return marks

    def _mark_sources(self, ntype: str, nodes: np.ndarray, marks: np.ndarray) -> None:
        """Flags the sources of all the in-edges of some local nodes."""
        graph = self.graph
        stack = graph.stack
        if graph.lists_by_node is None:
            for relation in graph.relations_into(ntype):
                spans = graph.spans[relation].take(nodes)
                src_types = np.full(len(spans), stack.src_types[relation])
                lists = graph.edge_column(relation, "src").starts(spans)
                mark_sources(lists, spans, src_types, stack.first_nodes, marks)
            return
        for relations, lists in graph.lists_by_node.iterate(graph.type_offsets[ntype] + nodes, _NODES_AT_ONCE):
            spans = stack.read_spans(relations, lists)
            addresses = stack.edge_column("src").starts(spans)
            mark_sources(addresses, spans, stack.src_types[relations], stack.first_nodes, marks)

    def _list_marked(self, marks: np.ndarray, local: bool) -> Nodes:
        """Returns the marked nodes of this host's parts or, if not `local`, those of the other parts."""
        graph = self.graph
        ranks = graph.ranks
        parts = np.flatnonzero((graph.owners == ranks.host) == local).tolist() if ranks.local_rank == 0 else []
        file = HostFile(ranks)  # This also waits for every rank's marks.
        num_written = 0
        ends = []
        for ntype, offset in graph.type_offsets.items():
            for first, last in self._iterate_ranges(ntype, parts):
                nodes = first + np.flatnonzero(marks[offset + first : offset + last])
                file.write(nodes.itemsize * num_written, nodes)
                num_written += len(nodes)
            ends.append(num_written)
        host_ends = ranks.main.gather_json(ends)[ranks.hosts[ranks.host][0]]
        return dict(zip(graph.ntypes, np.split(file.finish(np.int64), host_ends[:-1]), strict=True))
