"""Look-ups and passes over the edges of any mix of relations, with no turn and no collective for each relation.

Edges have their stacked numbers here, as `RelationStack` describes. A *homogeneous* number tells a node's type too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from sampling.data.column import Column, concatenate_columns
from sampling.data.scratch import HostFile
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.route import Route
from sampling.kernels import build_sieve, select_edges_from
from sampling.neighbors.lookup import concatenate_results, narrow_spans
from sampling.spans import expand_ranges, expand_spans, find_segment, offsets_of, segment_sums, span_lengths
from unified.ops.compiled import in_parallel

_MOST_EDGES_AT_ONCE = 1 << 19  # Larger chunks are no faster.
_BYTES_PER_EDGE = 256


class Companions:
    """For each of some relations, others in which the same two nodes may be joined, in either direction."""

    def __init__(self, graph: ShardedGraph, companions: Mapping[int, Sequence[int]]) -> None:
        relations = graph.manifest.relations
        ways = []
        for origin in sorted(companions):
            ntypes = relations[origin].key[::2]
            for other in companions[origin]:
                orientations = enumerate((ntypes, ntypes[::-1]))
                ways += [
                    (origin, other, is_turned) for is_turned, ends in orientations if ends == relations[other].key[::2]
                ]
        origins, self._relations, self._is_turned = np.array(ways, np.int64).reshape(-1, 3).T
        self._counts = np.bincount(origins, minlength=len(relations))
        self._offsets = offsets_of(self._counts)
        self.most_ways = int(self._counts.max(initial=1))
        """The most rows that `expand` gives for one edge."""

    def expand(self, relations: np.ndarray, src: np.ndarray, dst: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns every edge that could join the ends of these: the index of its origin, its relation and its ends."""
        counts = self._counts[relations]
        origins = np.arange(len(relations)).repeat(counts)
        ways = expand_ranges(self._offsets[relations], counts)
        ends = np.stack([src, dst])
        is_turned = self._is_turned[ways]
        return origins, self._relations[ways], ends[is_turned, origins], ends[1 - is_turned, origins]


