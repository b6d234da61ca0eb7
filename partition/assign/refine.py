"""Lowers the cut and evens out several loads at once, which KaMinPar cannot: it balances one weight.

A node moves where that saves more in cut edges than it costs in *excess*, a convex measure of the loads outside
their limits. A cycle starts with excess cheap, so that nodes can trade places, and doubles its price until it is gone.
"""

import numpy as np

from partition.assign.levels import Level, sum_loads
from partition.caching import compiled
from partition.mixing import chance

_PRICES = 2.0 ** np.arange(-3, 18)  # in units of a part's edges
_STRICT_PRICE = 1e12
_SLOPE = 0.02  # Makes the first bit of excess cost something, so that a finite price removes it all.
_MOST_DISTANT_PARTS = (
    16  # how many parts without a neighbour a node tries, if its own is too full or some are too empty
)
_SHAKE = 0.3  # A cycle's first sweeps may make a node's own cut this much worse.
_SETTLED_SHARE = 0.001
_EVERY_NODE = np.empty(0, np.int64)


class Refinement:
    """Improves an assignment of a level's nodes to parts, in place. All the level's ranks do so together."""

    def __init__(self, level: Level, parts: np.ndarray, num_parts: int, limits: np.ndarray, key: int) -> None:
        """`limits` has the least and the most that a part may hold of each kind of load."""
        self.level = level
        self.parts = parts
        self.limits = limits
        self.key = key
        self.part_loads = sum_loads(level.loads, parts, num_parts)
        # Weights are whole numbers, so their sums are exact however the ranks divide them.
        total_weight = self._sum_over_ranks(level.arrays[2].sum(dtype=float)) if level.is_weighted else level.num_edges
        self.edges_per_part = max(total_weight, 1) / num_parts

    def _sum_over_ranks(self, weight: float) -> float:
        return float(self.level.work.team.reduce(np.add, float(weight)))

    @property
    def excess(self) -> float:
        """Returns the sum of the squares of how far each load lies outside its limits."""
        least, most = self.limits
        outside = np.maximum(self.part_loads - most, least - self.part_loads)
        return float(np.square(np.maximum(outside, 0)).sum())

    def score(self) -> tuple[float, float]:
        """Returns the rounded excess and then the cut, by which assignments are compared. Lower is better."""
        return np.ceil(1000 * self.excess**0.5), self._sum_over_ranks(sum(self.level.map_spans(_weigh_cut, self.parts)))

    def _sweep(self, price: float, shake: float = 0.0) -> int:
        """Offers every node a move at this price of excess, and returns how many moved.

        In a large graph, the ranks' threads first find the nodes of a block that would move, and only those are offered
        it. Every rank makes all those moves, on one thread, so the result depends on neither the threads nor the ranks.
        """
        self.key = (self.key * 6364136223846793005 + 1442695040888963407) % 2**62
        state = (
            self.level.loads,
            self.parts,
            self.part_loads,
            self.limits,
            price * self.edges_per_part,
            shake,
            self.key,
        )
        level = self.level
        wants_to_move = level.is_own.copy()
        if not level.is_large:
            return _move_nodes(0, len(level), *level.arrays, *state, wants_to_move, _EVERY_NODE, True)
        num_moved = 0
        for span in level.iterate_blocks("refining"):
            level.map_spans(_move_nodes, *state, wants_to_move, _EVERY_NODE, False, span=span)
            for nodes, *edges in level.gather_rows(*span, wants_to_move):
                num_moved += _move_nodes(0, len(nodes), *edges, *state, np.ones(len(nodes), bool), nodes, True)
        return num_moved

    def _settle(self, prices: np.ndarray, shake: float) -> None:
        """Sweeps at rising prices until no excess is left, and then lowers the cut within the limits."""
        for step, price in enumerate(prices):
            self._sweep(price, shake * max(1 - step / 6, 0))
            if not self.excess and (not shake or step >= 5):
                break
        for _ in range(3):
            if self._sweep(_STRICT_PRICE) <= _SETTLED_SHARE * len(self.parts):
                break

    def run(self, cycles: int) -> None:
        """Evens out the loads, then runs cycles that shake the assignment up and settle it. The best one stays."""
        self._settle(_PRICES[3::2] if self.excess else _PRICES[:0], shake=0.0)
        if not cycles:
            return
        best_score = self.score()
        best_parts = self.parts.copy()
        best_loads = self.part_loads.copy()
        for _ in range(cycles):
            self._settle(_PRICES, _SHAKE)
            score = self.score()
            if score <= best_score:
                best_score = score
                best_parts = self.parts.copy()
                best_loads = self.part_loads.copy()
        self.parts[:] = best_parts
        self.part_loads[:] = best_loads


