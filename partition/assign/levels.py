"""The undirected graph that is partitioned, and its contractions. Edges lie on disk and are read in order.

Each rank holds the edges of some of the nodes, and every rank holds the same arrays over all the nodes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from partition.assign.owners import deal_nodes, share_nodes
from partition.caching import compiled
from partition.external.routing import Records
from partition.external.sort import ExternalSort, as_bytes, from_bytes
from partition.external.spill import Spill
from partition.external.workspace import Workspace

_LEAST_BLOCK_EDGES = 1 << 24
_MOST_BLOCKS = 256  # The ranks wait for each other several times in a block.
_BLOCK_STARTS = 1 << 16  # how many nodes are candidates to start a block
_PIECE_EDGES = 1 << 18
_GATHERED_NODES = 1 << 18
_GATHERED_EDGES = 1 << 20


class Adjacency(BaseModel):
    """The distinct neighbours of each node, without the node itself, as compressed sparse rows."""

    offsets: Spill
    """For all the nodes. Those of other ranks have no edges here."""
    neighbours: Spill
    weights: Spill
    """Empty where every edge weighs 1."""


class Rows(NamedTuple):
    """The edges of some nodes, in memory: node `nodes[i]` has those from `offsets[i]` up to `offsets[i + 1]`."""

    nodes: np.ndarray
    offsets: np.ndarray
    neighbours: np.ndarray
    weights: np.ndarray


@dataclass
class Level:
    """One graph of the multilevel hierarchy: the input, or a contraction of it.

    Making one is a collective, as are its methods from `iterate_blocks` on. A level that is not large is copied to
    every rank, and its `work` then has a team of one.
    """

    work: Workspace
    adjacency: Adjacency
    loads: np.ndarray
    """[nodes, kinds of load], scaled so that a part's even share of each kind is 1."""

    def __post_init__(self) -> None:
        team = self.work.team
        self.num_edges = team.sum(len(self.adjacency.neighbours))
        self.is_weighted = team.any(len(self.adjacency.weights) > 0)
        if team.size > 1 and not self.is_large:
            self.adjacency = self.gather_adjacency(is_wanted=True)
            self.work = self.work.alone()
            del self.arrays
        self._blocks = self._cut_blocks()

    def __len__(self) -> int:
        return len(self.loads)

    @cached_property
    def is_own(self) -> np.ndarray:
        """Returns a mask of the nodes whose edges this rank holds."""
        bounds, ranks = deal_nodes(len(self), self.work.team.size)
        return (ranks == self.work.team.rank).repeat(np.diff(bounds))

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the offsets, the neighbours and the weights, mapped from disk."""
        return self.adjacency.offsets.mapped(), self.adjacency.neighbours.mapped(), self.adjacency.weights.mapped()

    def spans(self, edges: int, first: int = 0, last: int | None = None) -> list[tuple[int, int]]:
        """Cuts a run of nodes into runs with about this many of this rank's edges."""
        offsets = self.arrays[0]
        last = len(self) if last is None else last
        cuts = np.searchsorted(offsets, np.arange(offsets[first] + edges, offsets[last], edges))
        return list(pairwise(np.unique([first, *cuts, last]).tolist()))

    @property
    def is_large(self) -> bool:
        """Whether a sweep over its edges is worth sharing among threads and ranks."""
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
            for span in self._blocks:
                yield span
                report_progress(span[1] / len(self))

    def _cut_blocks(self) -> list[tuple[int, int]]:
        """Goes by the edges of all the ranks together, so that the blocks are the same for any number of ranks."""
        starts = np.arange(0, len(self), 1 + len(self) // _BLOCK_STARTS)
        edges_before = self.work.team.reduce(np.add, self.arrays[0][starts])
        block_of_start = edges_before // max(_LEAST_BLOCK_EDGES, self.num_edges // _MOST_BLOCKS)
        _, firsts = np.unique(block_of_start, return_index=True)
        return list(pairwise([*starts[firsts].tolist(), len(self)]))

    def gather_rows(self, first: int, last: int, is_wanted: np.ndarray) -> Iterator[Rows]:
        """Yields the edges of some nodes from `first` to `last` on every rank, in order and a few at a time.

        Each rank marks those of its own nodes that are wanted, in a mask over all the nodes.
        """
        team = self.work.team
        offsets, neighbours, weights = self.arrays
        for start in range(first, last, _GATHERED_NODES):
            own = start + np.flatnonzero(is_wanted[start : min(start + _GATHERED_NODES, last)])
            nodes, degrees = team.concatenate(np.stack([own, offsets[own + 1] - offsets[own]], 1)).T
            order = nodes.argsort(kind="stable")
            piece_of_node = degrees[order].cumsum() // _GATHERED_EDGES
            for piece in np.split(order, np.flatnonzero(np.diff(piece_of_node)) + 1) if len(order) else []:
                low, high = np.searchsorted(own, [nodes[piece[0]], nodes[piece[-1]] + 1])
                _, own_neighbours, own_weights = _take_rows(own[low:high], offsets, neighbours, weights)
                # They arrive rank after rank, as the nodes have.
                arrival = np.sort(piece)
                arrived = [np.r_[0, degrees[arrival].cumsum()], team.concatenate(own_neighbours)]
                arrived.append(team.concatenate(own_weights) if self.is_weighted else own_weights)
                yield Rows(nodes[piece], *_take_rows(np.searchsorted(arrival, piece), *_as_read_only(arrived)))

    def gather_adjacency(self, is_wanted: bool) -> Adjacency:
        """Returns the edges of all the ranks where they are wanted, and none elsewhere."""
        pieces = self.gather_rows(0, len(self), np.diff(self.arrays[0]) > 0)
        chunks = ((rows.nodes.repeat(np.diff(rows.offsets)), *rows[2:]) for rows in pieces if is_wanted)
        return write_adjacency(self.work, len(self), chunks)

    def contract(self, clusters: np.ndarray) -> "Level":
        """Returns the level that has one node for each cluster. `clusters` numbers them from 0."""
        num_clusters = int(clusters.max()) + 1
        is_weighted = self.is_weighted

        def make_records(span: tuple[int, int]) -> Records:
            keys, weights = _find_edges_between_clusters(*span, *self.arrays, clusters)
            return keys, as_bytes(weights) if is_weighted else np.empty((len(keys), 0), np.uint8)

        def merge_edges(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
            weights = from_bytes(rows, "f4") if rows.size else np.empty(0, np.float32)
            return _merge_parallel_edges(keys, weights)

        spans = self.spans(self.work.budget.chunk_bytes // 12)
        shares = share_nodes(self.work.team, num_clusters, 32)
        sort = ExternalSort(self.work, "contracting", 4 * is_weighted, shares, make_records, merge_edges)
        adjacency = write_adjacency(self.work, num_clusters, (chunk for _, chunk in sort.run(spans)))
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
        count_occurrences(nodes, offsets[1:])
        neighbours.append(chunk_neighbours)
        weights.append(chunk_weights)
    np.cumsum(offsets, out=offsets)
    return Adjacency(offsets=work.spill().append(offsets), neighbours=neighbours, weights=weights)


def _as_read_only(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """A kernel would be compiled once more for arrays that, unlike mapped ones, can be written."""
    for array in arrays:
        array.flags.writeable = False
    return arrays


def _take_rows(rows: np.ndarray, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Returns the offsets, the neighbours and any weights of some rows."""
    new_offsets = np.r_[0, (offsets[rows + 1] - offsets[rows]).cumsum()]
    new_neighbours = np.empty(new_offsets[-1], np.int32)
    new_weights = np.empty(new_offsets[-1] if len(weights) else 0, np.float32)
    _copy_rows(rows, offsets, neighbours, weights, new_neighbours, new_weights)
    return _as_read_only([new_offsets, new_neighbours, new_weights])


@compiled
def _copy_rows(
    rows: np.ndarray,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    new_neighbours: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    num_copied = 0
    for row in rows:
        for edge in range(offsets[row], offsets[row + 1]):
            new_neighbours[num_copied] = neighbours[edge]
            if len(weights):
                new_weights[num_copied] = weights[edge]
            num_copied += 1


@compiled
def sum_loads(loads: np.ndarray, groups: np.ndarray, num_groups: int) -> np.ndarray:
    """Adds up `loads`, [nodes, kinds of load], by each node's group. Returns [num_groups, kinds of load]."""
    sums = np.zeros((num_groups, loads.shape[1]))
    for node in range(len(loads)):
        for load in range(loads.shape[1]):
            sums[groups[node], load] += loads[node, load]
    return sums


@compiled
def count_occurrences(nodes: np.ndarray, counts: np.ndarray) -> None:
    for node in nodes:
        counts[node] += 1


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
    nodes = np.empty(len(keys), np.int64)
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
