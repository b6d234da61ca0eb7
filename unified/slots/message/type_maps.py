"""Messages whose matrices are chosen by the types at an edge's two ends."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from unified.graph import REVERSE
from unified.graph.indexing import gather_rows
from unified.ops.affine import linear
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Heads, glorot, matrices
from unified.slots.message.typed import Typed
from unified.slots.registry import filling


@filling("message", "type_pair_linear")
class TypePairLinear(Typed):
    """H W_st, for the source's type s and the destination's type t."""

    linear = has_matrix = takes_bundles = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        types = shape.schema.type_positions
        joined = [(types[src], types[dst]) for src, _, dst in shape.schema.relations]
        within = [(dst, dst) for _, dst in joined]
        self.pairs = {pair: position for position, pair in enumerate(sorted({*joined, *within}))}
        self.maps = nn.ModuleList(Heads(shape.state, self.channels, self.width) for _ in self.pairs)
        self.maps_of_sources = np.array([self.pairs[pair] for pair in joined])
        self.maps_of_destinations = np.array([self.pairs[pair] for pair in within])

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        return self.maps[self.pairs[incoming.src_type, incoming.dst_type]].get_parameter("weight")

    def stack_matrices(self, incoming: BundledEdges) -> Tensor:
        return self._stack_maps(incoming, self.maps_of_sources)

    def stack_own_matrices(self, incoming: BundledEdges) -> Tensor:
        return self._stack_maps(incoming, self.maps_of_destinations)

    def _stack_maps(self, incoming: BundledEdges, map_of_relation: np.ndarray) -> Tensor:
        used, index = np.unique(map_of_relation[incoming.relations], return_inverse=True)
        stacked = torch.stack([self.maps[position].get_parameter("weight") for position in used.tolist()])
        return gather_rows(stacked, incoming.lists.runs.upload(index))

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return linear(h, self.matrix(incoming)).unflatten(1, (self.channels, self.width))


@filling("message", "ordinal_linear")
class OrdinalLinear(Typed):
    """H (T_1 + ... + T_r) for level r of a rating.

    The relations from one type to another are the levels of one rating, in the order of the schema. Within one type,
    the reverses are those of a second.
    """

    linear = has_matrix = takes_bundles = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        levels = defaultdict(list)
        for relation, (src, name, dst) in enumerate(shape.schema.relations):
            levels[src, dst, src == dst and name.startswith(REVERSE)].append(relation)
        self.ratings = list(levels.values())
        self.weight = matrices(len(shape.schema.relations), self.channels * self.width, shape.state)

    def _add_up_levels(self, weight: Tensor) -> dict[int, Tensor]:
        """Returns each relation's matrix."""
        steps = weight.unbind()
        totals: dict[int, Tensor] = {}
        for levels in self.ratings:
            totals.update(zip(levels, accumulate(steps[level] for level in levels), strict=True))
        return totals

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        return incoming.destinations.compute_once(self._add_up_levels, self.weight)[incoming.relation]

    def stack_matrices(self, incoming: BundledEdges) -> Tensor:
        upload = incoming.lists.runs.upload
        order = np.concatenate(self.ratings)
        by_rating = gather_rows(self.weight, upload(order)).split([len(levels) for levels in self.ratings])
        totals = torch.cat([steps.cumsum(0) for steps in by_rating])
        return gather_rows(totals, upload(order.argsort()[incoming.relations]))

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return linear(h, self.matrix(incoming)).unflatten(1, (self.channels, self.width))


@filling("message", "type_and_edge")
class TypeAndEdge(Typed):
    """W [x_j, f] + b in every channel, where x = H W_t + b_t for the source's type t, and f = leaky_relu(V e).

    f is left out on a graph without edge features.
    """

    offers = frozenset({"embedded_edges"})
    takes_bundles = True

    def __init__(self, shape: Shape, *, slope: float = 0.2) -> None:
        super().__init__(shape, tied=True)
        self.slope = slope
        self.needs = if_any_edge_features(shape)
        self.per_edge = bool(self.needs)
        self.maps = nn.ModuleList(glorot(shape.state, self.width, bias=True) for _ in shape.schema.node_types)
        self.out = glorot((1 + self.per_edge) * self.width, self.width, bias=True)
        if self.per_edge:
            self.edge = glorot(shape.schema.edge_width, self.width)

    def embed_edges(self, incoming: IncomingEdges | BundledEdges) -> Tensor:
        """Returns f, [edges, self.width]."""
        return nn.functional.leaky_relu(self.edge(incoming.edge_features()), self.slope)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        return self._send(incoming, self.maps[incoming.src_type](incoming.src))

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        x = incoming.nodes.by_source_type(self.maps).linear(incoming.nodes.src)
        return incoming.sum_edges(weights, self._send(incoming, x), self.per_edge)

    def _send(self, incoming: IncomingEdges | BundledEdges, x: Tensor) -> Tensor:
        of_nodes, of_edges = self.out.weight.tensor_split([self.width], 1)
        sent = linear(x, of_nodes, self.out.bias)
        if self.per_edge:
            sent = incoming.at_sources(sent) + linear(self.embed_edges(incoming), of_edges)
        return sent[:, None]
