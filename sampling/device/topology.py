"""A whole graph's edges on the device, and the blocks that `BlockSampler` would draw from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partition.mixing import random_key
from partition.store.manifest import relation_column
from sampling.data.column import Column
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.device.copies import to_device, upload_column
from sampling.device.draws import draw_edges, relabel
from sampling.neighbors.blocks import Fanout, Frontier
from sampling.neighbors.needs import Needs
from unified import Adjacency, Graph
from unified.graph.adjacency import offsets_of

_MAX_FANOUT = 64  # A draw takes a few kernel launches for each neighbour.


def can_draw_on_device(graph: ShardedGraph, needs: Needs, fanouts: Sequence[Fanout]) -> bool:
    is_bounded = all(0 <= count <= _MAX_FANOUT for fanout in fanouts for count in np.ravel(fanout))
    return bool(fanouts) and is_bounded and not (graph.is_multi_host or needs.positions or needs.out_degrees)


def list_topology_columns(graph: ShardedGraph, needs: Needs) -> list[dict[str, Column]]:
    """Returns, for each relation, all the columns that drawing reads."""
    tables = []
    for index, relation in enumerate(graph.manifest.relations):
        columns = {"spans": graph.spans[index], "src": graph.edge_column(index, "src")}
        for name in ("in_degree", "looped"):
            columns[name] = graph.node_column(relation.dst_type, relation_column(name, index))
        for name in needs.edge_data:
            if name in relation.columns:
                columns[name] = graph.edge_column(index, name)
        tables.append(columns)
    return tables


class DeviceTopology:
    """Samples uniform blocks on a device, with the same results as `BlockSampler` on the host."""

    def __init__(self, graph: ShardedGraph, needs: Needs, device: torch.device) -> None:
        self.graph = graph
        self.needs = needs
        self.device = device
        self.tables = []
        for columns in list_topology_columns(graph, needs):
            self.tables.append({name: upload_column(column, device) for name, column in columns.items()})

    def expand(self, seeds: Frontier, fanouts: Sequence[Fanout], key: int) -> tuple[list[Graph], Frontier]:
        """Returns what `BlockSampler.expand` would: the blocks, outermost first, and the outermost one's sources."""
        frontier = {ntype: to_device(seeds.get(ntype, EMPTY), self.device).long() for ntype in self.graph.ntypes}
        blocks: list[Graph] = []
        for hop, fanout in enumerate(fanouts):
            block, frontier = self._sample_block(frontier, fanout, random_key(key, hop))
            blocks.insert(0, block)
        return blocks, {ntype: nodes.cpu().numpy() for ntype, nodes in frontier.items()}

    def _sample_block(self, frontier: dict[str, Tensor], fanout: Fanout, key: int) -> tuple[Graph, dict[str, Tensor]]:
        relations = self.graph.manifest.relations
        draws = []
        edge_sources = []
        for index, (relation, table) in enumerate(zip(relations, self.tables, strict=True)):
            dst_nodes = frontier[relation.dst_type]
            count = fanout if isinstance(fanout, int) else fanout[index]
            num_taken, edges = draw_edges(dst_nodes, table["spans"][dst_nodes], count, random_key(key, index))
            draws.append((num_taken, edges))
            edge_sources.append(table["src"][edges].long())

        sources = {}
        source_rows: dict[int, Tensor] = {}
        for ntype, dst_nodes in frontier.items():
            outgoing = [index for index, relation in enumerate(relations) if relation.src_type == ntype]
            pieces = [dst_nodes, *(edge_sources[index] for index in outgoing)]
            sources[ntype], rows = relabel(torch.cat(pieces))
            _, *rows_by_relation = rows.split([len(piece) for piece in pieces])
            source_rows.update(zip(outgoing, rows_by_relation, strict=True))

        adjacencies = {}
        for index, relation in enumerate(relations):
            adjacencies[relation.key] = self._build_adjacency(
                index, frontier[relation.dst_type], sources[relation.src_type], source_rows[index], *draws[index]
            )
        num_src = {ntype: len(nodes) for ntype, nodes in sources.items()}
        num_dst = {ntype: len(nodes) for ntype, nodes in frontier.items()}
        return Graph(num_src, num_dst, adjacencies, undirected=self.graph.manifest.undirected), sources

    def _build_adjacency(
        self, index: int, dst_nodes: Tensor, src_nodes: Tensor, source_rows: Tensor, num_taken: Tensor, edges: Tensor
    ) -> Adjacency:
        table = self.tables[index]
        relation = self.graph.manifest.relations[index]
        num_edges = table["spans"][dst_nodes].diff()[:, 0].float()
        has_source_degrees = self.needs.source_degrees and relation.src_type == relation.dst_type
        degree_nodes = src_nodes if has_source_degrees else dst_nodes
        return Adjacency(
            offsets=offsets_of(num_taken),
            sources=source_rows,
            num_src=len(src_nodes),
            in_degree=table["in_degree"][degree_nodes],
            looped=table["looped"][degree_nodes] > 0,
            inverse_probability=num_edges / num_taken.clamp(min=1),
            totals=num_edges,
            data={name: table[name][edges] for name in self.needs.edge_data if name in table},
        )
