"""What an operator is. It is applied to messages, and never built as a matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.ops.portable import scaled
from unified.ops.rows import Rows
from unified.slots.filling import Filling, IncomingEdges, Shape
from unified.slots.registry import base_of


@base_of("propagation")
class Propagation(Filling):
    """Applies P_k to messages [sources, channels, width], or [sources, 1, width] where all channels send the same.

    With `share`, each P_k is multiplied by share / channels, so that together they weigh `share` in a sum.
    """

    hops = 1
    fixed = False
    """P depends on the graph alone and treats all columns alike, so it commutes with a linear message."""
    defers = False
    """Though not fixed, it is `Local` and can find its weights without the messages: see `IncomingEdges.deferred`."""
    mixes_columns = False
    """A column of its result depends on other columns of the messages."""
    separate = False
    """`runs` yields each channel by itself."""
    edgewise = False
    """It takes messages that are computed for each edge."""
    bipartite = False
    """It works on a relation between two types."""
    divisible = False
    """It reduces over in-edges only through the primitives, so that inference can take a hub's a piece at a time."""
    relational = False
    """One of it serves all relations, through `across`. Otherwise each relation has its own."""
    coefficient: float | Tensor | None

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    def configure(self, shape: Shape, share: float | None, learn_share: bool) -> None:
        value = (1.0 if share is None else share) / shape.channels
        self.coefficient = nn.Parameter(torch.tensor(value)) if learn_share else None if share is None else value

    def support(self, incoming: IncomingEdges) -> Adjacency:
        """The edges on which it is not zero."""
        return incoming.edges

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        """[destinations, channels or 1, width]."""
        raise NotImplementedError

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterable[Tensor]:
        """The result in runs of channels."""
        return [self.propagate(incoming, values)]

    def across(self, links: Sequence[IncomingEdges], values: Sequence[Tensor]) -> list[Tensor]:
        """The result for each of the relations into one type."""
        raise NotImplementedError

    def scaled(self, result: Tensor) -> Tensor:
        return result if self.coefficient is None else self.coefficient * result


@dataclass
class Weights:
    """P[i, j] = dst[i] * edge[e] * src[j] on an edge e from j to i. `edge` may have a column for each channel."""

    edge: Tensor | None = None
    dst: Tensor | None = None
    src: Tensor | None = None
    unbiased: bool = False
    """In a sampled block, each edge is also divided by its chance of being drawn."""
    own: Tensor | None = None
    """P[i, i], besides the edges."""

    def factors(self, edges: Adjacency) -> tuple[Tensor | None, Tensor | None]:
        """Those of the edges and of the destinations."""
        if not self.unbiased:
            return self.edge, self.dst
        return _product(self.edge, edges.edge_boost), _product(self.dst, edges.boost)

    def apply(self, edges: Adjacency, values: Tensor | Rows, per_edge: bool = False) -> Tensor:
        src = self.src[edges.sources] if per_edge and self.src is not None else self.src
        total = ops.aggregate(edges.by_edge if per_edge else edges, values, *self.factors(edges), src, self.own)
        return total[:, None] if isinstance(values, Rows) else total


def _product(x: Tensor | None, factor: Tensor | None) -> Tensor | None:
    return factor if x is None else scaled(x, factor)


class Local(Propagation):
    """A weighted sum over in-edges. A subclass gives the weights."""

    edgewise = bipartite = divisible = True

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        raise NotImplementedError

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return self.weigh(incoming, values).apply(incoming.edges, values, incoming.message.per_edge)


def inverse(degree: Tensor, like: Tensor | Rows, power: float = 1) -> Tensor:
    """degree ** -power, at least as precise as `like`. Isolated nodes contribute 0."""
    degree = degree.to(torch.promote_types(degree.dtype, like.dtype))
    return (degree > 0) * torch.where(degree > 0, degree, 1) ** -power
