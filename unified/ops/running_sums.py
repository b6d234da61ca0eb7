"""Sums over a node's in-edges on either side of many thresholds, from one sort and one running sum."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unified import ops
from unified.graph.adjacency import Adjacency
from unified.graph.indexing import gather_rows

_RUN = 16


class Sides(NamedTuple):
    """A level for each row and head, and a factor for each of the two sides. Each is [rows, heads]."""

    level: Tensor
    upper: Tensor
    lower: Tensor


def sum_by_side(edges: Adjacency, values: Tensor, of_edges: Sides, nodes: Tensor, of_queries: Sides) -> Tensor:
    """Answers queries about the in-edges of some nodes. For a query q and a head:

        out[q] = q.upper * (the sum of e.upper * values[j] over the edges e into nodes[q] with e.level >= q.level)
               + q.lower * (the sum of e.lower * values[j] over the others)

    Each sum is a difference of running sums. So the arguments should be in float64, and the edges' factors at most 1.

    Args:
        edges: The relation to sum over.
        values: The sources' rows, [num_src, heads or 1, width].
        of_edges: A row for each edge.
        nodes: The destination that each query is about.
        of_queries: A row for each query.

    Returns:
        [queries, heads, width].
    """
    num_edges, heads = of_edges.level.shape
    device = values.device
    head = torch.arange(heads, device=device)[:, None]

    # For each head, a key orders the edges by their destination, and then by the rank of their level.
    levels, by_level = of_edges.level.T.contiguous().sort(stable=True)
    keys, by_key = (edges.targets[by_level] * (num_edges + 1) + torch.arange(num_edges, device=device)).sort()
    order = by_level.gather(1, by_key)
    ranks = torch.searchsorted(levels, of_queries.level.T.contiguous())
    cuts = torch.searchsorted(keys, nodes * (num_edges + 1) + ranks)

    # The terms lie in one column: a zero, each head's upper terms, each head's lower terms, and zeros to fill a run.
    num_terms = 2 * heads * num_edges
    offsets = (torch.arange((num_terms // _RUN + 1) * _RUN + 1, device=device) - 1).clamp(0, num_terms)
    sources = edges.sources[order] if values.shape[1] == 1 else edges.sources[order] * heads + head
    places = (order * heads + head).flatten()
    factors = torch.cat([gather_rows(side.flatten(), places) for side in (of_edges.upper, of_edges.lower)])
    rows = values.flatten(0, 1)
    terms = ops.aggregate(edges.with_structure(offsets, sources.flatten().repeat(2), len(rows)), rows, factors)
    running = _accumulate(terms)

    upper = head * num_edges
    lower = upper + heads * num_edges
    ends = [upper + edges.offsets[nodes + 1], upper + cuts, lower + cuts, lower + edges.offsets[nodes]]
    read = torch.stack([end.T for end in ends], 2).flatten()
    signed = torch.stack([of_queries.upper, -of_queries.upper, of_queries.lower, -of_queries.lower], 2).flatten()
    differences = edges.with_structure(torch.arange(0, len(read) + 1, len(ends), device=device), read, len(running))
    return ops.aggregate(differences, running, signed).unflatten(0, (len(nodes), heads))


def _accumulate(x: Tensor) -> Tensor:
    """Returns `x.cumsum(0)` for whole runs of rows. A GPU would take one long column a row at a time."""
    runs = x.unflatten(0, (-1, _RUN))
    before = nn.functional.pad(runs.sum(1).cumsum(0), (0, 0, 1, -1))
    triangle = x.new_ones(_RUN, _RUN).tril().expand(len(runs), -1, -1)
    return torch.baddbmm(before[:, None], triangle, runs).flatten(0, 1)
