"""Passes over a store's edges that hold in memory only arrays over its nodes."""

from collections.abc import Iterator, Sequence

import numpy as np

from partition.errors import DataError
from partition.store.manifest import EXPANDER
from sampling.data.shards import ShardedGraph

EDGES_AT_ONCE = 1 << 21


def list_relations(graph: ShardedGraph, within: str | None = None) -> list[int]:
    """Returns the indices of all relations but an expander, or only of those from the type `within` to itself."""
    return [
        index
        for index, relation in enumerate(graph.manifest.relations)
        if relation.name != EXPANDER and (within is None or relation.src_type == relation.dst_type == within)
    ]


def stream_edges(
    graph: ShardedGraph, relations: Sequence[int], size: int = EDGES_AT_ONCE, global_ids: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields sources and ascending destinations, at most `size` at a time.

    With `global_ids`, each node type's numbers follow those of the type before. Otherwise each type starts at 0.
    """
    for index in relations:
        relation = graph.manifest.relations[index]
        lists = graph.lists[index]
        sources = graph.edge_column(index, "src")
        num_src = graph.manifest.node_type(relation.src_type).count
        src_offset = graph.type_offsets[relation.src_type] if global_ids else 0
        dst_offset = graph.type_offsets[relation.dst_type] if global_ids else 0
        for part in graph.parts:
            span_starts, span_stops = lists.spans.pieces[part].T
            for start in range(relation.bounds[part], relation.bounds[part + 1], size):
                src = sources.pieces[part][start - relation.bounds[part] :][:size].astype(np.int64)
                stop = start + len(src)
                first = np.searchsorted(span_stops, start, "right")
                last = np.searchsorted(span_starts, stop)
                counts = span_stops[first:last].clip(max=stop) - span_starts[first:last].clip(min=start)
                dst = lists.find_nodes(lists.bounds[part] + np.arange(first, last)).repeat(counts)
                if src.min() < 0 or src.max() >= num_src or len(dst) != len(src):
                    raise DataError("the store is damaged: it refers to a node or an edge that it does not have")
                yield src + src_offset, dst + dst_offset


def count_in_degrees(graph: ShardedGraph, ntype: str) -> np.ndarray:
    """Returns the in-degree of each node of a type, over all relations but an expander."""
    in_degree = np.zeros(graph.manifest.node_type(ntype).count, np.int64)
    for index in list_relations(graph):
        if graph.manifest.relations[index].dst_type != ntype:
            continue
        lists = graph.lists[index]
        for part in graph.parts:
            nodes = lists.find_nodes(np.arange(*lists.bounds[part : part + 2]))
            in_degree[nodes] += np.diff(lists.spans.pieces[part])[:, 0]
    return in_degree
