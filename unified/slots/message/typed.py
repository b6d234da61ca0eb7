"""Messages whose relations or node types share weights."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import REVERSE
from unified.ops.affine import Product, affine, by_head, linear
from unified.ops.grouped import grouped_product, spread
from unified.ops.lists import Lists
from unified.ops.strips import Input
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import Heads, matrices
from unified.slots.message.base import Message
from unified.slots.registry import Count, filling

_SUM_COST = 8  # a multiply-add in a sum over a strip's lists, in multiply-adds of a matrix product on a CPU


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
        self.takes_bundles = self.has_matrix or self.channels == 1

    def matrix(self, incoming: IncomingEdges) -> Tensor:
        """The blocks, one under another."""
        if self.combination is None:
            return incoming.of_relation(self.weight).mT.flatten(0, 1)
        return torch.tensordot(incoming.of_relation(self.combination), self.weight, 1).mT.flatten(0, 1)

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        rows = h if self.has_matrix else h.unflatten(1, self.weight.shape[1:3])
        return affine([Product(rows, self.matrix(incoming))]).unflatten(1, (self.channels, self.width))

    def stack_matrices(self, incoming: BundledEdges) -> Tensor:
        if self.combination is None:
            return incoming.of_relations(self.weight).squeeze(1).mT
        return torch.tensordot(incoming.of_relations(self.combination), self.weight, 1).squeeze(1).mT

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        if self.channels == 1 and weights.edge is not None and weights.has_channels:
            weights = BundleWeights(weights.edge.squeeze(1), weights.scale)
        if weights.has_channels:
            return super().sum_bundle(incoming, weights)
        if self.combination is None:
            total = incoming.sum_products(incoming.lists, weights, incoming.nodes.source, self.weight)
        else:
            total = self._sum_through_bases(incoming, weights, incoming.of_relations(self.combination))
        return total.reshape(len(total), self.channels, self.width)

    def _sum_through_bases(self, incoming: BundledEdges, weights: BundleWeights, combination: Tensor) -> Tensor:
        """Sums under each basis's coefficients, or builds the matrices of a strip at a time, whichever costs less."""
        lists = incoming.lists.present
        bases, blocks, in_width, width = self.weight.shape
        summing_first = bases * (_SUM_COST * lists.runs.num_rows + lists.num_dst * width)
        building_first = (bases * len(combination) + lists.runs.num_rows) * width

        def sum_by_basis(strip: Lists, sums: Tensor, coefficients: Tensor) -> Tensor:
            return strip.sum_into_destinations(sums[:, None], spread(coefficients, strip.runs))

        def build_and_multiply(strip: Lists, sums: Tensor, coefficients: Tensor, weight: Tensor) -> Tensor:
            own = torch.tensordot(coefficients, weight, 1).to(sums.dtype)
            return strip.sum_into_destinations(grouped_product(sums.unflatten(1, (blocks, in_width)), own, strip.runs))

        source = incoming.nodes.source
        by_relation = Input(combination, "relation")
        if building_first < summing_first:
            inputs = by_relation, Input(self.weight)
            return incoming.sum_lists(lists, weights, source, build_and_multiply, *inputs, rows_per_relation=width)
        by_basis = incoming.sum_lists(lists, weights, source, sum_by_basis, by_relation)
        by_block = by_basis.unflatten(2, (blocks, in_width)).transpose(1, 2).flatten(2)
        return by_head(by_block, self.weight.permute(1, 3, 0, 2).flatten(2))


@filling("message", "type_linear")
class TypeLinear(Typed):
    """H W_t + b_t for the source's type t and then, with `by_relation`, a matrix for each relation and head."""

    requires = {}
    takes_bundles = True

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

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        nodes = incoming.nodes
        sent = nodes.by_source_type(self.maps).linear(nodes.src).unflatten(1, (self.channels, self.width))
        if self.relation is None:
            return incoming.sum_edges(weights, sent)
        return incoming.sum_products(incoming.lists, weights, sent, self.relation)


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
        self.directions = np.unique(reverse, return_inverse=True)[1]
        self.takes_bundles = self.channels == 1
        self.maps = nn.ModuleList(Heads(shape.state, self.channels, self.width) for _ in set(reverse))
        self.embedding = nn.Parameter(torch.randn(len(reverse), shape.state))

    def follow(self, earlier: "Composition") -> None:
        if self.carry:
            del self.embedding
            self.earlier = [earlier]
            self.relation_map = matrices(self.state_width, earlier.state_width)

    def embed_relations(self) -> Tensor:
        """Returns z, [relations, shape.state]."""
        return linear(self.earlier[0].embed_relations(), self.relation_map) if self.earlier else self.embedding

    def transform(self, h: Tensor, incoming: IncomingEdges) -> Tensor:
        embeddings = incoming.destinations.compute_once(Composition.embed_relations, self)
        z = incoming.of_relation(embeddings)
        if self.operation == "correlate":  # Circular, as a product with the Hankel matrix of z.
            h = h @ torch.cat([z, z[:-1]]).unfold(0, len(z), 1)
        else:
            h = h * z if self.operation == "multiply" else h - z
        return self.maps[int(self.directions[incoming.relation])](h)

    def sum_bundle(self, incoming: BundledEdges, weights: BundleWeights) -> Tensor:
        """Composes each list's sum with z_r, and adds the lists up by destination and direction before W maps them."""
        lists = incoming.lists.present
        source = incoming.nodes.source
        if weights.edge is not None and weights.has_channels:
            weights = BundleWeights(weights.edge.squeeze(1), weights.scale)
        if self.operation == "subtract":  # A column of ones tells how often each list takes z_r away.
            source = nn.functional.pad(incoming.nodes.src, (0, 1), value=1)

        def send(strip: Lists, sums: Tensor, z: Tensor, directions: Tensor) -> Tensor:
            if self.operation == "correlate":
                hankel = torch.cat([z, z[:, :-1]], 1).unfold(1, z.shape[1], 1)
                composed = grouped_product(sums[:, None], hankel[:, None], strip.runs).squeeze(1)
            elif self.operation == "multiply":
                composed = sums * spread(z, strip.runs)
            else:
                composed = sums[:, :-1] - sums[:, -1:] * spread(z, strip.runs)
            return strip.sum_into_destinations(composed[:, None], spread(directions, strip.runs))

        one_hot = np.eye(len(self.maps), dtype=np.float32)[self.directions[incoming.relations]]
        z = incoming.of_relations(self.embed_relations())
        inputs = Input(z, "relation"), Input(lists.runs.upload(one_hot), "relation")
        held = self.state_width * (self.operation == "correlate")
        by_direction = incoming.sum_lists(lists, weights, source, send, *inputs, rows_per_relation=held)
        joined = torch.cat([own.get_parameter("weight") for own in self.maps], 1)
        return linear(by_direction.flatten(1), joined)[:, None]
