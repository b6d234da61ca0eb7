"""Components and the spectral gap, with edges taken both ways and without their weights."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from launch.analysis.edges import edge_runs, given_relations
from partition.caching import compiled
from sampling.data.shards import ShardedGraph

_STEPS, _EDGES_TO_READ = (30, 500), 4 * 10**9  # the least and the most, and what decides between them
_SETTLED = 1e-3  # a change in ten steps, as a share of the gap


@compiled
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compiled
def _join(parents: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
    for edge in range(len(src)):
        one, other = _root(parents, src[edge]), _root(parents, dst[edge])
        parents[max(one, other)] = min(one, other)


@compiled
def _flatten(parents: np.ndarray) -> None:
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@compiled
def _spread(src: np.ndarray, dst: np.ndarray, x: np.ndarray, out: np.ndarray, both_ways: bool) -> None:
    for edge in range(len(src)):
        out[dst[edge]] += x[src[edge]]
        if both_ways:
            out[src[edge]] += x[dst[edge]]


def components(graph: ShardedGraph) -> np.ndarray:
    """For each node, the first of its component."""
    parents = np.arange(graph.num_nodes)
    for src, dst in edge_runs(graph, given_relations(graph)):
        _join(parents, src, dst)
    _flatten(parents)
    return parents


def spectral_gap(graph: ShardedGraph, inside: np.ndarray, tell: Callable[[float], None]) -> float | None:
    """The second eigenvalue of L_sym on one component, by Lanczos's method, which approaches it from above."""
    relations = given_relations(graph)

    def times(x: np.ndarray) -> np.ndarray:
        out = np.zeros(graph.num_nodes)
        for src, dst in edge_runs(graph, relations):
            _spread(src, dst, x, out, graph.manifest.directed)
        return out

    if inside.sum() < 2:
        return None
    roots = np.sqrt(times(inside.astype(np.float64)))
    scale, first = inside / np.where(inside, roots, 1), roots / np.linalg.norm(roots)
    vector, before = np.random.default_rng(0).normal(size=graph.num_nodes) * inside, np.zeros(graph.num_nodes)
    vector -= first * (first @ vector)
    vector /= np.linalg.norm(vector)
    steps = int(np.clip(_EDGES_TO_READ // sum(graph.manifest.relations[i].count for i in relations), *_STEPS))
    diagonal, beside, gaps = [], [0.0], []
    for step in range(steps):
        # The known eigenvector is moved to the far end of the spectrum, where rounding cannot bring it back.
        image = scale * times(scale * vector) - 2 * first * (first @ vector) - beside[-1] * before
        diagonal.append(image @ vector)
        image -= diagonal[-1] * vector
        gaps.append(1 - eigvalsh_tridiagonal(diagonal, beside[1:], select="i", select_range=(step, step))[0])
        beside.append(float(np.linalg.norm(image)))
        if beside[-1] < 1e-9 or (step >= _STEPS[0] and gaps[-11] - gaps[-1] < _SETTLED * gaps[-1]):
            break
        before, vector = vector, image / beside[-1]
        tell((step + 1) / steps)
    return float(gaps[-1])
