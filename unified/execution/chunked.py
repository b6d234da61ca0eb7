"""Runs a layer for a node whose in-edges do not fit in memory at once, with no help from its fillings.

Fillings reduce over in-edges only through the primitives. So the layer is run on one piece of the edges after another,
and stopped at the first reduction whose total is not known. That total is gathered over the pieces, and the next round
gets further. Once all are known, any piece gives the result.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from unified.graph.pieces import PartialResult, Piece, current_piece, seeing_only

_Result = TypeVar("_Result")


def reduce_over_edge_chunks(count: int, compute: Callable[[int], _Result], repeating: Container[int] = ()) -> _Result:
    """Calls `compute` with the numbers of `count` pieces until it returns.

    It must run the layer on a block that has the one destination and that piece's edges. For a layer that
    `sums_walks` it is two blocks with any destinations, and the `repeating` pieces have an earlier one's inner block.
    """
    totals: list[Tensor] = []
    while True:
        total = None
        for index in range(count):
            try:
                with seeing_only(Piece(index, totals, repeats_inner_edges=index in repeating)):
                    return compute(index)
            except PartialResult as part:
                total = part.value if total is None else part.merge(total, part.value)
        assert total is not None
        totals.append(total)


def compute_side_by_side(computations: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """Returns the results of computations that do not depend on each other, such as those of a hub's relations.

    On a piece, their reductions share rounds. Otherwise each would take its own, and repeat all those before it.
    """
    piece = current_piece()
    if piece is None:
        return [compute() for compute in computations]
    results: dict[int, Tensor] = {}
    totals: list[list[Tensor]] = [[] for _ in computations]
    while True:
        parts = {}
        for number, compute in enumerate(computations):
            try:
                with seeing_only(Piece(piece.index, totals[number])):
                    results[number] = results[number] if number in results else compute()
            except PartialResult as part:
                parts[number] = part.with_traceback(None)
        if not parts:
            return [results[number] for number in range(len(computations))]
        values = [part.value.flatten() for part in parts.values()]
        joined = piece.total(partial(torch.cat, values), partial(_merge_each, list(parts.values())))
        for (number, stopped), total in zip(parts.items(), joined.split(list(map(len, values))), strict=True):
            totals[number].append(total.view_as(stopped.value))


def _merge_each(parts: Sequence[PartialResult], left: Tensor, right: Tensor) -> Tensor:
    sizes = [part.value.numel() for part in parts]
    return torch.cat(
        [part.merge(*pair) for part, *pair in zip(parts, left.split(sizes), right.split(sizes), strict=True)]
    )
