"""Greedy graph growing: the first partition of a small, coarse graph, where KaMinPar is not installed."""

import heapq

import numpy as np

from partition.assign.levels import Level
from partition.caching import compiled


def grow_parts(level: Level, num_parts: int, seed: int) -> np.ndarray:
    """Returns each node's part. The parts are about even in the mean of their loads."""
    offsets, neighbours, weights = level.arrays
    edge_weights = weights.astype(float) if len(weights) else np.ones(len(neighbours))
    starts = np.random.default_rng(seed).permutation(len(level))
    return _grow_parts(offsets, neighbours, edge_weights, level.loads.mean(1, dtype=float), starts, num_parts)


@compiled
def _grow_parts(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    num_parts: int,
) -> np.ndarray:
    """Fills one part after another, each time with the free node that has the largest share of its edges into it.

    Edges into earlier parts are cut already, and count in no share. Where a part has no free neighbour, it goes on
    from the next free node of `starts`. The last part takes what is left.
    """
    last_part = num_parts - 1
    parts = np.full(len(sizes), last_part, np.int32)
    open_weight = np.zeros(len(sizes))
    for node in range(len(sizes)):
        open_weight[node] = weights[offsets[node] : offsets[node + 1]].sum()
    weight_into_part = np.zeros(len(sizes))
    size_left = sizes.sum()
    next_start = 0
    for part in range(last_part):
        room = size_left / (num_parts - part)
        frontier = [(0.0, 0) for _ in range(0)]
        members = [0 for _ in range(0)]
        while room > 0 and next_start < len(starts):
            if frontier:
                node = heapq.heappop(frontier)[1]
            else:
                node = starts[next_start]
                next_start += 1
            if parts[node] != last_part:
                continue
            parts[node] = part
            members.append(node)
            room -= sizes[node]
            size_left -= sizes[node]
            for edge in range(offsets[node], offsets[node + 1]):
                neighbour = np.int64(neighbours[edge])
                if parts[neighbour] == last_part:
                    weight_into_part[neighbour] += weights[edge]
                    share = weight_into_part[neighbour] / max(open_weight[neighbour], weights[edge])
                    heapq.heappush(frontier, (-share, neighbour))  # type: ignore[misc]
        for node in members:
            for edge in range(offsets[node], offsets[node + 1]):
                open_weight[neighbours[edge]] -= weights[edge]
                weight_into_part[neighbours[edge]] = 0
    return parts
