"""Operators for rows that are bonds, or whose edges are."""

import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph.adjacency import Adjacency
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.line_graph import line_graph_of
from unified.slots.message.edges import Ends
from unified.slots.propagation.base import Propagation
from unified.slots.registry import filling


@filling("propagation", "bond_sum")
class BondSum(Propagation):
    """The sum over a row's edges in the line graph's view, whatever weights the graph has."""

    edgewise = linear = True
    offers = frozenset({"own_edges", "plain_aggregation"})
    requires = {"domain": "line_graph"}

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        return ops.aggregate(incoming.edges.by_edge if incoming.message.per_edge else incoming.edges, values)


@filling("propagation", "bond_gates")
class BondGates(Propagation):
    """Each feature's mean under the gates sigmoid(m), for m = W [h_i, h_j, e] + b. The state e gains silu(norm(m))."""

    edgewise = True
    offers = frozenset({"own_edges"})
    requires = {"domain": "line_graph", "channels": "single_channel"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if shape.message != shape.width:
            raise LayerError("the propagation slot's `bond_gates` needs a message slot of the layer's width")
        self.edge_state_width = shape.width
        self.ends = Ends(shape.state, shape.width, shape.width)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        states = incoming.edge_features()
        logits = self.ends(incoming, states)
        incoming.update_edge_states(states + nn.functional.silu(nn.functional.layer_norm(logits, logits.shape[1:])))
        gates = logits.sigmoid()[:, None]
        values = values if incoming.message.per_edge else incoming.at_sources(values)
        edges = incoming.edges.by_edge
        return ops.aggregate(edges, gates * values) / (ops.aggregate(edges, gates) + 1e-6)


@filling("propagation", "with_reverse_bond")
class WithReverseBond(Propagation):
    """Of two channels, the first is the sum of a bond's messages, and the second that of its reverse bond's."""

    edgewise = linear = True
    offers = frozenset({"symmetric_pairs"})
    requires = {"domain": "line_graph", "message": "symmetric_pairs"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        if shape.channels != 2:
            raise LayerError("the propagation slot's `with_reverse_bond` needs a channels slot of two")

    def support(self, incoming: IncomingEdges) -> Adjacency:
        return line_graph_of(incoming).dihedrals if incoming.message.dihedrals else incoming.edges

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        sums = ops.aggregate(incoming.edges.by_edge, values)
        return torch.cat([sums, ops.aggregate(line_graph_of(incoming).reverse, sums)], 1)


@filling("propagation", "shared_target")
class SharedTarget(Propagation):
    """An edge j -> i gets the sum over all the edges into i, itself among them. No pair of edges is listed."""

    linear = True
    layouts = frozenset({"edge_tensors"})
    requires = {"domain": "edge_tensors"}

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        bonds = line_graph_of(incoming).bonds
        return ops.at_targets(bonds, ops.aggregate(bonds.by_edge, values))
