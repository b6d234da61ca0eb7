"""Operators on structures derived from the edges: rings of neighbours, and products of pairs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph.adjacency import Adjacency
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import perceptron
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import filling

MAX_WALKS = 200_000_000


def _mean(edges: Adjacency, values: Tensor) -> Tensor:
    return Weights(None, inverse(edges.in_degree, values)).apply(edges, values)


@filling("propagation", "ring")
class Ring(Propagation):
    """The mean over the distinct nodes at a distance of exactly one or, with `second`, exactly two.

    It reads no weights. Which nodes are in a ring is no product of operators, so the pairs are listed.
    """

    linear = True

    def __init__(self, shape: Shape, *, second: bool = False) -> None:
        super().__init__(shape)
        self.hops = 1 + second

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        inner = incoming.edges
        outer = incoming.destinations.graphs[-self.hops].edges
        count = len(values)

        def build() -> Adjacency:
            excluded = torch.arange(inner.num_dst, device=values.device) * (count + 1)
            pairs = inner.targets * count + inner.sources
            if self.hops == 2:
                if (walks := int(outer.offsets.diff()[inner.sources].sum())) > MAX_WALKS:
                    raise LayerError(
                        f"the second `ring` would list {walks:,} walks at once; the limit is {MAX_WALKS:,}"
                    )
                last, first = inner.walks_after(outer)
                excluded = torch.cat([excluded, pairs])
                pairs = inner.targets[last] * count + outer.sources[first]
            pairs = pairs.unique()
            pairs = pairs[~torch.isin(pairs, excluded)]
            return Adjacency.of(pairs % max(count, 1), pairs // max(count, 1), count, inner.num_dst)

        return _mean(inner.cached(("ring", self.hops, outer), build), values)


@filling("propagation", "pair_product")
class PairProduct(Propagation):
    """For each feature, the pair (i, j) receives from (k, j) with the weight MLP(h_ik): a product of two matrices."""

    global_support = True
    requires = {"domain": "ordered_pairs", "channels": "single_channel"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = perceptron(shape.state, shape.message, shape.message, closed=True)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        sizes = incoming.graph.lifted["sizes"]

        def as_matrices(rows: Tensor) -> Iterator[Tensor]:
            for size, pairs in zip(sizes, rows.split([size * size for size in sizes]), strict=True):
                yield pairs.T.reshape(rows.shape[1], size, size)

        products = map(torch.bmm, as_matrices(self.map(incoming.src)), as_matrices(values[:, 0]))
        return torch.cat([product.flatten(1).T for product in products])[:, None]
