"""Uniform neighbour sampling.

A node's draw depends only on (key, hop, relation, node), and every destination is drawn afresh at each hop. So
a node has the same sample on whichever rank, host or thread it is drawn.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from partition.manifest import relation_column
from sampling.batch import Batch, Needs
from sampling.kernels import draw_edges, relabel
from sampling.ranks import Channel
from sampling.shards import ShardedGraph, offsets_of
from unified import Adjacency, Graph
from unified.ops.compiled import in_parallel, random_key

ALL = -1
_NONE = np.empty(0, np.int64)


@dataclass
class _Draw:
    offsets: np.ndarray
    columns: dict[str, np.ndarray]
    counts: np.ndarray
    """How many in-edges each node has in the whole graph."""


@dataclass
class NeighborSampler:
    graph: ShardedGraph
    needs: Needs
    channel: Channel

    def sample(self, examples: dict[str, np.ndarray], fanouts: Sequence[int], key: int) -> Batch:
        """The blocks around these nodes. The first fanout is the seeds'."""
        seeds, targets = {}, {}
        for name, nodes in examples.items():
            seeds[name], places = relabel(np.asarray(nodes, np.int64))
            targets[name] = torch.from_numpy(places)
        return Batch(*self.expand(seeds, fanouts, key), seeds, targets)

    def expand(
        self, frontier: dict[str, np.ndarray], fanouts: Sequence[int], key: int
    ) -> tuple[list[Graph], dict[str, np.ndarray]]:
        """The blocks around these distinct nodes, outermost first, and that one's sources."""
        blocks: list[Graph] = []
        for hop, fanout in enumerate(fanouts):
            distinct = hop < len(fanouts) - 1 or not self.needs.in_place
            block, frontier = self.hop(frontier, fanout, random_key(key, hop), distinct)
            blocks.insert(0, block)
        return blocks, frontier

    def hop(
        self, frontier: dict[str, np.ndarray], fanout: int, key: int, distinct: bool
    ) -> tuple[Graph, dict[str, np.ndarray]]:
        """One block, and its sources. Unless they must be `distinct`, every edge has a source of its own."""
        manifest = self.graph.manifest
        frontier = {node_type.name: frontier.get(node_type.name, _NONE) for node_type in manifest.node_types}
        draws = [
            self._draw(index, frontier[relation.dst_type], fanout, random_key(key, index))
            for index, relation in enumerate(manifest.relations)
        ]
        sources: dict[str, np.ndarray] = {}
        places: dict[int, np.ndarray] = {}
        for name, own in frontier.items():
            indices = [index for index, relation in enumerate(manifest.relations) if relation.src_type == name]
            runs = [own, *(draws[index].columns.pop("src") for index in indices)]
            nodes = np.concatenate(runs)
            sources[name], rows = relabel(nodes) if distinct else (nodes, np.arange(len(nodes)))
            places |= zip(indices, np.split(rows, np.cumsum([len(run) for run in runs])[:-1])[1:], strict=True)
        relations = {
            relation.key: self._adjacency(index, draws[index], places[index], sources, frontier)
            for index, relation in enumerate(manifest.relations)
        }
        num_src, num_dst = ({name: len(nodes) for name, nodes in side.items()} for side in (sources, frontier))
        block = Graph(num_src, num_dst, relations, undirected=not (manifest.directed or manifest.has_reverses))
        if self.needs.positions:
            block.pos = self.graph.fetch(self.graph.node_column(block.kind, "pos"), sources[block.kind], self.channel)[
                :
            ]
        return block, sources

    def _draw(self, relation: int, nodes: np.ndarray, fanout: int, key: int) -> _Draw:
        if not self.graph.spans_hosts:
            return self._draw_here(relation, nodes, fanout, key)
        route = self.graph.route(self.graph.spans[relation], nodes, self.channel)
        answer = self._draw_here(relation, route.asked, fanout, key)
        return _Draw(*route.reply_lists(answer.offsets, answer.columns), route.reply(answer.counts)[route.places])

    def _draw_here(self, relation: int, nodes: np.ndarray, fanout: int, key: int) -> _Draw:
        graph, schema = self.graph, self.graph.manifest.relations[relation]
        spans, stored = graph.spans[relation].take(nodes), graph.edge_column(relation, "src")
        counts = spans[:, 1] - spans[:, 0]
        offsets = offsets_of(counts if fanout == ALL else np.minimum(counts, fanout))
        edges, sources = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], stored.element)
        if len(edges):
            lists = stored.rows(np.minimum(spans[:, 0], schema.count - 1)).addresses  # An empty span is never read.
            in_parallel(draw_edges, offsets, nodes, spans, lists, offsets, key, edges, sources)
        names = [name for name in self.needs.edge_data if name in schema.columns]
        data = {name: graph.edge_column(relation, name).take(edges) for name in names}
        return _Draw(offsets, {"src": sources, **data}, counts)

    def _adjacency(
        self,
        index: int,
        draw: _Draw,
        places: np.ndarray,
        sources: dict[str, np.ndarray],
        frontier: dict[str, np.ndarray],
    ) -> Adjacency:
        relation = self.graph.manifest.relations[index]
        of_sources = self.needs.source_degrees and relation.src_type == relation.dst_type
        nodes = (sources if of_sources else frontier)[relation.dst_type]

        def stored(name: str) -> np.ndarray:
            column = self.graph.node_column(relation.dst_type, name)
            return self.graph.fetch(column, nodes, self.channel).copy()[:, 0]

        counts = draw.counts.astype(np.float32)
        counted = not of_sources and "weight" not in relation.columns
        looped = stored(relation_column("looped", index)) > 0 if relation.self_loops else np.zeros(len(nodes), bool)
        return Adjacency(
            offsets=torch.from_numpy(draw.offsets),
            sources=torch.from_numpy(places),
            num_src=len(sources[relation.src_type]),
            in_degree=torch.from_numpy(counts if counted else stored(relation_column("in_degree", index))),
            looped=torch.from_numpy(looped),
            boost=torch.from_numpy(counts / np.maximum(np.diff(draw.offsets), 1).astype(np.float32)),
            data={name: torch.from_numpy(values) for name, values in draw.columns.items()},
        )
