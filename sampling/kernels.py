"""The sampler's compiled loops. Every random choice is a function of a key and a node."""

import numpy as np
from numba import carray

from partition.caching import compiled
from partition.mixing import fraction, fractions, random_bits
from unified.ops.compiled import in_parallel, pointer, prefetch

_AHEAD = 16
_SLOTS_PER_ENTRY = 16
_FEISTEL_ROUNDS = 12
_LOW_BITS = 2**31 - 1


@compiled
def _below(bound: int, stream: int, draw: int) -> int:
    return int(fraction(stream, draw) * bound)


def random_integers(bound: int | np.ndarray, key: int, counters: np.ndarray) -> np.ndarray:
    """For each counter, a whole number under the bound."""
    return (fractions(key, counters.ravel()).reshape(counters.shape) * bound).astype(np.int64)


@compiled
def draw_edges(
    first: int,
    last: int,
    nodes: np.ndarray,
    spans: np.ndarray,
    lists: np.ndarray,
    offsets: np.ndarray,
    key: int,
    edges: np.ndarray,
    sources: np.ndarray,
) -> None:
    """Fills each node's run of `edges` with a uniform choice from its span, and of `sources` with their sources.

    `lists` has the address of each node's stored sources. They are read some nodes after they were chosen and
    prefetched, so that choosing hides the wait for memory.
    """
    for i in range(first, last + _AHEAD):
        if i < last:
            at, count, degree = offsets[i], offsets[i + 1] - offsets[i], spans[i, 1] - spans[i, 0]
            stream = np.int64(random_bits(key, nodes[i]))
            if count == degree:
                for k in range(count):
                    edges[at + k] = k
                prefetch(lists[i])
            elif count * count <= 16 * degree:  # Floyd's algorithm: count^2 steps, however large the hub.
                for k in range(count):
                    top = degree - count + k
                    pick, taken = _below(top + 1, stream, k), False
                    for earlier in range(k):
                        taken |= edges[np.uint64(at + earlier)] == pick
                    pick = top if taken else pick
                    edges[np.uint64(at + k)] = pick
                    prefetch(lists[i] + pick * sources.itemsize)
            else:  # Selection sampling: one step for each edge.
                end = at + count
                for k in range(degree):
                    if at < end:
                        edges[at] = k
                        at += _below(degree - k, stream, k) < end - at
        behind = i - _AHEAD
        if behind >= first:
            stored, begin = pointer(lists[behind], sources), spans[behind, 0]
            for slot in range(np.uint64(offsets[behind]), np.uint64(offsets[behind + 1])):
                sources[slot] = stored[edges[slot]]
                edges[slot] += begin


