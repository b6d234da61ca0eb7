"""Chooses in-edges, on the host that owns them.

A node's draw depends only on the key, the node and its tag, so it is the same on whichever rank or thread it is made.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from partition.store.manifest import relation_column
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.channel import Channel
from sampling.distributed.route import ask_for_lists
from sampling.kernels import count_up_to, draw_by_chance, draw_edges
from sampling.neighbors.filters import EdgeFilter, Subgraph
from sampling.neighbors.lookup import _from_sources, _joined, find_induced_edges
from sampling.spans import expand_spans, isin_sorted, offsets_of, segment_sums, span_lengths
from unified.ops.compiled import in_parallel

ALL = -1
_ODD = 0x2545F4914F6CDD1D  # spreads a tag over all 64 bits


class EdgeRequest(NamedTuple):
    relation: int
    nodes: np.ndarray
    fanout: int = ALL
    key: int = 0
    tags: np.ndarray | None = None


class SampledEdges(NamedTuple):
    offsets: np.ndarray
    edges: dict[str, np.ndarray]
    """`src`, the edges' data and, if they had unequal chances, their `inverse_probability`."""
    nodes: dict[str, np.ndarray]
    """The `count` of visible in-edges and `inverse_probability`; and `degree` and `looped`, if some are hidden."""


