"""The CRC-32 of a file, as it is written and as it is read."""

import mmap
import zlib
from contextlib import suppress
from typing import IO

import pyarrow as pa

from partition.files.location import Location

_BLOCK_BYTES = 1 << 22


class ChecksumWriter:
    """Checksums what passes, and passes it in blocks: a remote file copies all that one write gives it."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = 0
        self.crc32 = 0

    def write(self, content: pa.Buffer | memoryview | bytes) -> None:
        view = memoryview(content)
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self.file.write(block)
            self.size += len(block)
            self.crc32 = zlib.crc32(block, self.crc32)


def compute_crc32(file: Location) -> int:
    """Reads a whole file, a block at a time, and returns its CRC-32."""
    if file.is_local and file.size():
        return _compute_local_crc32(file.path)
    crc = 0
    with file.open() as stream:
        while block := stream.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def _compute_local_crc32(path: str) -> int:
    """Reads through a mapping that asks for huge pages. A plain read would fill the page cache with small ones."""
    crc = 0
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        with suppress(AttributeError, OSError):  # This system has no huge pages.
            content.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, len(content), _BLOCK_BYTES):
            crc = zlib.crc32(content[start : start + _BLOCK_BYTES], crc)
            content.madvise(mmap.MADV_DONTNEED, start, _BLOCK_BYTES)  # It stays cached, but is no longer ours.
    return crc
