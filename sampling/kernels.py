"""The samplers' compiled loops. Every random choice is a function of a key and a node.

A kernel whose first arguments are `first` and `last` works on that range of its rows, so that `in_parallel` can share
them among threads. `spans` is [nodes, 2]: the number of each node's first in-edge, and of the one after its last.
`lists` has the memory address of each span's first stored value, as `Column.starts` gives it.
"""

import numpy as np
from numba import carray

from partition.caching import compiled
from partition.mixing import fraction, fractions, random_bits
from unified.ops.compiled import pointer, prefetch

_AHEAD = 16  # how many iterations a prefetch comes before its read
_SLOTS_PER_ENTRY = 16
_FEISTEL_ROUNDS = 12
_LOW_BITS = 2**31 - 1


@compiled(internal=True)
def _random_integer(bound: int, stream: int, draw: int) -> int:
    return int(fraction(stream, draw) * bound)


def random_integers(bound: int | np.ndarray, key: int, counters: np.ndarray) -> np.ndarray:
    """Returns an integer in [0, bound) for each counter. The same key and counter always give the same one."""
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
    """Draws in-edges uniformly, without replacement. Writes their `sources` and, unless it is empty, their `edges`.

    Node i's results go from `offsets[i]` to `offsets[i + 1]`, which also says how many it draws. At first `sources`
    gets their positions among the node's edges. They are read some nodes later, so that choosing hides the wait.
    """
    for i in range(first, last + _AHEAD):
        if i < last:
            at = offsets[i]
            count = offsets[i + 1] - at
            degree = spans[i, 1] - spans[i, 0]
            stream = np.int64(random_bits(key, nodes[i]))
            stored_at = lists[i]
            if count == degree:
                for k in range(count):
                    sources[np.uint64(at + k)] = k
                prefetch(stored_at)
            elif count * count <= 16 * degree:  # Floyd's algorithm: count^2 steps at most, however large the hub.
                sieve = 0  # It has a bit for each pick so far, modulo 64.
                for k in range(count):
                    top = degree - count + k
                    pick = _random_integer(top + 1, stream, k)
                    if sieve >> (pick & 63) & 1:
                        earlier = at
                        while earlier < at + k and sources[np.uint64(earlier)] != pick:
                            earlier += 1
                        pick = top if earlier < at + k else pick
                    sieve |= 1 << (pick & 63)
                    sources[np.uint64(at + k)] = pick
                    prefetch(stored_at + pick * sources.itemsize)
            else:  # Selection sampling: one step for each edge.
                end = at + count
                for k in range(degree):
                    if at < end:
                        sources[at] = k
                        at += _random_integer(degree - k, stream, k) < end - at
        behind = i - _AHEAD
        if behind >= first:
            stored = pointer(lists[behind], sources)
            for slot in range(np.uint64(offsets[behind]), np.uint64(offsets[behind + 1])):
                position = sources[slot]
                sources[slot] = stored[position]
                if len(edges):
                    edges[slot] = spans[behind, 0] + position


