"""What the compiled CPU kernels share: threads, raw addresses, and random numbers from a counter."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_WORK_PER_THREAD = 1 << 15  # Below this many memory accesses, waking a thread costs more than it saves.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(2 * (os.cpu_count() or 1), thread_name_prefix="kernel")


def in_parallel(kernel: Callable[..., Any], rows: int | np.ndarray, *args: Any, cost: int = 1) -> list[Any]:
    """Calls `kernel(first, last, *args)` on ranges of rows, one for each of torch's threads.

    `rows` is their number, or offsets whose differences are the rows' sizes. Kernels release the GIL. Numba's
    own threads are not used, because on some platforms the loader and the model could not both enter them.
    """
    count, size = (rows, rows) if isinstance(rows, int) else (len(rows) - 1, int(rows[-1]))
    threads = max(1, min(torch.get_num_threads(), size * cost // _WORK_PER_THREAD))
    cuts = [size * thread // threads for thread in range(1, threads)]
    own, *others = pairwise([0, *(cuts if isinstance(rows, int) else np.searchsorted(rows, cuts).tolist()), count])
    futures = [_pool(os.getpid()).submit(kernel, *span, *args) for span in others]
    return [kernel(*own, *args), *(future.result() for future in futures)]


@intrinsic
def pointer(_context: Any, address: Any, like: Any) -> Any:
    """An integer address as a pointer to the element type of the array `like`."""
    result = types.CPointer(like.dtype)

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, like), build


@intrinsic
def prefetch(_context: Any, address: Any) -> Any:
    """Asks for the cache line at an integer address. Any address is safe."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), build


@njit(cache=True, nogil=True)
def random_bits(key: int, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 stream that starts at `key`."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@njit(cache=True, nogil=True)
def fraction(stream: int, draw: int) -> float:
    return np.int64(random_bits(stream, draw) >> np.uint64(11)) * 2.0**-53


@njit(cache=True, nogil=True)
def fractions(key: int, counters: np.ndarray) -> np.ndarray:
    """For each counter, a number in [0, 1)."""
    out = np.empty(len(counters))
    for i in range(len(counters)):
        out[i] = fraction(key, counters[i])
    return out


def random_key(*counters: int) -> int:
    """A 63-bit key that depends on these numbers and on nothing else."""
    key = 0
    for counter in counters:
        key = int(random_bits(key, counter)) >> 1
    return key
