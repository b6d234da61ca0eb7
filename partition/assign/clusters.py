"""Size-capped label propagation: each node joins the cluster that most of its neighbours are in, if that has room."""

import numpy as np

from partition.assign.levels import Level
from partition.caching import compiled
from partition.mixing import chance

_MOST_NEIGHBOURS = 1 << 14  # A hub asks an even sample of its neighbours.
_SETTLED, _BUSY = 0.02, 0.5  # shares of the nodes that moved in a round


def cluster(level: Level, sizes: np.ndarray, cap: float, rounds: int, key: int, parts: np.ndarray) -> np.ndarray:
    """Each node's cluster, numbered from 0. If `parts` is not empty, no cluster straddles two of them."""
    labels, filled = np.arange(len(level), dtype=np.int32), sizes.astype(np.float32)
    favourites, moved = np.full(len(level), -1, np.int32), len(level)
    for turn in range(rounds if level.edges else 0):
        state = (sizes, cap, parts, labels, filled, favourites, key + turn * 0x9E3779B97F4A7C1)
        moved = level.sweep("clustering", _propagate, *state, screen=moved < _BUSY * len(level))
        if moved < _SETTLED * len(level):
            break
    _group_leftovers(sizes, cap, parts, labels, filled, favourites)
    return labels


@compiled
def _propagate(
    first: int,
    last: int,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    cap: float,
    parts: np.ndarray,
    labels: np.ndarray,
    filled: np.ndarray,
    favourites: np.ndarray,
    key: int,
    wanted: np.ndarray,
    commit: bool,
) -> int:
    """A label is the number of the node that began the cluster. `favourites` gets the best one, full or not."""
    # Votes go into a table as small as the node's degree allows, which stays in the fastest cache.
    names, votes = np.full(4 * _MOST_NEIGHBOURS, -1, np.int32), np.zeros(4 * _MOST_NEIGHBOURS, np.float32)
    heard, slots, moved = np.empty(_MOST_NEIGHBOURS, np.int32), np.empty(_MOST_NEIGHBOURS, np.uint32), 0
    for node in range(first, last):
        start, degree = offsets[node], offsets[node + 1] - offsets[node]
        if not wanted[node] or not degree:
            continue
        stride = 1 + (degree - 1) // _MOST_NEIGHBOURS
        count, bits, distinct = degree // stride, 6, 0
        while 1 << bits < 4 * count:
            bits += 1
        for k in range(count):  # Apart from the counting, so that the waits for memory overlap.
            heard[k] = labels[np.uint32(neighbours[np.uint64(start + k * stride)])]
        own, own_votes, most = labels[node], np.float32(0), np.float32(0)
        for k in range(count):
            label = heard[k]
            slot = np.uint32(np.uint32(label * 0x9E3779B1) >> (32 - bits))
            while names[slot] != label and names[slot] >= 0:
                slot = np.uint32((slot + 1) & ((1 << bits) - 1))
            slots[distinct] = slot
            distinct += names[slot] < 0
            weight = weights[start + k * stride] if len(weights) else np.float32(1)
            names[slot] = label
            votes[slot] += weight
            own_votes += weight * np.float32(label == own)
        best, score = own, own_votes + 0.5
        for k in range(distinct):
            label, total = names[slots[k]], votes[slots[k]]
            names[slots[k]], votes[slots[k]] = -1, 0
            if total > most:
                most, favourites[node] = total, label
            if total + 1 > score and total > own_votes:
                drawn = total + 0.5 + 0.5 * chance(key, node, label)  # Weights are whole, so this only breaks ties.
                if (
                    drawn > score
                    and filled[label] + sizes[node] <= cap
                    and (not len(parts) or parts[label] == parts[node])
                ):
                    best, score = label, drawn
        wanted[node] = best != own
        if commit and best != own:
            filled[own] -= sizes[node]
            filled[best] += sizes[node]
            labels[node] = best
            moved += 1
    return moved


@compiled
def _group_leftovers(
    sizes: np.ndarray, cap: float, parts: np.ndarray, labels: np.ndarray, filled: np.ndarray, favourites: np.ndarray
) -> None:
    """Groups the lone nodes that wanted the same cluster, or have no neighbours, and numbers the clusters from 0.

    Without this, the leaves of a hub would never coarsen.
    """
    count = len(labels)
    members = np.zeros(count, np.int32)
    for label in labels:
        members[label] += 1
    groups = np.full(count + (parts.max() + 1 if len(parts) else 1), -1, np.int32)
    for node in range(count):
        if members[labels[node]] == 1:
            part, wish = parts[node] if len(parts) else 0, favourites[node]
            wish = count + part if wish < 0 or (len(parts) and parts[wish] != part) else wish
            if groups[wish] >= 0 and filled[groups[wish]] + sizes[node] <= cap:
                labels[node] = groups[wish]
                filled[groups[wish]] += sizes[node]
            groups[wish] = labels[node]
    members[:], found = -1, 0
    for node in range(count):
        if members[labels[node]] < 0:
            members[labels[node]] = found
            found += 1
        labels[node] = members[labels[node]]
