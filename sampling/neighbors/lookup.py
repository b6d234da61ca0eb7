"""Lookup."""

from collections.abc import Callable

import numpy as np

from sampling.data.shards import ShardedGraph
from sampling.distributed.route import Route
from sampling.kernels import count_up_to, edges_within
from sampling.neighbors.filters import Subgraph
from sampling.spans import expand_spans, offsets_of, segment_sums, span_lengths
from unified.ops.compiled import in_parallel


def find_induced_edges(
    graph: ShardedGraph, relation: int, spans: np.ndarray, subgraph: Subgraph, tags: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """How many edges of each span come from inside the subgraph, and which."""
    kind, lists = graph.manifest.relations[relation].src_type, graph.edge_column(relation, "src").starts(spans)
    given = (np.zeros(len(spans), np.int64) if tags is None else tags, spans, lists, subgraph.nodes[kind])
    return _joined(in_parallel(edges_within, offsets_of(span_lengths(spans)), *given, subgraph.sieves[kind]))


def find_edges_between(graph: ShardedGraph, relation: int, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """All this host's edges from `src[i]` to `dst[i]`, in rising order."""
    nodes = graph.nodes(graph.manifest.relations[relation].dst_type)
    here = graph.host_of(nodes, dst) == graph.ranks.host
    spans = _from_sources(graph, relation, graph.spans[relation].take(dst[here]), src[here], src[here] + 1)
    return np.unique(expand_spans(spans))


def count_edges_between(
    graph: ShardedGraph,
    relation: int,
    src: np.ndarray,
    dst: np.ndarray,
    only: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """Counts the edges from `src[i]` to `dst[i]`, on any host. `only` masks some edges, by number. Collective."""
    route = Route(np.stack([src, dst], 1), graph.peers(graph.spans[relation].bounds, dst), graph.ranks.main)
    asked_src, asked_dst = np.ascontiguousarray(route.asked.T)
    spans = _from_sources(graph, relation, graph.spans[relation].take(asked_dst), asked_src, asked_src + 1)
    counts = span_lengths(spans)
    if only is not None:
        counts = segment_sums(only(expand_spans(spans)), counts).astype(np.int64)
    return route.reply(counts)[route.places]


def _from_sources(
    graph: ShardedGraph, relation: int, spans: np.ndarray, first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """Each span, narrowed to the edges from the sources `first` up to `last`."""
    stored = graph.edge_column(relation, "src")
    lists, like = stored.starts(spans), np.empty(0, stored.element)
    return spans[:, :1] + np.stack([count_up_to(lists, spans, end - 1, like) for end in (first, last)], 1)


def _joined(results: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
    return tuple(np.concatenate(pieces) for pieces in zip(*results, strict=True))
