"""Messages whose matrices are chosen by the types at an edge's two ends."""

from torch import Tensor, nn

from unified.graph import REVERSE
from unified.ops.affine import linear
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Heads, glorot, matrices
from unified.slots.message.typed import Typed
from unified.slots.registry import filling


@filling("message", "type_pair_linear")
class TypePairLinear(Typed):
    """H W_st, for the source's type s and the destination's type t."""

    linear = has_matrix = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        types = shape.schema.node_types
        joined = {(types.index(src), types.index(dst)) for src, _, dst in shape.schema.relations}
        self.pairs = sorted(joined | {(dst, dst) for _, dst in joined})
        self.maps = nn.ModuleList(Heads(shape.state, self.channels, self.width) for _ in self.pairs)

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        return self.maps[self.pairs.index((incoming.src_type, incoming.dst_type))].get_parameter("weight")

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return linear(h, self.matrix(incoming)).unflatten(1, (self.channels, self.width))


@filling("message", "ordinal_linear")
class OrdinalLinear(Typed):
    """H (T_1 + ... + T_r) for level r of a rating.

    The relations from one type to another are the levels of one rating, in the order of the schema. Within one type,
    the reverses are those of a second.
    """

    linear = has_matrix = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        ratings = [(src, dst, src == dst and name.startswith(REVERSE)) for src, name, dst in shape.schema.relations]
        self.levels = [[s for s in range(r + 1) if ratings[s] == rating] for r, rating in enumerate(ratings)]
        self.weight = matrices(len(ratings), self.channels * self.width, shape.state)

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        first, *others = (self.weight[level] for level in self.levels[incoming.relation])
        return sum(others, first)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return linear(h, self.matrix(incoming)).unflatten(1, (self.channels, self.width))


@filling("message", "type_and_edge")
class TypeAndEdge(Typed):
    """W [x_j, f] + b in every channel, where x = H W_t + b_t for the source's type t, and f = leaky_relu(V e).

    f is left out on a graph without edge features.
    """

    offers = frozenset({"embedded_edges"})

    def __init__(self, shape: Shape, *, slope: float = 0.2) -> None:
        super().__init__(shape, tied=True)
        self.slope = slope
        self.needs = if_any_edge_features(shape)
        self.per_edge = bool(self.needs)
        self.maps = nn.ModuleList(glorot(shape.state, self.width, bias=True) for _ in shape.schema.node_types)
        self.out = glorot((1 + self.per_edge) * self.width, self.width, bias=True)
        if self.per_edge:
            self.edge = glorot(shape.schema.edge_width, self.width)

    def embed_edges(self, incoming: IncomingEdges) -> Tensor:
        """Returns f, [edges, self.width]."""
        return nn.functional.leaky_relu(self.edge(incoming.edge_features()), self.slope)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        of_nodes, of_edges = self.out.weight.tensor_split([self.width], 1)
        sent = linear(self.maps[incoming.src_type](incoming.src), of_nodes, self.out.bias)
        if self.per_edge:
            sent = incoming.at_sources(sent) + linear(self.embed_edges(incoming), of_edges)
        return sent[:, None]
