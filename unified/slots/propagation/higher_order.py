"""Operators on structures derived from the edges: rings of neighbours, hyperedges, subgraphs and pairs."""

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
        near, far, count = incoming.edges, incoming.destinations.graphs[-self.hops].edges, len(values)

        def build() -> Adjacency:
            excluded, pairs = (
                torch.arange(near.num_dst, device=values.device) * (count + 1),
                near.targets * count + near.sources,
            )
            if self.hops == 2:
                if (walks := int(far.offsets.diff()[near.sources].sum())) > MAX_WALKS:
                    raise LayerError(
                        f"the second `ring` would list {walks:,} walks at once; the limit is {MAX_WALKS:,}"
                    )
                last, first = near.then(far)
                excluded, pairs = torch.cat([excluded, pairs]), near.targets[last] * count + far.sources[first]
            pairs = pairs.unique()
            pairs = pairs[~torch.isin(pairs, excluded)]
            return Adjacency.of(pairs % max(count, 1), pairs // max(count, 1), count, near.num_dst)

        return _mean(near.cached(("ring", self.hops, far), build), values)


@filling("propagation", "incidence")
class Incidence(Propagation):
    """Each hyperedge takes the mean of its nodes, and each node the mean or, without `average`, the sum of those."""

    fixed = linear = True
    hops, only_with = 2, {"domain": ("hyperedges",)}

    def __init__(self, shape: Shape, *, average: bool = True) -> None:
        super().__init__(shape)
        self.average = average

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        members = incoming.graph.lifted["members"]
        of_hyperedges = _mean(members, values)
        return (
            _mean(members.transposed, of_hyperedges)
            if self.average
            else Weights().apply(members.transposed, of_hyperedges)
        )


@filling("propagation", "across_subgraphs")
class AcrossSubgraphs(Propagation):
    """Each copy of a node hears the mean of that node's copies or, with `neighbours`, the sum of its neighbours'."""

    fixed = linear = True
    only_with = {"domain": ("rooted_subgraphs",)}

    def __init__(self, shape: Shape, *, neighbours: bool = False) -> None:
        super().__init__(shape)
        self.neighbours = neighbours

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        lifted = incoming.graph.lifted
        means = _mean(lifted["copies"], values)
        means = Weights(lifted["edges"].data.get("weight")).apply(lifted["edges"], means) if self.neighbours else means
        return means.index_select(0, lifted["nodes"])


@filling("propagation", "pair_product")
class PairProduct(Propagation):
    """For each feature, the pair (i, j) hears (k, j) with the weight MLP(h_ik): a product of two matrices."""

    global_support, only_with = True, {"domain": ("ordered_pairs",), "channels": ("one",)}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = perceptron(shape.state, shape.message, shape.message, closed=True)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        sizes = incoming.graph.lifted["sizes"]

        def matrices(rows: Tensor) -> Iterator[Tensor]:
            for size, own in zip(sizes, rows.split([size * size for size in sizes]), strict=True):
                yield own.T.reshape(rows.shape[1], size, size)

        products = map(torch.bmm, matrices(self.map(incoming.src)), matrices(values[:, 0]))
        return torch.cat([product.flatten(1).T for product in products])[:, None]
