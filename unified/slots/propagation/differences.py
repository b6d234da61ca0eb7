"""Operators on the differences between a node and its neighbours: along a direction, or by their size."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified import ops
from unified.graph import Graph
from unified.graph.adjacency import Adjacency
from unified.graph.matrices import adjacency_matrices
from unified.slots.filling import IncomingEdges, Shape, at_least_float32
from unified.slots.propagation.base import Propagation, inverse
from unified.slots.propagation.fixed import normalized
from unified.slots.registry import Length, filling

_MAX_DIRECTIONS = 8
_ROUNDING = 1e-9


def _subtract_ends(edges: Adjacency, values: Tensor) -> Tensor:
    """Returns m_j - m_i for each edge from j to i."""
    return ops.edge_score(edges, values, -values[: edges.num_dst])


@filling("propagation", "total_variation")
class TotalVariation(Propagation):
    """P = I - step L, where the Laplacian L weighs an edge by A[i, j] / max(|m_i - m_j|_1, eps) for the messages m."""

    divisible = mixes_columns = True

    def __init__(self, shape: Shape, *, step: Length = 1.0, eps: Length = 1e-3) -> None:
        super().__init__(shape)
        self.step = step
        self.eps = eps

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        gaps = _subtract_ends(edges, values)
        weights = edges.weights()[:, None] / at_least_float32(gaps).abs().sum(2).clamp(min=self.eps)
        return values[: edges.num_dst] + self.step * ops.aggregate(edges.by_edge, gaps, weights)


@filling("propagation", "graph_gradient")
class GraphGradient(Propagation):
    """Each feature's mean over the neighbours of |z_j - z_i|^p, where z is relu of the messages under `symmetric`."""

    hops = 2
    needs = frozenset({"source_degrees"})

    def __init__(self, shape: Shape, *, p: Annotated[float, Field(ge=1)] = 2.0) -> None:
        super().__init__(shape)
        self.p = p

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        outer = incoming.destinations.graphs[-2].edges
        edges = incoming.edges
        smoothed = normalized(outer, values, self_loops=True).apply(outer, values).relu()
        powers = _subtract_ends(edges, smoothed).abs() ** self.p
        return ops.aggregate(edges.by_edge, powers, None, inverse(edges.sampled_in_degree, values))


@filling("propagation", "along_eigenvector")
class AlongEigenvector(Propagation):
    """The mean of m_j under the weights |F_ij| or, with `derivative`, |sum of F_ij (m_j - m_i)| / sum of |F_ij|.

    F_ij = v_j - v_i, for the Laplacian's first eigenvector v that is not constant, in each connected component. Where
    its eigenvalue repeats, v spans the eigenspace and |.| is a length, so that no basis is preferred. With over 8
    such directions, F is 0.
    """

    on_blocks = False

    def __init__(self, shape: Shape, *, derivative: bool = False) -> None:
        super().__init__(shape)
        self.derivative = derivative
        self.linear = not derivative

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        field = edges.cached("eigenvector_field", lambda: _build_field(incoming.graph))
        if not self.derivative:
            return ops.aggregate(edges, values, field.norm(dim=1))
        slopes = ops.aggregate(edges.by_edge, _subtract_ends(edges, values).flatten(1)[:, None], field)
        return torch.linalg.vector_norm(slopes, dim=1).view_as(values)


def _build_field(graph: Graph) -> Tensor:
    """Returns F as [edges, directions], scaled so that the lengths into each node sum to 1, or are all 0."""
    edges = graph.edges
    matrices = adjacency_matrices(graph, graph.symmetrized, "the propagation `along_eigenvector`")
    vectors = torch.cat([_find_lowest_modes(matrix.detach().cpu()) for matrix in matrices])
    num_directions = max(int(vectors.any(0).sum()), 1)
    field = _subtract_ends(edges, vectors[:, :num_directions].to(edges.offsets.device))
    lengths = field.norm(dim=1, keepdim=True)
    totals = ops.aggregate(edges.by_edge, lengths)[edges.targets]
    return torch.where(lengths > _ROUNDING, field / totals, 0)


def _find_lowest_modes(matrix: Tensor) -> Tensor:
    """Returns, for one graph's A, each component's eigenvectors of its least positive eigenvalue, padded with zeros."""
    from scipy.sparse.csgraph import connected_components

    modes = matrix.new_zeros(len(matrix), _MAX_DIRECTIONS)
    if not len(matrix):
        return modes
    laplacian = matrix.sum(1).diag() - matrix
    labels = torch.from_numpy(connected_components(matrix.numpy(), directed=False)[1])
    for nodes in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(nodes) > 1:
            eigenvalues, eigenvectors = torch.linalg.eigh(laplacian[nodes][:, nodes])
            count = int((eigenvalues[1:] - eigenvalues[1] < _ROUNDING).sum())
            if count <= _MAX_DIRECTIONS:
                modes[nodes] = nn.functional.pad(eigenvectors[:, 1 : 1 + count], (0, _MAX_DIRECTIONS - count))
    return modes
