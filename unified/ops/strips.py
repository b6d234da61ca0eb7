"""Work that makes a row of features for each list of a bundle, a strip of relations at a time.

There can be nearly as many lists as edges. A strip has about as many as the block has nodes, and the backward pass
computes each strip again, so memory does not grow with the relations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unified.ops.lists import Lists
from unified.ops.rows import Rows
from unified.ops.switches import refuse_second_derivatives, requested_backend

MIN_STRIP_VALUES = 1 << 20
"""A strip's rows have at least this many values, so that its calls cost little beside its work."""


class Input(NamedTuple):
    """An argument of the work on a strip. All that needs a gradient must be passed as one."""

    values: Tensor | Rows | None
    by: Literal["relation", "list", "edge"] | None = None
    """What it has a row for, so that a strip is given only its own. With None, every strip is given all of it."""


def compute_in_strips(
    compute: Callable[..., Tensor],
    lists: Lists,
    inputs: Sequence[Input],
    by_edge: bool = False,
    rows_per_relation: int = 0,
) -> Tensor:
    """Returns `compute(lists, *the inputs' values)`, which must draw no random numbers.

    Args:
        compute: Gives a sum over the lists, with a row for each destination. With `by_edge`, a row for each edge.
        lists: All the lists.
        inputs: The first has the sources' rows, whose width is taken for that of a list's row.
        by_edge: The strips' results are laid end to end, and not added.
        rows_per_relation: What `compute` holds for each relation, counted in such rows.
    """
    values = [given.values for given in inputs]
    sources = values[0]
    assert sources is not None
    needs_grad = [torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad for x in values]
    # Each strip adds to every destination, and its backward pass to every source.
    num_nodes = max(lists.num_dst, len(sources) * needs_grad[0])
    size = max(num_nodes, MIN_STRIP_VALUES // max(1, int(np.prod(sources.shape[1:]))), 1)
    costs = lists.runs.offsets + rows_per_relation * np.arange(len(lists.runs) + 1)
    keeps_second_derivatives = any(needs_grad) and requested_backend() == "torch"
    if costs[-1] < 2 * size or keeps_second_derivatives:
        return compute(lists, *values)
    cuts = np.unique(np.append(np.searchsorted(costs, np.arange(0, costs[-1], size)), len(lists.runs)))
    work = _Work(compute, lists, list(pairwise(cuts.tolist())), [given.by for given in inputs], by_edge)
    return _Recomputed.apply(work, *values) if any(needs_grad) else work.run(values)


@dataclass
class _Work:
    compute: Callable[..., Tensor]
    lists: Lists
    strips: list[tuple[int, int]]
    """The first relation of each, and the one after its last."""
    divisions: list[str | None]
    """The `by` of each input."""
    by_edge: bool

    def select(self, values: Any, by: str | None, strip: tuple[int, int]) -> Any:
        """Returns a strip's rows of an input, or of its gradient."""
        if values is None or by is None:
            return values
        if by == "relation":
            return values[slice(*strip)]
        runs = self.lists.runs if by == "list" else self.lists.edge_runs
        return values[slice(*runs.offsets[list(strip)].tolist())]

    def select_all(self, values: Sequence[Any], strip: tuple[int, int]) -> list[Any]:
        return [self.select(x, by, strip) for x, by in zip(values, self.divisions, strict=True)]

    def run(self, values: Sequence[Any]) -> Tensor:
        results = (self.compute(self.lists.between(*strip), *self.select_all(values, strip)) for strip in self.strips)
        if self.by_edge:
            return torch.cat(list(results))
        first = next(results)
        total = first.to(torch.promote_types(first.dtype, torch.float32))
        for result in results:
            total += result
        return total.to(first.dtype)


class _Recomputed(torch.autograd.Function):
    """torch's `checkpoint` would import its compiler, and give each strip a gradient as large as all the weights."""

    @staticmethod
    def forward(ctx: Any, work: _Work, *values: Any) -> Tensor:
        device = work.lists.targets.device.type
        ctx.work = work
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.stored_rows = [x if isinstance(x, Rows) else None for x in values]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))
        return work.run(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        work = ctx.work
        values = [rows if x is None else x.detach() for x, rows in zip(ctx.saved_tensors, ctx.stored_rows, strict=True)]
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        grads: list[Tensor | None] = [None] * len(values)
        for position in wanted:
            like = values[position]
            grads[position] = torch.empty_like(like) if work.divisions[position] else torch.zeros_like(like)
        for strip in work.strips:
            parts = work.select_all(values, strip)
            leaves = [parts[position].requires_grad_() for position in wanted]
            with torch.enable_grad():
                with torch.autocast(*ctx.autocast):
                    result = work.compute(work.lists.between(*strip), *parts)
                # Given a gradient in place of this scalar, torch would import sympy.
                product = (result * work.select(grad, "edge" if work.by_edge else None, strip)).sum()
            totals = work.select_all(grads, strip)
            for position, found in zip(wanted, torch.autograd.grad(product, leaves), strict=True):
                if work.divisions[position]:
                    totals[position].copy_(found)
                else:
                    totals[position].add_(found)
        return None, *grads
