"""Components and the spectral gap, with edges taken both ways and without their weights."""

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from launch.analysis.edges import list_relations, stream_edges
from launch.console import ReportProgress
from partition.caching import compiled
from sampling.data.shards import ShardedGraph

_MIN_STEPS = 30
_MAX_STEPS = 500
_EDGES_TO_READ = 4 * 10**9  # Between those limits, the iteration takes as many steps as read this many edges.
_SETTLED = 1e-3  # a change in ten steps, as a share of the gap


@compiled
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compiled
def _join_components(parents: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
    for edge in range(len(src)):
        one, other = _find_root(parents, src[edge]), _find_root(parents, dst[edge])
        parents[max(one, other)] = min(one, other)


@compiled
def _point_to_roots(parents: np.ndarray) -> None:
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@compiled
def _add_neighbors(src: np.ndarray, dst: np.ndarray, x: np.ndarray, out: np.ndarray, both_ways: bool) -> None:
    for edge in range(len(src)):
        out[dst[edge]] += x[src[edge]]
        if both_ways:
            out[src[edge]] += x[dst[edge]]


def find_components(graph: ShardedGraph) -> np.ndarray:
    """Returns, for each node, the lowest node of its component."""
    parents = np.arange(graph.num_nodes)
    for src, dst in stream_edges(graph, list_relations(graph)):
        _join_components(parents, src, dst)
    _point_to_roots(parents)
    return parents


def estimate_spectral_gap(
    graph: ShardedGraph, in_component: np.ndarray, report_progress: ReportProgress
) -> float | None:
    """Returns the second eigenvalue of L_sym on one component, by Lanczos's method, which approaches it from above."""
    if in_component.sum() < 2:
        return None
    relations = list_relations(graph)

    def multiply_by_adjacency(x: np.ndarray) -> np.ndarray:
        out = np.zeros(graph.num_nodes)
        for src, dst in stream_edges(graph, relations):
            _add_neighbors(src, dst, x, out, graph.manifest.directed)
        return out

    sqrt_degree = np.sqrt(multiply_by_adjacency(in_component.astype(np.float64)))
    scale = in_component / np.where(in_component, sqrt_degree, 1)
    top_eigenvector = sqrt_degree / np.linalg.norm(sqrt_degree)
    vector = np.random.default_rng(0).normal(size=graph.num_nodes) * in_component
    vector -= top_eigenvector * (top_eigenvector @ vector)
    vector /= np.linalg.norm(vector)
    previous = np.zeros(graph.num_nodes)
    num_edges = sum(graph.manifest.relations[index].count for index in relations)
    num_steps = int(np.clip(_EDGES_TO_READ // num_edges, _MIN_STEPS, _MAX_STEPS))
    diagonal = []
    off_diagonal = [0.0]
    gaps = []
    for step in range(num_steps):
        image = scale * multiply_by_adjacency(scale * vector)
        # The known eigenvector is moved to the far end of the spectrum, where rounding cannot bring it back.
        image -= 2 * top_eigenvector * (top_eigenvector @ vector)
        image -= off_diagonal[-1] * previous
        diagonal.append(image @ vector)
        image -= diagonal[-1] * vector
        largest = eigvalsh_tridiagonal(diagonal, off_diagonal[1:], select="i", select_range=(step, step))[0]
        gaps.append(1 - largest)
        off_diagonal.append(float(np.linalg.norm(image)))
        has_settled = step >= _MIN_STEPS and gaps[-11] - gaps[-1] < _SETTLED * gaps[-1]
        if off_diagonal[-1] < 1e-9 or has_settled:
            break
        previous = vector
        vector = image / off_diagonal[-1]
        report_progress((step + 1) / num_steps)
    return float(gaps[-1])
