"""Finds the relations that repeat or reverse a task's target relations, whatever they are called.

A table `bought_by` beside `buys` tells the model every answer. Such a relation is a *mirror*: most of its edges join
two nodes that an edge of a target relation joins too. A relation that merely includes the target's pairs among many
more, as views include purchases, is a real signal and no mirror.
"""

from collections.abc import Iterator

import numpy as np
import scipy  # It loads `sparse` on first use.

from partition.store.manifest import EXPANDER, Manifest
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.examples.links import find_reverse_relation
from sampling.examples.mixed import LocalEdges, count_edges_between
from sampling.kernels import permutation_slice
from sampling.spans import find_segment

Mirrors = dict[int, list[int]]
"""For each mirror, the target relations that it repeats or reverses."""

_SAMPLED_EDGES = 2048
_EDGES_AT_ONCE = 1 << 16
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
    ntypes = [frozenset(relation.key[::2]) for relation in relations]
    targets_by_types: dict[frozenset[str], list[int]] = {}
    for target in targets:
        targets_by_types.setdefault(ntypes[target], []).append(target)
    suspects = []
    for index, relation in enumerate(relations):
        is_given = not relation.reverse_of and relation.name != EXPANDER
        if is_given and relation.count and targets_by_types.get(ntypes[index], [index]) != [index]:
            suspects.append(index)
    if not suspects:
        return {}
    suspected_types = {ntypes[index] for index in suspects}
    searched = [target for target in targets if ntypes[target] in suspected_types]
    mirrors = _find_mirrors_among(graph, suspects, searched, least_share)
    return {index: sorted(set(repeated)) for index, repeated in sorted(mirrors.items())}


def _find_mirrors_among(graph: ShardedGraph, suspects: list[int], targets: list[int], least_share: float) -> Mirrors:
    """The samples are pooled, so each target is searched once."""
    num_relations = len(graph.manifest.relations)
    owners, pairs = _sample_pairs(graph, suspects)
    sizes = np.bincount(owners, minlength=num_relations).clip(min=1).astype(np.float32)
    pairs, places = np.unique(pairs, return_inverse=True)
    # [pairs, relations]: how many edges of each relation's sample join each pair.
    sampled = scipy.sparse.csr_array((np.ones(len(places), np.int32), (places, owners)), (len(pairs), num_relations))
    is_target = np.isin(np.arange(num_relations), targets)

    in_any_target = np.zeros(len(pairs), np.int32)
    mirrors: Mirrors = {}
    overlapping: Mirrors = {}
    for matches in _match_pairs(graph, targets, pairs):
        matching, positions = np.divmod(matches, 1 << 32)
        in_any_target[positions] = 1
        joins = scipy.sparse.csr_array((np.ones(len(matches), np.int32), (matching, positions)), sampled.shape[::-1])
        overlaps = (joins @ sampled).tocoo()
        shares = (overlaps.data.astype(np.float32) / sizes[overlaps.col]).astype(float)
        is_duplicate = is_target[overlaps.col] & (overlaps.row != overlaps.col) & (shares >= _DUPLICATE_SHARE)
        both = np.stack([overlaps.row, overlaps.col], 1)
        for target, index in both[is_duplicate].tolist():
            mirrors.setdefault(index, []).append(target)
            mirrors.setdefault(target, []).append(index)
        for target, index in both[~is_target[overlaps.col]].tolist():
            overlapping.setdefault(index, []).append(target)
    shares = ((in_any_target @ sampled).astype(np.float32) / sizes).astype(float)
    return mirrors | {index: repeated for index, repeated in overlapping.items() if shares[index] >= least_share}


def _encode_pairs(graph: ShardedGraph, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the relation of some stacked local edges, and a number for their two ends, the same either way round."""
    stack = graph.stack
    relations, src, dst = stack.find_endpoints(edges)
    src += stack.first_nodes[stack.src_types[relations]]
    dst += stack.first_nodes[stack.dst_types[relations]]
    return relations, np.minimum(src, dst) << 32 | np.maximum(src, dst)


def _sample_pairs(graph: ShardedGraph, relations: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `_encode_pairs` does for a sample of each relation's edges, on every rank. Collective."""
    samples = []
    for index in relations:
        count = graph.manifest.relations[index].count
        rows = np.arange(count) if count <= _SAMPLED_EDGES else np.sort(permutation_slice(0, _SAMPLED_EDGES, count, 0))
        samples.append(graph.stack.first_edges[index] + rows)
    edges = np.concatenate(samples)
    parts = find_segment(graph.stack.edge_column("src").bounds, edges) % graph.manifest.parts
    edges = graph.ranks.local_slice(edges[graph.owners[parts] == graph.ranks.host])
    chunks = np.array_split(edges, 1 + len(edges) // _EDGES_AT_ONCE)
    encoded = np.concatenate([np.stack(_encode_pairs(graph, chunk), 1) for chunk in chunks])
    owners, pairs = np.concatenate(graph.ranks.main.gather(encoded)).T
    return owners, pairs


def _match_pairs(graph: ShardedGraph, targets: list[int], pairs: np.ndarray) -> Iterator[np.ndarray]:
    """Yields `target << 32 | position` for each of the sorted pairs that an edge of a target joins. Collective.

    Whichever is shorter is looked up in the other, so all the targets together cost no more than their edges. All the
    matches of one target come together.
    """
    small: list[int] = []
    num_edges = 0
    for target in targets:
        count = graph.manifest.relations[target].count
        if count > len(pairs):
            yield graph.ranks.main.union(_search_target(graph, target, pairs))
            continue
        small.append(target)
        num_edges += count
        if num_edges >= _EDGES_AT_ONCE:
            yield graph.ranks.main.union(_scan_targets(graph, small, pairs))
            small = []
            num_edges = 0
    if small:
        yield graph.ranks.main.union(_scan_targets(graph, small, pairs))


def _scan_targets(graph: ShardedGraph, targets: list[int], pairs: np.ndarray) -> np.ndarray:
    """Looks this rank's share of the targets' edges up among the pairs. Collective."""
    matches = [EMPTY]
    for _, edges in LocalEdges(graph, targets).iterate_chunks(_EDGES_AT_ONCE):
        relations, joined = _encode_pairs(graph, edges)
        order = joined.argsort()  # Rising values are found several times as fast.
        positions = np.searchsorted(pairs, joined[order]).clip(max=len(pairs) - 1)
        matches.append((relations[order] << 32 | positions)[pairs[positions] == joined[order]])
    return np.concatenate(matches)


def _search_target(graph: ShardedGraph, target: int, pairs: np.ndarray) -> np.ndarray:
    """Looks this rank's share of the pairs up among a target's edges, in both directions. Collective."""
    stack = graph.stack
    positions = np.arange(graph.ranks.rank, len(pairs), graph.ranks.size)
    lower, higher = np.divmod(pairs[positions], 1 << 32)
    positions = np.tile(positions, 2)
    src, dst = np.concatenate([lower, higher]), np.concatenate([higher, lower])
    src_type, dst_type = stack.src_types[target], stack.dst_types[target]
    fits = (find_segment(stack.first_nodes, src) == src_type) & (find_segment(stack.first_nodes, dst) == dst_type)
    src = src[fits] - stack.first_nodes[src_type]
    dst = dst[fits] - stack.first_nodes[dst_type]
    return target << 32 | positions[fits][count_edges_between(graph, np.full(len(src), target), src, dst) > 0]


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
