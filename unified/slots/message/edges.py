"""Messages that depend on the edge, or on both its ends. Linear maps go on rows, before they are copied to edges."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified import ops
from unified.ops.affine import Product, affine, linear
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Heads, glorot, perceptron
from unified.slots.message.base import EdgeMessage
from unified.slots.registry import Count, filling

Use = Literal["required", "if_any"]


class Ends(nn.Module):
    """W [h_i, h_j, e] + b for each edge from j to i, where e has `extra` columns."""

    def __init__(self, state: int, extra: int, width: int) -> None:
        super().__init__()
        self.sizes = [state, state, extra]
        self.map = glorot(2 * state + extra, width, bias=True)

    def forward(self, incoming: IncomingEdges, extra: Tensor | None = None, difference: bool = False) -> Tensor:
        """With `difference`, h_j - h_i stands for h_j. Only the states' leading columns are read."""
        dst, src, edge = self.map.weight.split(self.sizes, 1)
        of_destinations = linear(incoming.dst[:, : self.sizes[0]], dst - src if difference else dst, self.map.bias)
        total = ops.edge_score(incoming.edges, linear(incoming.src[:, : self.sizes[0]], src), of_destinations)
        return total if extra is None else affine([Product(extra, edge)], [total])


@filling("message", "edge_sum")
class EdgeSum(EdgeMessage):
    """relu(h_j + W e + b) + eps, or relu(h_j) + eps on a graph with no edge features, if that is allowed."""

    def __init__(self, shape: Shape, *, edges: Use = "required", eps: float = 0.0) -> None:
        super().__init__(shape, tied=True)
        self.width = shape.state
        self.eps = eps
        self.per_edge = shape.schema.edge_width > 0
        self.needs = frozenset({"edge_features"}) if edges == "required" else if_any_edge_features(shape)
        if self.per_edge:
            self.edge = glorot(shape.schema.edge_width, shape.state, bias=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        total = (
            incoming.at_sources(incoming.src) + self.edge(incoming.edge_features()) if self.per_edge else incoming.src
        )
        return (total.relu() + self.eps)[:, None]


@filling("message", "edge_network")
class EdgeNetwork(EdgeMessage):
    """h_j W(e), where W is a perceptron with `hidden` units. The matrices themselves are never formed."""

    linear = True
    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape, *, hidden: Count = 16) -> None:
        super().__init__(shape)
        self.units = perceptron(shape.schema.edge_width, hidden, closed=True)
        self.map = Heads(shape.state, hidden + 1, self.channels * self.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        units = nn.functional.pad(self.units(incoming.edge_features()), (0, 1), value=1)
        return self.split((units[:, None] @ incoming.at_sources(self.map(incoming.src)))[:, 0])


@filling("message", "gated")
class Gated(EdgeMessage):
    """sigmoid(W [h_i, h_j, e] + b) * (V h_j + c), with e where the graph has edge features."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.needs = if_any_edge_features(shape)
        self.gate = Ends(shape.state, shape.schema.edge_width, self.channels * self.width)
        self.map = glorot(shape.state, self.channels * self.width, bias=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        gates = self.gate(incoming, incoming.edge_features() if self.needs else None).sigmoid()
        return self.split(gates * incoming.at_sources(self.map(incoming.src)))


@filling("message", "pairwise")
class Pairwise(EdgeMessage):
    """A perceptron with `layers` layers of [h_i, h_j, e], or with `difference` of [h_i, h_j - h_i].

    With `tied`, all channels send one message of the layer's width. Without `edges`, e is left out.
    """

    takes_bundles = True

    def __init__(
        self, shape: Shape, *, layers: Count = 2, difference: bool = False, tied: bool = False, edges: bool = True
    ) -> None:
        super().__init__(shape, tied=tied, full=tied)
        width = self.channels * self.width
        self.layers = layers
        self.difference = difference
        self.needs = if_any_edge_features(shape, edges and not difference)
        self.ends = Ends(shape.state, shape.schema.edge_width * bool(self.needs), width)
        self.rest = nn.Sequential(nn.ReLU(), perceptron(*[width] * layers)) if layers > 1 else nn.Identity()

    def forward(self, incoming: IncomingEdges) -> Tensor:
        extra = incoming.edge_features() if self.needs else None
        return self.split(self.rest(self.ends(incoming, extra, self.difference)))

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        lists = incoming.lists.present
        copies = incoming.copies_by(lists.edge_runs)
        dst = incoming.at_lists(lists.at_destinations(incoming.nodes.dst))
        src = incoming.at_sources(incoming.nodes.src)
        ends = [dst, src - dst if self.difference else src]
        sent = copies.linear(torch.cat([*ends, incoming.edge_features()] if self.needs else ends, 1), "ends.map")
        for layer in range(self.layers - 1):
            sent = copies.linear(sent.relu(), f"rest.1.{2 * layer}")
        return incoming.sum_edges(weights, self.split(sent), per_edge=True)


@filling("message", "triple_product")
class TripleProduct(EdgeMessage):
    """U h_i * V h_j * W e."""

    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = self.channels * self.width
        self.dst = glorot(shape.state, width)
        self.src = glorot(shape.state, width)
        self.edge = glorot(shape.schema.edge_width, width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        ends = incoming.at_targets(self.dst(incoming.dst)) * incoming.at_sources(self.src(incoming.src))
        return self.split(ends * self.edge(incoming.edge_features()))


@filling("message", "modulated")
class Modulated(EdgeMessage):
    """relu(gamma(h_i) * W h_j + beta(h_i)), where gamma has a bias that starts at `gamma`."""

    takes_bundles = True

    def __init__(self, shape: Shape, *, gamma: float = 0.0) -> None:
        super().__init__(shape)
        width = self.channels * self.width
        self.map = glorot(shape.state, width)
        self.film = glorot(shape.state, 2 * width, bias=True)
        nn.init.constant_(self.film.bias[width:], gamma)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        beta, gamma = map(incoming.at_targets, self.film(incoming.dst).chunk(2, 1))
        return self.split(torch.addcmul(beta, gamma, incoming.at_sources(self.map(incoming.src))).relu())

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        lists = incoming.lists.present
        film = incoming.copies_by(lists.runs).linear(lists.at_destinations(incoming.nodes.dst), "film")
        beta, gamma = map(incoming.at_lists, film.chunk(2, 1))
        mapped = incoming.copies_by(lists.edge_runs).linear(incoming.at_sources(incoming.nodes.src), "map")
        return incoming.sum_edges(weights, self.split(torch.addcmul(beta, gamma, mapped).relu()), per_edge=True)


@filling("message", "coface")
class Coface(EdgeMessage):
    """relu(W [h_j, h_c] + b), where c is the coface that both ends bound or, between `lower` cells, their face."""

    requires = {"domain": "cofaces", "channels": "relations"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.ntypes = shape.schema.node_types
        width = self.channels * self.width
        self.map = glorot(shape.state, width, bias=True)
        self.coface = glorot(shape.state, width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        if "via" not in incoming.edges.data:  # A boundary's coface is the destination itself.
            shared = incoming.at_targets(self.coface(incoming.dst))
        else:
            rank = incoming.dst_type + (-1 if incoming.key[1] == "lower" else 1)
            shared = self.coface(incoming.destinations.states[self.ntypes[rank]])[incoming.edges.data["via"]]
        return self.split((incoming.at_sources(self.map(incoming.src)) + shared).relu())
