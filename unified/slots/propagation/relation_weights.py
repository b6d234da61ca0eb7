"""Sums in which all the edges of a relation have one weight."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from unified.graph.indexing import gather_rows, sum_by_index
from unified.graph.paths import number_undirected
from unified.ops.portable import scaled
from unified.slots.bundled import BundledEdges, BundleWeights
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation, Weights, inverse
from unified.slots.registry import Length, filling


@filling("propagation", "relation_weighted")
class RelationWeighted(Propagation):
    """P = w_r A_r for each relation r. With `normalize`, a row is divided by its sum of |w_r| A_r over all r.

    The `weights` w start as 1. They stay `ones`, or are `scale` times a parameter, which is `free` or is `rectified` by
    leaky_relu. A larger scale makes them learn faster. With `undirected`, a relation shares w with its reverse.
    """

    linear = relational = edgewise = bipartite = divisible = takes_bundles = True
    requires = {"channels": "relations"}

    def __init__(
        self,
        shape: Shape,
        *,
        weights: Literal["ones", "free", "rectified"] = "free",
        normalize: bool = True,
        scale: Length = 1.0,
        undirected: bool = False,
    ) -> None:
        super().__init__(shape)
        relations = shape.schema.relations
        self.numbers = number_undirected(relations) if undirected else list(range(len(relations)))
        self.slope = 0.01 if weights == "rectified" else 1.0
        self.normalize = normalize
        self.scale = scale
        count = len(set(self.numbers))
        self.weight = None if weights == "ones" else nn.Parameter(torch.full((count, shape.channels), 1 / scale))

    def across(self, relations: Sequence[IncomingEdges], values: Sequence[Tensor]) -> list[Tensor]:
        num_dst = relations[0].edges.num_dst
        factors = [self._weigh_relation(incoming.relation, values[0]) for incoming in relations]
        if self.normalize:
            pairs = zip(relations, factors, strict=True)
            degrees = torch.stack([incoming.edges.in_degree[:num_dst, None] * w.abs() for incoming, w in pairs]).sum(0)
            factors = [w * inverse(degrees, values[0]) for w in factors]
        results = []
        for incoming, sent, factor in zip(relations, values, factors, strict=True):
            edges = incoming.edges
            total = Weights(edges.data.get("weight"), unbiased=True).apply(edges, sent, incoming.message.per_edge)
            results.append((factor[..., None] * total).to(sent.dtype))
        return results

    def weigh_bundle(self, incoming: BundledEdges) -> BundleWeights:
        bundle = incoming.nodes.bundle
        edges = incoming.edges
        like = incoming.nodes.source
        if self.weight is None:
            factors = torch.ones(edges.num_dst, 1, dtype=like.dtype, device=like.device)
        else:
            numbers = incoming.lists.runs.upload(np.array(self.numbers))[bundle.relations]
            factors = gather_rows(nn.functional.leaky_relu(self.scale * self.weight, self.slope), numbers)
        if self.normalize:
            degrees = sum_by_index(edges.in_degree[:, None] * factors.abs(), bundle.targets, incoming.lists.num_dst)
            factors = factors * gather_rows(inverse(degrees, like), bundle.targets)
        edge, scale = Weights(edges.data.get("weight"), unbiased=True).factors(edges)
        factors = scaled(factors, scale)
        if factors.shape[1] == 1:
            return incoming.weigh_lists(edge, factors.squeeze(1))
        return BundleWeights(scaled(gather_rows(factors, edges.targets), edge))

    def _weigh_relation(self, relation: int, like: Tensor) -> Tensor:
        """Returns w_r, [channels or 1]."""
        if self.weight is None:
            return like.new_ones(1)
        return nn.functional.leaky_relu(self.scale * self.weight[self.numbers[relation]], self.slope)
