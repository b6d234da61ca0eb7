"""Compiled code is shared safely between processes, and needs no folder that can be written to."""

import sys

import pytest

from tests.jobs import finish, start

KERNEL = """
import sys, time
import numpy as np
from numba.core.caching import IndexDataCacheFile
from {package}.caching import compiled

# A slow disk, so that without a lock every process would choose its file's number before any has saved.
save = IndexDataCacheFile._save_index
IndexDataCacheFile._save_index = lambda *args: (time.sleep(2), save(*args))


@compiled
def size(values):
    return values.itemsize


print([size(np.zeros(1, name)) for name in sys.argv[1:]], sum(size.stats.cache_hits.values()))
"""
PACKAGES = ["unified.ops", "partition"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", PACKAGES)
def test_processes_that_compile_at_once_each_keep_their_own_code(package, tmp_path):
    (script := tmp_path / "kernel.py").write_text(KERNEL.format(package=package))
    types = ["i1", "i2", "i4"]
    finish(*(start([sys.executable, script, name]) for name in types))
    assert finish(start([sys.executable, script, *types]))[0].stdout == "[1, 2, 4] 3\n"


@pytest.mark.parametrize("package", PACKAGES)
def test_with_nowhere_to_write_it_compiles_in_memory(package, tmp_path):
    """Files stand where the folders would be, which stops root too."""
    (script := tmp_path / "kernel.py").write_text(KERNEL.format(package=package))
    (blocked := tmp_path / "__pycache__").touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert finish(start([sys.executable, script, "i2"], **homes))[0].stdout == "[2] 0\n"
