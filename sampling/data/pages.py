"""Huge pages for the columns that sampling reads at random, where much of a read is spent finding its page."""

import ctypes
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from sampling.data.column import Column

_HUGE = 1 << 21
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_SHARE_OF_MEMORY = 0.75
_GROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _room() -> float:
    """psutil knows nothing of a container's limit."""
    limits = [text for path in _GROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    return _SHARE_OF_MEMORY * min([psutil.virtual_memory().available, *map(int, limits)])


def use_huge_pages(columns: Iterable[Column]) -> None:
    """If they fit in memory, reads them into the page cache that way. Where Linux cannot, it refuses, at no cost."""
    pieces = [piece for column in columns for piece in column.pieces.values() if piece.flags.c_contiguous]
    if sys.platform != "linux" or sum(piece.nbytes for piece in pieces) > _room():
        return
    for piece in pieces:
        first, last = -(-piece.ctypes.data // _HUGE) * _HUGE, (piece.ctypes.data + piece.nbytes) // _HUGE * _HUGE
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE) if first < last else ():
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), advice)
