"""What the compiled CPU kernels share: a thread pool, raw addresses and prefetching."""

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

from partition.caching import compiled

_WORK_PER_TASK = 1 << 15  # Below this many memory accesses, waking a thread costs more than it saves.
_TASKS_PER_THREAD = 4  # So that a thread which shares its core with the loader holds up no other.


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Returns the pool of this process. Each has its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(2 * (os.cpu_count() or 1), thread_name_prefix="kernel")


def in_parallel(kernel: Callable[..., Any], rows: int | np.ndarray, *args: Any, cost: int = 1) -> list[Any]:
    """Calls `kernel(first, last, *args)` on ranges of rows, with as many threads as torch has. Results are in order.

    `rows` is their number, or offsets whose differences are the rows' sizes. `cost` is the number of memory
    accesses for each unit of size. Kernels release the GIL.

    Numba's own threads are not used, because on some platforms the loader and the model could not both enter them.
    """
    num_rows = rows if isinstance(rows, int) else len(rows) - 1
    total_size = rows if isinstance(rows, int) else int(rows[-1])
    num_tasks = total_size * cost // _WORK_PER_TASK
    threads = min(torch.get_num_threads(), num_tasks)
    if threads <= 1:
        return [kernel(0, num_rows, *args)]
    num_tasks = min(num_tasks, _TASKS_PER_THREAD * threads)
    # The tasks get ever smaller, so that the threads end together.
    cuts = [total_size - total_size * left**2 // num_tasks**2 for left in reversed(range(1, num_tasks))]
    if not isinstance(rows, int):
        cuts = np.searchsorted(rows, cuts).tolist()
    waiting = iter(list(enumerate(pairwise([0, *cuts, num_rows]))))
    results = [None] * num_tasks

    def work() -> None:
        for task, (first, last) in waiting:
            results[task] = kernel(first, last, *args)

    workers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:  # The others read the caller's memory by address.
        for worker in workers:
            if not worker.cancel():
                worker.result()
    return results


@intrinsic
def pointer(_context: Any, address: Any, like: Any) -> Any:
    """Casts an integer address to a pointer to the type of the number `like`, or of that array's elements."""
    result = types.CPointer(getattr(like, "dtype", like))

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, like), build


@intrinsic
def copy_bytes(_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Copies bytes from one integer address to another, as C's memcpy does."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def keep_alive(_context: Any, array: Any) -> Any:
    """Does nothing. Numba frees an array after its last use by name, even if it is still read by address."""
    return types.void(array), lambda context, *_: context.get_dummy_value()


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


@compiled(internal=True)
def prefetch_row(address: int, size: int) -> None:
    """Prefetches a row's first 512 bytes. The processor follows on from there by itself."""
    for line in range(address & -64, address + min(size, 512), 64):
        prefetch(line)
