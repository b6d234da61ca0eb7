"""Messages that give the edges states of their own, which the later layers read."""

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph.adjacency import Adjacency, expand_runs
from unified.slots import geometry
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import FUNCTIONS, Dropout, Function, glorot, perceptron
from unified.slots.message.base import EdgeMessage
from unified.slots.message.edges import Ends
from unified.slots.registry import Count, Length, filling


class Stateful(EdgeMessage):
    """A message that updates the edges' states. The self-loops that some propagations add would have none."""

    requires = {"propagation": "plain_aggregation"}


@filling("message", "edge_update")
class EdgeUpdate(Stateful):
    """e' = MLP([h_i, h_j, e]), which is sent and becomes the edge's state. With `global_state` it reads that too.

    With `gaussians`, the first e is that many Gaussians of the edge's length, and not its features. With `residual`,
    the MLP reads a dense block of e, and the edge's state becomes e + e'; in the first layer, that block encodes e.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        function: Function = "relu",
        layers: Count = 2,
        global_state: bool = False,
        residual: bool = False,
        gaussians: Count | None = None,
        cutoff: Length = 5.0,
    ) -> None:
        super().__init__(shape, tied=True, full=True)
        width = self.edge_state_width = shape.width
        if global_state and "memory" not in dict(shape.parts.shapes):
            raise LayerError("the message slot's `global_state` is kept in the domain slot's `nodes_with_memory`")
        self.is_first = shape.depth == 0
        self.basis = (gaussians, cutoff) if gaussians and self.is_first else None
        self.needs = frozenset({"positions"}) if self.basis else if_any_edge_features(shape)
        edge_width = self.basis[0] if self.basis else shape.schema.edge_width
        if residual and not edge_width:
            raise LayerError("a `residual` edge update needs edge features or weights, or the option `gaussians`")
        self.block = perceptron(edge_width, width, width, function=function, closed=True) if residual else None
        self.ends = Ends(shape.state, width if residual else edge_width, width)
        self.of_graph = glorot(shape.state, width) if global_state else None
        self.rest = nn.Sequential(FUNCTIONS[function](), *perceptron(*[width] * layers, function=function, closed=True))

    def forward(self, incoming: IncomingEdges) -> Tensor:
        states = incoming.edge_features() if "edge_features" in self.needs else None
        if self.basis:
            states = geometry.gaussians(geometry.lengths(incoming.displacements()), *self.basis)
        read = states if self.block is None else self.block(states)
        total = self.ends(incoming, read)
        if self.of_graph is not None:
            total = total + incoming.at_targets(self.of_graph(incoming.destinations.memory[:, 0]))
        sent = self.rest(total)
        incoming.update_edge_states(sent if self.block is None else sent + (read if self.is_first else states))
        return sent[:, None]


@filling("message", "weave")
class Weave(Stateful):
    """f(e), for a map f with relu. The edge's state becomes f([f(e), f([h_i, h_j]) + f([h_j, h_i])]).

    Each f has its own weights, but for the two that read the ends. A model's last layer leaves the edges as they are.
    """

    needs = frozenset({"edge_features"})

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, tied=True, full=True)
        width = shape.width
        self.to_node = perceptron(shape.schema.edge_width, width, closed=True)
        if not shape.last:
            self.edge_state_width = width
            self.of_edge = perceptron(shape.schema.edge_width, width, closed=True)
            self.of_first = glorot(shape.state, width, bias=True)
            self.of_second = glorot(shape.state, width)
            self.to_edge = perceptron(2 * width, width, closed=True)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        states = incoming.edge_features()
        if self.edge_state_width:
            one_way = ops.edge_score(incoming.edges, self.of_first(incoming.src), self.of_second(incoming.dst))
            other_way = ops.edge_score(incoming.edges, self.of_second(incoming.src), self.of_first(incoming.dst))
            of_ends = one_way.relu() + other_way.relu()
            incoming.update_edge_states(self.to_edge(torch.cat([self.of_edge(states), of_ends], 1)))
        return self.to_node(states)[:, None]


@filling("message", "non_backtracking")
class NonBacktracking(Stateful):
    """m' = dropout(relu(m0 + W (h_j - the m of the edges from i to j))), where h_j is the sum of the m into j.

    The edge's state is [m0, m]. A layer that is the `start` makes it, with m = m0 = relu(W [h_j, e]).
    """

    def __init__(self, shape: Shape, *, start: bool = False) -> None:
        super().__init__(shape, tied=True, full=True)
        width = shape.width
        self.start = start
        self.edge_state_width = 2 * width
        self.needs = if_any_edge_features(shape)
        if not start and (shape.state, shape.schema.edge_width) != (width, 2 * width):
            raise LayerError("the message `non_backtracking` follows a stage in which it has `start: true`")
        self.map = glorot(shape.state + start * shape.schema.edge_width, width)
        self.dropout = Dropout(shape.dropout)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        arrived = incoming.at_sources(incoming.src)
        if self.start:
            inputs = torch.cat([arrived, incoming.edge_features()], 1) if self.needs else arrived
            sent = first = self.map(inputs).relu()
        else:
            first, last = incoming.edge_features().chunk(2, 1)
            edges = incoming.edges
            opposite = edges.cached("opposite_edges", lambda: _find_opposite_edges(edges))
            returning = ops.aggregate(opposite, last, src_scale=edges.data.get("weight"))
            sent = self.dropout((first + self.map(arrived - returning)).relu())
        incoming.update_edge_states(torch.cat([first, sent], 1))
        return sent[:, None]


def _find_opposite_edges(edges: Adjacency) -> Adjacency:
    """Returns a relation between edges, in which each edge from j to i receives from those from i to j."""
    pairs, order = (edges.targets * edges.num_src + edges.sources).sort()
    wanted = edges.sources * edges.num_src + edges.targets
    starts = torch.searchsorted(pairs, wanted)
    receiving, places = expand_runs(starts, torch.searchsorted(pairs, wanted, right=True) - starts)
    return Adjacency.of(order[places], receiving, len(pairs), len(pairs))
