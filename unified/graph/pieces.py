"""One piece of a hub's in-edges, when they do not fit in memory at once.

The primitives ask `current_piece` whether they see only a piece. `unified.execution.chunked` drives the pieces.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor


class PartialResult(Exception):
    """Stops a layer at a reduction whose total is not known yet, and carries this piece's part of it."""

    def __init__(self, value: Tensor, merge: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.value = value
        self.merge = merge


@dataclass
class Piece:
    """Each reduction returns its total over all the pieces if that is known, and raises `PartialResult` if not."""

    index: int
    totals: list[Tensor]
    """The known totals of the layer's reductions, in the order in which the layer reaches them."""
    reached: int = 0
    repeats_inner_edges: bool = False
    """Of a piece of two hops: an earlier one had the same inner block, with other edges behind it."""

    def total(self, compute: Callable[[], Tensor], merge: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        if self.reached == len(self.totals):
            raise PartialResult(compute().double(), merge)
        self.reached += 1
        return self.totals[self.reached - 1]

    def sum(self, compute: Callable[[], Tensor]) -> Tensor:
        return self.total(compute, torch.add)

    def maximum(self, compute: Callable[[], Tensor], empty: bool) -> Tensor:
        total = self.total(lambda: compute() - (torch.inf if empty else 0), torch.maximum)
        return total.masked_fill(total == -torch.inf, 0)

    def softmax(self, scores: Tensor) -> Tensor:
        return (scores - self.total(lambda: scores.double().logsumexp(0), torch.logaddexp)).exp()


_current: ContextVar[Piece | None] = ContextVar("piece", default=None)


def current_piece() -> Piece | None:
    return _current.get()


@contextmanager
def seeing_only(piece: Piece | None) -> Iterator[None]:
    token = _current.set(piece)
    try:
        yield
    finally:
        _current.reset(token)
