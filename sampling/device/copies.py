"""Copies from the host to a device."""

import numpy as np
import torch
from torch import Tensor

from sampling.data.column import Column

_BYTES_AT_ONCE = 1 << 26


def sent(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Through a pinned buffer, on the current stream. Torch reuses the buffer only once the copy is done."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.device.type != device.type else tensor


def resident(column: Column, device: torch.device, numbers: np.ndarray | None = None) -> Tensor:
    """These rows of this host, or all the column's. The host holds only a few at a time."""
    count = int(column.bounds[-1]) if numbers is None else len(numbers)
    out = torch.from_numpy(np.empty(0, column.element)).new_empty(count, *column.shape, device=device)
    size = max(1, _BYTES_AT_ONCE // (16 + column.row_bytes))
    for first in range(0, count, size):
        own = np.arange(first, min(first + size, count)) if numbers is None else numbers[first : first + size]
        out[first : first + size] = torch.from_numpy(column.take(own))
    return out
