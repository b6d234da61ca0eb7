"""Lowers the cut and evens out several loads at once, which KaMinPar cannot: it balances one weight.

A node moves where that saves more in cut edges than it costs in *excess*, a convex measure of the loads outside
their limits. A cycle starts with excess cheap, so that nodes can trade places, and doubles its price until it is gone.
"""

import numpy as np

from partition.assign.levels import Level, totals
from partition.caching import compiled
from partition.mixing import chance

_PRICES = 2.0 ** np.arange(-3, 18)  # in units of a part's edges
_STRICT = 1e12
_SLOPE = 0.02  # Makes the first bit of excess cost something, so that a finite price removes it all.
_STRANGERS = 16  # how many parts without a neighbour a node tries, if its own is too full or some are too empty
_SHAKE = 0.3  # A cycle's first sweeps may make a node's own cut this much worse.
_SETTLED = 0.001


class Refinement:
    def __init__(self, level: Level, parts: np.ndarray, count: int, limits: np.ndarray, key: int) -> None:
        """`limits` has the least and the most that a part may hold of each kind of load."""
        self.level, self.parts, self.limits, self.key = level, parts, limits, key
        self.totals = totals(level.loads, parts, count)
        weights = level.arrays[2]
        self.unit = max(float(weights.sum(dtype=float)) if len(weights) else level.edges, 1) / count

    @property
    def excess(self) -> float:
        return float(
            np.square(np.maximum(np.maximum(self.totals - self.limits[1], self.limits[0] - self.totals), 0)).sum()
        )

    def standing(self) -> tuple[float, float]:
        """Lower is better."""
        return np.ceil(1000 * self.excess**0.5), sum(self.level.each(_cut, self.parts))

    def _sweep(self, price: float, shake: float = 0.0) -> int:
        self.key = (self.key * 6364136223846793005 + 1442695040888963407) % 2**62
        state = (self.level.loads, self.parts, self.totals, self.limits, price * self.unit, shake, self.key)
        return self.level.sweep("refining", _move, *state, screen=True)

    def _settle(self, prices: np.ndarray, shake: float) -> None:
        for step, price in enumerate(prices):
            self._sweep(price, shake * max(1 - step / 6, 0))
            if not self.excess and (not shake or step >= 5):
                break
        for _ in range(3):
            if self._sweep(_STRICT) <= _SETTLED * len(self.parts):
                break

    def run(self, cycles: int) -> None:
        """Changes `parts` in place. Of several cycles, the best stays."""
        self._settle(_PRICES[3::2] if self.excess else _PRICES[:0], 0.0)
        best = (self.standing(), self.parts.copy(), self.totals.copy()) if cycles else None
        for _ in range(cycles):
            assert best is not None
            self._settle(_PRICES, _SHAKE)
            if (standing := self.standing()) <= best[0]:
                best = (standing, self.parts.copy(), self.totals.copy())
        if best is not None:
            self.parts[:], self.totals[:] = best[1:]


@compiled(inline="always")
def _excess_change(totals: np.ndarray, part: int, loads: np.ndarray, node: int, sign: int, limits: np.ndarray) -> float:
    change = 0.0
    for kind in range(loads.shape[1]):
        total, least, most = totals[part, kind], limits[0, kind], limits[1, kind]
        moved = total + sign * loads[node, kind]
        before, after = max(total - most, least - total, 0.0), max(moved - most, least - moved, 0.0)
        change += (after - before) * (after + before + _SLOPE)
    return change


@compiled
def _move(
    first: int,
    last: int,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    loads: np.ndarray,
    parts: np.ndarray,
    totals: np.ndarray,
    limits: np.ndarray,
    price: float,
    shake: float,
    key: int,
    wanted: np.ndarray,
    commit: bool,
) -> int:
    count, moved, wanting = len(totals), 0, (totals < limits[0]).any()
    links, near, heard = np.zeros(count), np.empty(count + _STRANGERS + 1, np.int32), np.empty(1024, np.int32)
    for node in range(first, last):
        if not wanted[node]:
            continue
        own, found = parts[node], 0
        for start in range(offsets[node], offsets[node + 1], len(heard)):
            size = min(len(heard), offsets[node + 1] - start)
            for k in range(size):  # Apart from the counting, so that the waits for memory overlap.
                heard[k] = parts[np.uint32(neighbours[np.uint64(start + k)])]
            for k in range(size):
                part = np.uint32(heard[k])
                near[found] = part
                found += links[part] == 0
                links[part] += weights[start + k] if len(weights) else 1.0
        relief = -_excess_change(totals, own, loads, node, -1, limits)
        if relief > 0 or wanting:
            start = int(chance(key, node, count) * count)
            for k in range(min(count, _STRANGERS)):
                near[found] = (start + k) % count
                found += 1
        best, most = own, 0.0
        for k in range(found):
            part = near[k]
            gain = links[part] - links[own] + price * relief
            if part != own and (wanting or gain + shake * links[own] >= most):
                draw = chance(key, node, part)
                # Half of the moves that change nothing are made: they lead off a plateau.
                gain += (draw - 0.5) * 1e-9 + shake * links[own] * draw**2
                gain -= price * _excess_change(totals, part, loads, node, 1, limits)
                if gain > most and (links[part] > 0 or gain > 1e-9):
                    best, most = part, gain
        for k in range(found):
            links[near[k]] = 0
        wanted[node] = best != own
        if commit and best != own:
            for kind in range(loads.shape[1]):
                totals[own, kind] -= loads[node, kind]
                totals[best, kind] += loads[node, kind]
            parts[node] = best
            moved += most > 1e-9
    return moved


@compiled
def _cut(
    first: int, last: int, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, parts: np.ndarray
) -> float:
    cut = 0.0
    for node in range(first, last):
        for edge in range(offsets[node], offsets[node + 1]):
            cut += (parts[neighbours[edge]] != parts[node]) * (weights[edge] if len(weights) else 1.0)
    return cut
