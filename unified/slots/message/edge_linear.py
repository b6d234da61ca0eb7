"""A message that is linear in the source's state and in what its edge carries."""

from torch import Tensor

from unified.slots.edge_inputs import EdgeInputs
from unified.slots.filling import IncomingEdges, Shape, if_any_edge_features
from unified.slots.maps import Heads
from unified.slots.message.base import EdgeMessage
from unified.slots.registry import Count, filling


@filling("message", "edge_linear")
class EdgeLinear(EdgeMessage):
    """W_k h_j + V_k e, or W_k h_j on a graph with no edge features.

    Where edges have ages, e also has cos(w age + b) at this many learned `time_frequencies` w.
    """

    offers = frozenset({"maps_of_nodes_and_edges"})

    def __init__(self, shape: Shape, *, time_frequencies: Count | None = None) -> None:
        super().__init__(shape)
        self.map = Heads(shape.state, self.channels, self.width)
        self.needs = if_any_edge_features(shape)
        self.per_edge = bool(self.needs)
        if self.per_edge:
            self.edge_inputs = EdgeInputs(shape, time_frequencies or 0)
            self.edge = Heads(self.edge_inputs.width, self.channels, self.width)

    def forward(self, incoming: IncomingEdges) -> Tensor:
        sent = self.map(incoming.src)
        return incoming.at_sources(sent) + self.edge(self.edge_inputs(incoming)) if self.per_edge else sent
