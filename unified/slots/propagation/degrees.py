"""Sums over in-edges that are scaled, or split into channels, by the destination's degree or by the edge's sign."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unified import ops
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.propagation.base import Local, Weights, inverse
from unified.slots.registry import filling


@filling("propagation", "degree_power")
class DegreePower(Local):
    """P = D^-power A. With `self_loops`, A has the loops that are missing, and its diagonal gains `boost`."""

    fixed = linear = True

    def __init__(
        self,
        shape: Shape,
        *,
        power: Annotated[float, Field(ge=0)] = 0.5,
        self_loops: bool = False,
        boost: float = 0.0,
    ) -> None:
        super().__init__(shape)
        self.power = power
        self.self_loops = self_loops
        self.boost = boost
        self.edgewise = self.bipartite = not self_loops

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        degree = edges.in_degree[: edges.num_dst]
        if not self.self_loops:
            return Weights(edges.data.get("weight"), inverse(degree, values, self.power), unbiased=True)
        added = ~edges.looped[: edges.num_dst]
        scale = inverse(degree + added, values, self.power)
        return Weights(edges.data.get("weight"), scale, unbiased=True, own=scale * added + scale * self.boost)


@filling("propagation", "by_degree")
class ByDegree(Local):
    """P_k has the rows of A for the nodes with k in-edges, for k from 1. The last channel also takes any with more."""

    linear = defers = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.count = shape.channels

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        degrees = incoming.at_targets(edges.counts.clamp(max=self.count))
        is_chosen = degrees[:, None] == torch.arange(1, self.count + 1, device=degrees.device)
        return Weights(is_chosen * edges.weights()[:, None])


@filling("propagation", "mean_by_sign")
class MeanBySign(Local):
    """The mean over the positive in-edges or, with `negative`, over the negative ones.

    An edge's sign is that of its first feature, or else of its weight. An edge with neither, or with 0, is positive.
    """

    fixed = linear = True

    def __init__(self, shape: Shape, *, negative: bool = False) -> None:
        super().__init__(shape)
        self.negative = negative
        self.needs = if_any_edge_features(shape)

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        edges = incoming.edges
        signs = incoming.edge_features()[:, 0] if self.needs else torch.ones_like(edges.sources)
        is_chosen = ((signs < 0) == self.negative).float()
        counts = ops.aggregate(edges.by_edge, is_chosen[:, None])[:, 0]
        return Weights(is_chosen, inverse(counts, values))
