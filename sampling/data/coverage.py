"""Which nodes a pass must compute, hop by hop from those that are wanted, and which rows of other hosts they read."""

from collections.abc import Iterator, Mapping

import numpy as np

from sampling.data.scratch import HostFile, shared_counters
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.route import Route
from sampling.kernels import mark_sources

Nodes = Mapping[str, np.ndarray]
"""Rising numbers, by type."""

_AT_ONCE = 1 << 20
_MOST_SHARE = 0.5  # Past this share of the graph, computing every node costs little more than finding out which.


class Coverage:
    """Level 0 is the wanted nodes, and each further one adds the sources of the last. The lists lie on disk."""

    def __init__(self, graph: ShardedGraph, wanted: Nodes | None) -> None:
        """`wanted` has this host's nodes. None stands for all."""
        self.graph, self._levels, self._halos = graph, [wanted], list[Nodes]()

    def nodes(self, level: int, kind: str) -> np.ndarray | None:
        """This host's. Collective."""
        while len(self._levels) <= level and self._levels[-1] is not None:
            self._widen()
        found = self._levels[min(level, len(self._levels) - 1)]
        return None if found is None else found.get(kind, EMPTY)

    def halo(self, level: int, kind: str) -> np.ndarray:
        """The sources of this host's nodes of the level that are on other hosts. Collective."""
        if not self.graph.is_multi_host:
            return EMPTY
        self.nodes(level + 1, kind)
        if level >= len(self._halos) and len(self._halos) < len(self._levels):
            self._halos.append(self._listed(self._marked(None), here=False))
        return self._halos[min(level, len(self._halos) - 1)][kind]

    def _widen(self) -> None:
        graph, channel, marks = self.graph, self.graph.ranks.main, self._marked(self._levels[-1])
        if graph.is_multi_host:
            self._halos.append(self._listed(marks, here=False))
            for kind, halo in self._halos[-1].items():
                own, bounds = graph.ranks.local_slice(halo), graph.manifest.node_type(kind).bounds
                for nodes in np.array_split(own, 1 + channel.max(len(own)) // _AT_ONCE):
                    marks[graph.type_offsets[kind] + Route(nodes, graph.peers(bounds, nodes), channel).asked] = 1
        found = self._listed(marks, here=True)
        count = sum(channel.gather_json(sum(map(len, found.values())) * (graph.ranks.local_rank == 0)))
        self._levels.append(found if count <= _MOST_SHARE * graph.num_nodes else None)

    def _runs(self, kind: str, parts: list[int]) -> Iterator[tuple[int, int]]:
        bounds = self.graph.manifest.node_type(kind).bounds
        for part in parts:
            for first in range(bounds[part], bounds[part + 1], _AT_ONCE):
                yield first, min(first + _AT_ONCE, bounds[part + 1])

    def _marked(self, wanted: Nodes | None) -> np.ndarray:
        """A flag for every node of the graph: these, and their sources."""
        graph, ranks, marks = self.graph, self.graph.ranks, shared_counters(self.graph.ranks, self.graph.num_nodes)
        for kind in graph.ntypes:
            own = None if wanted is None else wanted.get(kind, EMPTY)
            for first, last in self._runs(kind, graph.parts):
                nodes = ranks.local_slice(
                    np.arange(first, last) if own is None else own[slice(*own.searchsorted([first, last]))]
                )
                marks[graph.type_offsets[kind] + nodes] = 1
                for index, relation in enumerate(graph.manifest.relations):
                    if relation.dst_type == kind:
                        spans, sources = graph.spans[index].take(nodes), graph.manifest.node_type(relation.src_type)
                        flags = marks[graph.type_offsets[sources.name] :][: sources.count]
                        mark_sources(graph.edge_column(index, "src").starts(spans), spans, flags)
        return marks

    def _listed(self, marks: np.ndarray, here: bool) -> Nodes:
        graph, ranks, found = self.graph, self.graph.ranks, {}
        parts = np.flatnonzero((graph.owners == ranks.host) == here).tolist() if ranks.local_rank == 0 else []
        for kind, start in graph.type_offsets.items():
            file, written = HostFile(ranks), 0  # It waits for every rank's marks.
            for first, last in self._runs(kind, parts):
                file.write(written, nodes := first + np.flatnonzero(marks[start + first : start + last]))
                written += nodes.nbytes
            found[kind] = file.finish(np.int64)
        return found
