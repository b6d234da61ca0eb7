"""Hashes of the users' ids, from which splits are drawn.

A hash depends on nothing but the id's text and the seed. A drawn split therefore stays the same whatever the number
of parts, the order of the rows, or the rows that are added later. Stored runs rely on these exact values.
"""

import numpy as np
import pyarrow as pa

from partition.caching import compiled
from partition.mixing import mix


def hash_ids(ids: pa.Array, seed: int) -> np.ndarray:
    """Returns a uint64 for each id. The integer 7 and the text "7" have the same hash."""
    text = ids.cast(pa.large_string())
    _, offsets, content = text.buffers()
    starts = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return _hash_texts(starts, np.frombuffer(content or b"", np.uint8), seed)


@compiled
def _hash_texts(starts: np.ndarray, content: np.ndarray, seed: int) -> np.ndarray:
    hashes = np.empty(len(starts) - 1, np.uint64)
    for row in range(len(hashes)):
        state = mix(~seed)
        for byte in content[starts[row] : starts[row + 1]]:
            state = mix(state + np.uint64(byte) + np.uint64(1))
        hashes[row] = state
    return hashes


@compiled
def hash_pairs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Combines the hashes of each edge's two ends. Their order does not matter."""
    hashes = np.empty(len(one), np.uint64)
    for row in range(len(hashes)):
        hashes[row] = mix(mix(min(one[row], other[row])) + max(one[row], other[row]))
    return hashes


def split_codes(hashes: np.ndarray, shares: tuple[float, float, float]) -> np.ndarray:
    """Returns 1, 2 or 3 for each hash, for training, validation or test, with these chances."""
    fractions = (hashes >> np.uint64(11)) * 2.0**-53
    return (1 + np.searchsorted(np.cumsum(shares[:2]), fractions)).astype(np.int8)
