"""Each host keeps the feature rows of other hosts that its batches are likeliest to need. No result depends on it."""

import copy

import numpy as np

from sampling.data.column import Column
from sampling.data.scratch import HostFile, shared_counters
from sampling.data.shards import ShardedGraph
from sampling.loader import Loader

_SIGHTINGS = 50  # for each place in the cache, after which more trial batches change little
_TRIAL_STEPS = 1 << 40  # From here on, no step is ever trained on.
_BYTES_AT_ONCE = 1 << 26


def fill_cache(loader: Loader, share: float, memory: int, most_trials: int) -> int:
    """Samples trial batches, and caches the remote rows that most of them needed. Returns how many. Collective.

    A host caches at most `share` of the number of its own rows, and `memory` bytes.
    """
    graph, ranks, features = loader.graph, loader.graph.ranks, loader.features
    if not (graph.is_multi_host and features and share and memory) or loader.constant or loader.terms:
        return 0
    own = sum(len(piece) for column in features.values() for piece in column.pieces.values())
    room = min(int(share * own), memory // max(8 + column.row_bytes for column in features.values()))
    # Two ranks may add to a counter at once, and lose a sighting. They all read the same counts afterwards.
    counts, seen = shared_counters(ranks, graph.num_nodes), 0
    for step in range(_TRIAL_STEPS, _TRIAL_STEPS + most_trials):
        inputs = loader.sample(loader.plan(step), step).inputs
        for kind, column in features.items():
            remote = np.unique(inputs[kind][column.rows(inputs[kind]).addresses == 0])
            counts[graph.type_offsets[kind] + remote] += 1
            seen += len(remote)
        if not ranks.main.any(0 < seen * ranks.local_size < _SIGHTINGS * room):
            break
    ranks.main.barrier()
    sighted = np.flatnonzero(counts)
    chosen = np.sort(sighted[np.argsort(counts[sighted], kind="stable")[::-1][:room]])
    for kind, column in features.items():
        first = graph.type_offsets[kind]
        nodes = chosen[slice(*np.searchsorted(chosen, [first, first + column.bounds[-1]]))] - first
        column.cache = cache_remote_rows(graph, column, nodes, _BYTES_AT_ONCE).cache
    return len(chosen)


def cache_remote_rows(graph: ShardedGraph, column: Column, nodes: np.ndarray, budget: int) -> Column:
    """The column, with a cache of these rising remote rows, which the host's ranks fetch together. Collective."""
    ranks, file, size = graph.ranks, HostFile(graph.ranks), max(1, budget // (64 + 3 * column.row_bytes))
    first, last = (len(nodes) * (ranks.local_rank + more) // ranks.local_size for more in (0, 1))
    for at in ranks.main.pad_to_longest(list(range(first, last, size)), last):
        file.write(at * column.row_bytes, graph.read(column, nodes[at : min(at + size, last)], ranks.main))
    copies, result = file.finish(column.element).reshape(len(nodes), *column.shape), copy.copy(column)
    result.cache = (nodes, copies) if len(nodes) else None
    return result
