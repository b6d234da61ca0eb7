"""The sampler's compiled loops. Every random choice is a function of a key and a node."""

import numpy as np
from numba import njit

from unified.ops.compiled import pointer, prefetch, random_bits

_AHEAD = 16
_SLOTS_PER_ENTRY = 16
_FEISTEL_ROUNDS = 12


@njit(cache=True, nogil=True)
def _below(bound: int, stream: int, draw: int) -> int:
    return int(np.int64(random_bits(stream, draw) >> np.uint64(11)) * 2.0**-53 * bound)


@njit(cache=True, nogil=True)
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


def relabel(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes in order of first appearance, and each entry's place among them.

    Time and memory follow the batch, not the graph: a slot for every node is used only where that is no worse.
    """
    bound = int(nodes.view(np.uint64).max(initial=0)) + 1  # Unsigned, so that a damaged store cannot index below 0.
    return _relabel_directly(nodes, bound) if bound <= _SLOTS_PER_ENTRY * len(nodes) else _relabel_by_hash(nodes)


@njit(cache=True, nogil=True)
def _relabel_directly(nodes: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    count, table = len(nodes), np.zeros(bound, np.uint32)  # A place plus one.
    start = np.int64(table.ctypes.data)
    distinct, places, found = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for i in range(count):
        prefetch(start + 4 * nodes[np.uint64(min(i + 2 * _AHEAD, count - 1))])
        node = np.uint64(nodes[i])
        known = np.int64(table[node])
        entry = known + (known == 0) * (found + 1)
        table[node], distinct[np.uint64(found)], places[i] = entry, node, entry - 1
        found += known == 0
    return distinct[:found], places


@njit(cache=True, nogil=True)
def _relabel_by_hash(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An entry of the table packs a node above its place."""
    count, bits = len(nodes), 4
    while (1 << bits) < count + count // 2:
        bits += 1
    table = np.full(1 << bits, -1, np.int64)
    mask, start = len(table) - 1, np.int64(table.ctypes.data)
    distinct, places, found = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for i in range(count):
        prefetch(start + 8 * _slot(nodes[min(i + _AHEAD, count - 1)], bits))
        node = nodes[i]
        slot = _slot(node, bits)
        while table[slot] >= 0 and table[slot] >> 32 != node:
            slot = (slot + 1) & mask
        new = table[slot] < 0
        entry = (node << 32 | found) if new else table[slot]
        table[slot], distinct[found], places[i] = entry, node, entry & 0xFFFFFFFF
        found += new
    return distinct[:found], places


@njit(cache=True, nogil=True)
def _slot(node: int, bits: int) -> np.int64:
    return np.int64((np.uint64(node) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))


@njit(cache=True, nogil=True)
def shuffled(first: int, last: int, count: int, key: int) -> np.ndarray:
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
