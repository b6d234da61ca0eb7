"""Passes over a store's edges that hold only arrays over its nodes. The nodes of all types are numbered through."""

from collections.abc import Iterator, Sequence

import numpy as np

from partition.errors import DataError
from partition.store.manifest import EXPANDER
from sampling.data.shards import ShardedGraph

EDGES_AT_ONCE = 1 << 21


def given_relations(graph: ShardedGraph, within: str | None = None) -> list[int]:
    """All but an expander, or those from one type to itself."""
    listed = enumerate(graph.manifest.relations)
    return [i for i, r in listed if r.name != EXPANDER and (within is None or r.src_type == r.dst_type == within)]


def edge_runs(
    graph: ShardedGraph, relations: Sequence[int], size: int = EDGES_AT_ONCE, through: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Sources and rising destinations, at most `size` at a time. Unless numbered `through`, each type starts at 0."""
    for index in relations:
        relation, spans, stored = graph.manifest.relations[index], graph.spans[index], graph.edge_column(index, "src")
        count, firsts = graph.manifest.node_type(relation.src_type).count, graph.type_offsets
        for part in graph.parts:
            starts, ends = spans.pieces[part].T
            for first in range(relation.bounds[part], relation.bounds[part + 1], size):
                src = stored.pieces[part][first - relation.bounds[part] :][:size].astype(np.int64)
                last = first + len(src)
                low, high = np.searchsorted(ends, first, "right"), np.searchsorted(starts, last)
                dst = np.arange(low, high).repeat(ends[low:high].clip(max=last) - starts[low:high].clip(min=first))
                if src.min() < 0 or src.max() >= count or len(dst) != len(src):
                    raise DataError("the store is damaged: it refers to a node or an edge that it does not have")
                dst += spans.bounds[part] + through * firsts[relation.dst_type]
                yield src + through * firsts[relation.src_type], dst


def in_degrees(graph: ShardedGraph, kind: str) -> np.ndarray:
    found = np.zeros(graph.manifest.node_type(kind).count, np.int64)
    for index in given_relations(graph):
        spans = graph.spans[index]
        for part in graph.parts if graph.manifest.relations[index].dst_type == kind else []:
            found[spans.bounds[part] : spans.bounds[part + 1]] += np.diff(spans.pieces[part])[:, 0]
    return found
