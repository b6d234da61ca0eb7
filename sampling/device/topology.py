"""A whole graph's edges on the device, and the blocks that `BlockSampler` would draw from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partition.mixing import random_key
from partition.store.manifest import relation_column
from sampling.data.column import Column
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.device.copies import resident, sent
from sampling.device.draws import draw_edges, relabel
from sampling.neighbors.blocks import Fanout, Frontier
from sampling.neighbors.needs import Needs
from unified import Adjacency, Graph
from unified.graph.adjacency import offsets_of

_MOST_FANOUT = 64  # A draw takes a few launches for each neighbour.


def can_draw(graph: ShardedGraph, needs: Needs, fanouts: Sequence[Fanout]) -> bool:
    bounded = all(0 <= count <= _MOST_FANOUT for hop in fanouts for count in np.ravel(hop))
    return bool(fanouts) and bounded and not (graph.is_multi_host or needs.positions or needs.out_degrees)


def columns_of(graph: ShardedGraph, needs: Needs) -> list[dict[str, Column]]:
    """All that drawing reads of each relation."""
    return [
        {"spans": graph.spans[index]}
        | {n: graph.node_column(relation.dst_type, relation_column(n, index)) for n in ("in_degree", "looped")}
        | {n: graph.edge_column(index, n) for n in ("src", *needs.edge_data) if n in ("src", *relation.columns)}
        for index, relation in enumerate(graph.manifest.relations)
    ]


class Topology:
    def __init__(self, graph: ShardedGraph, needs: Needs, device: torch.device) -> None:
        self.graph, self.needs, self.device = graph, needs, device
        self.tables = [{name: resident(c, device) for name, c in own.items()} for own in columns_of(graph, needs)]

    def expand(self, seeds: Frontier, fanouts: Sequence[Fanout], key: int) -> tuple[list[Graph], Frontier]:
        frontier = {kind: sent(seeds.get(kind, EMPTY), self.device).long() for kind in self.graph.ntypes}
        blocks: list[Graph] = []
        for hop, fanout in enumerate(fanouts):
            block, frontier = self._hop(frontier, fanout, random_key(key, hop))
            blocks.insert(0, block)
        return blocks, {kind: nodes.cpu().numpy() for kind, nodes in frontier.items()}

    def _hop(self, frontier: dict[str, Tensor], fanout: Fanout, key: int) -> tuple[Graph, dict[str, Tensor]]:
        manifest, draws, sources, relations = self.graph.manifest, [], {}, {}
        for index, (relation, table) in enumerate(zip(manifest.relations, self.tables, strict=True)):
            nodes, count = frontier[relation.dst_type], fanout if isinstance(fanout, int) else fanout[index]
            draws.append(draw_edges(nodes, table["spans"][nodes], count, random_key(key, index)))
        for kind, own in frontier.items():
            indices = [index for index, relation in enumerate(manifest.relations) if relation.src_type == kind]
            runs = [own, *(self.tables[index]["src"][draws[index][1]].long() for index in indices)]
            sources[kind], rows = relabel(torch.cat(runs))
            for index, places in zip(indices, rows.split(list(map(len, runs)))[1:], strict=True):
                nodes = frontier[manifest.relations[index].dst_type]
                relations[index] = self._adjacency(index, nodes, sources[kind], places, *draws[index])
        num_src, num_dst = ({kind: len(nodes) for kind, nodes in side.items()} for side in (sources, frontier))
        named = {relation.key: relations[index] for index, relation in enumerate(manifest.relations)}
        return Graph(num_src, num_dst, named, undirected=manifest.undirected), sources

    def _adjacency(
        self, index: int, nodes: Tensor, sources: Tensor, places: Tensor, taken: Tensor, edges: Tensor
    ) -> Adjacency:
        table, relation = self.tables[index], self.graph.manifest.relations[index]
        counts = table["spans"][nodes].diff()[:, 0].float()
        about = sources if self.needs.source_degrees and relation.src_type == relation.dst_type else nodes
        return Adjacency(
            offsets=offsets_of(taken),
            sources=places,
            num_src=len(sources),
            in_degree=table["in_degree"][about],
            looped=table["looped"][about] > 0,
            inverse_probability=counts / taken.clamp(min=1),
            totals=counts,
            data={name: table[name][edges] for name in self.needs.edge_data if name in table},
        )
