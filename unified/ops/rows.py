"""A matrix whose rows stay where they lie, such as in a memory-mapped store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from partition.caching import compiled
from unified.graph.indexing import gather_rows
from unified.ops.compiled import copy_bytes, in_parallel, prefetch, prefetch_row

_AHEAD = 16  # How many rows ahead to prefetch.
_LINE_BYTES = 64


@dataclass(eq=False)
class Rows:
    """Row i is the `width` values at `addresses[i]`. `aggregate` reads it in place; slicing copies.

    Stored half floats are given out as float32.
    """

    addresses: np.ndarray
    width: int
    element: np.dtype
    owners: list[np.ndarray]
    """The arrays that the addresses point into, kept alive."""

    device = torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_half else torch.from_numpy(np.empty(0, self.element)).dtype

    @property
    def is_half(self) -> bool:
        return self.element == np.float16

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.addresses), self.width

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, rows: slice) -> Tensor:
        return torch.from_numpy(self.copy(rows)).to(self.dtype)

    def copy(self, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        """Copies some rows to a new array, or to `out`, which must have their shape and element."""
        addresses = np.ascontiguousarray(self.addresses[rows])
        if out is None:
            out = np.empty((len(addresses), self.width), self.element)
        assert out.shape == (len(addresses), self.width) and out.dtype == self.element
        assert out.flags.c_contiguous or not out.size
        row_bytes = self.width * out.itemsize
        in_parallel(_copy, len(addresses), addresses, out.ctypes.data, row_bytes, cost=1 + self.width // 16)
        return out


def dense(x: Tensor | Rows) -> Tensor:
    """Returns `x` as a tensor, copying `Rows` out of their store."""
    return x[:] if isinstance(x, Rows) else x


def concatenate_rows(parts: Sequence[Tensor | Rows]) -> Tensor | Rows:
    """Returns one part's rows after another's. If all lie in the store, they stay there."""
    if len(parts) == 1:
        return parts[0]
    stored = [part for part in parts if isinstance(part, Rows)]
    if len(stored) < len(parts) or len({(part.width, part.element) for part in stored}) > 1:
        return torch.cat([dense(part) for part in parts])
    owners = [owner for part in stored for owner in part.owners]
    return replace(stored[0], addresses=np.concatenate([part.addresses for part in stored]), owners=owners)


def take_rows(x: Tensor | Rows, index: Tensor) -> Tensor:
    """Returns `x[index]`, and copies no other row out of the store."""
    return replace(x, addresses=x.addresses[index.numpy()])[:] if isinstance(x, Rows) else gather_rows(x, index)


def allocate_aligned(num_bytes: int) -> np.ndarray:
    """Returns bytes that start on a cache line, where the kernels read rows fastest. They are not cleared."""
    buffer = np.empty(num_bytes + _LINE_BYTES, np.uint8)
    skipped = -buffer.ctypes.data % _LINE_BYTES
    return buffer[skipped : skipped + num_bytes]


def row_addresses(matrix: np.ndarray) -> np.ndarray:
    """Returns the memory address of each row."""
    return matrix.ctypes.data + matrix.strides[0] * np.arange(len(matrix))


@compiled
def _copy(first: int, last: int, addresses: np.ndarray, out: int, row_bytes: int) -> None:
    """Copies bytes, so that one compiled kernel serves every type of element."""
    if row_bytes <= 16:  # Degrees and spans: a copy of a fixed size is one move.
        for row in range(first, last):
            prefetch(addresses[min(row + 2 * _AHEAD, last - 1)])
            target = out + row * row_bytes
            if row_bytes == 16:
                copy_bytes(target, addresses[row], 16)
            elif row_bytes == 8:
                copy_bytes(target, addresses[row], 8)
            elif row_bytes == 4:
                copy_bytes(target, addresses[row], 4)
            else:
                copy_bytes(target, addresses[row], row_bytes)
        return
    for row in range(first, last):
        prefetch_row(addresses[min(row + _AHEAD, last - 1)], row_bytes)
        copy_bytes(out + row * row_bytes, addresses[row], row_bytes)
