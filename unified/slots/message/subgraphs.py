"""Messages within rooted subgraphs."""

from torch import Tensor

from unified.graph.indexing import gather_rows
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Heads
from unified.slots.message.base import Message
from unified.slots.registry import filling


@filling("message", "root_linear")
class RootLinear(Message):
    """H V_k from a subgraph's root, and H W_k from its other nodes."""

    requires = {"domain": "subgraph_copies"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.map = Heads(shape.state, self.channels, self.width)
        self.root = Heads(shape.state, self.channels, self.width)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        roots = incoming.graph.lifted["root_rows"]
        return self.map(h).index_copy(0, roots, self.root(gather_rows(h, roots)))
