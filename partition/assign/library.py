"""Hands a graph that fits in memory to KaMinPar."""

from collections.abc import Iterator

import kaminpar
import numpy as np

from partition.assign.levels import Level, collect
from partition.caching import compiled
from partition.external.budget import Budget
from partition.mixing import chance

_TOTAL_WEIGHT = 2**29  # KaMinPar adds weights in 32 bits.
_STEPS = 16  # buckets for each doubling of an edge's weight


def require_library_memory(budget: Budget, nodes: int, edges: int) -> None:
    advice = "; partition.method=streaming needs far less"
    budget.require(budget.library_bytes(nodes, edges), "partition.method=multilevel on this graph", advice)


def by_library(level: Level, sizes: np.ndarray, count: int, tolerance: float, seed: int) -> np.ndarray:
    """Parts that are even in `sizes`."""
    offsets, _, weights = level.arrays
    work, weighted = level.work, bool(len(weights))
    # KaMinPar's bindings read graphs only from files. ParHIP's format is three words, each node's position in the
    # file, the neighbours, and the weights. The flags: no edge weights (1); 32-bit ids (8) and weights (16, 32).
    file = work.spill().append(np.array([(not weighted) | 8 | 16 | 32, len(level), level.edges], np.int64))
    file.append(8 * (3 + len(offsets)) + 4 * offsets)
    for span in work.spans(level.edges, 4):
        file.append(level.adjacency.neighbours.read(*span))
    file.append(np.ceil(sizes * (_TOTAL_WEIGHT / sizes.sum(dtype=float))).clip(1).astype(np.int32))
    if weighted:
        file.append(np.ceil(weights * min(1.0, _TOTAL_WEIGHT / float(weights.sum(dtype=float)))).astype(np.int32))
    graph = kaminpar.load_graph(file.path, kaminpar.GraphFileFormat.PARHIP)
    file.remove()
    kaminpar.reseed(seed % 2**31)
    partitioner = kaminpar.KaMinPar(1, kaminpar.default_context())  # With more threads, each run differs.
    return np.array(partitioner.compute_partition(graph, count, tolerance), np.int32)


def thinned(level: Level, most: int, key: int) -> Level:
    """The same nodes with about the `most` heaviest edges. Among equals, chance decides."""
    heavier = np.cumsum(np.sum(level.each(_histogram), 0)[::-1])[::-1]  # how many are in each bucket or above it
    bucket = int(np.flatnonzero(heavier > most)[-1])
    share = (most - heavier[bucket + 1]) / (heavier[bucket] - heavier[bucket + 1])

    def chunks() -> Iterator[tuple[np.ndarray, ...]]:
        for span in level.spans(level.work.budget.chunk_bytes // 12):
            yield _heaviest(*span, *level.arrays, bucket, share, key)

    return Level(level.work, collect(level.work, len(level), chunks()), level.loads)


@compiled(inline="always")
def _bucket(weight: float) -> int:
    return 0 if weight <= 1 else int(_STEPS * np.log2(weight))


@compiled
def _histogram(first: int, last: int, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray) -> np.ndarray:
    counts = np.zeros(64 * _STEPS, np.int64)
    for edge in range(offsets[first], offsets[last]):
        counts[_bucket(weights[edge])] += 1
    return counts


@compiled
def _heaviest(
    first: int,
    last: int,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    bucket: int,
    share: float,
    key: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size, found = offsets[last] - offsets[first], 0
    nodes, others, kept = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size, np.float32)
    for node in range(first, last):
        for edge in range(offsets[node], offsets[node + 1]):
            other, rank = neighbours[edge], _bucket(weights[edge])
            if rank > bucket or (rank == bucket and chance(key, min(node, other), max(node, other)) < share):
                nodes[found], others[found], kept[found] = node, other, weights[edge]
                found += 1
    return nodes[:found], others[:found], kept[:found]
