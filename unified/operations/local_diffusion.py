"""Diffusion kernels as sparse graphs. Each node's mass is followed outwards until too little of it is left.

All the entries of a round move at once, so the result does not depend on the order of the nodes.
"""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch

from unified.graph.adjacency import Adjacency

_SEEDS_AT_ONCE = 1024
_TIE = 1e-9  # Entries that differ by a smaller share than this are equal but for rounding.

Sparse = Any
"""One of SciPy's `csr_array`. SciPy is imported only when it is used."""


def push_pagerank(edges: Adjacency, alpha: float, top: int, epsilon: float) -> Adjacency:
    """Returns the largest entries of each row of alpha (I - (1 - alpha) D^-1 A)^-1, by Andersen's pushes."""
    matrix = _to_scipy(edges)
    walk = matrix.multiply(_inverse_degrees(matrix, 1)[:, None]).tocsr()
    thresholds = epsilon * np.diff(matrix.indptr).clip(min=1)

    def diffuse(seeds: Sparse) -> Sparse:
        ranks = alpha * seeds
        residual = (1 - alpha) * (seeds @ walk)
        while (pushed := _keep_above(residual, thresholds)).nnz:
            ranks = ranks + alpha * pushed
            residual = residual - pushed + (1 - alpha) * (pushed @ walk)
        return _keep_largest(ranks + alpha * residual, top)

    return _diffuse_each_node(edges, diffuse)


def spread_heat(edges: Adjacency, time: float, top: int, epsilon: float) -> Adjacency:
    """Returns the largest entries of each row of exp(time (A_hat - I)), scaled to sum to 1, by Taylor's series."""
    matrix = _to_scipy(edges.with_loops)
    scale = _inverse_degrees(matrix, 0.5)
    step = matrix.multiply(scale[:, None]).multiply(scale).tocsr()
    thresholds = epsilon * np.diff(matrix.indptr)

    def diffuse(seeds: Sparse) -> Sparse:
        coefficient = math.exp(-time)
        heat = coefficient * seeds
        remaining = 1 - coefficient
        front = seeds
        for k in count(1):
            front = front @ step
            coefficient *= time / k
            heat = heat + coefficient * front
            remaining = max(remaining - coefficient, 0)
            front = _keep_above(front, thresholds / max(remaining, epsilon))
            if remaining <= max(epsilon, 1e-12) or not front.nnz:
                break
        kept = _keep_largest(heat, top)
        return kept.multiply(_inverse_degrees(kept, 1)[:, None])

    return _diffuse_each_node(edges, diffuse)


def _diffuse_each_node(edges: Adjacency, diffuse: Callable[[Sparse], Sparse]) -> Adjacency:
    """`diffuse` maps some rows of the identity to those of the kernel. Row i weighs the edges into i."""
    from scipy import sparse

    size = edges.num_dst
    identity = sparse.csr_array(sparse.identity(size))
    rows = [diffuse(identity[start : start + _SEEDS_AT_ONCE]) for start in range(0, size, _SEEDS_AT_ONCE)]
    kernel = sparse.vstack(rows or [identity]).tocoo()
    src, dst, weight = (torch.from_numpy(column) for column in (kernel.col, kernel.row, kernel.data))
    return Adjacency.of(src, dst, size, size, weight=weight.float()).to(edges.offsets.device)


def _to_scipy(edges: Adjacency) -> Sparse:
    from scipy import sparse

    weights = edges.weights().detach().double().cpu().numpy()
    ends = edges.targets.cpu().numpy(), edges.sources.cpu().numpy()
    return sparse.csr_array((weights, ends), shape=(edges.num_dst, edges.num_src))


def _inverse_degrees(matrix: Sparse, power: float) -> np.ndarray:
    degrees = abs(matrix).sum(axis=1)
    return np.where(degrees > 0, degrees, np.inf) ** -power


def _keep_above(matrix: Sparse, thresholds: np.ndarray) -> Sparse:
    """Keeps the entries that reach their column's threshold."""
    return _keep(matrix, matrix.data >= thresholds[matrix.indices] * (1 - _TIE))


def _keep_largest(matrix: Sparse, top: int) -> Sparse:
    """Keeps the `top` largest entries of each row, and any that tie with the last, unless that makes over 4 `top`.

    A choice among equal entries would depend on the order of the nodes, so they stay or go together.
    """
    lengths = np.diff(matrix.indptr)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    falling = matrix.data[np.lexsort((-matrix.data, rows))]

    def value_at(place: int) -> np.ndarray:
        places = (matrix.indptr[:-1] + place).clip(max=len(falling) - 1)
        return np.where(lengths > place, falling[places], 0)[rows]

    is_large = matrix.data >= value_at(top - 1) * (1 - _TIE)
    return _keep(matrix, is_large & (matrix.data > value_at(4 * top) * (1 + _TIE)))


def _keep(matrix: Sparse, mask: np.ndarray) -> Sparse:
    kept = matrix.copy()
    kept.data *= mask
    kept.eliminate_zeros()
    return kept
