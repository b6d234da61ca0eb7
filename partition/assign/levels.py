"""The undirected graph that is partitioned, and its contractions. Edges lie on disk and are read in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import BaseModel

from partition.caching import compiled
from partition.external.csc import EdgeList, sorted_edges
from partition.external.sort import Records, as_bytes, from_bytes, sort
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Graph

_BLOCK_EDGES, _PIECE_EDGES = 1 << 24, 1 << 18


class Adjacency(BaseModel):
    """Each node's distinct neighbours, itself left out."""

    offsets: Spill
    neighbours: Spill
    weights: Spill
    """Empty where every edge weighs 1."""


class SimpleGraph(Adjacency):
    in_degrees: Spill
    """How many edges the store will hold for each node."""


@dataclass
class Level:
    work: Workspace
    adjacency: Adjacency
    loads: np.ndarray
    """[nodes, kinds of load], scaled so that a part's even share of each kind is 1."""

    def __len__(self) -> int:
        return len(self.loads)

    @property
    def edges(self) -> int:
        return len(self.adjacency.neighbours)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.adjacency.offsets.mapped(), self.adjacency.neighbours.mapped(), self.adjacency.weights.mapped()

    def spans(self, edges: int, first: int = 0, last: int | None = None) -> list[tuple[int, int]]:
        """Cuts a run of nodes into runs of about this many edges."""
        offsets, last = self.arrays[0], len(self) if last is None else last
        cuts = np.searchsorted(offsets, np.arange(offsets[first] + edges, offsets[last], edges))
        return list(pairwise(np.unique([first, *cuts, last]).tolist()))

    def each(self, kernel: Callable[..., Any], *args: Any, span: tuple[int, int] | None = None) -> list[Any]:
        """`kernel(first, last, offsets, neighbours, weights, *args)` on runs of nodes, on several threads."""
        spans = self.spans(_PIECE_EDGES, *(span or ()))
        run = self.work.map if len(spans) > 1 else map
        return list(run(lambda piece: kernel(*piece, *self.arrays, *args), spans))

    def sweep(self, description: str, kernel: Callable[..., int], *args: Any, screen: bool) -> int:
        """Offers each node in turn a move, with `kernel(..., wanted, commit)`, and returns how many moved.

        With `screen`, threads first find the nodes of a block that would move, and only those are offered it. The
        moves themselves are made on one thread, so the result does not depend on how many there are.
        """
        wanted, moved = np.ones(len(self), bool), 0
        with self.work.watch(description) as tell:
            for span in self.spans(_BLOCK_EDGES):
                if screen and self.edges > 4 * _PIECE_EDGES:
                    self.each(kernel, *args, wanted, False, span=span)
                moved += kernel(*span, *self.arrays, *args, wanted, True)
                tell(span[1] / len(self))
        return moved

    def contracted(self, clusters: np.ndarray) -> "Level":
        """A node for each cluster, numbered from 0."""
        count = int(clusters.max()) + 1

        def make(span: tuple[int, int]) -> Records:
            keys, weights = _crossing(*span, *self.arrays, clusters)
            return keys, as_bytes(weights) if len(self.arrays[2]) else np.empty((len(keys), 0), np.uint8)

        def finish(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
            return _add_up(keys, from_bytes(rows, "f4") if rows.size else np.empty(0, np.float32))

        chunks = sort(self.work, "contracting", self.spans(self.work.budget.chunk_bytes // 12), make, finish)
        return Level(self.work, collect(self.work, count, chunks), totals(self.loads, clusters, count).astype("f4"))

    def remove(self) -> None:
        for spill in (self.adjacency.offsets, self.adjacency.neighbours, self.adjacency.weights):
            spill.remove()


def collect(work: Workspace, count: int, chunks: Iterable[tuple[np.ndarray, ...]]) -> Adjacency:
    """From chunks of (node, neighbour, weight), sorted by node."""
    offsets, neighbours, weights = np.zeros(count + 1, np.int64), work.spill("i4"), work.spill("f4")
    for nodes, others, values in chunks:
        _count(nodes, offsets[1:])
        neighbours.append(others)
        weights.append(values)
    return Adjacency(offsets=work.spill().append(np.cumsum(offsets)), neighbours=neighbours, weights=weights)


def simple_graph(work: Workspace, graph: Graph) -> SimpleGraph:
    """Over all node types, numbered type after type. The order and the direction of the rows do not matter."""
    sizes = [len(nodes) for nodes in graph.nodes.values()]
    shifts = {name: partial(np.add, sum(sizes[:index])) for index, name in enumerate(graph.nodes)}
    degrees, mirrored = np.zeros(sum(sizes), np.int64), any(edges.mirrored for edges in graph.edges)
    for edges in [] if mirrored else graph.edges:
        for span in work.spans(len(edges.dst), 4):
            _count(edges.dst.read(*span), graph.by_type(degrees)[edges.dst_type])
    lists = [EdgeList(e.src, e.dst, shifts[e.src_type], shifts[e.dst_type]) for e in graph.edges if not e.reverse_of]

    def chunks() -> Iterator[tuple[np.ndarray, ...]]:
        # Data decides which rows pair off, and so the degrees.
        for chunk in sorted_edges(work, "sorting edges", lists, graph.edges[0].columns if mirrored else {}, True):
            if mirrored:
                _count(chunk.dst, degrees)
            kept = _simplify(chunk.dst, chunk.src)
            yield chunk.dst[:kept], chunk.src[:kept], np.empty(0, np.float32)

    return SimpleGraph(**dict(collect(work, len(degrees), chunks())), in_degrees=work.spill().append(degrees))


@compiled
def totals(loads: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, loads.shape[1]))
    for node in range(len(loads)):
        for kind in range(loads.shape[1]):
            sums[groups[node], kind] += loads[node, kind]
    return sums


@compiled
def _count(nodes: np.ndarray, counts: np.ndarray) -> None:
    for node in nodes:
        counts[node] += 1


@compiled
def _simplify(nodes: np.ndarray, others: np.ndarray) -> int:
    """Moves to the front the edges that are neither loops nor repeats, and returns their number."""
    kept = 0
    for edge in range(len(nodes)):
        node, other = nodes[edge], others[edge]
        if node != other and not (kept and nodes[kept - 1] == node and others[kept - 1] == other):
            nodes[kept], others[kept] = node, other
            kept += 1
    return kept


@compiled
def _crossing(
    first: int, last: int, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The edges between clusters: their ends as keys, and their weights if they have any."""
    size, found = offsets[last] - offsets[first], 0
    keys, values = np.empty(size, np.int64), np.empty(size if len(weights) else 0, np.float32)
    for node in range(first, last):
        own = np.int64(clusters[node])
        for edge in range(offsets[node], offsets[node + 1]):
            other = clusters[neighbours[edge]]
            keys[found] = own << 32 | other
            if len(weights):
                values[found] = weights[edge]
            found += other != own
    return keys[:found], values[:found]


@compiled
def _add_up(keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    nodes, others, sums = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32), np.empty(len(keys), np.float32)
    found, total = 0, 0.0
    for at in range(len(keys)):
        total += weights[at] if len(weights) else 1.0
        if at + 1 == len(keys) or keys[at + 1] != keys[at]:
            nodes[found], others[found], sums[found] = keys[at] >> 32, keys[at] & 0xFFFFFFFF, total
            found, total = found + 1, 0.0
    return nodes[:found], others[:found], sums[:found]
