"""Finds the relations that repeat or reverse a task's target relations, whatever they are called.

A table `bought_by` beside `buys` tells the model every answer. Such a relation is a *mirror*: most of its edges join
two nodes that an edge of a target relation joins too. A relation that merely includes the target's pairs among many
more, as views include purchases, is a real signal and no mirror.
"""

import numpy as np
import scipy  # It loads `sparse` on first use.

from partition.store.manifest import EXPANDER, Manifest
from sampling.data.shards import ShardedGraph
from sampling.examples.links import find_reverse_relation
from sampling.kernels import permutation_slice
from sampling.neighbors.lookup import count_edges_between
from sampling.spans import isin_sorted

Mirrors = dict[int, list[int]]
"""For each mirror, the target relations that it repeats or reverses."""

_SAMPLED_EDGES = 2048
_MIRROR_SHARE = 0.5  # of a relation's edges, among all the targets together
_COPY_SHARE = 0.99  # of the edges of a relation without times, among those with times
_DUPLICATE_SHARE = 0.9  # of a target's edges, in one other target: a knowledge graph's relations often overlap


def find_timeless_copies(graph: ShardedGraph) -> set[int]:
    """Returns the relations without times that repeat timed ones, and so show those before their time. Collective."""
    relations = graph.manifest.relations
    timed = [i for i, relation in enumerate(relations) if "time" in relation.columns and not relation.reverse_of]
    if all("time" in relation.columns for relation in relations):
        return set()
    return set(find_mirrors(graph, timed, _COPY_SHARE)) - set(timed)


def find_mirrors(graph: ShardedGraph, targets: list[int], least_share: float = _MIRROR_SHARE) -> Mirrors:
    """Looks a sample of each relation's edges up in the targets. The store's own reverses are left out. Collective."""
    relations = graph.manifest.relations
    targets_by_types: dict[frozenset[str], list[int]] = {}
    for target in targets:
        targets_by_types.setdefault(frozenset(relations[target].key[::2]), []).append(target)
    suspects_by_types: dict[frozenset[str], list[int]] = {}
    for index, relation in enumerate(relations):
        ntypes = frozenset(relation.key[::2])
        is_given = not relation.reverse_of and relation.name != EXPANDER
        if is_given and relation.count and targets_by_types.get(ntypes, [index]) != [index]:
            suspects_by_types.setdefault(ntypes, []).append(index)
    mirrors: Mirrors = {}
    for ntypes, suspects in suspects_by_types.items():
        mirrors |= _find_mirrors_among(graph, suspects, targets_by_types[ntypes], least_share)
    return {index: sorted(set(repeated)) for index, repeated in sorted(mirrors.items())}


def _find_mirrors_among(graph: ShardedGraph, suspects: list[int], targets: list[int], least_share: float) -> Mirrors:
    """Takes relations that all join the same two types. The samples are pooled, so each target is searched once."""
    samples = [_sample_pairs(graph, index) for index in suspects]
    sizes = np.array([len(sample) for sample in samples])
    pairs, places = np.unique(np.concatenate(samples), return_inverse=True)
    owners = np.arange(len(suspects)).repeat(sizes)
    # [pairs, suspects]: how many edges of each suspect's sample join each pair.
    sampled = scipy.sparse.csr_array(
        (np.ones(len(places), np.int32), (places, owners)), shape=(len(pairs), len(suspects))
    )
    indices = np.array(suspects)
    is_target = np.isin(indices, targets)

    def measure_shares(matched: np.ndarray) -> np.ndarray:
        return (sampled[matched].sum(0).astype(np.float32) / sizes.astype(np.float32)).astype(float)

    in_any_target = np.zeros(len(pairs), bool)
    overlaps = np.zeros((len(targets), len(suspects)), bool)
    mirrors: Mirrors = {}
    for position, target in enumerate(targets):
        matched = _match_pairs(graph, target, pairs)
        in_any_target[matched] = True
        shares = measure_shares(matched)
        overlaps[position] = shares > 0
        for index in indices[is_target & (indices != target) & (shares >= _DUPLICATE_SHARE)].tolist():
            mirrors.setdefault(index, []).append(target)
            mirrors.setdefault(target, []).append(index)
    for column in np.flatnonzero(~is_target & (measure_shares(np.flatnonzero(in_any_target)) >= least_share)):
        mirrors[suspects[column]] = np.array(targets)[overlaps[:, column]].tolist()
    return mirrors


def _encode_pairs(graph: ShardedGraph, index: int, edges: np.ndarray) -> np.ndarray:
    """Returns a number for the two ends of this rank's share of some sorted edges, the same in either direction."""
    relation = graph.manifest.relations[index]
    src, dst = graph.edge_endpoints(index, graph.ranks.local_slice(graph.local_rows(graph.edges(index), edges)))
    src = src + graph.type_offsets[relation.src_type]
    dst = dst + graph.type_offsets[relation.dst_type]
    return np.minimum(src, dst) << 32 | np.maximum(src, dst)


def _sample_pairs(graph: ShardedGraph, index: int) -> np.ndarray:
    """Returns the encoded pairs of a sample of a relation's edges, on every rank. Collective."""
    count = graph.manifest.relations[index].count
    edges = np.sort(permutation_slice(0, min(count, _SAMPLED_EDGES), count, 0))
    return np.concatenate(graph.ranks.main.gather(_encode_pairs(graph, index, edges)))


def _match_pairs(graph: ShardedGraph, target: int, pairs: np.ndarray) -> np.ndarray:
    """Returns the positions of those of the sorted pairs that an edge of the target joins. Collective.

    Whichever is shorter is looked up in the other, so all the targets together cost no more than their edges.
    """
    relation = graph.manifest.relations[target]
    if relation.count <= len(pairs):
        joined = _encode_pairs(graph, target, np.arange(relation.count))
        return graph.ranks.main.union(np.searchsorted(pairs, joined[isin_sorted(joined, pairs)]))
    positions = np.arange(graph.ranks.rank, len(pairs), graph.ranks.size)
    lower, higher = np.divmod(pairs[positions], 1 << 32)
    src_offset = graph.type_offsets[relation.src_type]
    dst_offset = graph.type_offsets[relation.dst_type]
    is_joined = np.zeros(len(positions), bool)
    if src_offset <= dst_offset:
        is_joined |= count_edges_between(graph, target, lower - src_offset, higher - dst_offset) > 0
    if src_offset >= dst_offset:
        is_joined |= count_edges_between(graph, target, higher - src_offset, lower - dst_offset) > 0
    return graph.ranks.main.union(positions[is_joined])


def name_mirrors(mirrors: Mirrors, manifest: Manifest) -> dict[str, list[str]]:
    """Returns them as `task.mirrors` takes them."""
    names = ["__".join(relation.key) for relation in manifest.relations]
    return {names[index]: [names[target] for target in repeated] for index, repeated in mirrors.items()}


def read_mirrors(named: dict[str, list[str]], manifest: Manifest) -> Mirrors:
    """Returns those that `task.mirrors` names."""
    mirrors: Mirrors = {}
    for name, targets in named.items():
        repeated = [index for target in targets for index in manifest.relations_named(target, "task.mirrors")]
        mirrors |= dict.fromkeys(manifest.relations_named(name, "task.mirrors"), repeated)
    return mirrors


def with_reverses(relations: list[int] | set[int], manifest: Manifest) -> list[int]:
    """Returns these relations, and the reverses that the store added for them."""
    reverses = [find_reverse_relation(manifest, index) for index in relations]
    added = [index for index in reverses if index is not None and manifest.relations[index].reverse_of]
    return sorted({*relations, *added})
