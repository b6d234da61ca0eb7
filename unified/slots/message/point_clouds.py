"""Messages of the networks for point clouds, whose states are scalars."""

import torch
from torch import Tensor

from unified import ops
from unified.graph import Graph
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import glorot, perceptron
from unified.slots.message.geometric import Geometric
from unified.slots.registry import filling


@filling("message", "position_encoded")
class PositionEncoded(Geometric):
    """W h_j + p, where p = MLP(x_i - x_j). It is followed by U h_i - V h_j + p, for the propagation's scores."""

    symmetry = "translation"
    offers = frozenset({"feature_scores"})
    requires = {"propagation": "feature_scores"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = self.channels * self.width
        self.value, self.query, self.key = (glorot(shape.state, width) for _ in range(3))
        self.position = perceptron(shape.schema.dimensions, shape.width, width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        encodings = self.position(-incoming.displacements())
        values = incoming.at_sources(self.value(incoming.src)) + encodings
        relations = ops.edge_score(incoming.edges, -self.key(incoming.src), self.query(incoming.dst)) + encodings
        return torch.cat([self.split(values), self.split(relations)], 2)


def estimate_normals(graph: Graph) -> Tensor:
    """Returns, for each point, the direction in which its neighbours spread least, turned away from its graph's centre.

    It takes two steps of inverse iteration, since an eigenvector has no sign, and no gradient where eigenvalues meet.
    """
    edges = graph.edges
    pos = graph.positions()
    gaps = ops.at_sources(edges, pos) - ops.at_targets(edges, pos)
    spread = ops.aggregate(edges.by_edge, gaps[:, :, None] * gaps[:, None])
    traces = spread.diagonal(0, 1, 2).sum(1)[:, None, None]
    shifted = spread / torch.where(traces > 0, traces, 1) + 0.01 * torch.eye(3, dtype=pos.dtype, device=pos.device)
    adjugates = torch.linalg.cross(shifted.roll(-1, 1), shifted.roll(-2, 1))
    segments = graph.segments(graph.ntype)
    centres = segments.sum(pos) / segments.sum(torch.ones_like(pos)).clamp(min=1)
    normals = pos - segments.spread(centres)
    for _ in range(2):
        normals = geometry.directions((adjugates * normals[:, None]).sum(2))
    return normals


@filling("message", "point_pair")
class PointPair(Geometric):
    """MLP([h_j, |d|, angle(n_i, d), angle(n_j, d), angle(n_i, n_j)]), for d = x_j - x_i and estimated normals n."""

    on_blocks = False
    global_support = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        geometry.require_three_dimensions(shape.schema, "the message `point_pair`")
        self.map = perceptron(shape.state + 4, shape.width, self.channels * self.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gaps = incoming.displacements()
        normals = estimate_normals(incoming.graph).to(gaps.dtype)
        own = incoming.at_targets(normals)
        other = incoming.at_sources(normals)
        angles = [geometry.angles(*pair) for pair in ((own, gaps), (other, gaps), (own, other))]
        features = torch.stack([geometry.lengths(gaps), *angles], 1)
        return self.split(self.map(torch.cat([incoming.at_sources(incoming.src), features], 1)))
