"""Evens out several loads at once, which KaMinPar cannot: it balances one weight.

Loads are scaled so that an even share is 1. The *excess* is the sum, over parts and loads, of the squared
amount above the cap. Moves that lower it are made, those that cut the fewest edges for it first.
"""

import numpy as np
from numba import njit

TOLERANCE = 0.05
_MAX_ROUNDS = 100


def rebalance(
    offsets: np.ndarray, neighbours: np.ndarray, parts: np.ndarray, count: int, loads: list[np.ndarray]
) -> None:
    """Changes `parts` in place, until every load is within the tolerance or no single move helps."""
    loads = [load for load in loads if load.any()]
    if not loads:
        return
    even = np.array([load.sum() / count for load in loads])
    weights = np.stack(loads, axis=1) / even
    caps = np.maximum(1 + TOLERANCE, np.ceil(even) / even) + 1e-9
    totals = np.stack([np.bincount(parts, weight, count) for weight in weights.T], axis=1)
    state = (offsets, neighbours, parts, weights, totals, caps)
    for done in range(_MAX_ROUNDS):
        if (totals <= caps).all():
            break
        costs = _costs(*state)
        movable = np.flatnonzero(np.isfinite(costs))
        # Only the cheaper moves of a round are made: each makes it cheaper for its neighbours to follow.
        cheapest = movable[np.argsort(costs[movable], kind="stable")][: 16 + len(movable) * (done + 1) // 40]
        if not _move(*state, cheapest, False):
            break
    for _ in range(2 if done else 0):
        _move(*state, np.arange(len(parts)), True)


@njit(cache=True, inline="always")
def _excess_change(total: np.ndarray, weight: np.ndarray, sign: int, caps: np.ndarray) -> float:
    change = 0.0
    for load in range(len(caps)):
        over = total[load] - caps[load]
        change += max(over + sign * weight[load], 0.0) ** 2 - max(over, 0.0) ** 2
    return change


@njit(cache=True)
def _best_move(
    around: np.ndarray,
    own: int,
    weight: np.ndarray,
    parts: np.ndarray,
    totals: np.ndarray,
    caps: np.ndarray,
    links: np.ndarray,
    polish: bool,
) -> tuple[int, float]:
    """A node's best other part, and the cost of going there; infinite where no move is allowed.

    A move must lower the excess or, with `polish`, lower the cut without raising the excess.
    """
    best, least = own, np.inf
    relief = -_excess_change(totals[own], weight, -1, caps)
    if relief <= 0 and not polish:
        return best, least
    links[:] = 0
    for other in around:
        links[parts[other]] += 1
    for part in range(len(totals)):
        loss = links[own] - links[part]
        if part == own or (polish and loss >= 0):
            continue
        gain = relief - _excess_change(totals[part], weight, 1, caps)
        if gain > 1e-18 or (polish and gain >= 0):
            cost = float(loss) if polish else (loss + 0.5) / gain
            if cost < least:
                best, least = part, cost
    return best, least


@njit(cache=True)
def _costs(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    parts: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    caps: np.ndarray,
) -> np.ndarray:
    costs = np.empty(len(parts))
    links = np.zeros(len(totals), np.int64)
    for node in range(len(parts)):
        around = neighbours[offsets[node] : offsets[node + 1]]
        costs[node] = _best_move(around, parts[node], weights[node], parts, totals, caps, links, False)[1]
    return costs


@njit(cache=True)
def _move(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    parts: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    caps: np.ndarray,
    nodes: np.ndarray,
    polish: bool,
) -> int:
    moved = 0
    links = np.zeros(len(totals), np.int64)
    for node in nodes:
        around, own = neighbours[offsets[node] : offsets[node + 1]], parts[node]
        part = _best_move(around, own, weights[node], parts, totals, caps, links, polish)[0]
        if part != own:
            for load in range(len(caps)):
                totals[own, load] -= weights[node, load]
                totals[part, load] += weights[node, load]
            parts[node] = part
            moved += 1
    return moved
