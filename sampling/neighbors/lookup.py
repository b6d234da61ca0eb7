"""Finds the stored edges that come from given sources. Nothing here is random."""

import numpy as np

from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.kernels import count_up_to, select_edges_from
from sampling.neighbors.filters import Subgraph
from sampling.spans import offsets_of, span_lengths
from unified.ops.compiled import in_parallel


def find_induced_edges(
    graph: ShardedGraph, relation: int, spans: np.ndarray, subgraph: Subgraph, tags: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """Returns how many edges of each local span come from inside the subgraph, and the numbers of those edges.

    If `subgraph` holds several, `tags` says which one each span belongs to.
    """
    src_type = graph.manifest.relations[relation].src_type
    lists = graph.edge_column(relation, "src").starts(spans)
    if tags is None:
        tags = np.zeros(len(spans), np.int64)
    arguments = (tags, spans, lists, subgraph.nodes[src_type], subgraph.sieves[src_type])
    return concatenate_results(in_parallel(select_edges_from, offsets_of(span_lengths(spans)), *arguments))


def narrow_to_sources(
    graph: ShardedGraph, relation: int, spans: np.ndarray, first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """Narrows span i to the edges whose source is in [first[i], last[i]). A node's edges are sorted by source."""
    return narrow_spans(graph.edge_column(relation, "src"), spans, first, last)


def narrow_spans(sources: Column, spans: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Narrows span i of a column, which rises within each span, to the values in [first[i], last[i])."""
    lists = sources.starts(spans)
    like = np.empty(0, sources.element)
    starts = count_up_to(lists, spans, first - 1, like)
    stops = count_up_to(lists, spans, last - 1, like)
    return spans[:, :1] + np.stack([starts, stops], 1)


def concatenate_results(results: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
    """Joins the tuples of arrays that a kernel returned on each of `in_parallel`'s threads."""
    return tuple(np.concatenate(pieces) for pieces in zip(*results, strict=True))
