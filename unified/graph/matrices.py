"""Small graphs as dense matrices, one for each graph of a batch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.core import Graph

MAX_NODES = 4096


def adjacency_matrices(graph: Graph, edges: Adjacency, what: str, weighted: bool = True) -> Iterator[Tensor]:
    """Yields each graph's A in float64, where A[i, j] weighs the edges from j to i. Errors name `what` asked."""
    graph.require_whole(what)
    sizes = graph.small_graphs(MAX_NODES, what).sizes
    assert sizes is not None
    weights = edges.weights().double() if weighted else edges.sources.new_ones(len(edges.sources)).double()
    starts = offsets_of(sizes)
    ends = edges.offsets[starts].tolist()
    for start, size, first, last in zip(starts.tolist(), sizes.tolist(), ends, ends[1:], strict=False):
        places = edges.targets[first:last] - start, edges.sources[first:last] - start
        yield weights.new_zeros(size, size).index_put(places, weights[first:last], accumulate=True)


def inverse_degrees(matrix: Tensor, power: float) -> Tensor:
    """Returns each row's sum to the power -`power`, and 0 for an isolated node."""
    degrees = matrix.sum(1)
    return torch.where(degrees > 0, degrees, torch.inf) ** -power


def laplacians(graph: Graph, what: str) -> Iterator[Tensor]:
    """Yields L_sym of each symmetrised graph."""
    for matrix in adjacency_matrices(graph, graph.symmetrized, what):
        scale = inverse_degrees(matrix, 0.5)
        yield torch.diag(torch.ones_like(scale)) - scale[:, None] * matrix * scale


def compute_lowest_eigenpairs(graph: Graph, count: int, what: str) -> tuple[Tensor, Tensor]:
    """Returns the lowest eigenvalues of each node's L_sym, and its entries in their eigenvectors, as [nodes, count].

    A graph that has too few gets zeros. Each eigenvector's sign makes the sum of its cubes positive. Where that sum is
    zero, or eigenvalues repeat, the choice is arbitrary, and depends on the nodes' order.
    """

    def decompose() -> tuple[Tensor, Tensor]:
        by_graph = []
        for matrix in laplacians(graph, what):
            values, vectors = torch.linalg.eigh(matrix)
            vectors = vectors[:, :count] * torch.where((vectors[:, :count] ** 3).sum(0) < 0, -1, 1)
            both = torch.stack([values[:count].expand_as(vectors), vectors])
            by_graph.append(torch.nn.functional.pad(both, (0, count - vectors.shape[1])))
        values, vectors = torch.cat(by_graph, 1)
        return values, vectors

    return graph.edges.cached(("lowest eigenpairs", count), decompose)