@compiled
def draw_edges_by_probability(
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
    """Takes each edge with probability min(1, c * weight), where c makes a node's probabilities add up to the fanout.

    `weights` has the address of each node's edge weights, or is empty if all weigh 1. The sorted edges `removed` are
    never taken. If `by_source`, an edge's random number is its source's, so nodes tend to choose the same neighbours
    (LABOR). Otherwise this is systematic sampling, which takes exactly the fanout.

    Returns how many edges each node took, their numbers, and their inverse probabilities.
    """
    counts = np.zeros(last - first, np.int64)
    num_taken = 0
    edges = np.empty(0, np.int64)
    inverse_probabilities = np.empty(0, np.float32)
    edge_weights = np.empty(0, np.float32)
    for i in range(first, last):
        begin = spans[i, 0]
        degree = spans[i, 1] - spans[i, 0]
        if len(edge_weights) < degree:
            edge_weights = np.empty(2 * degree, np.float32)
        if len(edges) < num_taken + degree:
            edges = np.concatenate((edges, np.empty(num_taken + degree, np.int64)))
            inverse_probabilities = np.concatenate((inverse_probabilities, np.empty(num_taken + degree, np.float32)))
        stored_weights = pointer(weights[i] if len(weights) else 0, edge_weights)
        for k in range(degree):
            edge_weights[k] = stored_weights[k] if len(weights) else 1
        for at in range(np.searchsorted(removed, begin), np.searchsorted(removed, begin + degree)):
            edge_weights[removed[at] - begin] = 0
        scale = _find_probability_scale(edge_weights[:degree], fanout)
        sources = pointer(lists[i], np.empty(0, np.int32))
        cumulative = fraction(key, nodes[i])
        for k in range(degree):
            probability = min(1.0, scale * edge_weights[k])
            cumulative += probability
            is_taken = fraction(key, sources[k]) < probability if by_source else cumulative >= 1
            if is_taken:
                edges[num_taken] = begin + k
                inverse_probabilities[num_taken] = 1 / probability
                cumulative -= 1
                num_taken += 1
                counts[i - first] += 1
    return counts, edges[:num_taken], inverse_probabilities[:num_taken]


@compiled
def _find_probability_scale(weights: np.ndarray, fanout: int) -> float:
    """Returns the c for which the values min(1, c * weight) add up to the fanout.

    Each round sets aside the edges that have become certain, and shares the rest of the fanout among the others.
    """
    scale = 0.0
    num_certain_before = -1
    while True:
        num_certain = num_uncertain = 0
        uncertain_weight = 0.0
        for weight in weights:  # It has no branches, for speed.
            is_certain = scale * weight >= 1
            num_certain += is_certain
            num_uncertain += weight > 0 and not is_certain
            uncertain_weight += weight * (not is_certain)
        if num_certain + num_uncertain <= fanout:
            return 1e200  # Every edge that has any weight is taken.
        if num_certain <= num_certain_before or num_certain >= fanout:
            return scale
        scale = (fanout - num_certain) / uncertain_weight
        num_certain_before = num_certain


@compiled
def count_up_to(lists: np.ndarray, spans: np.ndarray, values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Counts the entries of sorted list i that are at most `values[i]`. The lists have the dtype of `like`."""
    counts = np.empty(len(lists), np.int64)
    for i in range(len(lists)):
        counts[i] = np.searchsorted(carray(pointer(lists[i], like), spans[i, 1] - spans[i, 0]), values[i], "right")
    return counts


@compiled
def find_spans_in(members: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Returns `np.searchsorted(members, spans)`, quickly where there are many spans and most hold no member."""
    found = np.empty_like(spans)
    for i in range(len(spans)):
        at = 0
        length = len(members)
        while length > 1:  # A binary search with no branch.
            half = length >> 1
            at += half * (members[np.uint64(at + half)] < spans[i, 0])
            length -= half
        for end in range(2):
            while at < len(members) and members[np.uint64(at)] < spans[i, end]:
                at += 1
            found[i, end] = at
    return found


@compiled
def mark_sources(
    lists: np.ndarray, spans: np.ndarray, src_types: np.ndarray, first_nodes: np.ndarray, marks: np.ndarray
) -> None:
    """Sets the mark of the source of every edge in the spans. Type t's marks start at `first_nodes[t]`."""
    for i in range(len(lists)):
        first = first_nodes[src_types[i]]
        count = first_nodes[src_types[i] + 1] - first
        for source in carray(pointer(lists[i], np.empty(0, np.int32)), spans[i, 1] - spans[i, 0]):
            if 0 <= source < count and not marks[first + source]:
                marks[first + source] = 1


@compiled
def build_sieve(members: np.ndarray) -> np.ndarray:
    """Returns a Bloom filter with one hash, which turns away most non-members before any search."""
    bits = _bits_for(8 * len(members))
    sieve = np.zeros(1 << bits, np.bool_)
    for member in members:
        sieve[_hash_slot(member, bits)] = True
    return sieve


@compiled
def select_edges_from(
    first: int,
    last: int,
    tags: np.ndarray,
    spans: np.ndarray,
    lists: np.ndarray,
    members: np.ndarray,
    sieve: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the edges whose `tag << 32 | source` is in the sorted `members`. Returns each node's count, and them."""
    counts = np.zeros(last - first, np.int64)
    edges = np.empty(0, np.int64)
    taken = 0
    bits = _bits_for(len(sieve))
    for i in range(first, last):
        begin = spans[i, 0]
        tag = tags[i] << 32
        taken_before = taken
        sources = carray(pointer(lists[i], np.empty(0, np.int32)), spans[i, 1] - begin)
        tagged = members[np.searchsorted(members, tag) : np.searchsorted(members, tag | 0xFFFFFFFF)]
        if len(edges) < taken + len(sources):
            edges = np.concatenate((edges, np.empty(taken + len(sources), np.int64)))
        if len(sources) > 32 * len(tagged):  # A hub: look the members up in its list.
            for member in tagged:
                k = np.searchsorted(sources, member - tag)
                while k < len(sources) and sources[k] == member - tag:
                    edges[taken] = begin + k
                    taken += 1
                    k += 1
        else:
            for k in range(len(sources)):
                member = tag | sources[k]
                if sieve[_hash_slot(member, bits)] and tagged[np.searchsorted(tagged[:-1], member)] == member:
                    edges[taken] = begin + k
                    taken += 1
        counts[i - first] = taken - taken_before
    return counts, edges[:taken]


def relabel(*pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct nodes of some arrays in order of first appearance, and each entry's index among them.

    Time and memory follow the batch, not the graph: a slot for every node is used only where that is no worse.
    """
    count = sum(map(len, pieces))
    # Unsigned, so that a damaged store cannot index below 0.
    bound = 1 + max(int(piece.view(f"u{piece.itemsize}").max(initial=0)) for piece in pieces)
    if bound > min(_SLOTS_PER_ENTRY * count, _LOW_BITS):
        return _relabel_by_hash(np.concatenate(pieces, dtype=np.int64), bound > _LOW_BITS)
    seen = np.zeros(bound // 8 + 1, np.uint8)
    table = np.empty(bound, np.uint32)
    distinct = np.empty(count, np.int64)
    indices = np.empty(count, np.int64)
    num_distinct = 0
    start = 0
    for piece in pieces:
        num_distinct = _relabel_by_table(piece, seen, table, distinct, num_distinct, indices[start:])
        start += len(piece)
    return distinct[:num_distinct], indices


@compiled
def _relabel_by_table(
    nodes: np.ndarray, seen: np.ndarray, table: np.ndarray, distinct: np.ndarray, num_distinct: int, indices: np.ndarray
) -> int:
    """Adds the new nodes to `distinct`, and returns its length. `table` has the index of each node that has been seen.

    It need not be cleared, since `seen` has a bit for each node. No step has a branch.
    """
    table_address = np.int64(table.ctypes.data)
    for entry in range(len(nodes)):
        prefetch(table_address + 4 * np.int64(nodes[np.uint64(min(entry + 4 * _AHEAD, len(nodes) - 1))]))
        node = np.int64(nodes[entry])
        byte = np.uint64(node >> 3)
        bits = np.int64(seen[byte])
        seen[byte] = bits | 1 << (node & 7)
        is_old = bits >> (node & 7) & 1
        index = num_distinct + (np.int64(table[np.uint64(node)]) - num_distinct & -is_old)
        table[np.uint64(node)] = index
        indices[entry] = index
        distinct[np.uint64(num_distinct)] = node  # If it is old, the next node overwrites it.
        num_distinct += 1 - int(is_old)
    return num_distinct


@compiled
def _relabel_by_hash(nodes: np.ndarray, wide: bool) -> tuple[np.ndarray, np.ndarray]:
    """Relabels with a hash table, whose entries are `a node's low 31 bits << 32 | its index`.

    `wide` says that some nodes have higher bits too, so that a match of the low bits must be confirmed.
    """
    count = len(nodes)
    bits = _bits_for(len(nodes) + len(nodes) // 2)
    table = np.full(1 << bits, -1, np.int64)
    mask = len(table) - 1
    start = np.int64(table.ctypes.data)
    distinct = np.empty(count, np.int64)
    indices = np.empty(count, np.int64)
    num_distinct = 0
    for i in range(count):
        prefetch(start + 8 * _hash_slot(nodes[min(i + _AHEAD, count - 1)], bits))
        node = nodes[i]
        low = node & _LOW_BITS
        slot = _hash_slot(node, bits)
        while table[slot] >= 0 and (table[slot] >> 32 != low or (wide and distinct[table[slot] & 0xFFFFFFFF] != node)):
            slot = (slot + 1) & mask
        is_new = table[slot] < 0
        entry = (low << 32 | num_distinct) if is_new else table[slot]
        table[slot] = entry
        distinct[num_distinct] = node
        indices[i] = entry & 0xFFFFFFFF
        num_distinct += is_new
    return distinct[:num_distinct], indices


@compiled(internal=True)
def _bits_for(slots: int) -> int:
    """Returns the base-2 logarithm of the smallest hash table that has this many slots."""
    bits = 4
    while (1 << bits) < slots:
        bits += 1
    return bits


@compiled(internal=True)
def _hash_slot(node: int, bits: int) -> np.int64:
    """Returns a node's slot in a table of 2^bits, by Fibonacci hashing."""
    return np.int64((np.uint64(node) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))


@compiled
def permutation_slice(first: int, last: int, count: int, key: int) -> np.ndarray:
    """Returns entries `first` to `last` of a random permutation of `range(count)`, without making the others.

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
                left, right = right, left ^ _random_integer(mask + 1, key, right * _FEISTEL_ROUNDS + turn)
            value = left << half | right
            if value < count:
                break
        out[i - first] = value
    return out
