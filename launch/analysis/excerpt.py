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

_EDGES_FOR_A_NODE, _FEATURES_FOR_A_NODE = 40, 2000


@dataclass
class Excerpt:
    graph: Graph
    nodes: dict[str, np.ndarray]
    whole: bool

    def summary(self) -> dict[str, int | bool]:
        edges = sum(len(own.sources) for own in self.graph.relations.values())
        return {"nodes": sum(map(len, self.nodes.values())), "edges": edges, "whole_store": self.whole}


def excerpt(store: ShardedGraph, needs: Needs, most_nodes: int) -> Excerpt:
    """The subgraph of each type's first nodes, which a store keeps in order of their clusters; or the first graphs."""
    manifest = store.manifest
    edges = sum(relation.count for relation in manifest.relations)
    values = sum(own.count * own.features.width for own in manifest.node_types if own.features)
    share = min(1, most_nodes / max(store.num_nodes, edges / _EDGES_FOR_A_NODE, values / _FEATURES_FOR_A_NODE))
    sampler = BlockSampler(EdgeSampler(store, store.ranks.main, data=needs.edge_data), Needs(positions=needs.positions))
    if manifest.graphs:
        block, nodes = sampler.build_graph_batch(
            store.graph_spans_by_type(np.arange(max(1, int(share * manifest.graphs.count))))
        )
        return Excerpt(block, nodes, share == 1)
    nodes = {own.name: np.arange(min(own.count, max(1, int(share * own.count)))) for own in manifest.node_types}
    block, relations = sampler.sample_block(nodes, ALL, 0, True)[0], {}
    for (src_type, name, dst_type), own in block.relations.items():
        counts: tuple[int, int] = block.num_dst[src_type], block.num_dst[dst_type]
        inside = torch.nonzero(own.sources < counts[0])[:, 0]
        data: dict[str, Any] = {key: values[inside] for key, values in own.data.items()}
        relations[src_type, name, dst_type] = Adjacency.of(own.sources[inside], own.targets[inside], *counts, **data)
    pos = None if block.pos is None else block.pos[: block.num_dst[block.ntype]]
    return Excerpt(replace(block, num_src=block.num_dst, relations=relations, pos=pos), nodes, share == 1)
