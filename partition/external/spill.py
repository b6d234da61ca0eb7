"""Arrays in scratch files. They are written in order with plain writes, so a full disk is an error and no SIGBUS."""

import math
import mmap
import os
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from partition.files.location import name_full_disk


class Spill(BaseModel):
    """An array in a scratch file, which grows by rows. It takes its type and shape from what is appended."""

    path: str
    dtype: str = "u1"
    shape: tuple[int, ...] = ()
    """The shape of one row."""
    rows: int = 0

    def __len__(self) -> int:
        return self.rows

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def append(self, values: np.ndarray) -> Self:
        self.dtype = values.dtype.str
        self.shape = values.shape[1:]
        with name_full_disk(self.path), open(self.path, "ab") as file:
            file.write(np.ascontiguousarray(values).reshape(-1).data)
        self.rows += len(values)
        return self

    def read(self, first: int, last: int) -> np.ndarray:
        """Returns a copy of the rows from `first` up to `last`."""
        count = min(last, self.rows) - first
        if not count * self.row_bytes:
            return np.empty((count, *self.shape), self.dtype)
        values = np.fromfile(self.path, self.dtype, count * math.prod(self.shape), offset=first * self.row_bytes)
        return values.reshape(count, *self.shape)

    def mapped(self) -> np.ndarray:
        """Maps all the rows, read-only. The page cache holds them, so they do not count against the budget."""
        content: mmap.mmap | bytes = b""
        if self.rows * self.row_bytes:
            with open(self.path, "rb") as file:
                content = mmap.mmap(file.fileno(), self.rows * self.row_bytes, access=mmap.ACCESS_READ)
        return np.frombuffer(content, self.dtype).reshape(self.rows, *self.shape)

    def remove(self) -> None:
        if os.path.exists(self.path):
            os.unlink(self.path)


class Ids(BaseModel):
    """Users' ids: 64-bit integers or, where there are `offsets`, the bytes of text."""

    values: Spill
    offsets: Spill | None = None
    type: str = "int64"
    """The Arrow type that they are given back in."""

    def __len__(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    def append(self, ids: pa.Array) -> None:
        offsets, values = view_buffers(ids)
        if self.offsets is not None:
            self.offsets.append(offsets[1:] + (len(self.values) - offsets[0]))
            values = values[offsets[0] : offsets[-1]]
        self.values.append(values)

    def mapped(self) -> pa.Array:
        """Maps all the ids, as int64 or as large strings."""
        if self.offsets is None:
            return pa.array(self.values.mapped())
        parts = (pa.py_buffer(spill.mapped()) for spill in (self.offsets, self.values))
        return pa.LargeStringArray.from_buffers(len(self), *parts)

    def remove(self) -> None:
        self.values.remove()
        if self.offsets is not None:
            self.offsets.remove()


def view_buffers(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns read-only views of the offsets and bytes of large strings. Integers have values and no offsets."""
    if not pa.types.is_large_string(ids.type):
        return np.frombuffer(b"", np.int64), ids.to_numpy()
    _, offsets, text = (memoryview(buffer or b"").toreadonly() for buffer in ids.buffers())
    return np.frombuffer(offsets, np.int64, len(ids) + 1, 8 * ids.offset), np.frombuffer(text, np.uint8)
