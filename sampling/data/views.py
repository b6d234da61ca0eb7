"""Views of a store that hide some edges, or order them by time. Samplers and inference take one for the store.

Each node's edges keep their numbers and are rearranged among them, so that those to be seen come first.
"""

from collections.abc import Callable

import numpy as np

from partition.store.manifest import relation_column
from sampling.data.chunks import Chunk, Chunker
from sampling.data.column import Column
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import ShardedGraph, Table
from sampling.data.times import ordered_times
from sampling.spans import expand_spans, offsets_of, segment_sums, span_lengths

HiddenEdges = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Given a relation, and the numbers, sources and destinations of all the edges of some nodes, which are hidden."""

_CARRIED = ("src", "weight", "feat")
_ALWAYS = np.iinfo(np.int64).min


def build_edge_view(graph: ShardedGraph, hidden: HiddenEdges | None, timed: bool, memory: int) -> ShardedGraph:
    """Hidden edges count in no degree. Collective.

    If `timed`, each node's edges rise by `time`: the later of an edge's own and its source's, where there are any.
    `degree` and `looped` are then those of the node when the edge arrives.
    """
    columns: dict[tuple[Table, str], Column] = {}
    spans = []
    for index, relation in enumerate(graph.manifest.relations):
        nodes, bounds = graph.nodes(relation.dst_type), graph.manifest.node_type(relation.dst_type).bounds
        of_edges: dict[str, ScratchColumn] = {}
        of_nodes: dict[str, ScratchColumn] = {}
        edge_bytes = 128 + 8 * (relation.features.width if relation.features else 0)
        for chunk in [Chunk(), *Chunker(graph, memory).cut(relation.dst_type, 64, edge_bytes)]:
            first, for_edges, for_nodes = _rearrange(graph, index, chunk, hidden, timed)
            for found, made, within, at in (
                (for_edges, of_edges, relation.bounds, first),
                (for_nodes, of_nodes, bounds, chunk.first),
            ):
                for name, values in found.items():
                    made[name] = made.get(name) or ScratchColumn(graph, within, values.shape[1:], values.dtype)
                    made[name].write(at, values)
        spans.append(of_nodes.pop("spans").finish())
        columns |= {(graph.edges(index), name): made.finish() for name, made in of_edges.items()}
        columns |= {(nodes, name): made.finish() for name, made in of_nodes.items()}
    return graph.with_columns(columns, spans)


def derive_edge_codes(
    graph: ShardedGraph, relation: int, compute: Callable[[np.ndarray, np.ndarray], np.ndarray], memory: int
) -> Column:
    """Returns an int8 for each edge of a relation. Collective.

    `compute` takes the sources and the destinations of a chunk of edges. Every rank calls it equally often, so it may
    be collective too.
    """
    about = graph.manifest.relations[relation]
    codes = ScratchColumn(graph, about.bounds, element=np.int8)
    for chunk in Chunker(graph, memory).cut(about.dst_type, node_bytes=64, edge_bytes=128):
        nodes = chunk.nodes(None)
        spans = graph.spans[relation].take(nodes)
        src = graph.edge_column(relation, "src").take(expand_spans(spans)).astype(np.int64)
        dst = np.repeat(nodes, span_lengths(spans))
        codes.write(int(spans[0, 0]) if len(nodes) else 0, compute(src, dst))
    return codes.finish()


def _rearrange(
    graph: ShardedGraph, index: int, chunk: Chunk, hidden: HiddenEdges | None, timed: bool
) -> tuple[int, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The chunk's first edge, and the new columns of its edges and of its nodes."""
    relation, nodes = graph.manifest.relations[index], chunk.nodes(None)
    spans = graph.spans[index].take(nodes)
    edges, lengths = expand_spans(spans), span_lengths(spans)
    data = {name: graph.edge_column(index, name).take(edges) for name in _CARRIED if name in ("src", *relation.columns)}
    src, dst = data["src"].astype(np.int64), np.repeat(nodes, lengths)
    with graph.ranks.fail_together():
        seen = np.ones(len(edges), bool) if hidden is None else ~hidden(index, edges, src, dst)
    weights, loops = seen * data.get("weight", 1.0), seen & (src == dst) & (relation.src_type == relation.dst_type)
    if timed:
        data["time"] = _times(graph, index, edges, src)
    order = np.lexsort((data["time"], ~seen, dst)) if timed else np.argsort(2 * dst + ~seen, kind="stable")
    data = {name: values[order] for name, values in data.items()}
    if timed:
        data["degree"] = _running(weights[order], lengths).astype(np.float32)
        data["looped"] = (_running(loops[order], lengths) > 0).astype(np.uint8)
    spans[:, 1] = spans[:, 0] + segment_sums(seen, lengths).astype(np.int64)
    for_nodes = {
        "spans": spans,
        relation_column("in_degree", index): segment_sums(weights, lengths).astype(np.float32),
        relation_column("looped", index): (segment_sums(loops, lengths) > 0).astype(np.uint8),
    }
    return int(edges[0]) if len(edges) else 0, data, for_nodes


def _times(graph: ShardedGraph, index: int, edges: np.ndarray, src: np.ndarray) -> np.ndarray:
    relation, times = graph.manifest.relations[index], np.full(len(edges), _ALWAYS)
    if "time" in relation.columns:
        times = ordered_times(graph, graph.edge_column(index, "time").take(edges))
    if "time" in graph.manifest.node_type(relation.src_type).columns:
        theirs = graph.read(graph.node_column(relation.src_type, "time"), src, graph.ranks.main)
        times = np.maximum(times, ordered_times(graph, theirs))
    return times


def _running(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sum of each run so far."""
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
    return totals[1:] - np.repeat(totals[offsets_of(lengths)[:-1]], lengths)
