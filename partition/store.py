"""Opens a store, mapping only the parts that are asked for."""

import os
import zlib
from collections.abc import Callable, Iterable

import pyarrow as pa

from partition.errors import DataError
from partition.location import Location, cache_folder
from partition.manifest import File, FileRole, Manifest, part_folder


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

    def verify(self, tell: Callable[[float], None] = lambda share: None) -> None:
        """Reads every file, and refuses by name one whose content has changed."""
        self.check(range(self.manifest.parts))
        for done, name in enumerate(self.manifest.files, 1):
            self._verify(name, self.root / name)
            tell(done / len(self.manifest.files))

    def _verify(self, name: str, copy: Location) -> None:
        crc = 0
        with copy.open() as stream:
            while block := stream.read(1 << 24):
                crc = zlib.crc32(block, crc)
        if crc != self.manifest.files[name].crc32:
            raise DataError(f"{self.root / name} is damaged: its checksum differs from the manifest's")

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
        copy = cache_folder() / self.manifest.fingerprint / part_folder(file.part) / f"{file.role}-{file.index}.arrow"
        if not copy.exists() or copy.stat().st_size != file.size:
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft = Location.of(copy.with_suffix(f".{os.getpid()}"))
            try:
                self.root.fs.get_file((self.root / name).path, draft.path)
                self._verify(name, draft)
                draft.move(Location.of(copy))
            finally:
                draft.remove()
        return str(copy)
