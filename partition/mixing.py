"""Integer hashes, and random numbers that are a function of a key and a counter.

Such numbers depend on no generator's state, so they are the same for any ranks, threads and order of work. All four
packages use them, so this module imports only `partition.caching`, and not torch.

There are two bit mixers, and neither can replace the other without changing what a seed gives. SplitMix64
(`random_bits`) is the random generator: samplers, dropout and initial embeddings draw from it. MurmurHash3's finaliser
(`mix`) is the hash: ids, drawn splits and the partitioner's choices come from it.
"""

import numpy as np

from partition.caching import compiled

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_INVERSE_RATIO = np.uint64(pow(int(_GOLDEN_RATIO), -1, 2**64))


@compiled
def random_bits(key: int, counter: int) -> np.uint64:
    """Returns output number `counter` of the SplitMix64 stream that starts at `key`."""
    bits = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def fraction(key: int, counter: int) -> float:
    """Returns that output as a uniform number in [0, 1)."""
    return np.int64(random_bits(key, counter) >> np.uint64(11)) * 2.0**-53


@compiled
def fractions(key: int, counters: np.ndarray) -> np.ndarray:
    """Returns a uniform number in [0, 1) for each counter."""
    out = np.empty(len(counters))
    for i in range(len(counters)):
        out[i] = fraction(key, counters[i])
    return out


def random_key(*counters: int) -> int:
    """Returns a 63-bit key that depends on these numbers, such as a seed and a step, and on nothing else."""
    key = 0
    for counter in counters:
        key = int(random_bits(key, counter)) >> 1
    return key


@compiled
def _fold_substreams(start: int, substreams: np.ndarray, counters: np.ndarray) -> np.ndarray:
    folded = np.empty(len(counters), np.int64)
    for i in range(len(counters)):
        key = random_bits(start, substreams[i]) >> np.uint64(1)
        folded[i] = np.int64(np.uint64(counters[i]) + key * _INVERSE_RATIO)
    return folded


def fold_substreams(key: int, substreams: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Returns counters that give, under the key 0, what each counter gives under `random_key(key, its substream)`.

    All keys are places in one stream, so one kernel call can then draw under many keys.
    """
    return _fold_substreams(random_key(key), substreams, counters)


@compiled(inline="always")
def mix(value: int) -> np.uint64:
    """Hashes an integer with the finaliser of MurmurHash3."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return bits ^ (bits >> np.uint64(33))


@compiled(inline="always")
def chance(key: int, one: int, other: int) -> float:
    """Hashes a key and an ordered pair of integers, such as an edge's ends, to a number in [0, 1)."""
    return np.int64(mix(key + (np.int64(one) << 32) + other) >> np.uint64(11)) * 2.0**-53
