"""Chooses in-edges, on the host that owns them.

A node's draw depends only on the key, the node and its tag, so it is the same on whichever rank or thread it is made.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from partition.store.manifest import relation_column
from sampling.data.column import Column
from sampling.data.shards import NONE, ShardedGraph
from sampling.distributed.ranks import Channel
from sampling.distributed.route import Route, ask_for_lists
from sampling.kernels import count_up_to, draw_by_chance, draw_edges, edges_within, sieve_of
from sampling.runs import among, lengths_of, members_of, offsets_of, sums_of
from unified.ops.compiled import in_parallel

ALL = -1
_ODD = 0x2545F4914F6CDD1D  # spreads a tag over all 64 bits


@dataclass(eq=False)
class Scope:
    """The nodes of some subgraphs."""

    members: Mapping[str, np.ndarray]
    """By type, `tag << 32 | node` in rising order. A tag says which subgraph; a lone one has 0."""
    norm: Literal["own", "ratio"] | Mapping[int, tuple[Column, Column]] = "ratio"
    """Whether degrees are the subgraph's `own`. If not, edges are scaled by the `ratio` of the degrees or, for each
    relation, by a node's factor over an edge's count."""

    @cached_property
    def sieves(self) -> dict[str, np.ndarray]:
        return {kind: sieve_of(members) for kind, members in self.members.items()}


@dataclass(frozen=True)
class Limits:
    """What of the graph a step may see."""

    removed: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By relation, rising edges of this host. They leave the degrees too."""
    scope: Scope | None = None
    timed: bool = False
    """A node's tag is the latest time that it may see, in a view that is ordered by time."""
    window: tuple[int, int] | None = None
    """Only the edges from this range of sources are listed, as one piece of all of them."""

    @property
    def alter_degrees(self) -> bool:
        return self.timed or bool(self.removed) or (self.scope is not None and self.scope.norm == "own")


class Ask(NamedTuple):
    relation: int
    nodes: np.ndarray
    fanout: int = ALL
    key: int = 0
    tags: np.ndarray | None = None


class Draw(NamedTuple):
    offsets: np.ndarray
    edges: dict[str, np.ndarray]
    """`src`, the edges' data and, if they had unequal chances, their `inverse_probability`."""
    nodes: dict[str, np.ndarray]
    """The `count` of visible in-edges and `inverse_probability`; and `degree` and `looped`, if some are hidden."""