@compiled
def draw_by_chance(
    first: int,
    last: int,
    nodes: np.ndarray,
    spans: np.ndarray,
    lists: np.ndarray,
    weights: np.ndarray,
    removed: np.ndarray,
    fanout: int,
    key: int,
    by_source: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Takes each edge with the chance min(1, c * weight), where c makes a node's chances add up to the fanout.

    `weights` has the address of each node's weights, or is empty. If `by_source`, an edge's random number is its
    source's, so nodes tend to choose the same neighbours. Otherwise the draw is systematic, and takes exactly the
    fanout. Returns how many each node took, the edges, and one over their chances.
    """
    counts, taken = np.zeros(last - first, np.int64), 0
    edges, boosts, own = np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.float32)
    for i in range(first, last):
        begin, degree = spans[i, 0], spans[i, 1] - spans[i, 0]
        if len(own) < degree:
            own = np.empty(2 * degree, np.float32)
        if len(edges) < taken + degree:
            edges = np.concatenate((edges, np.empty(taken + degree, np.int64)))
            boosts = np.concatenate((boosts, np.empty(taken + degree, np.float32)))
        given = pointer(weights[i] if len(weights) else 0, own)
        for k in range(degree):
            own[k] = given[k] if len(weights) else 1
        for at in range(np.searchsorted(removed, begin), np.searchsorted(removed, begin + degree)):
            own[removed[at] - begin] = 0
        scale, sources = _scale(own[:degree], fanout), pointer(lists[i], np.empty(0, np.int32))
        owed = fraction(key, nodes[i])
        for k in range(degree):
            chance = min(1.0, scale * own[k])
            owed += chance
            if fraction(key, sources[k]) < chance if by_source else owed >= 1:
                edges[taken], boosts[taken] = begin + k, 1 / chance
                owed, taken = owed - 1, taken + 1
                counts[i - first] += 1
    return counts, edges[:taken], boosts[:taken]


@compiled
def _scale(weights: np.ndarray, fanout: int) -> float:
    """Each round sets aside the edges that have become certain, and shares the rest of the fanout anew."""
    scale, before = 0.0, -1
    while True:
        certain, others, rest = 0, 0, 0.0
        for weight in weights:
            sure = scale * weight >= 1
            certain, others, rest = certain + sure, others + (weight > 0 and not sure), rest + weight * (not sure)
        if certain + others <= fanout:
            return 1e200
        if certain <= before or certain >= fanout:
            return scale
        scale, before = (fanout - certain) / rest, certain


@compiled
def count_up_to(lists: np.ndarray, spans: np.ndarray, values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """How many entries of each rising list, of the type of `like`, are at most its value."""
    counts = np.empty(len(lists), np.int64)
    for i in range(len(lists)):
        counts[i] = np.searchsorted(carray(pointer(lists[i], like), spans[i, 1] - spans[i, 0]), values[i], "right")
    return counts


@compiled
def mark_sources(lists: np.ndarray, spans: np.ndarray, marks: np.ndarray) -> None:
    for i in range(len(lists)):
        for source in carray(pointer(lists[i], np.empty(0, np.int32)), spans[i, 1] - spans[i, 0]):
            if 0 <= source < len(marks) and not marks[source]:
                marks[source] = 1


@compiled
def sieve_of(members: np.ndarray) -> np.ndarray:
    """Flags by hash, which turn away most of what is no member before any search."""
    bits = _bits_for(8 * len(members))
    sieve = np.zeros(1 << bits, np.bool_)
    for member in members:
        sieve[_slot(member, bits)] = True
    return sieve


@compiled
def edges_within(
    first: int,
    last: int,
    tags: np.ndarray,
    spans: np.ndarray,
    lists: np.ndarray,
    members: np.ndarray,
    sieve: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's edges whose `tag << 32 | source` is among the rising `members`: how many, and which."""
    counts, edges, taken, bits = np.zeros(last - first, np.int64), np.empty(0, np.int64), 0, _bits_for(len(sieve))
    for i in range(first, last):
        begin, tag, before = spans[i, 0], tags[i] << 32, taken
        sources = carray(pointer(lists[i], np.empty(0, np.int32)), spans[i, 1] - begin)
        own = members[np.searchsorted(members, tag) : np.searchsorted(members, tag | 0xFFFFFFFF)]
        if len(edges) < taken + len(sources):
            edges = np.concatenate((edges, np.empty(taken + len(sources), np.int64)))
        if len(sources) > 32 * len(own):  # A hub: look the members up in its list.
            for member in own:
                k = np.searchsorted(sources, member - tag)
                while k < len(sources) and sources[k] == member - tag:
                    edges[taken], taken, k = begin + k, taken + 1, k + 1
        else:
            for k in range(len(sources)):
                member = tag | sources[k]
                if sieve[_slot(member, bits)] and own[np.searchsorted(own[:-1], member)] == member:
                    edges[taken], taken = begin + k, taken + 1
        counts[i - first] = taken - before
    return counts, edges[:taken]


def relabel(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes in order of first appearance, and each entry's place among them.

    Time and memory follow the batch, not the graph: a slot for every node is used only where that is no worse.
    """
    bound = int(nodes.view(np.uint64).max(initial=0)) + 1  # Unsigned, so that a damaged store cannot index below 0.
    if bound > _SLOTS_PER_ENTRY * len(nodes):
        return _relabel_by_hash(nodes, bound > _LOW_BITS)
    distinct, table, places = _distinct(nodes, bound), np.empty(bound, np.uint32), np.empty(len(nodes), np.int64)
    in_parallel(_enter, len(distinct), distinct, table)
    in_parallel(_look_up, len(nodes), nodes, table, places)
    return distinct, places


@compiled
def _distinct(nodes: np.ndarray, bound: int) -> np.ndarray:
    """Only this must go in order, and a bit for each node stays in the cache."""
    seen, distinct, found = np.zeros(bound // 8 + 1, np.uint8), np.empty(len(nodes), np.int64), 0
    for node in nodes:
        place, bit = np.uint64(node >> 3), 1 << (node & 7)
        known = seen[place]
        seen[place], distinct[np.uint64(found)] = known | bit, node
        found += known & bit == 0
    return distinct[:found]


@compiled
def _enter(first: int, last: int, distinct: np.ndarray, table: np.ndarray) -> None:
    for place in range(np.uint64(first), np.uint64(last)):
        table[np.uint64(distinct[place])] = place


@compiled
def _look_up(first: int, last: int, nodes: np.ndarray, table: np.ndarray, places: np.ndarray) -> None:
    for entry in range(np.uint64(first), np.uint64(last)):
        places[entry] = table[np.uint64(nodes[entry])]


@compiled
def _relabel_by_hash(nodes: np.ndarray, wide: bool) -> tuple[np.ndarray, np.ndarray]:
    """An entry of the table packs a node's low bits above its place. Only if `wide` has it any others."""
    count, bits = len(nodes), _bits_for(len(nodes) + len(nodes) // 2)
    table = np.full(1 << bits, -1, np.int64)
    mask, start = len(table) - 1, np.int64(table.ctypes.data)
    distinct, places, found = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for i in range(count):
        prefetch(start + 8 * _slot(nodes[min(i + _AHEAD, count - 1)], bits))
        node, low = nodes[i], nodes[i] & _LOW_BITS
        slot = _slot(node, bits)
        while table[slot] >= 0 and (table[slot] >> 32 != low or (wide and distinct[table[slot] & 0xFFFFFFFF] != node)):
            slot = (slot + 1) & mask
        new = table[slot] < 0
        entry = (low << 32 | found) if new else table[slot]
        table[slot], distinct[found], places[i] = entry, node, entry & 0xFFFFFFFF
        found += new
    return distinct[:found], places


@compiled
def _bits_for(slots: int) -> int:
    bits = 4
    while (1 << bits) < slots:
        bits += 1
    return bits


@compiled
def _slot(node: int, bits: int) -> np.int64:
    return np.int64((np.uint64(node) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))


@compiled
def permutation_slice(first: int, last: int, count: int, key: int) -> np.ndarray:
    """Entries `first` to `last` of a random permutation of `count` numbers, without making the others.

    A Feistel network permutes the next power of four; values past `count` are sent through it again.
    """
    half = 3
    while 1 << (2 * half) < count:
        half += 1
    mask = (1 << half) - 1
    out = np.empty(last - first, np.int64)
    for i in range(first, last):
        value = i
        while True:
            left, right = value >> half, value & mask
            for turn in range(_FEISTEL_ROUNDS):
                left, right = (
                    right,
                    left ^ _below(mask + 1, key, right * _FEISTEL_ROUNDS + turn),
                )
            value = left << half | right
            if value < count:
                break
        out[i - first] = value
    return out
