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
"""Given a relation, and the numbers, sources and destinations of all the edges of some nodes, masks the hidden."""

_CARRIED = ("src", "weight", "feat")
_ALWAYS = np.iinfo(np.int64).min


def build_edge_view(graph: ShardedGraph, hidden: HiddenEdges | None, timed: bool, memory: int) -> ShardedGraph:
    """Returns a view of the graph without the hidden edges, which count in no degree either. Collective.

    If `timed`, each node's edges are sorted by `time`: the later of an edge's own and its source's, where there are
    any. The edge columns `degree` and `looped` then describe the destination just after that edge has arrived.
    """
    columns: dict[tuple[Table, str], Column] = {}
    spans = []
    for index, relation in enumerate(graph.manifest.relations):
        dst_table = graph.nodes(relation.dst_type)
        edge_columns: dict[str, ScratchColumn] = {}
        node_columns: dict[str, ScratchColumn] = {}
        edge_bytes = 128 + 8 * (relation.features.width if relation.features else 0)
        chunks = Chunker(graph, memory).cut(relation.dst_type, node_bytes=64, edge_bytes=edge_bytes)
        for chunk in [Chunk(), *chunks]:  # The empty chunk creates the columns, even if the type has no nodes.
            first_edge, edge_values, node_values = _rearrange(graph, index, chunk, hidden, timed)
            _write_columns(graph, graph.edges(index), edge_columns, first_edge, edge_values)
            _write_columns(graph, dst_table, node_columns, chunk.first, node_values)
        spans.append(node_columns.pop("spans").finish())
        columns |= {(graph.edges(index), name): scratch.finish() for name, scratch in edge_columns.items()}
        columns |= {(dst_table, name): scratch.finish() for name, scratch in node_columns.items()}
    return graph.with_columns(columns, spans)


def _write_columns(
    graph: ShardedGraph, table: Table, columns: dict[str, ScratchColumn], first: int, values: dict[str, np.ndarray]
) -> None:
    """Writes each of the values to the column of its name, which is created on first use."""
    for name, rows in values.items():
        if name not in columns:
            columns[name] = ScratchColumn(graph, graph.schema(table).bounds, rows.shape[1:], rows.dtype)
        columns[name].write(first, rows)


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
        nodes = chunk.nodes()
        spans = graph.spans[relation].take(nodes)
        src = graph.edge_column(relation, "src").take(expand_spans(spans)).astype(np.int64)
        dst = np.repeat(nodes, span_lengths(spans))
        codes.write(int(spans[0, 0]) if len(nodes) else 0, compute(src, dst))
    return codes.finish()


def _rearrange(
    graph: ShardedGraph, index: int, chunk: Chunk, hidden: HiddenEdges | None, timed: bool
) -> tuple[int, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns the number of the chunk's first edge, the new columns of its edges, and those of its nodes."""
    relation = graph.manifest.relations[index]
    nodes = chunk.nodes()
    spans = graph.spans[index].take(nodes)
    edges = expand_spans(spans)
    lengths = span_lengths(spans)
    names = [name for name in _CARRIED if name in ("src", *relation.columns)]
    edge_values = {name: graph.edge_column(index, name).take(edges) for name in names}
    src = edge_values["src"].astype(np.int64)
    dst = np.repeat(nodes, lengths)
    with graph.ranks.fail_together():
        is_visible = np.ones(len(edges), bool) if hidden is None else ~hidden(index, edges, src, dst)
    visible_weights = np.where(is_visible, edge_values.get("weight", 1.0), 0)
    is_visible_loop = is_visible & (src == dst) & (relation.src_type == relation.dst_type)

    # Sort by destination, then with the visible edges first, and then by time.
    if timed:
        edge_values["time"] = _read_arrival_times(graph, index, edges, src)
        order = np.lexsort((edge_values["time"], ~is_visible, dst))
    else:
        order = np.argsort(2 * dst + ~is_visible, kind="stable")
    edge_values = {name: values[order] for name, values in edge_values.items()}
    if timed:
        edge_values["degree"] = _segment_cumsum(visible_weights[order], lengths).astype(np.float32)
        edge_values["looped"] = (_segment_cumsum(is_visible_loop[order], lengths) > 0).astype(np.uint8)

    spans[:, 1] = spans[:, 0] + segment_sums(is_visible, lengths).astype(np.int64)
    node_values = {
        "spans": spans,
        relation_column("in_degree", index): segment_sums(visible_weights, lengths).astype(np.float32),
        relation_column("looped", index): (segment_sums(is_visible_loop, lengths) > 0).astype(np.uint8),
    }
    first_edge = int(edges[0]) if len(edges) else 0
    return first_edge, edge_values, node_values


def _read_arrival_times(graph: ShardedGraph, index: int, edges: np.ndarray, src: np.ndarray) -> np.ndarray:
    """Returns the time from which each edge and its source both exist. Collective."""
    relation = graph.manifest.relations[index]
    times = np.full(len(edges), _ALWAYS)
    if "time" in relation.columns:
        times = ordered_times(graph, graph.edge_column(index, "time").take(edges))
    if "time" in graph.manifest.node_type(relation.src_type).columns:
        src_times = graph.read(graph.node_column(relation.src_type, "time"), src, graph.ranks.main)
        times = np.maximum(times, ordered_times(graph, src_times))
    return times


def _segment_cumsum(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the cumulative sum of the values, starting afresh with each segment."""
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
    return totals[1:] - np.repeat(totals[offsets_of(lengths)[:-1]], lengths)
