"""Edge lists to compressed sparse columns: for each node, the sorted sources of its in-edges."""

import numpy as np
from numba import njit, prange


def build_csc(
    src: np.ndarray, dst: np.ndarray, num_dst: int, data: dict[str, np.ndarray], mirror: bool
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Returns offsets, sources, and `data` aligned with them. The order of the rows does not matter.

    With `mirror`, each row pairs off with one reverse row of equal data, and unpaired rows other than loops
    gain one: an edge listed a times one way and b times the other is stored max(a, b) times each way.
    """
    if data:
        content = np.hstack(
            [np.ascontiguousarray(v).reshape(len(v), *v.shape[1:] or [1]).view(np.uint8) for v in data.values()]
        )
        _, examples, kinds = np.unique(content.view(f"V{content.shape[1]}")[:, 0], True, True)
    else:
        examples, kinds = np.zeros(1, np.int64), np.empty(0, np.int64)
    count = max(len(examples), 1)
    offsets, keys = _bucket(src, dst, num_dst, kinds, count, mirror)
    _sort_buckets(offsets, keys)
    keys = keys[: _pair_off(offsets, keys, False)]
    if not data:
        return offsets, keys.astype(np.int32), {}
    rows = examples[keys % count]
    return offsets, (keys // count).astype(np.int32), {name: values[rows] for name, values in data.items()}


def simple_graph(src: np.ndarray, dst: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The undirected graph without loops or parallel edges, which is what a partitioner takes."""
    offsets, keys = _bucket(src, dst, count, np.empty(0, np.int64), 1, True)
    _sort_buckets(offsets, keys)
    return offsets, keys[: _pair_off(offsets, keys, True)].astype(np.int32)


@njit(cache=True)
def _bucket(
    src: np.ndarray, dst: np.ndarray, num_dst: int, kinds: np.ndarray, num_kinds: int, mirror: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Groups rows by destination, each as a key that packs (source, kind of data, is a mirror image)."""
    offsets = np.zeros(num_dst + 1, np.int64)
    for row in range(len(src)):
        offsets[dst[row] + 1] += 1
        if mirror and src[row] != dst[row]:
            offsets[src[row] + 1] += 1
    offsets = np.cumsum(offsets)
    cursor = offsets[:-1].copy()
    keys = np.empty(offsets[-1], np.int64)
    for row in range(len(src)):
        u, v = np.int64(src[row]), np.int64(dst[row])
        kind = kinds[row] if len(kinds) else 0
        keys[cursor[v]] = (u * num_kinds + kind) * 2
        cursor[v] += 1
        if mirror and u != v:
            keys[cursor[u]] = (v * num_kinds + kind) * 2 + 1
            cursor[u] += 1
    return offsets, keys


@njit(cache=True, parallel=True)
def _sort_buckets(offsets: np.ndarray, keys: np.ndarray) -> None:
    for node in prange(len(offsets) - 1):
        keys[offsets[node] : offsets[node + 1]].sort()


@njit(cache=True)
def _pair_off(offsets: np.ndarray, keys: np.ndarray, simple: bool) -> int:
    """Compacts both arrays in place and strips the mirror bit. Returns how many keys are left."""
    read = write = 0
    for node in range(len(offsets) - 1):
        end = offsets[node + 1]
        while read < end:
            key, given, images = keys[read] >> 1, 0, 0
            while read < end and keys[read] >> 1 == key:
                images += keys[read] & 1
                given += 1 - (keys[read] & 1)
                read += 1
            for _ in range(int(key != node) if simple else max(given, images)):
                keys[write] = key
                write += 1
        offsets[node + 1] = write
    return write
