"""The undirected graph that is partitioned, and its contractions. Edges lie on disk and are read in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import BaseModel

from partition.caching import compiled
from partition.external.csc import EdgeList, sort_edges
from partition.external.sort import Records, as_bytes, from_bytes, sort
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Graph

_BLOCK_EDGES = 1 << 24
_PIECE_EDGES = 1 << 18


class Adjacency(BaseModel):
    """The distinct neighbours of each node, without the node itself, as compressed sparse rows."""

    offsets: Spill
    neighbours: Spill
    weights: Spill
    """Empty where every edge weighs 1."""


class SimpleGraph(Adjacency):
    """The input graph with no directions, loops or parallel edges."""

    in_degrees: Spill
    """How many edges the store will hold for each node."""


@dataclass
class Level:
    """One graph of the multilevel hierarchy: the input, or a contraction of it."""

    work: Workspace
    adjacency: Adjacency
    loads: np.ndarray
    """[nodes, kinds of load], scaled so that a part's even share of each kind is 1."""

    def __len__(self) -> int:
        return len(self.loads)

    @property
    def num_edges(self) -> int:
        return len(self.adjacency.neighbours)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the offsets, the neighbours and the weights, mapped from disk."""
        return self.adjacency.offsets.mapped(), self.adjacency.neighbours.mapped(), self.adjacency.weights.mapped()

    def spans(self, edges: int, first: int = 0, last: int | None = None) -> list[tuple[int, int]]:
        """Cuts a run of nodes into runs of about this many edges."""
        offsets = self.arrays[0]
        last = len(self) if last is None else last
        cuts = np.searchsorted(offsets, np.arange(offsets[first] + edges, offsets[last], edges))
        return list(pairwise(np.unique([first, *cuts, last]).tolist()))

    @property
    def is_large(self) -> bool:
        """Whether a sweep over its edges is worth sharing among threads."""
        return self.num_edges > 4 * _PIECE_EDGES

    def map_spans(
        self,
        kernel: Callable[..., Any],
        *args: Any,
        span: tuple[int, int] | None = None,
        piece_edges: int = _PIECE_EDGES,
    ) -> list[Any]:
        """Calls `kernel(first, last, offsets, neighbours, weights, *args)` on runs of nodes, on several threads."""
        spans = self.spans(piece_edges, *(span or ()))
        run = self.work.map if len(spans) > 1 else map
        return list(run(lambda piece: kernel(*piece, *self.arrays, *args), spans))

    def iterate_blocks(self, description: str) -> Iterator[tuple[int, int]]:
        """Yields runs of nodes whose edges stay in memory while they are read several times, and shows progress."""
        with self.work.watch(description) as report_progress:
            for span in self.spans(_BLOCK_EDGES):
                yield span
                report_progress(span[1] / len(self))

    def contract(self, clusters: np.ndarray) -> "Level":
        """Returns the level that has one node for each cluster. `clusters` numbers them from 0."""
        num_clusters = int(clusters.max()) + 1
        is_weighted = len(self.adjacency.weights) > 0

        def make_records(span: tuple[int, int]) -> Records:
            keys, weights = _find_edges_between_clusters(*span, *self.arrays, clusters)
            return keys, as_bytes(weights) if is_weighted else np.empty((len(keys), 0), np.uint8)

        def merge_edges(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
            weights = from_bytes(rows, "f4") if rows.size else np.empty(0, np.float32)
            return _merge_parallel_edges(keys, weights)

        spans = self.spans(self.work.budget.chunk_bytes // 12)
        chunks = sort(self.work, "contracting", spans, make_records, merge_edges)
        adjacency = write_adjacency(self.work, num_clusters, chunks)
        loads = sum_loads(self.loads, clusters, num_clusters).astype("f4")
        return Level(self.work, adjacency, loads)

    def remove(self) -> None:
        for spill in (self.adjacency.offsets, self.adjacency.neighbours, self.adjacency.weights):
            spill.remove()


def write_adjacency(work: Workspace, num_nodes: int, chunks: Iterable[tuple[np.ndarray, ...]]) -> Adjacency:
    """Writes chunks of (nodes, neighbours, weights), which are sorted by node, to scratch files."""
    offsets = np.zeros(num_nodes + 1, np.int64)
    neighbours = work.spill("i4")
    weights = work.spill("f4")
    for nodes, chunk_neighbours, chunk_weights in chunks:
        _count_occurrences(nodes, offsets[1:])
        neighbours.append(chunk_neighbours)
        weights.append(chunk_weights)
    return Adjacency(offsets=work.spill().append(np.cumsum(offsets)), neighbours=neighbours, weights=weights)


def build_simple_graph(work: Workspace, graph: Graph) -> SimpleGraph:
    """Joins all relations into one undirected graph, whose nodes are numbered type after type.

    The order and the direction of the rows do not matter.
    """
    sizes = [nodes.count for nodes in graph.nodes.values()]
    add_offset = {ntype: partial(np.add, sum(sizes[:index])) for index, ntype in enumerate(graph.nodes)}
    in_degrees = np.zeros(sum(sizes), np.int64)
    is_mirrored = any(edges.mirrored for edges in graph.edges)
    if not is_mirrored:
        for edges in graph.edges:
            for span in work.spans(len(edges.dst), 4):
                _count_occurrences(edges.dst.read(*span), graph.split_by_type(in_degrees)[edges.dst_type])
    edge_lists = [
        EdgeList(edges.src, edges.dst, add_offset[edges.src_type], add_offset[edges.dst_type])
        for edges in graph.edges
        if not edges.is_reverse
    ]
    # The edges' data decides which rows pair off, and so the degrees.
    data = graph.edges[0].columns if is_mirrored else {}

    def simplify_chunks() -> Iterator[tuple[np.ndarray, ...]]:
        for chunk in sort_edges(work, "sorting edges", edge_lists, data, mirror=True):
            if is_mirrored:
                _count_occurrences(chunk.dst, in_degrees)
            num_kept = _drop_loops_and_repeats(chunk.dst, chunk.src)
            yield chunk.dst[:num_kept], chunk.src[:num_kept], np.empty(0, np.float32)

    adjacency = write_adjacency(work, len(in_degrees), simplify_chunks())
    return SimpleGraph(**dict(adjacency), in_degrees=work.spill().append(in_degrees))


@compiled
def sum_loads(loads: np.ndarray, groups: np.ndarray, num_groups: int) -> np.ndarray:
    """Adds up `loads`, [nodes, kinds of load], by each node's group. Returns [num_groups, kinds of load]."""
    sums = np.zeros((num_groups, loads.shape[1]))
    for node in range(len(loads)):
        for load in range(loads.shape[1]):
            sums[groups[node], load] += loads[node, load]
    return sums


