"""Mixes that take a row's views apart. A view is what one relation, one path, or one step of a path has brought."""

from collections import Counter
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError, WidthError
from unified.graph.indexing import gather_rows, sum_by_index
from unified.ops.grouped import spread
from unified.ops.lists import group_rows, permute, place_rows
from unified.ops.portable import wide_dtype
from unified.slots.bundled import BundledNodes
from unified.slots.filling import Destinations, Shape
from unified.slots.maps import FUNCTIONS, Function, glorot, matrices
from unified.slots.mix.base import Groups, Mix
from unified.slots.registry import filling

_LEAST_SCORE = -1e30  # It stands for the logarithm of 0.


class OfViews(Mix):
    """Its messages have the layer's whole width in every channel."""

    by_relation = True

    def fit(self, widths: list[int]) -> int:
        if super().fit(widths) != self.shape.width or len(set(self.shape.groups)) > 1:
            raise WidthError("this mix slot needs messages of the layer's width, in groups of equally many channels")
        return self.shape.width

    def stack(self, groups: Groups) -> Tensor:
        """Returns [rows, views, channels, width]."""
        return torch.stack(list(chain(*groups)), 1)


def _weigh(scores: Tensor, views: Tensor) -> Tensor:
    """Returns the sum over dimension 1 of the views, under the softmax of their scores."""
    return (scores.softmax(1).to(views.dtype)[..., None] * views).sum(1)


@filling("mix", "concat_views")
class ConcatViews(OfViews):
    """The paths' or steps' contributions side by side. Zeros follow where a node type has fewer than another."""

    linear = True
    offers = frozenset({"views"})
    requires = {"channels": "paths"}

    def fit(self, widths: list[int]) -> int:
        self.width = max(self.shape.views) * self.shape.groups[0] * super().fit(widths)
        return self.width

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        views = self.stack(groups).flatten(1)
        return nn.functional.pad(views, (0, self.width - views.shape[1]))


@filling("mix", "typed_semantic_attention")
class TypedSemanticAttention(OfViews):
    """Weighs each path's elu(C), with its heads side by side, by a softmax of q . mean of tanh(W elu(C) + b).

    The mean is over all the nodes of the row's type, and each type has its own q, W and b.
    """

    global_support = True
    requires = {"channels": "paths"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        ntypes = shape.schema.node_types
        self.keys = nn.ModuleList(glorot(shape.groups[0] * shape.width, shape.width, bias=True) for _ in ntypes)
        self.queries = matrices(len(ntypes), shape.width)

    def fit(self, widths: list[int]) -> int:
        return self.shape.groups[0] * super().fit(widths)

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        index = self.shape.schema.node_types.index(destinations.ntype)
        views = nn.functional.elu(self.stack(groups).flatten(2))
        scores = self.keys[index](views).tanh() @ self.queries[index]
        return _weigh(destinations.graph.mean(self, destinations.ntype, scores), views)


@filling("mix", "type_attention")
class TypeAttention(OfViews):
    """A softmax of function(a . C + b . C_0) weighs a row's own channel C_0, and the channel C of each relation.

    The first group is the row's own. Each node type has its own a and b.
    """

    takes_bundles = True

    def __init__(self, shape: Shape, *, function: Function = "elu") -> None:
        super().__init__(shape)
        if shape.groups != (1, 1):
            raise LayerError("the mix slot's `type_attention` needs the channels [one, relations]")
        self.function = FUNCTIONS[function]()
        self.vectors = matrices(len(shape.schema.node_types), 2, shape.width)
        self.num_relations = Counter(dst_type for _, _, dst_type in shape.schema.relations)

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        schema = self.shape.schema
        views = self.stack(groups if self.num_relations[destinations.ntype] else groups[:1])[:, :, 0]
        of_view, of_own = self.vectors[schema.node_types.index(destinations.ntype)]
        return _weigh(self.function(views @ of_view + views[:, :1] @ of_own), views)

    def mix_bundle(self, nodes: BundledNodes, own: Tensor, views: Tensor, targets: Tensor) -> Tensor:
        """The relations that contribute 0 all have one score, so a single term of the softmax stands for them."""
        runs = nodes.destination_runs
        ntypes = nodes.bundle.num_dst
        positions = runs.upload(np.array([nodes.schema.type_positions[ntype] for ntype in ntypes]))
        of_view, of_own = spread(gather_rows(self.vectors, positions), runs).unbind(1)
        of_self = (own[:, 0] * of_own).sum(1)
        numbers = torch.arange(len(own), device=own.device)
        rows = torch.cat([own, views])[:, 0]
        owners = torch.cat([numbers, targets])
        scores = self.function((rows * gather_rows(of_view, owners)).sum(1) + gather_rows(of_self, owners))

        num_relations = runs.upload(np.repeat([self.num_relations[ntype] for ntype in ntypes], runs.lengths))
        num_zeros = num_relations - sum_by_index(torch.ones_like(targets), targets, len(own))
        of_zeros = self.function(of_self) + num_zeros.to(wide_dtype(own)).log().clamp(min=_LEAST_SCORE)
        terms = group_rows(torch.cat([owners, numbers]), len(own))
        ordered = permute(torch.cat([scores, of_zeros])[:, None], terms.sources)
        shares = place_rows(ops.edge_softmax(terms, ordered), terms.sources)[: len(rows)]
        return ops.aggregate(group_rows(owners, len(own)), shares.to(rows.dtype) * rows)


@filling("mix", "step_attention")
class StepAttention(OfViews):
    """Each row weighs the steps of each path, and then the paths, by softmaxes of relu(a . tanh(W C + b)).

    Each path has its own a, W and b for its steps.
    """

    requires = {"channels": "mixed_paths"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        num_scorers = shape.groups[0] + 1
        self.keys = nn.ModuleList(glorot(shape.width, shape.width, bias=True) for _ in range(num_scorers))
        self.queries = matrices(num_scorers, shape.width)

    def forward(self, groups: Groups, destinations: Destinations) -> Tensor:
        paths = [self._attend(index, steps) for index, steps in enumerate(self.stack(groups).unbind(2))]
        return self._attend(len(paths), torch.stack(paths, 1))

    def _attend(self, scorer: int, views: Tensor) -> Tensor:
        return _weigh((self.keys[scorer](views).tanh() @ self.queries[scorer]).relu(), views)
