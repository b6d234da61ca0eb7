"""Runs a layer for a node whose in-edges do not fit in memory at once, with no help from its fillings.

Fillings reduce over in-edges only through the primitives. So the layer is run on one piece of the edges after another,
and stopped at the first reduction whose total is not known. That total is gathered over the pieces, and the next round
gets further. Once all are known, any piece gives the result.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


class _Partial(Exception):
    def __init__(self, value: Tensor, merge: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.value, self.merge = value, merge


@dataclass
class Piece:
    index: int
    totals: list[Tensor]
    """Of the layer's reductions, in order."""
    reached: int = 0

    def total(self, own: Callable[[], Tensor], merge: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        if self.reached == len(self.totals):
            raise _Partial(own().double(), merge)
        self.reached += 1
        return self.totals[self.reached - 1]

    def sum(self, own: Callable[[], Tensor]) -> Tensor:
        return self.total(own, torch.add)

    def maximum(self, own: Callable[[], Tensor], empty: bool) -> Tensor:
        total = self.total(lambda: own() - (torch.inf if empty else 0), torch.maximum)
        return total.masked_fill(total == -torch.inf, 0)

    def softmax(self, scores: Tensor) -> Tensor:
        return (scores - self.total(lambda: scores.double().logsumexp(0), torch.logaddexp)).exp()


_current: ContextVar[Piece | None] = ContextVar("piece", default=None)


def current_piece() -> Piece | None:
    return _current.get()


def in_pieces(count: int, compute: Callable[[int], _Result]) -> _Result:
    """`compute` is given a piece's number, and runs the layer on a block with those edges and the one destination."""
    totals: list[Tensor] = []
    while True:
        total = None
        for index in range(count):
            token = _current.set(Piece(index, totals))
            try:
                return compute(index)
            except _Partial as found:
                total = found.value if total is None else found.merge(total, found.value)
            finally:
                _current.reset(token)
        assert total is not None
        totals.append(total)
