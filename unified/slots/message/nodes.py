"""Messages that depend on the source alone."""

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.ops.affine import linear
from unified.ops.grouped import spread
from unified.ops.lists import Lists
from unified.ops.strips import Input
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import ANY_LAYOUT, IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import FUNCTIONS, Function, Heads, matrices, perceptron
from unified.slots.message.base import Message
from unified.slots.norms import standardize_rows
from unified.slots.registry import filling


@filling("message", "identity")
class Identity(Message):
    """H, the same in every channel."""

    linear = takes_bundles = True
    layouts = ANY_LAYOUT

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True)
        self.width = shape.state

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return h[:, None]

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        if weights.has_channels:
            return incoming.sum_edges(weights, incoming.nodes.src[:, None])
        return incoming.sum_edges(weights, incoming.nodes.source)[:, None]


@filling("message", "linear")
class Linear(Message):
    """H W_k. With `tied` the channels share one W, and with `one_for_all_relations` so do the relations."""

    linear = has_matrix = takes_bundles = True
    layouts = frozenset({"scalars", "cochains"})
    offers = frozenset({"plain_map"})

    def __init__(self, shape: Shape, *, tied: bool = False, one_for_all_relations: bool = False) -> None:
        super().__init__(shape, tied)
        self.map = Heads(shape.state, self.channels, self.width)
        self.relational = one_for_all_relations

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return self.map(h)

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        return self.map.weight

    def channel(self, h: Tensor, incoming: IncomingEdges, k: int) -> Tensor:
        return linear(h, self.map.weight[k * self.width : (k + 1) * self.width])[:, None]

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        if incoming.message_copies:
            return super().sum_bundle(incoming, weights)
        if weights.has_channels:
            return incoming.sum_edges(weights, self.map(incoming.nodes.src))
        return self.map(incoming.sum_edges(weights, incoming.nodes.source))

    def stack_matrices(self, incoming: BundledEdges) -> Tensor:
        stacked = incoming.copies_by(incoming.lists.present.runs).stack("map.weight")
        return stacked.expand(len(incoming.relations), -1, -1)


@filling("message", "dense")
class Dense(Message):
    """function(H W_k + b_k). With `edges`, the edge's features are mapped and added too, where the graph has any.

    With `norm_first`, a layer norm of H stands for H.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        function: Function = "relu",
        edges: bool = False,
        bias: bool = True,
        norm_first: bool = False,
    ) -> None:
        super().__init__(shape)
        self.norm_first = norm_first
        self.map = Heads(shape.state, self.channels, self.width, bias)
        self.function = FUNCTIONS[function]()
        self.needs = if_any_edge_features(shape, edges)
        self.per_edge = bool(self.needs)
        if self.per_edge:
            self.edge = Heads(shape.schema.edge_width, self.channels, self.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        sent = self.map(standardize_rows(incoming.src) if self.norm_first else incoming.src)
        return self.function(incoming.at_sources(sent) + self.edge(incoming.edge_features()) if self.per_edge else sent)


@filling("message", "mlp")
class MLP(Message):
    """Two linear maps of H, each followed by relu."""

    takes_bundles = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = perceptron(shape.state, shape.width, self.channels * self.width, closed=True)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return self.map(h).unflatten(1, (self.channels, self.width))

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        copies = incoming.copies_by(incoming.lists.present.edge_runs)
        hidden = copies.linear(incoming.at_sources(incoming.nodes.src), "map.0").relu()
        sent = copies.linear(hidden, "map.2").relu().unflatten(1, (self.channels, self.width))
        return incoming.sum_edges(weights, sent, per_edge=True)


@filling("message", "diagonal")
class Diagonal(Message):
    """H diag(a_k): each feature has its own filter."""

    linear = takes_bundles = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.width = shape.state
        self.scales = nn.Parameter(torch.ones(self.channels, shape.state))

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return h[:, None] * self.scales

    def channel(self, h: Tensor, incoming: IncomingEdges, k: int) -> Tensor:
        return h[:, None] * self.scales[k]

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        def send(strip: Lists, sums: Tensor, scales: Tensor) -> Tensor:
            by_channel = sums if sums.ndim == 3 else sums[:, None]
            return strip.sum_into_destinations(by_channel * spread(scales, strip.runs))

        lists = incoming.lists.present
        scales = incoming.copies_by(lists.runs).stack("scales").expand(len(lists.runs), -1, -1)
        source = incoming.nodes.src[:, None] if weights.has_channels else incoming.nodes.source
        return incoming.sum_lists(lists, weights, source, send, Input(scales, "relation"))


@filling("message", "stacked")
class Stacked(Message):
    """H W_k in a model's first layer. After it, channel k maps only its own share of H, so the stacks never meet."""

    linear = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if shape.depth and shape.state != self.channels * self.width:
            raise WidthError("the message slot's `stacked` needs the mix slot's `concat`, so that each has a share")
        self.reads = self.width if shape.depth else shape.state
        self.weight = matrices(self.channels, self.reads, self.width)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return torch.einsum("nkc,kcd->nkd", h.unflatten(1, (h.shape[1] // self.reads, self.reads)), self.weight)


@filling("message", "complex_linear")
class ComplexLinear(Message):
    """A real W_k on both parts of a complex state [real, imaginary]. A model's first layer takes H for both."""

    linear = True
    offers = frozenset({"complex_values"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.parts = 2 if shape.depth else 1
        if self.width % 2 or shape.state % self.parts:
            raise LayerError("a complex state has two halves, so model.hidden must be even")
        self.map = Heads(shape.state // self.parts, self.channels, self.width // 2)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return (
            self.map(h.unflatten(1, (self.parts, h.shape[1] // self.parts)))
            .expand(-1, 2, -1, -1)
            .transpose(1, 2)
            .flatten(2)
        )
