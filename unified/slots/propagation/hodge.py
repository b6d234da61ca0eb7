"""Filters on oriented simplices. Each is applied to one relation: a boundary, a coboundary or a Laplacian."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified import ops
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import matrices
from unified.slots.propagation.attention import additive
from unified.slots.propagation.base import Propagation
from unified.slots.registry import Rate, filling

Power = Annotated[int, Field(ge=1, le=64)]

_LAPLACIAN_AFTER = {"boundary": "lower", "coboundary": "upper"}


class OnSimplices(Propagation):
    bipartite = True
    layouts = frozenset({"cochains"})
    requires = {"domain": "orientation", "channels": "relations"}


@filling("propagation", "hodge_power")
class HodgePower(OnSimplices):
    """P = (shift I + scale L)^power on a Laplacian L. A shift of 1 and a small negative scale keep just its kernel.

    On a `boundary`, scale B^T takes the place of the first factor, and L is the lower Laplacian. On a `coboundary`,
    that factor is scale B, and L is the upper one.
    """

    fixed = linear = True

    def __init__(self, shape: Shape, *, power: Power = 1, scale: float = 0.25, shift: float = 0.0) -> None:
        super().__init__(shape)
        self.hops = power
        self.scale = scale
        self.shift = shift

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        _, name, rank = incoming.key
        laplacian = incoming.graph.relations[rank, _LAPLACIAN_AFTER.get(name, name), rank]
        for edges in [incoming.edges, *[laplacian] * (self.hops - 1)]:
            product = self.scale * ops.aggregate(edges, values, edges.data["weight"])
            values = product + self.shift * values if self.shift and edges is laplacian else product
        return values


@filling("propagation", "attention_powers")
class AttentionPowers(OnSimplices):
    """P_k = S^k for k from 1, where S is a softmax of leaky_relu(a . m_j + b . m_i) over a Laplacian's entries.

    m is all the channels' messages side by side. S has no signs, so the result depends on the simplices' orientations,
    and with them on the numbering of the nodes. On a boundary or a coboundary every P_k is S.
    """

    equivariant = False

    def __init__(self, shape: Shape, *, slope: float = 0.2, dropout: Rate = 0.0) -> None:
        super().__init__(shape)
        self.hops = shape.channels
        self.slope = slope
        self.src = matrices(shape.channels, shape.message)
        self.dst = matrices(shape.channels, shape.message)
        self.dropout = nn.Dropout(dropout)

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        is_laplacian = incoming.src_type == incoming.dst_type
        own = values if is_laplacian else incoming.message.transform(incoming.dst, incoming)
        src, dst = ((rows * vectors).sum((1, 2))[:, None] for rows, vectors in ((values, self.src), (own, self.dst)))
        attention = self.dropout(ops.edge_softmax(edges, ops.scores(edges, additive(src, dst, self.slope))))[:, 0]
        values = values.expand(-1, self.hops, -1)
        if not is_laplacian:
            return ops.aggregate(edges, values, attention)
        terms = []
        for _ in range(self.hops):
            term, values = ops.aggregate(edges, values, attention).tensor_split([1], 1)
            terms.append(term)
        return torch.cat(terms, 1)
