"""A path on any fsspec file system."""

import errno
import fcntl
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from partition.errors import DataError
from partition.files.credentials import hide_in_message

_BLOCK_BYTES = 1 << 24  # What a remote file buffers. With S3's 10,000 parts, a file can have 160 GB.
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def name_full_disk(path: object) -> Iterator[None]:
    """Adds `path` to the error of a full disk, since that of a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK and error.filename is None:
            error.filename = str(path)
        raise


def locate_cache_folder() -> Path:
    """Returns where the user's cache folder for ugnn is, or would be."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ugnn"


def cache_folder() -> Path:
    """Returns the user's cache folder for ugnn, which it creates if need be."""
    folder = locate_cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class Location:
    """A file or a folder, on the local disk or in an object store.

    It uses only those fsspec calls that take a path literally: `rm`, `mv` and `get` would expand globs. Beyond the
    local disk it needs only what an object store has: no append, no rename and no folders.
    """

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str]) -> "Location":
        """Opens the file system of a path or a URL, and checks that it can be reached."""
        if re.search(r"://.*\*\*\*", os.fspath(url)):
            raise DataError(f"a run does not save the credential in {url}; give that key again, as in store=URL")
        try:
            location = cls(*fsspec.url_to_fs(os.fspath(url)))
            location.exists()
        except Exception as error:  # Each file system has its own for missing credentials or an unreachable server.
            raise DataError(hide_in_message(f"cannot open {url}: {error}")) from error
        return location

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def draft(self) -> "Location":
        """Returns where `write` puts the content first. It is one name, so the next write clears up after a kill."""
        return self.parent / f".{self.name}.draft"

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def entries(self) -> list["Location"]:
        """Lists what this folder holds, sorted by name."""
        paths = [path.rstrip("/") for path in sorted(self.fs.ls(self.path, detail=False))]
        # An object store may list an empty object that stands for the folder itself.
        return [Location(self.fs, path) for path in paths if path != self.path or self.fs.isfile(path)]

    def size(self) -> int:
        return self.fs.size(self.path)

    def read(self) -> bytes:
        return self.fs.cat_file(self.path)

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        return self.fs.open(self.path, mode, block_size=_BLOCK_BYTES, **options)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Opens a new file, whose bytes are on disk when the block ends."""
        self.parent._make_folder()
        with self._name_write_errors(), self.open("wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def _name_write_errors(self) -> Iterator[None]:
        try:
            with name_full_disk(self):
                yield
        except OSError as error:
            if not self.is_local:  # An object store's errors do not say where.
                raise OSError(f"cannot write {self}: {error}") from error
            raise

    def _make_folder(self) -> None:
        # Object stores have no folders, and s3fs would create a bucket whose name was misspelt.
        if not self.fs.async_impl:
            self.fs.makedirs(self.path, exist_ok=True)

    def write(self, content: bytes) -> None:
        """Replaces the file in one step: a reader, or a kill, finds the old content or the new."""
        if self.fs.async_impl:  # An object store, where an object appears whole or not at all.
            with self._name_write_errors():
                self.fs.pipe_file(self.path, content)
            return
        draft = self.draft
        try:
            with draft.create() as file:
                file.write(content)
            draft.move(self)
        finally:
            draft.remove()

    def move(self, target: "Location") -> None:
        target.parent._make_folder()
        if self.is_local:
            os.replace(self.path, target.path)
            return
        try:
            with target._name_write_errors():
                self.fs.cp_file(self.path, target.path)
        except NotImplementedError:
            with self.open() as source, target.create() as copy:
                shutil.copyfileobj(source, copy, _BLOCK_BYTES)
        self.fs.rm_file(self.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    @contextmanager
    def locked(self, wait: bool = False, create: bool = True) -> Iterator[None]:
        """Creates this folder and keeps other writers on this machine out. The lock dies with the process."""
        if not self.is_local:
            yield
            return
        if create:
            os.makedirs(self.path, exist_ok=True)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise DataError(f"another job is writing to {self}") from None
            except OSError:
                pass  # NFS cannot lock a folder.
            yield
        finally:
            os.close(folder)
