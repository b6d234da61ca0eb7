"""The cache of remote stores and served outputs drops idle copies, and nothing else."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest

from partition.files.cache import CachedCopy
from partition.store.reader import Store

HOLDER = """
import sys
from partition.files.cache import CachedCopy
copy = CachedCopy("store", sys.argv[1], "url")
copy.hold()
print(flush=True)
sys.stdin.read()
"""
FILE = "part-00000/nodes-0.arrow"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ugnn"


def write(file, size=10):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(size))
    return file


def use(name, source=None, days_ago=0, size=10, incoming=0):
    """Does what a job does that downloads one file and ends."""
    copy = CachedCopy("store", name, source or name)
    copy.hold(incoming)
    file = write(copy.folder / FILE, size)
    del copy
    os.utime(file.parents[1].with_suffix(".copy"), (time.time() - days_ago * 86400,) * 2)


def list_copies(cache):
    return sorted(file.parts[-3] for file in cache.glob(f"*/{FILE}"))


def test_a_daily_job_keeps_a_few_copies_and_none_for_long(cache):
    for day in range(6):
        use(f"day{day}", days_ago=6 - day)
    assert list_copies(cache) == ["day3", "day4", "day5"]
    use("day5", days_ago=8)
    use("day4")
    assert list_copies(cache) == ["day3", "day4"]
    assert len(list(cache.iterdir())) == 5  # Their folders, their records and the lock.


def test_idle_copies_make_room_for_a_download(cache, monkeypatch):
    def measure_disk(_):
        used = sum(file.stat().st_size for file in cache.glob(f"*/{FILE}"))
        return usage._replace(free=1000 - used)

    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", measure_disk)
    use("older", days_ago=2, size=200)
    use("newer", days_ago=1, size=200)
    use("large", size=500, incoming=500)
    assert list_copies(cache) == ["large", "newer"]


def test_a_copy_stays_until_the_last_process_that_uses_it_is_killed(cache):
    use("old", "url")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    command = [sys.executable, "-c", HOLDER, "old"]
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() and second.stdout.readline()
        for process in (first, second):
            use("new", "url", incoming=1 << 60)
            assert list_copies(cache) == ["new", "old"]
            process.kill()
            process.wait()
    use("new", "url")
    assert list_copies(cache) == ["new"]


def test_what_the_cache_did_not_write_stays(cache, tmp_path):
    use("old", "url")
    names = ["old/notes.txt", "old/part-00000/mine.arrow", f"mine/{FILE}", "mine.copy", "kernels/checks.json"]
    foreign = [write(cache / name) for name in names] + [write(tmp_path / "elsewhere" / "nodes-0.arrow")]
    (cache / "old" / "part-00001").symlink_to(tmp_path / "elsewhere")
    use("new", "url", incoming=1 << 60)
    assert list_copies(cache) == ["mine", "new"]
    assert all(file.exists() for file in foreign)


def test_what_a_kill_left_half_done_is_cleared(cache, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    use("old", "url")
    draft = write(cache / "old" / "part-00000" / "edges-0.123.draft")
    use("old", "url")
    assert not draft.exists()
    half_removed = write(cache / "old" / "part-00000" / "edges-0.arrow")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", interrupt)
        use("new", "url")
    use("old", "url")
    assert not half_removed.exists()


def test_a_replaced_remote_store_goes_once_it_is_closed(cache, tmp_path):
    def publish(release):
        fs.put(f"{Path(__file__).parents[1] / 'released' / release / 'store'}/", url, recursive=True)
        store = Store(url)
        store.map([0])
        return store

    fs = fsspec.filesystem("memory")
    url = f"memory://{tmp_path.name}"
    old = publish("format-1")
    new = publish("format-2")
    assert len(list_copies(cache)) == 2
    del old
    new.map([0])
    assert list_copies(cache) == [new.manifest.fingerprint]