@compiled(inline="always")
def _compute_excess_change(
    part_loads: np.ndarray, part: int, loads: np.ndarray, node: int, sign: int, limits: np.ndarray
) -> float:
    """Returns how a part's excess changes if the node joins it (`sign` 1) or leaves it (`sign` -1)."""
    change = 0.0
    for load in range(loads.shape[1]):
        total = part_loads[part, load]
        least = limits[0, load]
        most = limits[1, load]
        new_total = total + sign * loads[node, load]
        before, after = max(total - most, least - total, 0.0), max(new_total - most, least - new_total, 0.0)
        change += (after - before) * (after + before + _SLOPE)
    return change


@compiled
def _move_nodes(
    first: int,
    last: int,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    loads: np.ndarray,
    parts: np.ndarray,
    part_loads: np.ndarray,
    limits: np.ndarray,
    price: float,
    shake: float,
    key: int,
    wants_to_move: np.ndarray,
    nodes: np.ndarray,
    commit: bool,
) -> int:
    """Moves the node of each row from `first` to `last` to the part where it gains most. Returns how many gained.

    The gain is the weight of the edges that are no longer cut, less `price` times the excess that is added. Without
    `commit`, nothing moves, and only `wants_to_move` tells which rows would. `nodes` has each row's node, or is empty
    where every node has a row.
    """
    num_parts = len(part_loads)
    num_moved = 0
    any_underfull = (part_loads < limits[0]).any()
    weight_to = np.zeros(num_parts)
    candidates = np.empty(num_parts + _MOST_DISTANT_PARTS + 1, np.int32)
    neighbour_parts = np.empty(1024, np.int32)
    for row in range(first, last):
        if not wants_to_move[row]:
            continue
        node = nodes[row] if len(nodes) else row
        current = parts[node]
        num_candidates = 0
        for start in range(offsets[row], offsets[row + 1], len(neighbour_parts)):
            size = min(len(neighbour_parts), offsets[row + 1] - start)
            for k in range(size):  # Apart from the counting, so that the waits for memory overlap.
                neighbour_parts[k] = parts[np.uint32(neighbours[np.uint64(start + k)])]
            for k in range(size):
                part = np.uint32(neighbour_parts[k])
                candidates[num_candidates] = part
                num_candidates += weight_to[part] == 0
                weight_to[part] += weights[start + k] if len(weights) else 1.0
        relief = -_compute_excess_change(part_loads, current, loads, node, -1, limits)
        if relief > 0 or any_underfull:
            start = int(chance(key, node, num_parts) * num_parts)
            for k in range(min(num_parts, _MOST_DISTANT_PARTS)):
                candidates[num_candidates] = (start + k) % num_parts
                num_candidates += 1
        best = current
        best_gain = 0.0
        for k in range(num_candidates):
            part = candidates[k]
            gain = weight_to[part] - weight_to[current] + price * relief
            if part != current and (any_underfull or gain + shake * weight_to[current] >= best_gain):
                draw = chance(key, node, part)
                # Half of the moves that change nothing are made: they lead off a plateau.
                gain += (draw - 0.5) * 1e-9 + shake * weight_to[current] * draw**2
                gain -= price * _compute_excess_change(part_loads, part, loads, node, 1, limits)
                if gain > best_gain and (weight_to[part] > 0 or gain > 1e-9):
                    best = part
                    best_gain = gain
        for k in range(num_candidates):
            weight_to[candidates[k]] = 0
        wants_to_move[row] = best != current
        if commit and best != current:
            for load in range(loads.shape[1]):
                part_loads[current, load] -= loads[node, load]
                part_loads[best, load] += loads[node, load]
            parts[node] = best
            num_moved += best_gain > 1e-9
    return num_moved


@compiled
def _weigh_cut(
    first: int, last: int, offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, parts: np.ndarray
) -> float:
    """Returns the weight of these nodes' edges that lead to another part."""
    cut = 0.0
    for node in range(first, last):
        for edge in range(offsets[node], offsets[node + 1]):
            cut += (parts[neighbours[edge]] != parts[node]) * (weights[edge] if len(weights) else 1.0)
    return cut
