"""Hands a graph that fits in memory to KaMinPar."""

import threading
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np

from partition.assign.levels import Level, write_adjacency
from partition.caching import compiled
from partition.external.budget import Budget
from partition.mixing import chance

_TOTAL_WEIGHT = 2**29  # KaMinPar adds weights in 32 bits.
_BUCKETS_PER_DOUBLING = 16
_LIBRARY_LOCK = threading.Lock()  # Its seed belongs to the whole process.


def has_kaminpar() -> bool:
    """Tells whether KaMinPar is installed, which it is only on the Pythons that it has wheels for."""
    return find_spec("kaminpar") is not None


def require_library_memory(budget: Budget, nodes: int, edges: int) -> None:
    """Refuses a graph that KaMinPar could not hold within the budget."""
    advice = "; partition.method=streaming needs far less"
    budget.require(budget.library_bytes(nodes, edges), "partition.method=multilevel on this graph", advice)


def partition_with_kaminpar(level: Level, sizes: np.ndarray, num_parts: int, tolerance: float, seed: int) -> np.ndarray:
    """Returns each node's part. The parts are even in `sizes`, to within `tolerance`. The level is whole."""
    import kaminpar  # Every command imports this module, and only a build needs the library.

    offsets, _, weights = level.arrays
    work = level.work
    is_weighted = bool(len(weights))
    # KaMinPar's bindings read graphs only from files. ParHIP's format is three words, each node's position in the
    # file, the neighbours, and the weights. The flags: no edge weights (1); 32-bit ids (8) and weights (16, 32).
    flags = (0 if is_weighted else 1) | 8 | 16 | 32
    file = work.spill().append(np.array([flags, len(level), level.num_edges], np.int64))
    file.append(8 * (3 + len(offsets)) + 4 * offsets)
    for span in work.spans(level.num_edges, 4):
        file.append(level.adjacency.neighbours.read(*span))
    node_scale = _TOTAL_WEIGHT / sizes.sum(dtype=float)
    file.append(np.ceil(sizes * node_scale).clip(1).astype(np.int32))
    if is_weighted:
        edge_scale = min(1.0, _TOTAL_WEIGHT / float(weights.sum(dtype=float)))
        file.append(np.ceil(weights * edge_scale).astype(np.int32))
    graph = kaminpar.load_graph(file.path, kaminpar.GraphFileFormat.PARHIP)
    file.remove()
    with _LIBRARY_LOCK:
        kaminpar.reseed(seed % 2**31)
        partitioner = kaminpar.KaMinPar(1, kaminpar.default_context())  # With more threads, each run differs.
        return np.array(partitioner.compute_partition(graph, num_parts, tolerance), np.int32)


def keep_heaviest_edges(level: Level, max_edges: int, key: int) -> Level:
    """Returns the same nodes with about `max_edges` of the heaviest edges. Among equals, chance decides.

    Collective.
    """
    histogram = level.work.team.reduce(np.add, np.sum(level.map_spans(_count_buckets), 0))
    num_at_or_above = np.cumsum(histogram[::-1])[::-1]
    # All edges above this bucket are kept, and a share of those in it.
    bucket = int(np.flatnonzero(num_at_or_above > max_edges)[-1])
    share = (max_edges - num_at_or_above[bucket + 1]) / histogram[bucket]

    def select_chunks() -> Iterator[tuple[np.ndarray, ...]]:
        for span in level.spans(level.work.budget.chunk_bytes // 12):
            yield _select_heaviest(*span, *level.arrays, bucket, share, key)

    return Level(level.work, write_adjacency(level.work, len(level), select_chunks()), level.loads)


@compiled(inline="always")
def _find_bucket(weight: float) -> int:
    return 0 if weight <= 1 else int(_BUCKETS_PER_DOUBLING * np.log2(weight))


@compiled
def _count_buckets(
    first: int, last: int, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    counts = np.zeros(64 * _BUCKETS_PER_DOUBLING, np.int64)
    for edge in range(offsets[first], offsets[last]):
        counts[_find_bucket(weights[edge])] += 1
    return counts


@compiled
def _select_heaviest(
    first: int,
    last: int,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    bucket: int,
    share: float,
    key: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the edges above `bucket`, and a `share` of those in it. An edge stays or goes with its reverse."""
    num_edges = offsets[last] - offsets[first]
    num_kept = 0
    nodes = np.empty(num_edges, np.int64)
    kept_neighbours = np.empty(num_edges, np.int32)
    kept_weights = np.empty(num_edges, np.float32)
    for node in range(first, last):
        for edge in range(offsets[node], offsets[node + 1]):
            neighbour = neighbours[edge]
            edge_bucket = _find_bucket(weights[edge])
            if edge_bucket > bucket or (
                edge_bucket == bucket and chance(key, min(node, neighbour), max(node, neighbour)) < share
            ):
                nodes[num_kept] = node
                kept_neighbours[num_kept] = neighbour
                kept_weights[num_kept] = weights[edge]
                num_kept += 1
    return nodes[:num_kept], kept_neighbours[:num_kept], kept_weights[:num_kept]
