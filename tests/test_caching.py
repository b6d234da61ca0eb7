"""Compiled code is shared safely between processes, and needs no folder that can be written to."""

import sys

import pytest

from partition.mixing import random_bits
from tests.jobs import finish, start

KERNEL = """
import sys, time
import numpy as np
from numba.core.caching import IndexDataCacheFile
from partition.caching import compiled

# A slow disk, so that without a lock every process would choose its file's number before any has saved.
save = IndexDataCacheFile._save_index
IndexDataCacheFile._save_index = lambda *args: (time.sleep(2), save(*args))


@compiled
def size(values):
    return values.itemsize


print([size(np.zeros(1, name)) for name in sys.argv[1:]], sum(size.stats.cache_hits.values()))
"""


@pytest.mark.exhaustive
def test_processes_that_compile_at_once_each_keep_their_own_code(tmp_path):
    (script := tmp_path / "kernel.py").write_text(KERNEL)
    types = ["i1", "i2", "i4"]
    finish(*(start([sys.executable, script, name]) for name in types))
    assert finish(start([sys.executable, script, *types]))[0].stdout == "[1, 2, 4] 3\n"


def test_with_nowhere_to_write_it_compiles_in_memory(tmp_path):
    """Files stand where the folders would be, which stops root too."""
    (script := tmp_path / "kernel.py").write_text(KERNEL)
    (blocked := tmp_path / "__pycache__").touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert finish(start([sys.executable, script, "i2"], **homes))[0].stdout == "[2] 0\n"


def test_a_change_to_an_imported_kernel_reaches_its_cached_callers(tmp_path):
    header = "from partition.caching import compiled\n"
    (tmp_path / "middle.py").write_text(f"{header}from inner import one\n@compiled\ndef two(): return 2 * one()")
    (script := tmp_path / "outer.py").write_text(
        f"{header}from middle import two\n@compiled\ndef four(): return 2 * two()\n"
        "import sys\nprint(four(), 'torch' in sys.modules)"
    )
    for value, expected in ((1, "4 False\n"), (10, "40 False\n")):
        (tmp_path / "inner.py").write_text(f"{header}@compiled\ndef one(): return {value}")
        assert finish(start([sys.executable, script]))[0].stdout == expected


def test_the_generator_gives_splitmix64s_published_outputs():
    assert [random_bits(1234567, counter) for counter in range(2)] == [6457827717110365317, 3203168211198807973]
