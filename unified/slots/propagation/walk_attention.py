"""Attention over the walks along a meta-path, in time and memory that grow with the edges and not with the walks.

A subject with a million papers joins 10^12 pairs of them, so the walks are never listed. Each is cut at a *pivot*, its
middle node, into a far half and a near half. Its score is leaky_relu(s + q), for a part s of the far half and a part q
of the near one. The exponential of that is exp(s) exp(q) where s > -q, and exp(slope s) exp(slope q) elsewhere. So
once a pivot's far halves are sorted by s, a near half gets its sum over all of them from two running sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from unified import ops
from unified.errors import LayerError
from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.indexing import gather_rows
from unified.graph.pieces import current_piece, seeing_only
from unified.ops.running_sums import Sides, sum_by_side
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.maps import matrices
from unified.slots.propagation.attention import projected
from unified.slots.propagation.base import Propagation
from unified.slots.registry import filling

MAX_HALF_WALKS = 4_000_000
_NO_SCORE = -1e30  # It is finite, since a destination may have no other.


@dataclass
class _Walks:
    """The walks along some relations."""

    edges: Adjacency
    """An edge for each, from its first node to its last."""
    nodes: list[Tensor]
    """For each position along them, each walk's node there."""


@filling("propagation", "walk_attention")
class WalkAttention(Propagation):
    """For each meta-path, a softmax over its walks from j to i of leaky_relu(a . m + b . m_i). It reads no weights.

    m is the message of j or, for a message that depends on the position, the mean of those of all the walk's nodes.
    With `own_once`, a node reaches itself exactly once along a path that returns to its type. It reads at least 2 hops.
    """

    relational = follows_paths = sums_walks = mixes_columns = True
    requires = {"channels": "meta_paths"}

    def __init__(
        self, shape: Shape, *, own_once: bool = False, slope: Annotated[float, Field(gt=0, le=1)] = 0.2
    ) -> None:
        super().__init__(shape)
        self.hops = max(2, *map(len, shape.paths))
        self.own_once = own_once
        self.reads_positions = not own_once
        self.slope = slope
        self.src = matrices(len(shape.paths), shape.channels, shape.message)
        self.dst = matrices(len(shape.paths), shape.channels, shape.message)

    def across(self, relations: Sequence[IncomingEdges], values: Sequence[Tensor]) -> list[Tensor]:
        piece = current_piece()

        def sum_all_paths() -> Tensor:
            is_first = piece is None or piece.index == 0
            repeats = piece is not None and piece.repeats_inner_edges
            with seeing_only(None):  # The pieces are merged once, for all the paths.
                sums = map(partial(self._sum_walks, is_first=is_first, repeats=repeats), relations, values)
                return torch.stack(list(sums))

        sums = sum_all_paths() if piece is None else piece.total(sum_all_paths, _merge_sums)
        weighted, weights = sums[..., :-2], sums[..., -2:-1]
        # The greatest weight is 1, so a smaller sum means that there is no walk.
        return list((weighted / weights.clamp(min=0.5)).to(values[0].dtype))

    def _sum_walks(self, incoming: IncomingEdges, values: Tensor, is_first: bool, repeats: bool) -> Tensor:
        """Returns [destinations, heads, width + 2]: the sums of w m and of w, for w = exp(score - shift), and shift."""
        path = incoming.path
        num_dst = len(incoming.destinations)
        blocks = incoming.destinations.graphs[-len(path) :]
        steps = [block.relation(key) for block, key in zip(blocks, path, strict=True)]
        pivot = len(path) // 2
        near = _list_walks(steps[pivot:])
        far = _list_walks(steps[:pivot]) if pivot else None
        own = incoming.send_from(incoming.dst, position=len(path))
        queries = projected(own, incoming.of_relation(self.dst)).double()
        messages = self._list_messages(incoming, values, own)
        scores = [projected(message, incoming.of_relation(self.src)).double() for message in messages]
        sent = [message.double() for message in messages]

        # Each half of a walk has its part of m, and of the score.
        near_values = _add_along(near.nodes, sent[pivot:])
        near_scores = _add_along(near.nodes, scores[pivot:]) + ops.at_targets(near.edges, queries)
        if far is None:
            peaks = near_scores if not repeats else torch.full_like(near_scores, _NO_SCORE)
        else:
            far_scores = _add_along(far.nodes, scores[:pivot])
            tops = ops.maximum(far.edges.by_edge, far_scores.detach())
            has_walks = (far.edges.offsets.diff() > 0)[near.nodes[0], None]
            peaks = torch.where(has_walks, tops[near.nodes[0]] + near_scores, _NO_SCORE)

        shift = ops.maximum(near.edges.by_edge, self._activate(peaks.detach()))
        shift = torch.where(near.edges.offsets.diff()[:, None] > 0, shift, _NO_SCORE)
        adds_own = self.own_once and path[0][0] == path[-1][2]
        if adds_own:
            own_scores = self._activate(scores[0][:num_dst] + queries)
            shift = torch.maximum(shift, own_scores.detach())
        near_shift = shift[near.edges.targets]

        if far is None:
            sums = (self._activate(peaks) - near_shift).exp()[..., None] * _with_ones(near_values) * (not repeats)
        else:
            gaps = far_scores - tops[far.edges.targets]
            slopes = (1.0, self.slope)
            sums = sum_by_side(
                far.edges.by_edge if pivot > 1 else far.edges,
                _with_ones(_add_along(far.nodes, sent[:pivot]) if pivot > 1 else sent[0]),
                Sides(gaps.detach(), *((slope * gaps).exp() for slope in slopes)),
                near.nodes[0],
                Sides(-peaks.detach(), *((slope * peaks - near_shift).exp() for slope in slopes)),
            )
            if len(sent) > 1:
                sums = sums + sums[..., -1:] * nn.functional.pad(near_values, (0, 1))
        sums = ops.aggregate(near.edges.by_edge, sums)

        if adds_own:
            num_missing = int(is_first) - _count_returns(far, near) * (far is not None or not repeats)
            own_weights = num_missing[:, None] * (own_scores - shift).exp()
            sums = sums + own_weights[..., None] * _with_ones(sent[0][:num_dst])
        return torch.cat([sums, shift[..., None]], 2)

    def _list_messages(self, incoming: IncomingEdges, values: Tensor, own: Tensor) -> list[Tensor]:
        """Returns, for each position along the path that sends anything, its nodes' parts of m."""
        if not incoming.message.reads_position:
            return [values]
        path = incoming.path
        destinations = incoming.destinations
        messages = [values]
        for position, (ntype, _, _) in enumerate(path[1:], 1):
            count = destinations.graphs[position - len(path)].num_src[ntype]
            messages.append(incoming.send_from(destinations.states[ntype][:count], position))
        return [message / (len(path) + 1) for message in (*messages, own)]

    def _activate(self, scores: Tensor) -> Tensor:
        return nn.functional.leaky_relu(scores, self.slope)


