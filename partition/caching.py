"""The decorator of every Numba kernel in the project.

It makes Numba's cache of compiled code safe for many processes at once, for kernels that call kernels of other files,
and for installs that cannot be written to. All four packages use it, so it imports none of them, and not torch.
"""

import gc
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import config, njit, types
from numba.core.compiler_lock import global_compiler_lock


def compiled(function: Any = None, internal: bool = False, **options: Any) -> Any:
    """Compiles a function as `numba.njit(**options)` does, cached on disk and running without the GIL.

    With no folder to write to, every process compiles for itself. An `internal` function may be called only by other
    kernels. It compiles faster, since it has no entry from Python and is cached as a part of its callers,
    into which it is inlined unless `forceinline` is false.
    """
    if function is None:
        return partial(compiled, internal=internal, **options)
    if config.DISABLE_JIT:
        return function
    if internal:
        kernel = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **{"forceinline": True} | options)(function)
        kernel.compile = partial(_compile_for_plain_types, kernel.compile)
        return kernel
    options |= {"nogil": True, "no_cfunc_wrapper": True}
    # Numba notices changes only to the kernel's own file, and names the cache's files after the kernel.
    function.__qualname__ += "_" + _hash_imported_kernels(function.__module__)
    try:
        kernel = njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)
    lock_file = Path(kernel.stats.cache_path, f"{function.__module__}.{function.__name__}.lock")
    kernel.compile = partial(_compile_under_lock, kernel.compile, lock_file)
    return kernel


def _compile_under_lock(compile_for: Callable[[Any], Any], lock_file: Path, signature: Any) -> Any:
    """Numba numbers a kernel's files as it saves them, so two processes could give one number to different signatures.

    Its own lock is taken first, as it is when one kernel calls another.
    """
    with global_compiler_lock, FileLock(lock_file), _pausing_garbage_collection():
        return _compile_for_plain_types(compile_for, signature)


@contextmanager
def _pausing_garbage_collection() -> Iterator[None]:
    """Compiling makes many objects that stay alive, which the collector would visit again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compile_for_plain_types(compile_for: Callable[[Any], Any], signature: Any) -> Any:
    """Numba would compile a kernel once more for each constant that another kernel passes to it."""
    return compile_for(tuple(map(types.unliteral, signature)))


@cache
def _hash_imported_kernels(module: str) -> str:
    """Hashes the source files from which a module imports kernels or intrinsics, directly or through others."""
    numba_objects = [value for value in vars(sys.modules[module]).values() if _is_from_numba(type(value))]
    origins = {value.__module__ for value in numba_objects if not _is_from_numba(value)}
    digest = hashlib.sha256()
    for origin in sorted(origins - {module}):
        digest.update(Path(inspect.getfile(sys.modules[origin])).read_bytes())
        digest.update(_hash_imported_kernels(origin).encode())
    return digest.hexdigest()[:8]


def _is_from_numba(value: Any) -> bool:
    return value.__module__.startswith("numba.")
