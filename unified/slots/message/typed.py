"""Messages whose relations or node types share weights."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import REVERSE
from unified.ops.affine import Product, affine, by_head
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Heads, matrices
from unified.slots.message.base import Message
from unified.slots.registry import Count, filling


class Typed(Message):
    """A message that serves all relations, and tells them apart by `incoming.relation`."""

    relational = True
    requires = {"channels": "relations"}


@filling("message", "relation_linear")
class RelationLinear(Typed):
    """H W_r, where each W_r is free, a combination of shared `bases`, or made of `blocks` on its diagonal."""

    linear = True

    def __init__(self, shape: Shape, *, bases: Count | None = None, blocks: Count | None = None) -> None:
        super().__init__(shape)
        relations = len(shape.schema.relations)
        width = self.channels * self.width
        self.blocks = blocks or 1
        if shape.state % self.blocks or width % self.blocks:
            raise LayerError(f"{self.blocks} blocks do not divide the widths {shape.state} and {width}")
        self.weight = matrices(bases or relations, self.blocks, shape.state // self.blocks, width // self.blocks)
        self.combination = matrices(relations, bases) if bases else None
        self.has_matrix = self.blocks == 1

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        """The blocks, one under another."""
        if self.combination is None:
            return incoming.of_relation(self.weight).mT.flatten(0, 1)
        return torch.tensordot(incoming.of_relation(self.combination), self.weight, 1).mT.flatten(0, 1)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        rows = h if self.has_matrix else h.unflatten(1, self.weight.shape[1:3])
        return affine([Product(rows, self.matrix(incoming))]).unflatten(1, (self.channels, self.width))


@filling("message", "type_linear")
class TypeLinear(Typed):
    """H W_t + b_t for the source's type t and then, with `by_relation`, a matrix for each relation and head."""

    requires = {}

    def __init__(self, shape: Shape, *, by_relation: bool = False) -> None:
        super().__init__(shape)
        size = self.channels, self.width
        self.maps = nn.ModuleList(Heads(shape.state, *size, bias=True) for _ in shape.schema.node_types)
        self.relation = matrices(len(shape.schema.relations), *size, self.width) if by_relation else None
        self.has_channel_maps = by_relation

    def before_channel_maps(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        return incoming.destinations.compute_once(self.maps[incoming.src_type], h)

    def channel_maps(self, incoming: IncomingEdges) -> Tensor:
        assert self.relation is not None
        return incoming.of_relation(self.relation).mT

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        sent = self.before_channel_maps(h, incoming)
        return by_head(sent, self.channel_maps(incoming)) if self.has_channel_maps else sent


@filling("message", "composition")
class Composition(Typed):
    """W f(h_j, z_r), for the relation's embedding z_r, with one W for given relations and one for their reverses.

    Each layer has its own z or, with `carry`, a linear map of the z of the layer before.
    """

    def __init__(
        self, shape: Shape, *, operation: Literal["multiply", "subtract", "correlate"] = "multiply", carry: bool = False
    ) -> None:
        super().__init__(shape)
        self.carry = carry
        self.state_width = shape.state
        self.earlier: list[Composition] = []  # In a list, so that its weights do not count as this layer's too.
        self.operation = operation
        self.linear = operation != "subtract"
        reverse = [name.startswith(REVERSE) for _, name, _ in shape.schema.relations]
        self.directions = [sorted(set(reverse)).index(flag) for flag in reverse]
        self.maps = nn.ModuleList(Heads(shape.state, self.channels, self.width) for _ in set(reverse))
        self.embedding = nn.Parameter(torch.randn(len(reverse), shape.state))

    def follow(self, earlier: "Composition") -> None:
        if self.carry:
            del self.embedding
            self.earlier = [earlier]
            self.relation_map = matrices(self.state_width, earlier.state_width)

    def embed_relation(self, relation: int) -> Tensor:
        """Returns z_r."""
        if self.earlier:
            return self.relation_map @ self.earlier[0].embed_relation(relation)
        return self.embedding[relation]

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        z = self.embed_relation(incoming.relation)
        if self.operation == "correlate":  # Circular, as a product with the Hankel matrix of z.
            h = h @ torch.cat([z, z[:-1]]).unfold(0, len(z), 1)
        else:
            h = h * z if self.operation == "multiply" else h - z
        return self.maps[self.directions[incoming.relation]](h)
