"""Size-capped label propagation: each node joins the cluster that most of its neighbours are in, if that has room."""

import numpy as np

from partition.assign.levels import Level
from partition.caching import compiled
from partition.external.team import Team
from partition.mixing import chance, mix

_MOST_NEIGHBOURS = 1 << 14  # A hub asks an even sample of its neighbours.
_SETTLED_SHARE = 0.02  # of the nodes, that moved in a round
_TURNS = 8
_TURN_PIECE_EDGES = 1 << 20  # A thread reads only those of them whose turn it is.
_AT_ONCE = -1  # in place of a turn


def find_clusters(level: Level, sizes: np.ndarray, cap: float, rounds: int, key: int, parts: np.ndarray) -> np.ndarray:
    """Returns each node's cluster, numbered from 0. Collective.

    Args:
        level: The graph.
        sizes: [nodes], how much room each node takes.
        cap: The most that the sizes of one cluster add up to.
        rounds: The most sweeps over the nodes.
        key: The random key that breaks ties.
        parts: [nodes], or empty. No cluster straddles two parts.
    """
    labels = np.arange(len(level), dtype=np.int32)
    cluster_sizes = sizes.astype(np.float32)
    favourites = np.full(len(level), -1, np.int32)
    for sweep in range(rounds if level.num_edges else 0):
        sweep_key = key + sweep * 0x9E3779B97F4A7C1
        num_moved = _sweep(level, sizes, cap, parts, labels, cluster_sizes, favourites, sweep_key)
        if num_moved < _SETTLED_SHARE * len(level):
            break
    favourites = level.work.team.reduce(np.maximum, favourites)
    _group_leftovers(sizes, cap, parts, labels, cluster_sizes, favourites)
    return labels


def order_by_community(clusters: np.ndarray, communities: np.ndarray) -> np.ndarray:
    """Renumbers the clusters so that those of one community, which is a larger cluster, follow each other.

    A pass over the nodes in the store's order then finds most of their neighbours' rows in the processor's cache.
    """
    community_of_cluster = np.zeros(int(clusters.max()) + 1, np.int32)
    np.maximum.at(community_of_cluster, clusters, communities)
    new_numbers = np.empty_like(community_of_cluster)
    new_numbers[community_of_cluster.argsort(kind="stable")] = np.arange(len(new_numbers), dtype=np.int32)
    return new_numbers[clusters]


def _sweep(
    level: Level,
    sizes: np.ndarray,
    cap: float,
    parts: np.ndarray,
    labels: np.ndarray,
    cluster_sizes: np.ndarray,
    favourites: np.ndarray,
    key: int,
) -> int:
    """Offers every node a move, and returns how many moved.

    In a large graph, a block's nodes take turns, by a hash. The ranks' threads count the votes of all the nodes of one
    turn, and only then does every rank move them all. So neighbours seldom choose at the same time, and neither the
    threads nor the ranks change the result.
    """
    choices = labels.copy()
    state = sizes, cap, parts, labels, cluster_sizes, favourites, key, choices
    if not level.is_large:
        return _propagate_labels(0, len(level), *level.arrays, *state, _AT_ONCE)
    num_moved = 0
    for span in level.iterate_blocks("clustering"):
        for turn in range(_TURNS):
            level.map_spans(_propagate_labels, *state, turn, span=span, piece_edges=_TURN_PIECE_EDGES)
            movers = _gather_movers(level.work.team, span, labels, choices)
            num_moved += _move_to_choices(movers, sizes, cap, labels, cluster_sizes, choices)
    return num_moved