@compiled
def _count_occurrences(nodes: np.ndarray, counts: np.ndarray) -> None:
    for node in nodes:
        counts[node] += 1


@compiled
def _drop_loops_and_repeats(nodes: np.ndarray, neighbours: np.ndarray) -> int:
    """Moves to the front the edges that are neither loops nor repeats, and returns their number."""
    num_kept = 0
    for edge in range(len(nodes)):
        node = nodes[edge]
        neighbour = neighbours[edge]
        if node != neighbour and not (
            num_kept and nodes[num_kept - 1] == node and neighbours[num_kept - 1] == neighbour
        ):
            nodes[num_kept] = node
            neighbours[num_kept] = neighbour
            num_kept += 1
    return num_kept


@compiled
def _find_edges_between_clusters(
    first: int, last: int, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges that join two clusters: both clusters packed into a key, and any weights."""
    num_edges = offsets[last] - offsets[first]
    num_kept = 0
    keys = np.empty(num_edges, np.int64)
    kept_weights = np.empty(num_edges if len(weights) else 0, np.float32)
    for node in range(first, last):
        cluster = np.int64(clusters[node])
        for edge in range(offsets[node], offsets[node + 1]):
            neighbour_cluster = clusters[neighbours[edge]]
            keys[num_kept] = cluster << 32 | neighbour_cluster
            if len(weights):
                kept_weights[num_kept] = weights[edge]
            num_kept += neighbour_cluster != cluster  # The next edge overwrites one that is not kept.
    return keys[:num_kept], kept_weights[:num_kept]


@compiled
def _merge_parallel_edges(keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Turns each run of equal keys into one edge. Returns the nodes, the neighbours and the summed weights."""
    nodes = np.empty(len(keys), np.int32)
    neighbours = np.empty(len(keys), np.int32)
    sums = np.empty(len(keys), np.float32)
    num_merged = 0
    total = 0.0
    for edge in range(len(keys)):
        total += weights[edge] if len(weights) else 1.0
        if edge + 1 == len(keys) or keys[edge + 1] != keys[edge]:
            nodes[num_merged] = keys[edge] >> 32
            neighbours[num_merged] = keys[edge] & 0xFFFFFFFF
            sums[num_merged] = total
            num_merged = num_merged + 1
            total = 0.0
    return nodes[:num_merged], neighbours[:num_merged], sums[:num_merged]
