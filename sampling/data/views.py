"""Views of a store that hide some edges, or order them by time. Samplers and inference take one for the store.

Each node's edges keep their numbers and are rearranged among them, so that those to be seen come first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from partition.hashing import hash_pairs
from sampling.data.chunks import Chunk, Chunker
from sampling.data.column import Column
from sampling.data.ids import hash_node_ids
from sampling.data.scratch import ScratchColumns
from sampling.data.shards import ShardedGraph, Table
from sampling.data.time_inputs import TimeInputs
from sampling.data.times import ordered_times
from sampling.spans import expand_spans, segment_cumsum, segment_sums, span_lengths

HiddenEdges = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Given a relation, and the numbers, sources and destinations of all the edges of some nodes, masks the hidden."""

_CARRIED = ("src", "weight", "feat")
_ALWAYS = np.iinfo(np.int64).min


@dataclass(frozen=True)
class HistoryOptions:
    """What a view by time holds, for a run that takes the most recent edges or derives inputs from time."""

    inputs: TimeInputs | None = None
    read_labels: Callable[[Table, np.ndarray], np.ndarray] | None = None
    """Encodes the labels of some local rows, if the inputs have any."""


def build_edge_view(
    graph: ShardedGraph, hidden: HiddenEdges | None, timed: bool, memory: int, history: HistoryOptions | None = None
) -> ShardedGraph:
    """Returns a view of the graph without the hidden edges, which count in no degree either. Collective.

    If `timed`, each node's edges are sorted by `time`: the later of an edge's own and its source's, where there are
    any. The edge columns `degree` and `looped` then describe the destination just after that edge has arrived.

    With a `history`, edges of one time are ordered by a hash of the user's ids, so that the most recent ones do not
    depend on the parts. A labelled relation then has each edge's `known_label` and the running `label_sums`. A paired
    one has `pair_src`, `pair_time` and any `pair_label_sums`, which are in order of source and then of time.
    """
    id_hashes = {ntype: hash_node_ids(graph, ntype, 0, memory) for ntype in graph.ntypes if timed and history}
    edge_columns = ScratchColumns(graph)
    list_columns = ScratchColumns(graph)
    for index, relation in enumerate(graph.manifest.relations):
        edge_bytes = 128 + 8 * (relation.features.width if relation.features else 0)
        if history:
            edge_bytes += 64 * (history.inputs.labels.width if history.inputs and history.inputs.labels else 1)
        chunks = Chunker(graph, memory, index).cut_lists(list_bytes=64, edge_bytes=edge_bytes)
        for chunk in chunks or [Chunk()]:  # Even a relation without edges has its columns.
            first_edge, edge_values, list_values = _rearrange(graph, index, chunk, hidden, timed, history, id_hashes)
            for name, rows in edge_values.items():
                edge_columns.write((graph.edges(index), name), relation.bounds, first_edge, rows)
            for name, rows in list_values.items():
                list_columns.write((index, name), graph.lists[index].bounds, chunk.first, rows)
    by_list = list_columns.finish()
    all_lists = [
        replace(lists, spans=by_list[i, "spans"], in_degree=by_list[i, "in_degree"], looped=by_list[i, "looped"])
        for i, lists in enumerate(graph.lists)
    ]
    return graph.with_lists(edge_columns.finish(), all_lists)