def _gather_movers(team: Team, span: tuple[int, int], labels: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """Returns the nodes of all ranks that have chosen another cluster, in order. `choices` gets what they chose."""
    own = span[0] + np.flatnonzero(choices[slice(*span)] != labels[slice(*span)])
    if team.size == 1:
        return own
    packed = team.concatenate(own << 32 | choices[own])
    packed.sort()
    movers = packed >> 32
    choices[movers] = packed.astype(np.int32)
    return movers


@compiled(inline="always")
def _move_to_choice(
    node: int, sizes: np.ndarray, cap: float, labels: np.ndarray, cluster_sizes: np.ndarray, choices: np.ndarray
) -> bool:
    """Moves a node to the other cluster that it chose, and returns True, if that still has room."""
    choice = choices[node]
    has_room = cluster_sizes[choice] + sizes[node] <= cap
    if has_room:
        cluster_sizes[labels[node]] -= sizes[node]
        cluster_sizes[choice] += sizes[node]
        labels[node] = choice
    choices[node] = labels[node]
    return has_room


@compiled
def _move_to_choices(
    nodes: np.ndarray, sizes: np.ndarray, cap: float, labels: np.ndarray, cluster_sizes: np.ndarray, choices: np.ndarray
) -> int:
    num_moved = 0
    for node in nodes:
        num_moved += _move_to_choice(node, sizes, cap, labels, cluster_sizes, choices)
    return num_moved


@compiled
def _propagate_labels(
    first: int,
    last: int,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    cap: float,
    parts: np.ndarray,
    labels: np.ndarray,
    cluster_sizes: np.ndarray,
    favourites: np.ndarray,
    key: int,
    choices: np.ndarray,
    turn: int,
) -> int:
    """Lets the nodes from `first` to `last` whose turn it is choose the cluster with most votes and room.

    A label is the number of the node that began the cluster. `favourites` gets each node's best cluster, full or not.
    With the turn `_AT_ONCE`, every node chooses and moves at once, and the result is how many moved.
    """
    # Votes go into a table as small as the node's degree allows, which stays in the fastest cache.
    slot_labels = np.full(4 * _MOST_NEIGHBOURS, -1, np.int32)
    votes = np.zeros(4 * _MOST_NEIGHBOURS, np.float32)
    neighbour_labels = np.empty(_MOST_NEIGHBOURS, np.int32)
    used_slots = np.empty(_MOST_NEIGHBOURS, np.uint32)
    num_moved = 0
    for node in range(first, last):
        start = offsets[node]
        degree = offsets[node + 1] - offsets[node]
        if not degree or (turn != _AT_ONCE and np.int64(mix(key + node) >> np.uint64(32)) % _TURNS != turn):
            continue
        stride = 1 + (degree - 1) // _MOST_NEIGHBOURS
        num_voters = degree // stride
        bits = 6
        num_used = 0
        while 1 << bits < 4 * num_voters:
            bits += 1
        for k in range(num_voters):  # Apart from the counting, so that the waits for memory overlap.
            neighbour_labels[k] = labels[np.uint32(neighbours[np.uint64(start + k * stride)])]
        current = labels[node]
        current_votes = np.float32(0)
        most_votes = np.float32(0)
        for k in range(num_voters):
            label = neighbour_labels[k]
            slot = np.uint32(np.uint32(np.int64(label) * 0x9E3779B1) >> (32 - bits))
            while slot_labels[slot] != label and slot_labels[slot] >= 0:
                slot = np.uint32((slot + 1) & ((1 << bits) - 1))
            used_slots[num_used] = slot
            num_used += slot_labels[slot] < 0
            weight = weights[start + k * stride] if len(weights) else np.float32(1)
            slot_labels[slot] = label
            votes[slot] += weight
            current_votes += weight * np.float32(label == current)
        best = current
        best_score = current_votes + 0.5
        for k in range(num_used):
            label = slot_labels[used_slots[k]]
            total = votes[used_slots[k]]
            slot_labels[used_slots[k]] = -1
            votes[used_slots[k]] = 0
            if total > most_votes:
                most_votes = total
                favourites[node] = label
            if total + 1 > best_score and total > current_votes:
                score = total + 0.5 + 0.5 * chance(key, node, label)  # Weights are whole, so this only breaks ties.
                if (
                    score > best_score
                    and cluster_sizes[label] + sizes[node] <= cap
                    and (not len(parts) or parts[label] == parts[node])
                ):
                    best = label
                    best_score = score
        choices[node] = best
        if turn == _AT_ONCE and best != current:
            num_moved += _move_to_choice(node, sizes, cap, labels, cluster_sizes, choices)
    return num_moved


@compiled
def _group_leftovers(
    sizes: np.ndarray,
    cap: float,
    parts: np.ndarray,
    labels: np.ndarray,
    cluster_sizes: np.ndarray,
    favourites: np.ndarray,
) -> None:
    """Groups the lone nodes that wanted the same cluster, or have no neighbours, and numbers the clusters from 0.

    Without this, the leaves of a hub would never coarsen.
    """
    num_nodes = len(labels)
    members = np.zeros(num_nodes, np.int32)
    for label in labels:
        members[label] += 1
    open_cluster = np.full(num_nodes + (parts.max() + 1 if len(parts) else 1), -1, np.int32)
    for node in range(num_nodes):
        if members[labels[node]] == 1:
            part = parts[node] if len(parts) else 0
            favourite = favourites[node]
            favourite = num_nodes + part if favourite < 0 or (len(parts) and parts[favourite] != part) else favourite
            if open_cluster[favourite] >= 0 and cluster_sizes[open_cluster[favourite]] + sizes[node] <= cap:
                labels[node] = open_cluster[favourite]
                cluster_sizes[open_cluster[favourite]] += sizes[node]
            open_cluster[favourite] = labels[node]
    new_labels = members  # The counts are no longer needed.
    new_labels[:] = -1
    num_clusters = 0
    for node in range(num_nodes):
        if new_labels[labels[node]] < 0:
            new_labels[labels[node]] = num_clusters
            num_clusters += 1
        labels[node] = new_labels[labels[node]]