@dataclass(frozen=True)
class EdgeSampler:
    graph: ShardedGraph
    channel: Channel
    edge_filter: EdgeFilter = field(default_factory=EdgeFilter)
    data: tuple[str, ...] = ()
    """The edge columns to carry, of those that a relation has."""
    weighted: bool = False
    by_source: bool = False
    """LABOR: nodes that share a neighbour share its random number."""

    def draw(self, asks: Sequence[EdgeRequest]) -> list[SampledEdges]:
        """For any nodes. All ranks ask about the same relations, with the same fanouts and keys. Collective."""
        graph = self.graph
        if not (graph.is_multi_host and asks):
            return [self._here(*ask) for ask in asks]

        def answer(place: int, rows: np.ndarray) -> SampledEdges:
            nodes, *tags = np.ascontiguousarray(rows.T)
            return self._here(*asks[place]._replace(nodes=nodes, tags=tags[0] if tags else None))

        rows = [ask.nodes[:, None] if ask.tags is None else np.stack([ask.nodes, ask.tags], 1) for ask in asks]
        peers = [graph.peers(graph.spans[ask.relation].bounds, ask.nodes) for ask in asks]
        return [
            SampledEdges(*found) for found in ask_for_lists(list(zip(rows, peers, strict=True)), answer, self.channel)
        ]

    def _here(self, relation: int, nodes: np.ndarray, fanout: int, key: int, tags: np.ndarray | None) -> SampledEdges:
        graph, edge_filter, columns = self.graph, self.edge_filter, self.graph.manifest.relations[relation].columns
        spans, removed = graph.spans[relation].take(nodes), edge_filter.removed.get(relation, EMPTY)
        if edge_filter.timed:
            times = graph.edge_column(relation, "time")
            spans[:, 1] = spans[:, 0] + count_up_to(times.starts(spans), spans, tags, EMPTY)
        gone = np.searchsorted(removed, spans) if len(removed) else None
        counts = span_lengths(spans) if gone is None else span_lengths(spans - gone)
        about = {"count": counts.astype(np.float32)}
        if edge_filter.alter_degrees or "weight" in columns or graph.manifest.relations[relation].self_loops:
            about |= self._degrees(relation, nodes, spans, gone, counts)
        streams, weighted = nodes if tags is None else nodes ^ (tags * _ODD), self.weighted and "weight" in columns
        if edge_filter.subgraph is not None:
            taken, edges, found = self._within(relation, nodes, spans, tags, edge_filter.subgraph, about)
            taken, edges, found = (taken, edges, found) if fanout else (0 * taken, EMPTY, {})
        elif edge_filter.window is not None and fanout:
            spans = _from_sources(graph, relation, spans, *(np.full(len(spans), end) for end in edge_filter.window))
            taken, edges, found, about["inverse_probability"] = (
                span_lengths(spans),
                expand_spans(spans),
                {},
                np.ones(len(nodes), "f4"),
            )
        elif fanout > 0 and (weighted or self.by_source):
            lists = graph.edge_column(relation, "src").starts(spans)
            weights = graph.edge_column(relation, "weight").starts(spans) if weighted else EMPTY
            given = (streams, spans, lists, weights, removed, fanout, key, self.by_source)
            taken, edges, inverse_probabilities = _joined(
                in_parallel(draw_by_chance, offsets_of(span_lengths(spans)), *given)
            )
            found, about["inverse_probability"] = (
                {"inverse_probability": inverse_probabilities},
                np.ones(len(nodes), np.float32),
            )
        else:
            taken = counts if fanout == ALL else np.minimum(counts, fanout)
            edges, found = self._uniform(relation, streams, spans, gone, taken, key)
        about.setdefault("inverse_probability", about["count"] / np.maximum(taken, 1).astype(np.float32))
        names = [name for name in ("src", *self.data) if name in ("src", *columns) and name not in found]
        return SampledEdges(
            offsets_of(taken), found | {n: graph.edge_column(relation, n).take(edges) for n in names}, about
        )

    def _uniform(
        self,
        relation: int,
        streams: np.ndarray,
        spans: np.ndarray,
        gone: np.ndarray | None,
        taken: np.ndarray,
        key: int,
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        stored, offsets = self.graph.edge_column(relation, "src"), offsets_of(taken)
        edges, sources = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], stored.element)
        if len(edges):
            closed = spans if gone is None else spans - gone
            in_parallel(draw_edges, offsets, streams, closed, stored.starts(spans), offsets, key, edges, sources)
        if gone is None:
            return edges, {"src": sources}
        removed = self.edge_filter.removed[
            relation
        ]  # The draw was among numbers that close the gaps which these leave.
        return edges + np.searchsorted(removed - np.arange(len(removed)), edges, "right"), {}

    def _within(
        self,
        relation: int,
        nodes: np.ndarray,
        spans: np.ndarray,
        tags: np.ndarray | None,
        subgraph: Subgraph,
        about: dict[str, np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        graph, found = self.graph, {}
        taken, edges = find_induced_edges(graph, relation, spans, subgraph, tags)
        if len(removed := self.edge_filter.removed.get(relation, EMPTY)):
            kept = ~isin_sorted(edges, removed)
            taken, edges = segment_sums(kept, taken).astype(np.int64), edges[kept]
        if subgraph.norm == "own":
            about["count"] = taken.astype(np.float32)
            about["degree"] = segment_sums(self._weights(relation, edges), taken).astype(np.float32)
        elif not isinstance(subgraph.norm, str):
            factors, counts = subgraph.norm[relation]
            about["inverse_probability"], found["inverse_probability"] = (
                factors.take(nodes),
                1 / counts.take(edges).astype(np.float32),
            )
        return taken, edges, found

    def _weights(self, relation: int, edges: np.ndarray) -> np.ndarray:
        if "weight" not in self.graph.manifest.relations[relation].columns:
            return np.ones(len(edges), np.float32)
        return self.graph.edge_column(relation, "weight").take(edges)

    def _degrees(
        self, relation: int, nodes: np.ndarray, spans: np.ndarray, gone: np.ndarray | None, counts: np.ndarray
    ) -> dict[str, np.ndarray]:
        graph, about, heard = self.graph, self.graph.manifest.relations[relation], counts > 0
        degree, looped = np.zeros(len(nodes), np.float32), np.zeros(len(nodes), np.uint8)
        if self.edge_filter.timed:
            for values, name in ((degree, "degree"), (looped, "looped")):
                values[heard] = graph.edge_column(relation, name).take(spans[heard, 1] - 1)
            return {"degree": degree, "looped": looped}
        degree = graph.node_column(about.dst_type, relation_column("in_degree", relation)).take(nodes)
        looped = graph.node_column(about.dst_type, relation_column("looped", relation)).take(nodes)
        if gone is not None:
            edges, lengths = self.edge_filter.removed[relation][expand_spans(gone)], span_lengths(gone)
            degree -= segment_sums(self._weights(relation, edges), lengths)
            looped *= (
                segment_sums(graph.edge_column(relation, "src").take(edges) == nodes.repeat(lengths), lengths) == 0
            )
        return {"degree": degree.clip(min=0) * heard, "looped": looped}
