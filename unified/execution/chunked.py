"""Runs a layer for a node whose in-edges do not fit in memory at once, with no help from its fillings.

Fillings reduce over in-edges only through the primitives. So the layer is run on one piece of the edges after another,
and stopped at the first reduction whose total is not known. That total is gathered over the pieces, and the next round
gets further. Once all are known, any piece gives the result.
"""

from collections.abc import Callable, Container
from typing import TypeVar

from torch import Tensor

from unified.graph.pieces import PartialResult, Piece, seeing_only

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
