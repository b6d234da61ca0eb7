"""Finds the relations that repeat or reverse a task's target relations, whatever they are called.

A table `bought_by` beside `buys` tells the model every answer. Such a relation is a *mirror*: most of its edges join
two nodes that an edge of a target relation joins too. A relation that merely includes the target's pairs among many
more, as views include purchases, is a real signal and no mirror.
"""

import numpy as np
import torch

from partition.store.manifest import EXPANDER, Manifest
from sampling.data.shards import ShardedGraph
from sampling.examples.links import find_reverse_relation, orient_pairs
from sampling.kernels import permutation_slice
from sampling.neighbors.lookup import count_edges_between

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
    target_types = {frozenset(relations[target].key[::2]) for target in targets}
    suspects = [
        index
        for index, relation in enumerate(relations)
        if frozenset(relation.key[::2]) in target_types
        and relation.count
        and not relation.reverse_of
        and relation.name != EXPANDER
        and [index] != targets
    ]
    samples = {index: _sample_edges(graph, index) for index in suspects}
    in_any_target = {index: np.zeros(len(samples[index][0]), bool) for index in suspects}
    overlapping: Mirrors = {index: [] for index in suspects}
    mirrors: Mirrors = {}
    for target in targets:
        matches = _match_samples(graph, target, {index: ends for index, ends in samples.items() if index != target})
        for (index, is_match), share in zip(matches.items(), _shares(graph, matches), strict=True):
            in_any_target[index] |= is_match
            if share > 0:
                overlapping[index].append(target)
            if index in targets and share >= _DUPLICATE_SHARE:
                mirrors.setdefault(index, []).append(target)
                mirrors.setdefault(target, []).append(index)
    for index, share in zip(suspects, _shares(graph, in_any_target), strict=True):
        if index not in targets and share >= least_share:
            mirrors[index] = overlapping[index]
    return {index: sorted(set(repeated)) for index, repeated in sorted(mirrors.items())}


def _sample_edges(graph: ShardedGraph, relation: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ends of this rank's share of the sample."""
    count = graph.manifest.relations[relation].count
    edges = np.sort(permutation_slice(0, min(count, _SAMPLED_EDGES), count, 0))
    return graph.edge_endpoints(relation, graph.ranks.local_slice(graph.local_rows(graph.edges(relation), edges)))


def _match_samples(
    graph: ShardedGraph, target: int, samples: dict[int, tuple[np.ndarray, np.ndarray]]
) -> dict[int, np.ndarray]:
    """Marks the sampled edges whose ends an edge of the target joins, in either direction. Collective."""
    relations = graph.manifest.relations
    questions = [
        (index, pairs)
        for index, ends in samples.items()
        for pairs in orient_pairs(relations[index], relations[target], *ends)
    ]
    if not questions:
        return {}
    src, dst = (np.concatenate([pairs[end] for _, pairs in questions]) for end in (0, 1))
    is_edge = count_edges_between(graph, target, src, dst) > 0
    answers = np.split(is_edge, np.cumsum([len(pairs[0]) for _, pairs in questions])[:-1])
    matches: dict[int, np.ndarray] = {}
    for (index, _), answer in zip(questions, answers, strict=True):
        matches[index] = answer | matches.get(index, False)
    return matches


def _shares(graph: ShardedGraph, marks: dict[int, np.ndarray]) -> list[float]:
    """Returns the marked share of each sample, over all ranks. Collective."""
    counts = torch.tensor([[int(marked.sum()), len(marked)] for marked in marks.values()]).reshape(-1, 2)
    totals = graph.ranks.main.sum(counts)
    return (totals[:, 0] / totals[:, 1]).tolist()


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
