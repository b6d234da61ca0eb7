"""Several weighted sums of the same rows as one, so that the rows' gradient is gathered and written once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unified import ops
from unified.graph.adjacency import Adjacency, offsets_of
from unified.ops.rows import Rows
from unified.slots.propagation.base import Weights

_SPARSE_SHARE = 0.5  # A relation that reaches fewer of the destinations is computed for those alone.


class Summed(NamedTuple):
    x: Tensor
    rows: Tensor | None
    """The destinations that it has rows for. None: all."""


def can_batch(weights: Weights) -> bool:
    plain = type(weights) is Weights and weights.src is None and weights.own is None
    return plain and (weights.edge is None or weights.edge.ndim == 1)


def summed_together(source: Tensor | Rows, parts: Sequence[tuple[Adjacency, Weights]], leading: int) -> list[Summed]:
    """Each part's sums, and last a copy of the `leading` rows."""
    relations = [edges for edges, _ in parts]
    known = relations[0].derived.get("stacked")
    if known is None or known[0] != (relations[1:], leading):
        known = relations[0].derived["stacked"] = (relations[1:], leading), *_stacked(relations, leading)
    _, stack, reached = known
    counts = [edges.num_dst if rows is None else len(rows) for edges, rows in zip(relations, reached, strict=True)]
    of_edges, of_rows = zip(*(weights.factors(edges) for edges, weights in parts), strict=True)
    scales = [s if s is None or rows is None else s[rows] for s, rows in zip(of_rows, reached, strict=True)]
    weight = _joined([*of_edges, None], [*(len(edges.sources) for edges in relations), leading])
    sums = ops.aggregate(stack, source, weight, _joined([*scales, None], [*counts, leading]))
    return list(map(Summed, sums.split([*counts, leading]), [*reached, None]))


def _stacked(relations: Sequence[Adjacency], leading: int) -> tuple[Adjacency, list[Tensor | None]]:
    first, lengths, reached = relations[0], [], list[Tensor | None]()
    for edges in relations:
        own = edges.offsets.diff()
        sparse = len(relations) > 1 and int(own.count_nonzero()) < _SPARSE_SHARE * len(own)
        reached.append(rows := own.nonzero()[:, 0] if sparse else None)
        lengths.append(own if rows is None else own[rows])
    copies = torch.arange(leading, device=first.sources.device)
    offsets = offsets_of(torch.cat([*lengths, torch.ones_like(copies)]))
    sources = torch.cat([*(edges.sources for edges in relations), copies])
    return Adjacency(offsets, sources, first.num_src, first.in_degree[:0], first.looped[:0]), reached


def _joined(factors: Sequence[Tensor | None], counts: Sequence[int]) -> Tensor | None:
    if (like := next((factor for factor in factors if factor is not None), None)) is None:
        return None
    return torch.cat([like.new_ones(n) if own is None else own for own, n in zip(factors, counts, strict=True)])
