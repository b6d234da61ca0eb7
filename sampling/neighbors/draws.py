"""Draws nodes' in-edges, on the host that owns them.

A node's draw depends only on the key, the node and its tag, so it is the same on whichever rank or thread it is made.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from partition.store.manifest import relation_column
from sampling.data.column import Column
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.channel import Channel
from sampling.distributed.route import request_neighbor_lists
from sampling.kernels import count_up_to, draw_edges, draw_edges_by_probability, find_spans_in
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.neighbors.lookup import concatenate_results, find_induced_edges, narrow_to_sources
from sampling.spans import expand_ranges, expand_spans, isin_sorted, offsets_of, segment_sums, span_lengths
from unified.ops.compiled import in_parallel

ALL = -1
"""The fanout that takes every neighbour."""
_TAG_MULTIPLIER = 0x2545F4914F6CDD1D  # spreads a tag over all 64 bits


class EdgeRequest(NamedTuple):
    """Asks for up to `fanout` in-edges of one relation for each of some nodes."""

    relation: int
    nodes: np.ndarray
    fanout: int = ALL
    key: int = 0
    tags: np.ndarray | None = None
    """A number for each node, which gives its copies different draws: a time, a subgraph or a random walker."""


class SampledEdges(NamedTuple):
    """The answer to a request, in CSR form."""

    offsets: np.ndarray
    """[nodes + 1]: where each node's edges start."""
    edges: dict[str, np.ndarray]
    """A row for each edge: `src`, the edge data and, if their probabilities differ, `inverse_probability`."""
    nodes: dict[str, np.ndarray]
    """A row for each node: the `count` of its visible in-edges, and the `inverse_probability` that they share.
    Where weights, self-loops or a filter make them matter, also its weighted `degree`, and whether it is `looped`."""


class _Choice(NamedTuple):
    """The edges that one way of drawing took, with whichever columns of `SampledEdges` it settled on the way."""

    num_taken: np.ndarray
    edges: np.ndarray
    """Their numbers, which may be left out if no further column is to be read."""
    edge_columns: dict[str, np.ndarray]
    node_columns: dict[str, np.ndarray]
    offsets: np.ndarray | None = None
    """Those of `num_taken`, if they have been computed."""


