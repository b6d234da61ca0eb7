"""Scrambles integers, for hash tables and for random choices that depend on no generator's state."""

import numpy as np

from partition.caching import compiled


@compiled(inline="always")
def mix(value: int) -> np.uint64:
    """The finaliser of MurmurHash3."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return bits ^ (bits >> np.uint64(33))


@compiled(inline="always")
def chance(key: int, one: int, other: int) -> float:
    """A number in [0, 1)."""
    return np.int64(mix(key + (np.int64(one) << 32) + other) >> np.uint64(11)) * 2.0**-53
