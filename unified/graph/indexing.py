"""Gathers, sums and copies that give the same bits in every run, and never make the host wait for a GPU.

On a CPU `index_add` sums in order, and `index_put` does not. On a GPU it is the other way round: `index_add` is atomic,
and `index_put` sorts. Each is the gradient of one way to gather: `index_select` and `x[index]`.
"""

import torch
from torch import Tensor


def can_read_values(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`. The host would wait for a GPU's, and an export has none."""
    return x.device.type == "cpu" and not torch.compiler.is_exporting()


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """Returns `x[index]`, with a gradient that is summed in a fixed order."""
    return x.index_select(0, index) if x.device.type == "cpu" or not x.requires_grad else x[index]


def sum_by_index(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Returns `count` rows, of which row i is the sum of the rows of `values` whose index is i."""
    zeros = values.new_zeros(count, *values.shape[1:])
    if values.device.type == "cpu":
        return zeros.index_add(0, index, values)
    return zeros.index_put((index,), values, accumulate=True)


def sort_by_end(ends: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sorts edges stably by one end, of `count` nodes. Returns where each node's edges start, and the edges' order."""
    keys = ends.int() if count < 2**31 - 1 else ends  # A GPU's radix sort makes half as many passes over these.
    ordered, order = keys.sort(stable=True)
    return torch.searchsorted(ordered, torch.arange(count + 1, dtype=keys.dtype, device=keys.device)), order


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to a device. From memory that is not pinned, the copy would wait for the device's work."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)
