"""Operators with an entry for every pair of nodes of a small graph."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from unified.graph import Graph
from unified.graph.adjacency import Adjacency
from unified.graph.indexing import gather_rows
from unified.graph.matrices import MAX_NODES, adjacency_matrices
from unified.ops.score import Score
from unified.ops.switches import planning
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.attention import Dot
from unified.slots.registry import Count, Rate, filling


def _complete(graph: Graph, what: str) -> Adjacency:
    dst, src = graph.small_graphs(MAX_NODES, what).all_pairs()
    return Adjacency.of(src, dst, graph.edges.num_dst, graph.edges.num_dst)


@filling("propagation", "biased_attention")
class Biased(Dot):
    """Softmax over all the graph's nodes of q_i . k_j / sqrt(width) + b_k[length of the shortest path from j to i].

    Lengths above `farthest` share one bias, and pairs with no path another.
    """

    global_support = True
    on_blocks = False

    def __init__(self, shape: Shape, *, farthest: Count = 16, dropout: Rate = 0.0) -> None:
        super().__init__(shape, edges=False, dropout=dropout)
        self.edgewise = self.bipartite = False
        self.bias = nn.Parameter(0.02 * torch.randn(farthest + 2, shape.channels))

    def support(self, incoming: IncomingEdges) -> Adjacency:
        def build() -> Adjacency:
            from scipy.sparse import csr_array
            from scipy.sparse.csgraph import shortest_path

            pairs = _complete(incoming.graph, "biased_attention")
            blocks = adjacency_matrices(incoming.graph, incoming.edges, "biased_attention", weighted=False)
            lengths = np.concatenate(
                [
                    shortest_path(csr_array(block.cpu().numpy()), "D", unweighted=True).ravel()
                    for block in blocks
                    if len(block)
                ]
                or [[]]
            )
            return replace(pairs, data={"length": torch.from_numpy(lengths).nan_to_num(posinf=-1).to(pairs.sources)})

        return incoming.edges.cached("paths", build)

    def score(self, incoming: IncomingEdges, values: Tensor) -> Score:
        lengths = incoming.edges.data["length"].clamp(max=len(self.bias) - 2) % len(self.bias)
        return super().score(incoming, values)._replace(bias=gather_rows(self.bias, lengths))

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        """With every pair an edge, dense products on graphs of about one size are the faster way."""
        if not (planning() and len(values)):
            return super().propagate(incoming, values)
        key, query, _, bias, _ = self.score(incoming, values)
        assert key is not None and query is not None and bias is not None
        result = values.new_zeros(*query.shape[:2], values.shape[2])
        rate = self.dropout.p * self.training
        for _, rows, real in incoming.graph.small_graphs(MAX_NODES, "biased_attention").padded:
            pairs = incoming.edges.offsets[rows][..., None] + (rows - rows[:, :1])[:, None]
            mask = gather_rows(bias, pairs.flatten()).unflatten(0, pairs.shape).permute(0, 3, 1, 2)
            mask = mask if real.all() else mask.masked_fill(~real[:, None, None], -torch.inf)
            q, k, v = (x[rows].transpose(1, 2) for x in (query, key, values))
            attended = nn.functional.dropout((q @ k.mT + mask).softmax(-1), rate) @ v
            result = result.index_put((rows[real],), attended.transpose(1, 2)[real].to(result.dtype))
        return result
