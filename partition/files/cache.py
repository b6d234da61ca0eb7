"""The local copies of remote stores and of served outputs: which are in use, and when the others are dropped.

Beside each copy's folder lies its record, `<folder>.copy`. A process that uses the copy holds a shared lock on the
record, which ends with the process however that ends. A folder without a record is not ours, and is never touched.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from partition.files.location import cache_folder, name_full_disk

log = logging.getLogger(__name__)

Kind = Literal["store", "output"]

DRAFT_SUFFIX = ".draft"
"""It ends the name of a file that is still being downloaded."""

_RECORD_SUFFIX = ".copy"
_OUR_FILES = {
    "store": re.compile(r"part-\d+/\w+-\d+\.(arrow|\d+\.draft)"),
    "output": re.compile(r"(draft|[0-9a-f]{16})/.+"),
}
_MOST_IDLE_COPIES = 2  # of each kind
_MOST_IDLE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class _Record:
    """What a record says of its copy."""

    path: Path
    kind: str
    source: str | None
    """None if the copy is being removed, so that a removal which was killed is finished later."""
    last_use: float

    def list_files(self) -> list[Path]:
        """Returns the files that the cache wrote in the copy's folder."""
        folder = self.path.with_suffix("")
        files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
        return [file for file in files if _OUR_FILES[self.kind].fullmatch(str(file.relative_to(folder)))]


class CachedCopy:
    """One folder of the cache. From the first `hold` until this object is freed, no process drops it.

    Args:
        name: The folder's path within the cache, one or two levels deep.
        source: Identifies what is copied. Once a source has a new copy, its older ones are of no more use.
    """

    def __init__(self, kind: Kind, name: str, source: str) -> None:
        self._root = cache_folder()
        self.folder = self._root / name
        self._record_path = self.folder.with_suffix(_RECORD_SUFFIX)
        self._kind = kind
        self._source = hashlib.sha256(source.encode()).hexdigest()  # A URL may hold a credential.
        self._is_held = False

    def hold(self, incoming_bytes: int = 0) -> None:
        """Marks this copy as in use, and drops the idle copies that should not be kept beside `incoming_bytes` more."""
        with name_full_disk(self.folder), (self._root / "copies.lock").open("a") as turn:
            if _lock(turn, fcntl.LOCK_EX):  # On a file system without locks, no copy is known to be idle.
                self._drop_idle_copies(incoming_bytes)
            if not self._is_held:
                self.folder.parent.mkdir(exist_ok=True)
                file = self._record_path.open("a+")
                weakref.finalize(self, _release, file)
                _lock(file, fcntl.LOCK_SH)
                file.truncate(0)
                json.dump({"ugnn": self._kind, "source": self._source}, file)
                file.flush()
                self._is_held = True

    def _drop_idle_copies(self, incoming_bytes: int) -> None:
        """Keeps a few that were used lately, if they take no more of the disk than stays free."""
        kept: list[_Record] = []
        for record in sorted(_find_idle_records(self._root), key=lambda record: -record.last_use):
            with suppress(OSError):  # Another user's copy must not stop this job.
                if record.path == self._record_path and record.source is not None:
                    _remove_drafts(record)
                elif self._is_worth_keeping(record, kept):
                    kept.append(record)
                else:
                    _remove_copy(record)
        sizes = [sum(file.lstat().st_size for file in record.list_files()) for record in kept]
        while kept and sum(sizes) > shutil.disk_usage(self._root).free - incoming_bytes:
            sizes.pop()
            with suppress(OSError):
                _remove_copy(kept.pop())

    def _is_worth_keeping(self, record: _Record, newer: list[_Record]) -> bool:
        if record.source in (None, self._source, *(other.source for other in newer)):
            return False
        if time.time() - record.last_use > _MOST_IDLE_SECONDS:
            return False
        return sum(other.kind == record.kind for other in newer) < _MOST_IDLE_COPIES


def _lock(file: IO[str], mode: int) -> bool:
    """Returns whether the lock was had. It lasts until the file is closed."""
    try:
        fcntl.flock(file, mode)
    except OSError:
        return False
    return True


def _release(file: IO[str]) -> None:
    with suppress(OSError), file:
        os.utime(file.fileno())


def _find_idle_records(root: Path) -> list[_Record]:
    """Returns the records that no process holds, and notes on the others that they are still in use."""
    records = []
    for path in [*root.glob(f"*{_RECORD_SUFFIX}"), *root.glob(f"*/*{_RECORD_SUFFIX}")]:
        # A file that does not read as a record is not ours.
        with suppress(OSError, ValueError, LookupError, TypeError), path.open("r+") as file:
            content = json.loads(file.read(1 << 12))
            if content["ugnn"] not in _OUR_FILES:
                continue
            if _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                records.append(_Record(path, content["ugnn"], content["source"], path.stat().st_mtime))
            else:
                os.utime(path)
    return records


def _remove_drafts(record: _Record) -> None:
    """Removes what a killed download has left."""
    for file in record.list_files():
        if file.suffix == DRAFT_SUFFIX:
            file.unlink()


def _remove_copy(record: _Record) -> None:
    """Removes the files that the cache wrote, the folders that this empties, and last of all the record."""
    folder = record.path.with_suffix("")
    log.info(f"Dropping {folder} from the cache, since nothing uses it")
    content = json.dumps({"ugnn": record.kind, "source": None})
    with record.path.open("r+") as stream:  # Written in place and in one step, which works on a full disk too.
        stream.write(content.ljust(record.path.stat().st_size))
    for file in record.list_files():
        file.unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)
    record.path.unlink()
