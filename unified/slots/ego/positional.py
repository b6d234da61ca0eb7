"""Learned encodings of a row's own place in its small graph. A first stage adds them to a map of the features."""

import torch
from torch import Tensor

from unified import ops
from unified.errors import LayerError
from unified.graph.matrices import MAX_NODES, compute_lowest_eigenpairs
from unified.slots.ego.base import Ego
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import glorot
from unified.slots.pairs import AllPairs
from unified.slots.propagation.pair_terms import DistanceKernels, measure_distances
from unified.slots.registry import Count, Length, filling
from unified.slots.token_blocks import SoftmaxBlock

_TOKEN_WIDTH = 16
_TOKEN_HEADS = 4


@filling("ego", "eigenpairs")
class Eigenpairs(Ego):
    """A Transformer block over a row's `count` tokens, summed and mapped to the layer's width.

    Token k is the k-th lowest eigenvalue of L_sym, and the row's entry in its eigenvector. Where eigenvalues repeat,
    that depends on the nodes' order.
    """

    on_blocks = False

    def __init__(self, shape: Shape, *, count: Count) -> None:
        super().__init__()
        if not shape.schema.is_plain:
            raise LayerError("the ego `eigenpairs` is for a domain slot whose rows have one type and one relation")
        self.width = shape.width
        self.count = count
        self.embed = glorot(2, _TOKEN_WIDTH, bias=True)
        self.block = SoftmaxBlock(_TOKEN_WIDTH, _TOKEN_HEADS, shape.dropout)
        self.out = glorot(_TOKEN_WIDTH, shape.width)

    def forward(self, destinations: Destinations) -> Tensor:
        graph = destinations.graph
        what = "the ego `eigenpairs`"
        eigenpairs = torch.stack(compute_lowest_eigenpairs(graph, self.count, what), 2).to(self.out.weight)
        segments = graph.small_graphs(MAX_NODES, what)
        assert segments.sizes is not None
        is_real = torch.arange(self.count, device=eigenpairs.device) < segments.sizes[segments.index, None]
        tokens = self.block(self.embed(eigenpairs), is_real)
        return self.out((tokens * is_real[..., None]).sum(1)) / self.count


@filling("ego", "distance_centrality")
class DistanceCentrality(Ego):
    """W times the sum, over all the nodes of a row's graph, of `kernels` learned Gaussians of their distance from it.

    The Gaussians start between 0 and `reach`.
    """

    global_support = True
    on_blocks = False
    needs = frozenset({"positions"})
    requires = {"domain": "graph_token"}

    def __init__(self, shape: Shape, *, kernels: Count = 16, reach: Length = 6.0) -> None:
        super().__init__()
        self.width = shape.width
        self.kernels = DistanceKernels(shape.state, kernels, reach)
        self.out = glorot(kernels, shape.width)

    def forward(self, destinations: Destinations) -> Tensor:
        pairs = AllPairs.of(destinations.graph, "the ego `distance_centrality`")
        densities = self.kernels(pairs, measure_distances(pairs, destinations.graph.positions()), destinations.h)
        return self.out(ops.aggregate(pairs.edges.by_edge, densities))
