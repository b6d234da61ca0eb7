"""X: what the rows are."""

from collections.abc import Collection

from torch import nn

from unified.errors import LayerError
from unified.graph import Graph, RelationKey
from unified.slots.registry import filling


@filling("domain", "nodes")
class Nodes(nn.Module):
    """The nodes of a graph with one node type and one relation."""

    def check(self, node_types: Collection[str], relations: Collection[RelationKey]) -> None:
        if len(node_types) != 1 or len(relations) != 1:
            raise LayerError(
                "layers on the domain `nodes` take one node type and one relation, but this graph has the types "
                f"{', '.join(node_types)} and {len(relations)} relations"
            )

    def forward(self, graph: Graph) -> Graph:
        self.check(graph.num_dst, graph.relations)
        return graph
