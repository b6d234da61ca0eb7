"""Features that a whole graph's structure gives its nodes."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph, Schema
from unified.graph.matrices import adjacency_matrices, compute_lowest_eigenpairs, inverse_degrees
from unified.ops.rows import Rows, dense

Encoding = Literal["degree", "random_walk", "laplacian"]

_SIZES: dict[Encoding, int] = {"degree": 64, "random_walk": 16, "laplacian": 8}


def degree(graph: Graph, size: int = _SIZES["degree"]) -> Tensor:
    """Returns the in-degree and the out-degree, one-hot in half of `size` each. Larger ones share the last place."""
    counts = torch.stack([graph.edges.counts, graph.reverse.counts], 1).long()
    return nn.functional.one_hot(counts.clamp(max=size // 2 - 1), size // 2).flatten(1).double()


def random_walk(graph: Graph, size: int = _SIZES["random_walk"]) -> Tensor:
    """Returns the probability that a walk is back where it began after 1, 2 ... `size` steps."""
    by_graph = []
    for matrix in adjacency_matrices(graph, graph.edges, "the random-walk encoding"):
        walk = step = inverse_degrees(matrix, 1)[:, None] * matrix
        returns = [walk.diagonal()]
        for _ in range(size - 1):
            walk = walk @ step
            returns.append(walk.diagonal())
        by_graph.append(torch.stack(returns, 1))
    return torch.cat(by_graph)


def laplacian(graph: Graph, size: int = _SIZES["laplacian"]) -> Tensor:
    """Returns the eigenvectors of L_sym after the first, by rising eigenvalue, and zeros where a graph has too few.

    Each one's sign makes the sum of its cubes positive. Where that sum is zero, or eigenvalues repeat, the choice is
    arbitrary, and the encoding depends on the nodes' order.
    """
    return compute_lowest_eigenpairs(graph, size + 1, "the Laplacian encoding")[1][:, 1:]


class Encodings(nn.Module):
    """Appends encodings to the features. A graph keeps them, so they are computed once."""

    def __init__(self, names: Sequence[Encoding], schema: Schema) -> None:
        super().__init__()
        if names and len(schema.node_types) > 1:
            raise LayerError("model.encodings are for graphs of one node type")
        self.names = list(names)
        self.width = sum(_SIZES[name] for name in names)

    def forward(self, graph: Graph, features: Tensor | Rows) -> Tensor | Rows:
        if not self.names:
            return features
        functions = {"degree": degree, "random_walk": random_walk, "laplacian": laplacian}
        x = dense(features)
        return torch.cat(
            [x, *(graph.edges.cached(name, partial(functions[name], graph)).to(x) for name in self.names)], 1
        )
