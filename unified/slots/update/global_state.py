"""The update of a node together with its graph's global state, which every node of the graph holds in its memory."""

import torch
from torch import Tensor

from unified.errors import WidthError
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import Function, perceptron
from unified.slots.registry import Count, filling
from unified.slots.update.base import Update, between_layers


@filling("update", "global_state")
class GlobalState(Update):
    """h' = MLP([h, mixed, u]) and u' = MLP([u, mean of h', mean of mixed]), for the graph's state u in the memory.

    The mean of `mixed` weighs each node by its in-degree, so under the propagation `mean` it is that over the edges.
    With `residual`, h' and u' are added to running sums, which take two more rows of the memory. The next layer then
    reads a dense block of each sum, and a model's last layer gives the sums themselves.
    """

    writes_memory = global_support = True
    requires = {"ego": "memory"}

    def __init__(self, shape: Shape, *, function: Function = "relu", layers: Count = 2, residual: bool = False) -> None:
        super().__init__(shape)
        width = shape.width
        rows = 3 if residual else 1
        if shape.kept != (1 + rows) * width:
            raise WidthError(f"the update slot's `global_state` needs a domain slot whose memory has `rows: {rows}`")
        self.parts = shape.parts
        self.residual = residual
        self.starts_sums = shape.depth == 0
        widths = [2 * width + shape.mixed, *[width] * layers]
        self.of_node = perceptron(*widths, function=function, closed=True)
        self.of_graph = perceptron(*widths, function=function, closed=True)
        self.dropout = between_layers(shape)
        self.has_dense_blocks = residual and not shape.last
        if self.has_dense_blocks:
            self.node_block = perceptron(width, width, width, function=function, closed=True)
            self.graph_block = perceptron(width, width, width, function=function, closed=True)

    def apply_at(self, destinations: Destinations, ego: Tensor | None, mixed: Tensor) -> Tensor:
        assert ego is not None
        own = self.parts.split(ego)
        u = own["memory"][:, 0]
        node = self.of_node(torch.cat([own["scalars"], mixed, u], 1))
        graph = self.of_graph(torch.cat([u, self._average(destinations, node, mixed)], 1))
        node = self.dropout(node)
        if not self.residual:
            return self.parts.join(scalars=node, memory=graph)
        node_sum = node + (own["scalars"] if self.starts_sums else own["memory"][:, 1])
        graph_sum = graph + own["memory"][:, 2]
        node = self.node_block(node_sum) if self.has_dense_blocks else node_sum
        graph = self.graph_block(graph_sum) if self.has_dense_blocks else graph_sum
        return self.parts.join(scalars=node, memory=torch.cat([graph, node_sum, graph_sum], 1))

    def _average(self, destinations: Destinations, node: Tensor, mixed: Tensor) -> Tensor:
        """Returns, for each node, its graph's mean of `node` and its graph's mean over edges of `mixed`."""
        degree = destinations.graph.edges.counts[:, None].to(node.dtype)
        means = destinations.graph.mean(self, destinations.ntype, torch.cat([node, degree * mixed, degree], 1))
        of_nodes, of_edges, mean_degree = means.split([node.shape[1], mixed.shape[1], 1], 1)
        of_edges = of_edges / torch.where(mean_degree > 0, mean_degree, 1)
        return torch.cat([of_nodes, of_edges], 1).to(node.dtype).expand(len(node), -1)