def _list_walks(steps: Sequence[Adjacency]) -> _Walks:
    """Lists the walks along these relations. Beyond one step, the host waits for a GPU to count them."""
    walks = _Walks(steps[0], [steps[0].sources, steps[0].targets])
    for step in steps[1:]:
        offsets = offsets_of(walks.edges.offsets.diff()[step.sources])[step.offsets]
        if (count := int(offsets[-1])) > MAX_HALF_WALKS:
            raise LayerError(
                f"half of a meta-path would have {count:,} walks at once, and the limit is {MAX_HALF_WALKS:,}; "
                "paths of two relations have no such limit"
            )
        later, earlier = step.walks_after(walks.edges)
        nodes = [*(rows[earlier] for rows in walks.nodes), step.targets[later]]
        walks = _Walks(step.with_structure(offsets, nodes[0], steps[0].num_src), nodes)
    return walks


def _add_along(nodes: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Returns each walk's sum of the parts that its leading nodes send, which is 0 if none does."""
    gathered = [gather_rows(part, rows) for rows, part in zip(nodes, parts, strict=False)]
    return reduce(torch.add, gathered) if gathered else nodes[0].new_zeros((), dtype=torch.float64)


def _with_ones(values: Tensor) -> Tensor:
    """The weighted sum of a further column of ones is the sum of the weights."""
    return nn.functional.pad(values, (0, 1), value=1)


def _count_returns(far: _Walks | None, near: _Walks) -> Tensor:
    """Returns how many walks lead from each destination back to itself. Destinations lead the sources."""
    if far is None:
        counts = near.nodes[0] == near.nodes[-1]
    else:
        pairs = (far.nodes[-1] * far.edges.num_src + far.nodes[0]).sort().values
        wanted = near.nodes[0] * far.edges.num_src + near.nodes[-1]
        counts = torch.searchsorted(pairs, wanted, right=True) - torch.searchsorted(pairs, wanted)
    return offsets_of(counts.long())[near.edges.offsets].diff()


def _merge_sums(first: Tensor, second: Tensor) -> Tensor:
    """Adds two pieces' sums, after bringing them to the greater shift."""
    shift = torch.maximum(first[..., -1:], second[..., -1:])
    rescaled = [sums[..., :-1] * (sums[..., -1:] - shift).exp() for sums in (first, second)]
    return torch.cat([rescaled[0] + rescaled[1], shift], -1)
