"""A store's graph in memory or, if it is too large for that, a dense piece of it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sampling.data.shards import ShardedGraph
from sampling.neighbors.blocks import BlockSampler
from sampling.neighbors.draws import ALL, EdgeSampler
from sampling.neighbors.needs import Needs
from unified import Adjacency, Graph

# Against the limit on nodes, this many edges count as one node, and so do this many feature values.
_EDGES_FOR_A_NODE = 40
_FEATURES_FOR_A_NODE = 2000


@dataclass
class Excerpt:
    """A graph in memory, with the store's number for each of its nodes."""

    graph: Graph
    nodes: dict[str, np.ndarray]
    is_whole_store: bool

    def summarize(self) -> dict[str, int | bool]:
        num_edges = sum(len(edges.sources) for edges in self.graph.relations.values())
        return {"nodes": sum(map(len, self.nodes.values())), "edges": num_edges, "whole_store": self.is_whole_store}


def load_excerpt(store: ShardedGraph, needs: Needs, max_nodes: int, as_of: int | None = None) -> Excerpt:
    """Returns the first graphs of a set, or the subgraph of each type's first nodes, which are in order of cluster.

    With `as_of`, the store is a view by time, and the subgraph has any time inputs as of that ordered time.
    """
    manifest = store.manifest
    num_edges = sum(relation.count for relation in manifest.relations)
    num_values = sum(nodes.count * nodes.features.width for nodes in manifest.node_types if nodes.features)
    size = max(store.num_nodes, num_edges / _EDGES_FOR_A_NODE, num_values / _FEATURES_FOR_A_NODE)
    share = min(1, max_nodes / size)
    node_needs = Needs(positions=needs.positions, labelled_type=needs.labelled_type)
    sampler = BlockSampler(EdgeSampler(store, store.ranks.main, data=needs.edge_data), node_needs)
    if manifest.graphs:
        graph_ids = np.arange(max(1, int(share * manifest.graphs.count)))
        block, nodes = sampler.build_graph_batch(store.graph_spans_by_type(graph_ids))
        return Excerpt(block, nodes, share == 1)
    nodes = {}
    for node_type in manifest.node_types:
        nodes[node_type.name] = np.arange(min(node_type.count, max(1, int(share * node_type.count))))
    if as_of is None:
        block = sampler.sample_block(nodes, ALL, 0, True)[0]
    else:
        times = {ntype: np.full(len(numbers), as_of) for ntype, numbers in nodes.items()}
        (block,), _ = replace(sampler, needs=needs.copied()).sample_temporal_blocks(nodes, times, [ALL], 0)
    if block.known_labels is not None:
        block.known_labels = block.known_labels[: block.num_dst[str(needs.labelled_type)]]
    return Excerpt(_keep_destinations(block), nodes, share == 1)


def _keep_destinations(block: Graph) -> Graph:
    """Returns the subgraph that a block's destinations induce. They lead its sources."""
    relations = {}
    for (src_type, name, dst_type), edges in block.relations.items():
        num_src = block.num_dst[src_type]
        num_dst = block.num_dst[dst_type]
        kept = torch.nonzero(edges.sources < num_src)[:, 0]
        data: dict[str, Any] = {key: values[kept] for key, values in edges.data.items()}
        relations[src_type, name, dst_type] = Adjacency.of(
            edges.sources[kept], edges.targets[kept], num_src, num_dst, **data
        )
    pos = None if block.pos is None else block.pos[: block.num_dst[block.ntype]]
    time_features = {ntype: rows[: block.num_dst[ntype]] for ntype, rows in block.time_features.items()}
    return replace(block, num_src=block.num_dst, relations=relations, pos=pos, time_features=time_features)
