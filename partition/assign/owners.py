"""Which rank holds each node's edges while the graph is partitioned.

Short runs of nodes are dealt out by a hash. Every rank then has about the same share of the edges of any longer run, so
all of them have work in each block of a sweep.
"""

from itertools import pairwise

import numpy as np

from partition.caching import compiled
from partition.external.sort import KeyShares
from partition.external.team import Team

_RUN_BITS = 16  # There are at most 2 ** 16 runs.
_SEGMENTS = 16


def find_owners(keys: np.ndarray, shift: int, num_nodes: int, num_ranks: int) -> np.ndarray:
    """Returns the rank of each node `keys >> shift`."""
    ranks = np.empty(len(keys), np.int32)
    _hash_runs(keys, shift + max(num_nodes.bit_length() - _RUN_BITS, 0), num_ranks, ranks)
    return ranks


def share_nodes(team: Team, num_nodes: int, shift: int) -> KeyShares:
    """Divides a sort whose keys hold a node's number, shifted by so many bits."""
    bounds = [num_nodes * segment // _SEGMENTS << shift for segment in range(_SEGMENTS + 1)]
    segments = dict(enumerate(pairwise(sorted(set(bounds)))))
    return KeyShares(segments, lambda keys: find_owners(keys, shift, num_nodes, team.size))


@compiled
def _hash_runs(keys: np.ndarray, shift: int, num_ranks: int, ranks: np.ndarray) -> None:
    for row in range(len(keys)):
        ranks[row] = ((keys[row] >> shift) * 0x9E3779B1 & 0xFFFFFFFF) * num_ranks >> 32