def find_edges_between(graph: ShardedGraph, relations: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """Returns, sorted, all the local edges from `src[i]` to `dst[i]` in `relations[i]`."""
    stack = graph.stack
    is_local = graph.owners[stack.find_parts(stack.first_nodes[stack.dst_types[relations]] + dst)] == graph.ranks.host
    return np.unique(expand_spans(_find_spans_between(graph, relations[is_local], src[is_local], dst[is_local])))


def count_edges_between(
    graph: ShardedGraph,
    relations: np.ndarray,
    src: np.ndarray,
    dst: np.ndarray,
    only: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """Counts the edges from `src[i]` to `dst[i]` in `relations[i]`, on any host. Collective.

    `only` takes some local edges, and returns a mask of those that count.
    """
    stack = graph.stack
    route = _route(graph, np.stack([relations, src, dst], 1), stack.first_nodes[stack.dst_types[relations]] + dst)
    spans = _find_spans_between(graph, *np.ascontiguousarray(route.asked.T))
    counts = span_lengths(spans)
    if only is not None:
        counts = segment_sums(only(expand_spans(spans)), counts).astype(np.int64)
    return route.reply(counts)[route.places]


def _find_spans_between(graph: ShardedGraph, relations: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    return narrow_spans(graph.stack.edge_column("src"), graph.stack.find_spans(relations, dst), src, src + 1)


def _route(graph: ShardedGraph, requests: np.ndarray, nodes: np.ndarray) -> Route:
    """Sends each request to the host of its homogeneous node."""
    return Route(requests, graph.peers_of_homogeneous(nodes), graph.ranks.main)


class NodeSet:
    """Some sorted nodes of each type."""

    def __init__(self, graph: ShardedGraph, nodes: Mapping[str, np.ndarray]) -> None:
        self._graph = graph
        self._by_type = [nodes.get(ntype, EMPTY).astype(np.int64) for ntype in graph.ntypes]
        self._tagged = np.concatenate([type_id << 32 | of_type for type_id, of_type in enumerate(self._by_type)])
        self._offsets = offsets_of(np.array([len(of_type) for of_type in self._by_type]))
        self._sieve = build_sieve(self._tagged)

    def find_positions(self, type_ids: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Returns the position of each of some members among those of its type."""
        return np.searchsorted(self._tagged, type_ids << 32 | nodes) - self._offsets[type_ids]

    def find_in_edges(self, relations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the relations and the spans of the local members' neighbour lists in some relations."""
        graph = self._graph
        stack = graph.stack
        type_ids, nodes = np.divmod(self._tagged, 1 << 32)
        homogeneous = stack.first_nodes[type_ids] + nodes
        is_local = graph.owners[stack.find_parts(homogeneous)] == graph.ranks.host
        if graph.lists_by_node is None:  # There are few relations.
            positions, rows = np.nonzero((stack.dst_types[relations, None] == type_ids) & is_local)
            return relations[positions], stack.find_spans(relations[positions], nodes[rows])
        _, listed, lists = graph.lists_by_node.find(homogeneous[is_local])
        is_wanted = np.isin(listed, relations)
        return listed[is_wanted], stack.read_spans(listed[is_wanted], lists[is_wanted])

    def select_edges(self, relations: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns how many edges of each local span come from a member, and those edges."""
        stack = self._graph.stack
        sources = stack.edge_column("src").starts(spans)
        arguments = (stack.src_types[relations], spans, sources, self._tagged, self._sieve)
        return concatenate_results(in_parallel(select_edges_from, offsets_of(span_lengths(spans)), *arguments))


class NodeRows:
    """Plain columns of one shape for one or more node types, read by homogeneous numbers."""

    def __init__(self, graph: ShardedGraph, columns: Mapping[str, Column]) -> None:
        self._graph = graph
        like = next(iter(columns.values()))
        self.column = concatenate_columns(
            [
                columns.get(nodes.name) or Column(nodes.bounds, {}, like.shape, like.element)
                for nodes in graph.manifest.node_types
            ]
        )
        """It reads the rows of this host."""

    def read(self, nodes: np.ndarray) -> np.ndarray:
        """Returns the rows of any host's nodes. Collective."""
        if not self._graph.is_multi_host:
            return self.column.take(nodes)
        distinct, places = np.unique(nodes, return_inverse=True)
        route = _route(self._graph, distinct, distinct)
        return route.reply(self.column.take(route.asked))[route.places[places]]


def fetch_ids(graph: ShardedGraph, nodes: np.ndarray, id_type: pa.DataType) -> pa.Array:
    """Returns the user's ids of any host's homogeneous nodes, all cast to one type. Collective."""
    channel = graph.ranks.main
    wanted = channel.union(nodes)
    rank_nodes = graph.ranks.local_slice(wanted[graph.owners[graph.stack.find_parts(wanted)] == graph.ranks.host])
    ids = [
        graph.user_ids(graph.nodes(ntype), rows).cast(id_type)
        for ntype, rows in graph.split_by_type(rank_nodes).items()
        if len(rows)
    ]
    answer = pa.record_batch({"node": rank_nodes, "id": pa.concat_arrays([pa.array([], id_type), *ids])})
    messages = channel.gather(np.frombuffer(answer.serialize(), np.uint8))
    answers = pa.Table.from_batches([pa.ipc.read_record_batch(each.tobytes(), answer.schema) for each in messages])
    return answers.sort_by("node")["id"].take(np.searchsorted(wanted, nodes)).combine_chunks()


def count_edges_at_once(graph: ShardedGraph, memory: int) -> int:
    """Returns how many edges a rank takes at a time in a pass, given the budget of its host."""
    return max(1, min(_MOST_EDGES_AT_ONCE, memory // (4 * graph.ranks.local_size * _BYTES_PER_EDGE)))


class LocalEdges:
    """This host's edges of some relations. An edge's *place* counts them, relation after relation."""

    def __init__(self, graph: ShardedGraph, relations: Sequence[int]) -> None:
        self._graph = graph
        self._relations = relations
        bounds = np.array([graph.manifest.relations[index].bounds for index in relations], np.int64)
        bounds = bounds.reshape(len(relations), graph.manifest.parts + 1)
        # A shard is one part of one relation.
        self._shard_edges = (graph.stack.first_edges[list(relations), None] + bounds[:, graph.parts]).ravel()
        self._shard_places = offsets_of(np.diff(bounds)[:, graph.parts].ravel())
        self.count = int(self._shard_places[-1])

    def iterate_chunks(self, size: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields this rank's share, as the first place and the edges of each chunk. Collective.

        Every rank gets as many chunks, of which the last may be empty.
        """
        ranks = self._graph.ranks
        firsts = list(range(0, self.count, size)[ranks.local_rank :: ranks.local_size])
        for first in ranks.main.pad_to_longest(firsts, self.count):
            places = np.arange(first, min(first + size, self.count))
            shards = find_segment(self._shard_places, places)
            yield first, (places + self._shard_edges[shards] - self._shard_places[shards]) if len(places) else EMPTY

    def derive_codes(self, compute: Callable[..., np.ndarray], size: int) -> dict[int, Column]:
        """Returns, for each relation, a column with an int8 for each edge. Collective.

        `compute` takes the relations, the sources and the destinations of up to `size` edges. It may be collective.
        """
        graph = self._graph
        if not self._relations:
            return {}
        file = HostFile(graph.ranks, self.count)
        for first, edges in self.iterate_chunks(size):
            file.write(first, compute(*graph.stack.find_endpoints(edges)).astype(np.int8))
        shards = iter(np.split(file.finish(np.int8), self._shard_places[1:-1]))
        columns = {}
        for index in self._relations:
            pieces = {part: next(shards) for part in graph.parts}
            columns[index] = Column(graph.manifest.relations[index].bounds, pieces, (), np.dtype(np.int8))
        return columns
