"""Numba's cache of compiled code, made safe for concurrent builds and for installs that cannot be written to."""

from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import njit
from numba.core.compiler_lock import global_compiler_lock


def compiled(function: Any = None, inline: str = "never") -> Any:
    """As in unified/ops/caching.py, which gives the reasons and which this package may not import."""
    if function is None:
        return partial(compiled, inline=inline)
    try:
        kernel = njit(function, cache=True, nogil=True, inline=inline)
    except RuntimeError:
        return njit(function, nogil=True, inline=inline)
    compile_for, lock = kernel.compile, Path(kernel.stats.cache_path, f"{function.__name__}.lock")

    def in_turn(signature: Any) -> Any:
        with global_compiler_lock, FileLock(lock):
            return compile_for(signature)

    kernel.compile = in_turn
    return kernel