@dataclass(frozen=True)
class EdgeSampler:
    """Draws the in-edges of any nodes, by sending each request to the host that owns the node."""

    graph: ShardedGraph
    channel: Channel
    edge_filter: EdgeFilter = field(default_factory=EdgeFilter)
    data: tuple[str, ...] = ()
    """The edge columns to carry, of those that a relation has."""
    weighted: bool = False
    """Edges are drawn in proportion to their weights."""
    by_source: bool = False
    """LABOR: nodes that share a neighbour share its random number."""
    most_recent: Collection[int] = ()
    """Of these relations, a timed filter takes the latest edges that it lets through, and draws nothing."""

    def draw(self, requests: Sequence[EdgeRequest], are_local: bool = False) -> list[SampledEdges]:
        """Answers each request. Collective: all ranks ask about the same relations, with the same fanouts and keys.

        `are_local` says that every rank asks only about nodes of its own host.
        """
        graph = self.graph
        subgraph = self.edge_filter.subgraph
        needs_owners_counts = subgraph is not None and not isinstance(subgraph.norm, str)  # as in GraphSAINT
        has_edges = are_local or (graph.has_all_edges and not needs_owners_counts)
        if has_edges or not (graph.is_multi_host and requests):
            return [self._draw_local(request) for request in requests]

        def answer(index: int, rows: np.ndarray) -> SampledEdges:
            nodes, *tags = np.ascontiguousarray(rows.T)
            return self._draw_local(requests[index]._replace(nodes=nodes, tags=tags[0] if tags else None))

        messages = []
        for request in requests:
            rows = request.nodes[:, None] if request.tags is None else np.stack([request.nodes, request.tags], 1)
            messages.append((rows, graph.peers(graph.spans[request.relation].bounds, request.nodes)))
        return [SampledEdges(*lists) for lists in request_neighbor_lists(messages, answer, self.channel)]

    def _draw_local(self, request: EdgeRequest) -> SampledEdges:
        """Answers a request whose nodes are all on this host."""
        graph = self.graph
        edge_filter = self.edge_filter
        relation = request.relation
        schema = graph.manifest.relations[relation]

        # Find each node's visible in-edges.
        spans = graph.spans[relation].take(request.nodes)
        if edge_filter.timed:
            times = graph.edge_column(relation, "time")
            spans[:, 1] = spans[:, 0] + count_up_to(times.starts(spans), spans, request.tags, EMPTY)
        removed = self._removed_edges(relation)
        removed_spans = find_spans_in(removed, spans) if len(removed) else None  # Each node's span of `removed`.
        num_visible = span_lengths(spans if removed_spans is None else spans - removed_spans)
        node_columns: dict[str, np.ndarray] = {"count": num_visible.astype(np.float32)}
        if edge_filter.alters_degrees or "weight" in schema.columns or schema.self_loops:
            node_columns |= self._read_degrees(request, spans, removed_spans, num_visible)

        # Choose among them.
        is_weighted = self.weighted and "weight" in schema.columns
        if edge_filter.subgraph is not None:
            choice = self._take_induced(request, spans, edge_filter.subgraph)
        elif edge_filter.window is not None and request.fanout:
            choice = self._take_window(relation, spans, edge_filter.window)
        elif request.fanout > 0 and edge_filter.timed and relation in self.most_recent:
            num_taken = np.minimum(num_visible, request.fanout)
            choice = _Choice(num_taken, expand_ranges(spans[:, 1] - num_taken, num_taken), {}, {})
        elif request.fanout > 0 and (is_weighted or self.by_source):
            choice = self._draw_by_probability(request, spans, is_weighted)
        else:
            choice = self._draw_uniformly(request, spans, removed_spans, num_visible)

        # Fill in the columns that the choice has left open.
        node_columns |= choice.node_columns
        if "inverse_probability" not in node_columns:
            num_taken = np.maximum(choice.num_taken.astype(np.float32), 1)
            node_columns["inverse_probability"] = node_columns["count"] / num_taken
        edge_columns = choice.edge_columns
        for name in ("src", *self._list_carried_columns(relation)):
            if name not in edge_columns:
                edge_columns[name] = graph.edge_column(relation, name).take(choice.edges)
        offsets = offsets_of(choice.num_taken) if choice.offsets is None else choice.offsets
        return SampledEdges(offsets, edge_columns, node_columns)

    def _list_carried_columns(self, relation: int) -> list[str]:
        stored = self.graph.manifest.relations[relation].columns
        table = self.graph.edges(relation)
        return [name for name in self.data if name in stored or (table, name) in self.graph.derived_columns]

    def _draw_uniformly(
        self, request: EdgeRequest, spans: np.ndarray, removed_spans: np.ndarray | None, num_visible: np.ndarray
    ) -> _Choice:
        """Draws up to the fanout of each node's visible edges, without replacement."""
        stored_sources = self.graph.edge_column(request.relation, "src")
        num_taken = num_visible if request.fanout == ALL else np.minimum(num_visible, request.fanout)
        offsets = offsets_of(num_taken)
        edges, sources = draw_without_replacement(
            stored_sources,
            spans,
            self._removed_edges(request.relation),
            removed_spans,
            offsets,
            tag_streams(request.nodes, request.tags),
            request.key,
            needs_numbers=bool(self._list_carried_columns(request.relation)),
        )
        return _Choice(num_taken, edges, {"src": sources}, {}, offsets)

    def _draw_by_probability(self, request: EdgeRequest, spans: np.ndarray, is_weighted: bool) -> _Choice:
        """Draws edges that each have a probability of their own: by weight, by LABOR, or both."""
        relation = request.relation
        results = in_parallel(
            draw_edges_by_probability,
            offsets_of(span_lengths(spans)),
            tag_streams(request.nodes, request.tags),
            spans,
            self.graph.edge_column(relation, "src").starts(spans),
            self.graph.edge_column(relation, "weight").starts(spans) if is_weighted else EMPTY,
            self._removed_edges(relation),
            request.fanout,
            request.key,
            self.by_source,
        )
        num_taken, edges, inverse_probabilities = concatenate_results(results)
        ones = np.ones(len(spans), np.float32)
        return _Choice(num_taken, edges, {"inverse_probability": inverse_probabilities}, {"inverse_probability": ones})

    def _take_window(self, relation: int, spans: np.ndarray, window: tuple[int, int]) -> _Choice:
        """Takes all the edges from a range of sources, unscaled, so that the sums of the windows add up."""
        first = np.full(len(spans), window[0])
        last = np.full(len(spans), window[1])
        spans = narrow_to_sources(self.graph, relation, spans, first, last)
        ones = np.ones(len(spans), np.float32)
        return _Choice(span_lengths(spans), expand_spans(spans), {}, {"inverse_probability": ones})

    def _take_induced(self, request: EdgeRequest, spans: np.ndarray, subgraph: Subgraph) -> _Choice:
        """Takes all the edges from inside the subgraph. With a fanout of 0 it only finds the degrees."""
        relation = request.relation
        num_taken, edges = find_induced_edges(self.graph, relation, spans, subgraph, request.tags)
        removed = self._removed_edges(relation)
        if len(removed):
            is_kept = ~isin_sorted(edges, removed)
            num_taken = segment_sums(is_kept, num_taken).astype(np.int64)
            edges = edges[is_kept]
        edge_columns = {}
        node_columns = {}
        if subgraph.norm == "subgraph":
            node_columns["count"] = num_taken.astype(np.float32)
            node_columns["degree"] = segment_sums(self._read_weights(relation, edges), num_taken).astype(np.float32)
        elif not isinstance(subgraph.norm, str):
            node_factors, edge_counts = subgraph.norm[relation]
            node_columns["inverse_probability"] = node_factors.take(request.nodes)
            edge_columns["inverse_probability"] = 1 / edge_counts.take(edges).astype(np.float32)
        if request.fanout == 0:
            return _Choice(np.zeros_like(num_taken), EMPTY, {}, node_columns)
        return _Choice(num_taken, edges, edge_columns, node_columns)

    def _removed_edges(self, relation: int) -> np.ndarray:
        return self.edge_filter.removed.get(relation, EMPTY)

    def _read_weights(self, relation: int, edges: np.ndarray) -> np.ndarray:
        if "weight" not in self.graph.manifest.relations[relation].columns:
            return np.ones(len(edges), np.float32)
        return self.graph.edge_column(relation, "weight").take(edges)

    def _read_degrees(
        self, request: EdgeRequest, spans: np.ndarray, removed_spans: np.ndarray | None, num_visible: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns each node's weighted in-`degree` and whether it is `looped`, counting only its visible edges."""
        graph = self.graph
        relation = request.relation
        nodes = request.nodes
        has_edges = num_visible > 0
        if self.edge_filter.timed:  # A view by time keeps running totals, so the last visible edge has the answer.
            last_edges = spans[has_edges, 1] - 1
            degree = np.zeros(len(nodes), np.float32)
            degree[has_edges] = graph.edge_column(relation, "degree").take(last_edges)
            looped = np.zeros(len(nodes), np.uint8)
            looped[has_edges] = graph.edge_column(relation, "looped").take(last_edges)
            return {"degree": degree, "looped": looped}
        dst_type = graph.manifest.relations[relation].dst_type
        degree = graph.node_column(dst_type, relation_column("in_degree", relation)).take(nodes)
        looped = graph.node_column(dst_type, relation_column("looped", relation)).take(nodes)
        if removed_spans is not None:
            affected = np.flatnonzero(span_lengths(removed_spans))
            removed = self._removed_edges(relation)[expand_spans(removed_spans[affected])]
            num_removed = span_lengths(removed_spans[affected])
            degree[affected] -= segment_sums(self._read_weights(relation, removed), num_removed)
            is_loop = graph.edge_column(relation, "src").take(removed) == nodes[affected].repeat(num_removed)
            looped[affected[segment_sums(is_loop, num_removed) > 0]] = 0
        # Rounding in the subtraction must leave no degree below zero, and none at a node without edges.
        return {"degree": np.where(has_edges, degree.clip(min=0), np.float32(0)), "looped": looped}


def draw_without_replacement(
    stored_sources: Column,
    spans: np.ndarray,
    removed: np.ndarray,
    removed_spans: np.ndarray | None,
    offsets: np.ndarray,
    streams: np.ndarray,
    key: int,
    needs_numbers: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Draws edges uniformly from each span. Returns their numbers, if they are needed, and their sources.

    Args:
        removed: The sorted edges that must not be drawn.
        removed_spans: Each span's share of those, or None if there are none.
        offsets: Where each span's draws start in the results, which also says how many there are.
        streams: What each span's draws follow from, together with the key.
    """
    edges = np.empty(offsets[-1] if needs_numbers or removed_spans is not None else 0, np.int64)
    sources = np.empty(offsets[-1], stored_sources.element)
    if len(sources):
        visible_spans = spans
        if removed_spans is not None:
            visible_spans = np.stack([spans[:, 0], spans[:, 1] - span_lengths(removed_spans)], 1)
        lists = stored_sources.starts(spans)
        in_parallel(draw_edges, offsets, streams, visible_spans, lists, offsets, key, edges, sources)
    if removed_spans is not None:
        # The kernel took a node's visible edges to be its first ones, which is wrong where some were removed.
        affected = np.flatnonzero(span_lengths(removed_spans))
        num_taken = offsets[affected + 1] - offsets[affected]
        slots = expand_ranges(offsets[affected], num_taken)
        among_visible = edges[slots] - removed_spans[affected, 0].repeat(num_taken)
        edges[slots] = among_visible + np.searchsorted(removed - np.arange(len(removed)), among_visible, "right")
        sources[slots] = stored_sources.take(edges[slots])
    return edges, sources


def tag_streams(nodes: np.ndarray, tags: np.ndarray | None) -> np.ndarray:
    """Returns, for each node, the number that its random draws follow from, together with the key."""
    return nodes if tags is None else nodes ^ (tags * _TAG_MULTIPLIER)
