"""Opens a store, mapping only the parts that are asked for."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from partition.errors import DataError
from partition.location import Location
from partition.manifest import File, FileRole, Manifest, part_folder


def checksum(file: Location) -> int:
    crc = 0
    with file.open() as stream:
        while block := stream.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


class Store:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.root = Location.of(url)
        self.manifest = Manifest.read(self.root)
        self._mapped: dict[tuple[int, FileRole, int], pa.RecordBatch] = {}

    def parts_present(self) -> list[int]:
        """The parts of which this copy has any file. A host's copy needs only some."""
        return sorted({file.part for name, file in self.manifest.files.items() if (self.root / name).exists()})

    def check(self, parts: Iterable[int]) -> None:
        """Refuses missing and truncated files by name."""
        for name, file in self._files(parts):
            location = self.root / name
            if not location.exists():
                raise DataError(f"the store at {self.root} is incomplete: {name} is missing")
            if (size := location.size()) != file.size:
                state = "truncated" if size < file.size else "damaged"
                raise DataError(f"{location} is {state}: it has {size:,} bytes and should have {file.size:,}")

    def map(self, parts: list[int]) -> None:
        """Memory-maps these parts. Those of a remote store are first cached on local disk."""
        self.check(parts)
        for name, file in self._files(parts):
            path = (self.root / name).path if self.root.is_local else self._cached(name, file)
            try:
                batch = pa.ipc.open_file(pa.memory_map(path)).get_batch(0)
                batch.validate()
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{path} is damaged: {error}") from error
            self._mapped[file.part, file.role, file.index] = batch

    def table(self, part: int, role: FileRole, index: int = 0) -> pa.RecordBatch:
        """One file of a mapped part. `index` says which node type or relation."""
        return self._mapped[part, role, index]

    def _files(self, parts: Iterable[int]) -> list[tuple[str, File]]:
        wanted = set(parts)
        return [(name, file) for name, file in self.manifest.files.items() if file.part in wanted]

    def _cached(self, name: str, file: File) -> str:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ugnn"
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy = cache / self.manifest.fingerprint / part_folder(file.part) / f"{file.role}-{file.index}.arrow"
        if not copy.exists() or copy.stat().st_size != file.size:
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft = Location.of(copy.with_suffix(f".{os.getpid()}"))
            try:
                self.root.fs.get_file((self.root / name).path, draft.path)
                if checksum(draft) != file.crc32:
                    raise DataError(f"{self.root / name} is damaged: its checksum differs from the manifest's")
                draft.move(Location.of(copy))
            finally:
                draft.remove()
        return str(copy)