@dataclass(frozen=True)
class Drawer:
    graph: ShardedGraph
    channel: Channel
    limits: Limits = Limits()
    data: tuple[str, ...] = ()
    """The edge columns to carry, of those that a relation has."""
    weighted: bool = False
    by_source: bool = False
    """LABOR: nodes that share a neighbour share its random number."""

    def draw(self, asks: Sequence[Ask]) -> list[Draw]:
        """For any nodes. All ranks ask about the same relations, with the same fanouts and keys. Collective."""
        graph = self.graph
        if not (graph.spans_hosts and asks):
            return [self._here(*ask) for ask in asks]

        def answer(place: int, rows: np.ndarray) -> Draw:
            nodes, *tags = np.ascontiguousarray(rows.T)
            return self._here(*asks[place]._replace(nodes=nodes, tags=tags[0] if tags else None))

        rows = [ask.nodes[:, None] if ask.tags is None else np.stack([ask.nodes, ask.tags], 1) for ask in asks]
        peers = [graph.peers(graph.spans[ask.relation].bounds, ask.nodes) for ask in asks]
        return [Draw(*found) for found in ask_for_lists(list(zip(rows, peers, strict=True)), answer, self.channel)]

    def _here(self, relation: int, nodes: np.ndarray, fanout: int, key: int, tags: np.ndarray | None) -> Draw:
        graph, limits, columns = self.graph, self.limits, self.graph.manifest.relations[relation].columns
        spans, removed = graph.spans[relation].take(nodes), limits.removed.get(relation, NONE)
        if limits.timed:
            times = graph.edge_column(relation, "time")
            spans[:, 1] = spans[:, 0] + count_up_to(times.starts(spans), spans, tags, NONE)
        gone = np.searchsorted(removed, spans) if len(removed) else None
        counts = lengths_of(spans) if gone is None else lengths_of(spans - gone)
        about = {"count": counts.astype(np.float32)}
        if limits.alter_degrees or "weight" in columns or graph.manifest.relations[relation].self_loops:
            about |= self._degrees(relation, nodes, spans, gone, counts)
        streams, weighted = nodes if tags is None else nodes ^ (tags * _ODD), self.weighted and "weight" in columns
        if limits.scope is not None:
            taken, edges, found = self._within(relation, nodes, spans, tags, limits.scope, about)
            taken, edges, found = (taken, edges, found) if fanout else (0 * taken, NONE, {})
        elif limits.window is not None and fanout:
            spans = _from_sources(graph, relation, spans, *(np.full(len(spans), end) for end in limits.window))
            taken, edges, found, about["inverse_probability"] = (
                lengths_of(spans),
                members_of(spans),
                {},
                np.ones(len(nodes), "f4"),
            )
        elif fanout > 0 and (weighted or self.by_source):
            lists = graph.edge_column(relation, "src").starts(spans)
            weights = graph.edge_column(relation, "weight").starts(spans) if weighted else NONE
            given = (streams, spans, lists, weights, removed, fanout, key, self.by_source)
            taken, edges, inverse_probabilities = _joined(
                in_parallel(draw_by_chance, offsets_of(lengths_of(spans)), *given)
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
        return Draw(offsets_of(taken), found | {n: graph.edge_column(relation, n).take(edges) for n in names}, about)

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
        removed = self.limits.removed[relation]  # The draw was among numbers that close the gaps which these leave.
        return edges + np.searchsorted(removed - np.arange(len(removed)), edges, "right"), {}

    def _within(
        self,
        relation: int,
        nodes: np.ndarray,
        spans: np.ndarray,
        tags: np.ndarray | None,
        scope: Scope,
        about: dict[str, np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        graph, found = self.graph, {}
        taken, edges = induced(graph, relation, spans, scope, tags)
        if len(removed := self.limits.removed.get(relation, NONE)):
            kept = ~among(edges, removed)
            taken, edges = sums_of(kept, taken).astype(np.int64), edges[kept]
        if scope.norm == "own":
            about["count"] = taken.astype(np.float32)
            about["degree"] = sums_of(self._weights(relation, edges), taken).astype(np.float32)
        elif not isinstance(scope.norm, str):
            factors, counts = scope.norm[relation]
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
        if self.limits.timed:
            for values, name in ((degree, "degree"), (looped, "looped")):
                values[heard] = graph.edge_column(relation, name).take(spans[heard, 1] - 1)
            return {"degree": degree, "looped": looped}
        degree = graph.node_column(about.dst_type, relation_column("in_degree", relation)).take(nodes)
        looped = graph.node_column(about.dst_type, relation_column("looped", relation)).take(nodes)
        if gone is not None:
            edges, lengths = self.limits.removed[relation][members_of(gone)], lengths_of(gone)
            degree -= sums_of(self._weights(relation, edges), lengths)
            looped *= sums_of(graph.edge_column(relation, "src").take(edges) == nodes.repeat(lengths), lengths) == 0
        return {"degree": degree.clip(min=0) * heard, "looped": looped}


def induced(
    graph: ShardedGraph, relation: int, spans: np.ndarray, scope: Scope, tags: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """How many edges of each span come from inside the scope, and which."""
    kind, lists = graph.manifest.relations[relation].src_type, graph.edge_column(relation, "src").starts(spans)
    given = (np.zeros(len(spans), np.int64) if tags is None else tags, spans, lists, scope.members[kind])
    return _joined(in_parallel(edges_within, offsets_of(lengths_of(spans)), *given, scope.sieves[kind]))


def edges_between(graph: ShardedGraph, relation: int, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """All this host's edges from `src[i]` to `dst[i]`, in rising order."""
    nodes = graph.nodes(graph.manifest.relations[relation].dst_type)
    here = graph.host_of(nodes, dst) == graph.ranks.host
    spans = _from_sources(graph, relation, graph.spans[relation].take(dst[here]), src[here], src[here] + 1)
    return np.unique(members_of(spans))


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
    counts = lengths_of(spans)
    if only is not None:
        counts = sums_of(only(members_of(spans)), counts).astype(np.int64)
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