def _list_edges(graph: ShardedGraph, relation: int, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the spans of a chunk of neighbour lists, their edges, and each edge's destination."""
    lists = graph.lists[relation]
    numbers = chunk.nodes()
    spans = lists.spans.take(numbers)
    return spans, expand_spans(spans), lists.find_nodes(numbers).repeat(span_lengths(spans))


def _rearrange(
    graph: ShardedGraph,
    index: int,
    chunk: Chunk,
    hidden: HiddenEdges | None,
    timed: bool,
    history: HistoryOptions | None,
    id_hashes: dict[str, Column],
) -> tuple[int, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns the number of the chunk's first edge, the new columns of its edges, and those of its lists."""
    relation = graph.manifest.relations[index]
    spans, edges, dst = _list_edges(graph, index, chunk)
    lengths = span_lengths(spans)
    names = [name for name in _CARRIED if name in ("src", *relation.columns)]
    edge_values = {name: graph.edge_column(index, name).take(edges) for name in names}
    src = edge_values["src"].astype(np.int64)
    with graph.ranks.fail_together():
        is_visible = np.ones(len(edges), bool) if hidden is None else ~hidden(index, edges, src, dst)
    ties = None
    if timed:
        own_times = None
        if "time" in relation.columns:
            own_times = ordered_times(graph, graph.edge_column(index, "time").take(edges))
        edge_values["time"] = read_arrival_times(graph, index, own_times, src)
    if timed and history:
        src_hashes = graph.read(id_hashes[relation.src_type], src, graph.ranks.main)
        dst_hashes = id_hashes[relation.dst_type].take(dst)
        ties = hash_pairs(src_hashes.view(np.uint64), dst_hashes.view(np.uint64))
        if history.inputs and history.read_labels and index in history.inputs.labelled_relations:
            edge_values["known_label"] = history.read_labels(graph.edges(index), edges)
    edge_values, node_values = arrange_edges(graph, index, edge_values, dst, lengths, is_visible, history, ties)
    spans[:, 1] = spans[:, 0] + segment_sums(is_visible, lengths).astype(np.int64)
    first_edge = int(edges[0]) if len(edges) else 0
    return first_edge, edge_values, {"spans": spans, **node_values}


def arrange_edges(
    graph: ShardedGraph,
    index: int,
    edge_values: dict[str, np.ndarray],
    dst: np.ndarray,
    lengths: np.ndarray,
    is_visible: np.ndarray,
    history: HistoryOptions | None,
    ties: np.ndarray | None,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns a view's columns for all the in-edges of some nodes in one relation, and for those nodes.

    Args:
        edge_values: The edges' columns, in the store's order. For a view by time they include the arrival `time`.
        lengths: How many edges each node has.
        ties: What orders the edges of one time, if anything does.
    """
    relation = graph.manifest.relations[index]
    src = edge_values["src"]
    timed = "time" in edge_values
    visible_weights = np.where(is_visible, edge_values.get("weight", 1.0), 0)
    is_visible_loop = is_visible & (src == dst) & (relation.src_type == relation.dst_type)

    # Sort by destination, then with the visible edges first, and then by time.
    if timed:
        order = np.lexsort([*([] if ties is None else [ties]), edge_values["time"], ~is_visible, dst])
    else:
        order = np.argsort(2 * dst + ~is_visible, kind="stable")
    arranged = {name: values[order] for name, values in edge_values.items()}
    if "known_label" in arranged:
        arranged["label_sums"] = segment_cumsum(arranged["known_label"], lengths)
    if timed and history and history.inputs and index in history.inputs.paired_relations:
        by_pair = np.lexsort((edge_values["time"], src, ~is_visible, dst))
        arranged |= _order_by_pair(edge_values, edge_values.get("known_label"), by_pair, dst)
    if timed:
        arranged["degree"] = segment_cumsum(visible_weights[order], lengths).astype(np.float32)
        arranged["looped"] = (segment_cumsum(is_visible_loop[order], lengths) > 0).astype(np.uint8)
    node_values: dict[str, np.ndarray] = {
        "in_degree": segment_sums(visible_weights, lengths).astype(np.float32),
        "looped": (segment_sums(is_visible_loop, lengths) > 0).astype(np.uint8),
    }
    return arranged, node_values


def read_arrival_times(graph: ShardedGraph, index: int, own_times: np.ndarray | None, src: np.ndarray) -> np.ndarray:
    """Returns the time from which each edge, with any ordered time of its own, and its source exist. Collective."""
    relation = graph.manifest.relations[index]
    times = np.full(len(src), _ALWAYS) if own_times is None else own_times
    if "time" in graph.manifest.node_type(relation.src_type).columns:
        src_times = graph.read(graph.node_column(relation.src_type, "time"), src, graph.ranks.main)
        times = np.maximum(times, ordered_times(graph, src_times))
    return times


def _order_by_pair(
    edge_values: dict[str, np.ndarray], labels: np.ndarray | None, order: np.ndarray, dst: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the columns by which a pair's earlier edges are found. Sums of labels start afresh with each pair."""
    src = edge_values["src"][order]
    columns = {"pair_src": src, "pair_time": edge_values["time"][order]}
    if labels is not None:
        starts = np.flatnonzero(np.diff(dst << 32 | src, prepend=-1))
        columns["pair_label_sums"] = segment_cumsum(labels[order], np.diff(starts, append=len(src)))
    return columns
