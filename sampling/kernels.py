"""The sampler's compiled loops. Every random choice is a function of a key and a node."""

import numpy as np
from numba import njit

from unified.ops.compiled import prefetch, random_bits

_AHEAD = 16
_FEISTEL_ROUNDS = 12


@njit(cache=True, nogil=True)
def _below(bound: int, stream: int, draw: int) -> int:
    return int(np.int64(random_bits(stream, draw) >> np.uint64(11)) * 2.0**-53 * bound)


@njit(cache=True, nogil=True)
def choose_edges(
    first: int,
    last: int,
    nodes: np.ndarray,
    spans: np.ndarray,
    offsets: np.ndarray,
    key: int,
    out: np.ndarray,
) -> None:
    """Fills each node's run of `out` with a uniform choice, without replacement, of the edges in its span."""
    for i in range(first, last):
        begin, degree = spans[i, 0], spans[i, 1] - spans[i, 0]
        at, count = offsets[i], offsets[i + 1] - offsets[i]
        stream = np.int64(random_bits(key, nodes[i]))
        if count == degree:
            for k in range(count):
                out[at + k] = begin + k
        elif count * count <= 16 * degree:  # Floyd's algorithm: count^2 steps, however large the hub.
            for k in range(count):
                top = degree - count + k
                edge, taken = begin + _below(top + 1, stream, k), False
                for earlier in range(k):
                    taken |= out[at + earlier] == edge
                out[at + k] = begin + top if taken else edge
        else:  # Selection sampling: one step for each edge.
            end = at + count
            for k in range(degree):
                if at < end:
                    out[at] = begin + k
                    at += _below(degree - k, stream, k) < end - at


@njit(cache=True, nogil=True)
def relabel(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes in order of first appearance, and each entry's place among them.

    The hash table is sized by the batch, not the graph. An entry packs a node above its place.
    """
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
                    left ^ (np.int64(random_bits(key, right * _FEISTEL_ROUNDS + turn)) & mask),
                )
            value = left << half | right
            if value < count:
                break
        out[i - first] = value
    return out
