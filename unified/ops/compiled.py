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
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from unified.ops.caching import compiled

_WORK_PER_SHARE = 1 << 15  # Below this many memory accesses, waking a thread costs more than it saves.
_SHARES_PER_THREAD = 4  # So that a thread which shares its core with the loader holds up no other.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(2 * (os.cpu_count() or 1), thread_name_prefix="kernel")


def in_parallel(kernel: Callable[..., Any], rows: int | np.ndarray, *args: Any, cost: int = 1) -> list[Any]:
    """Calls `kernel(first, last, *args)` on ranges of rows, with as many threads as torch has. Results are in order.

    `rows` is their number, or offsets whose differences are the rows' sizes. Kernels release the GIL. Numba's
    own threads are not used, because on some platforms the loader and the model could not both enter them.
    """
    count, size = (rows, rows) if isinstance(rows, int) else (len(rows) - 1, int(rows[-1]))
    shares = size * cost // _WORK_PER_SHARE
    if (threads := min(torch.get_num_threads(), shares)) <= 1:
        return [kernel(0, count, *args)]
    shares = min(shares, _SHARES_PER_THREAD * threads)
    cuts = [size * share // shares for share in range(1, shares)]
    spans = pairwise([0, *(cuts if isinstance(rows, int) else np.searchsorted(rows, cuts).tolist()), count])
    waiting, results = iter(list(enumerate(spans))), [None] * shares

    def work() -> None:
        for index, span in waiting:
            results[index] = kernel(*span, *args)

    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:  # The others read the caller's memory by address.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results


@intrinsic
def pointer(_context: Any, address: Any, like: Any) -> Any:
    """An integer address as a pointer to the type of the number `like`, or of that array's elements."""
    result = types.CPointer(getattr(like, "dtype", like))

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


@compiled
def prefetch_row(address: int, size: int) -> None:
    """A row's first 512 bytes. The processor follows on from there by itself."""
    for line in range(address & -64, address + min(size, 512), 64):
        prefetch(line)


@compiled
def random_bits(key: int, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 stream that starts at `key`."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compiled
def fraction(stream: int, draw: int) -> float:
    return np.int64(random_bits(stream, draw) >> np.uint64(11)) * 2.0**-53


@compiled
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
