"""Aggregations over in-edges that are not sums. They read no edge weights, and a sample of edges biases them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation, inverse
from unified.slots.registry import Length, filling

_LEAST_VARIANCE = 1e-5


class Pooling(Propagation):
    """An aggregation over in-edges that is no weighted sum."""

    edgewise = bipartite = divisible = zero_without_edges = True

    @staticmethod
    def message_edges(incoming: IncomingEdges) -> Adjacency:
        """Returns the edges, with the rows of the messages as their sources."""
        return incoming.edges.by_edge if incoming.message.per_edge else incoming.edges


@filling("propagation", "max")
class Max(Pooling):
    """The greatest of each feature; 0 where there are no in-edges."""

    offers = frozenset({"plain_aggregation"})

    def __init__(self, shape: Shape, *, self_loops: bool = False) -> None:
        super().__init__(shape)
        self.self_loops = self_loops
        self.bipartite = not self_loops

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return incoming.edges.with_loop_slots if self.self_loops else incoming.edges

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return ops.maximum(self.message_edges(incoming), values)


@filling("propagation", "soft_max")
class SoftMax(Pooling):
    """Each feature's mean under a softmax of its own values, at a learned inverse temperature."""

    def __init__(self, shape: Shape, *, sharpness: float = 1.0) -> None:
        super().__init__(shape)
        self.sharpness = nn.Parameter(torch.tensor(sharpness))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        values = values if incoming.message.per_edge else incoming.at_sources(values)
        shares = ops.edge_softmax(incoming.edges, self.sharpness * values.flatten(1)).to(values.dtype)
        return ops.aggregate(incoming.edges.by_edge, values * shares.view_as(values))


@filling("propagation", "degree_scaled")
class DegreeScaled(Pooling):
    """The mean, least, greatest and deviation; then all four times s, and over s, where s = log(d + 1) / delta."""

    separate = True
    offers = frozenset({"aggregators"})
    requires = {"channels": "aggregators"}

    def __init__(self, shape: Shape, *, delta: Length = 2.0) -> None:
        super().__init__(shape)
        self.delta = delta

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterator[Tensor]:
        edges = self.message_edges(incoming)
        share = inverse(incoming.edges.sampled_in_degree, values)
        scale = (incoming.edges.counts.to(share).clamp(min=1).log1p() / self.delta).to(values.dtype)[:, None, None]
        statistics = None
        for power, messages in zip(
            (0, 1, -1), [values] * 3 if values.shape[1] == 1 else values.chunk(3, 1), strict=True
        ):
            if statistics is None or values.shape[1] > 1:
                statistics = _statistics(edges, messages.expand(-1, 4, -1), share)
            yield from (statistics * scale**power).split(1, 1)


def _statistics(edges: Adjacency, values: Tensor, share: Tensor) -> Tensor:
    averaged, least, greatest, spread = values.split(1, 1)
    variance = ops.aggregate(edges, spread**2, None, share) - ops.aggregate(edges, spread, None, share) ** 2
    deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt() * (variance > _LEAST_VARIANCE)
    extremes = -ops.maximum(edges, -least), ops.maximum(edges, greatest)
    return torch.cat([ops.aggregate(edges, averaged, None, share), *extremes, deviation], 1)
