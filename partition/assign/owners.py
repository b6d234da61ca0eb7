"""Which rank holds each node's edges while the graph is partitioned.

Short runs of nodes are dealt out by a hash. Every rank then has about the same share of the edges of any longer run, so
all of them have work in each block of a sweep.
"""

from itertools import pairwise

import numpy as np

from partition.external.routing import KeyShares
from partition.external.team import Team

_RUNS_PER_RANK = 1 << 13
_MOST_RUNS = 1 << 17
_SEGMENTS = 16


def deal_nodes(num_nodes: int, num_ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds of the runs of nodes, and each run's rank."""
    num_runs = min(_RUNS_PER_RANK * num_ranks, _MOST_RUNS, num_nodes)
    runs = np.arange(num_runs + 1)
    ranks = (runs[:-1] * 0x9E3779B1 & 0xFFFFFFFF) * num_ranks >> 32
    return runs * num_nodes // max(num_runs, 1), ranks


def share_nodes(team: Team, num_nodes: int, shift: int) -> KeyShares:
    """Divides a sort whose keys hold a node's number, shifted by so many bits."""
    bounds, ranks = deal_nodes(num_nodes, team.size)
    segment_bounds = sorted({num_nodes * segment // _SEGMENTS << shift for segment in range(_SEGMENTS + 1)})
    return KeyShares(bounds << shift, ranks, dict(enumerate(pairwise(segment_bounds))))
