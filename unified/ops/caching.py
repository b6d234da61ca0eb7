"""Numba's cache of compiled code, made safe for many ranks at once and for installs that cannot be written to."""

import hashlib
import inspect
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import njit
from numba.core.compiler_lock import global_compiler_lock


def compiled(function: Any = None, **options: Any) -> Any:
    """`njit`, without the GIL. With no folder to write to, every process compiles for itself."""
    if function is None:
        return partial(compiled, **options)
    # Numba notices changes only to the kernel's own file, and names the cache's files after the kernel.
    function.__qualname__ += "_" + _digest(function.__module__)
    try:
        kernel = njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:
        return njit(nogil=True, **options)(function)
    lock = os.path.join(kernel.stats.cache_path, f"{function.__module__}.{function.__name__}.lock")
    kernel.compile = partial(_in_turn, kernel.compile, lock)
    return kernel


def _in_turn(compile_for: Callable[[Any], Any], lock: str, signature: Any) -> Any:
    """Numba numbers a kernel's files as it saves them, so two ranks could give one number to different signatures.

    Its own lock is taken first, as it is when one kernel calls another.
    """
    with global_compiler_lock, FileLock(lock):
        return compile_for(signature)


@cache
def _digest(module: str) -> str:
    """Of the files from which a module's kernels may take code."""
    folder = Path(inspect.getfile(compiled)).parent
    shared = ["compiled.py", *(["cpu/lanes.py", "cpu/sparse.py", "cpu/attention.py"] if ".cpu." in module else [])]
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in shared)).hexdigest()[:8]
