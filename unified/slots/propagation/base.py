"""What an operator is. It is applied to messages, and never built as a matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.ops.portable import scaled
from unified.ops.rows import Rows
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import Filling, IncomingEdges, Shape
from unified.slots.message.base import Message
from unified.slots.registry import base_of


@base_of("propagation", share=(float | None, None), learn_share=(bool, False))
class Propagation(Filling):
    """P: where information goes, with every scalar weight on an edge or a channel.

    A subclass gives `propagate`. For a weighted sum over in-edges, `Local` and `Attending` are less work.
    With `share`, each P_k is multiplied by share / channels, so that together they weigh `share` in a sum.
    """

    hops = 1
    fixed = False
    """P depends on the graph alone and treats all columns alike, so it commutes with a linear message."""
    defers = False
    """Though not fixed, it is `Local` and can find its weights without the messages: see `IncomingEdges.deferred`."""
    ignores_messages = False
    """It is `relational`, and gives each channel a weighted sum whose weights do not depend on the messages."""
    mixes_columns = False
    """A column of its result depends on other columns of the messages, or each column has a P of its own."""
    separate = False
    """`runs` yields each channel by itself."""
    edgewise = False
    """It takes messages that are computed for each edge."""
    bipartite = False
    """It works on a relation between two types."""
    divisible = False
    """It reduces over in-edges only through the primitives, so that inference can take a hub's a piece at a time."""
    zero_without_edges = False
    """It gives 0 for a destination without in-edges, so in a bundle it is called only for those that have some."""
    relational = False
    """One of it serves all relations, through `across`. Otherwise each relation has its own."""
    follows_paths = False
    """It goes along `incoming.path`, through a block for each step."""
    reads_positions = False
    """It asks for the messages of the nodes inside a walk too."""
    sums_walks = False
    """It reduces over two-step walks only through `Piece.total`, so that inference can take them a piece at a time."""
    coefficient: float | Tensor | None

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    def configure(self, shape: Shape, share: float | None, learn_share: bool) -> None:
        """Takes the options that every propagation has."""
        value = (1.0 if share is None else share) / shape.channels
        if learn_share:
            self.coefficient = nn.Parameter(torch.tensor(value))
        else:
            self.coefficient = None if share is None else value

    def support(self, incoming: IncomingEdges) -> Adjacency:
        """Returns the edges on which P is not zero, which the other methods then find in `incoming.edges`."""
        return incoming.edges

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        """Returns P_k times the messages, as [destinations, channels or 1, width].

        Args:
            incoming: The edges, and the states at their ends.
            values: The messages, [sources, channels, width], with 1 for `channels` if all send the same. If
                `incoming.message.per_edge` is set, they have a row for each edge.
        """
        raise NotImplementedError

    def runs(self, incoming: IncomingEdges, values: Tensor) -> Iterable[Tensor]:
        """Returns what `propagate` does, in consecutive runs of channels that need not all be in memory at once."""
        return [self.propagate(incoming, values)]

    def across(self, relations: Sequence[IncomingEdges], values: Sequence[Tensor]) -> list[Tensor]:
        """If it is `relational`, returns what `propagate` would for each of the relations into one node type."""
        raise NotImplementedError

    def takes_bundles_with(self, message: Message) -> bool:
        """Whether `weigh_bundle` works beside this message, which itself `takes_bundles`."""
        return self.takes_bundles

    def weigh_bundle(self, incoming: BundledEdges) -> BundleWeights:
        """If it `takes_bundles`, returns P on the edges of all the relations, with the correction for sampling."""
        raise NotImplementedError

    def scaled(self, result: Tensor) -> Tensor:
        """Applies the option `share`."""
        return result if self.coefficient is None else self.coefficient * result


@dataclass
class Weights:
    """P[i, j] = dst[i] * edge[e] * src[j] on an edge e from j to i. A factor that is None counts as 1."""

    edge: Tensor | None = None
    """[edges], or [edges, channels]."""
    dst: Tensor | None = None
    """[destinations]."""
    src: Tensor | None = None
    """[sources]."""
    unbiased: bool = False
    """In a sampled block, each edge is also divided by its chance of being drawn."""
    own: Tensor | None = None
    """[destinations]: the weight P[i, i] of a node's own message, besides any self-loop among the edges."""

    def factors(self, edges: Adjacency) -> tuple[Tensor | None, Tensor | None]:
        """Returns the factors of the edges and of the destinations, with the correction for sampling."""
        if not self.unbiased:
            return self.edge, self.dst
        return _product(self.edge, edges.edge_inverse_probability), _product(self.dst, edges.inverse_probability)

    def drop_entries(self, edges: Adjacency, rate: float) -> "Weights":
        """Returns P with dropout on its entries, self-loops included. Degrees stay as they are, so it is unbiased."""
        if not rate:
            return self
        edge = torch.ones(len(edges.sources), device=edges.sources.device) if self.edge is None else self.edge
        own = None if self.own is None else nn.functional.dropout(self.own, rate)
        return replace(self, edge=nn.functional.dropout(edge, rate), own=own)

    def apply(self, edges: Adjacency, values: Tensor | Rows, per_edge: bool = False) -> Tensor:
        """Returns the weighted sums of `values`, which has a row for each source or, with `per_edge`, each edge."""
        src = self.src[edges.sources] if per_edge and self.src is not None else self.src
        total = ops.aggregate(edges.by_edge if per_edge else edges, values, *self.factors(edges), src, self.own)
        return total[:, None] if isinstance(values, Rows) else total


def _product(x: Tensor | None, factor: Tensor | None) -> Tensor | None:
    return factor if x is None else scaled(x, factor)


class Local(Propagation):
    """C_k[i] is the sum over the edges from j to i of P_k[i, j] Psi_k[j]. A subclass gives `weigh`."""

    edgewise = bipartite = divisible = zero_without_edges = True

    def weigh(self, incoming: IncomingEdges, values: Tensor) -> Weights:
        """Returns P on `incoming.edges`. `values` has the messages, as in `Propagation.propagate`."""
        raise NotImplementedError

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return self.weigh(incoming, values).apply(incoming.edges, values, incoming.message.per_edge)


def inverse(degree: Tensor, like: Tensor | Rows, power: float = 1) -> Tensor:
    """Returns degree ** -power, at least as precise as `like`. Isolated nodes contribute 0."""
    degree = degree.to(torch.promote_types(degree.dtype, like.dtype))
    return (degree > 0) * torch.where(degree > 0, degree, 1) ** -power
