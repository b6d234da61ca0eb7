"""A pass over the edges of one relation, inside the memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sampling.data.chunks import Chunker
from sampling.data.shards import ShardedGraph
from sampling.spans import expand_spans, span_lengths


@dataclass(frozen=True)
class EdgeChunk:
    """All the in-edges of some consecutive nodes, sorted by destination and then by source."""

    first_node: int
    first_edge: int
    in_degrees: np.ndarray
    """How many of the edges each node has."""
    edges: np.ndarray
    src: np.ndarray
    dst: np.ndarray


def iterate_edge_chunks(graph: ShardedGraph, relation: int, memory: int) -> Iterator[EdgeChunk]:
    """Yields this rank's share of a relation. Collective: every rank gets as many chunks, and some may be empty."""
    dst_type = graph.manifest.relations[relation].dst_type
    for chunk in Chunker(graph, memory, relation).cut(dst_type, node_bytes=64, edge_bytes=128):
        nodes = chunk.nodes()
        spans = graph.spans[relation].take(nodes)
        in_degrees = span_lengths(spans)
        edges = expand_spans(spans)
        src = graph.edge_column(relation, "src").take(edges).astype(np.int64)
        first_edge = int(edges[0]) if len(edges) else 0
        yield EdgeChunk(chunk.first, first_edge, in_degrees, edges, src, np.repeat(nodes, in_degrees))
