"""Opens a store, mapping only the parts that are asked for."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partition.arrays import to_numpy
from partition.errors import DataError
from partition.files.cache import DRAFT_SUFFIX, CachedCopy
from partition.files.checksums import compute_crc32
from partition.files.location import Location, name_full_disk
from partition.store.layout import Layout
from partition.store.manifest import File, FileRole, Manifest, part_folder, relation_column


class StoredLists(NamedTuple):
    """One part's neighbour lists in one relation. List i has the edges from `offsets[i]` up to `offsets[i + 1]`."""

    nodes: np.ndarray | None
    """Whose in-edges each list is, in rising order. None stands for all the part's nodes."""
    offsets: np.ndarray
    in_degree: np.ndarray
    looped: np.ndarray


class Store:
    """A partitioned graph in a folder or at a URL. `map` some parts, and then read their tables."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.root = Location.of(url)
        self.manifest = Manifest.read(self.root)
        self._mapped: dict[tuple[int, FileRole, int], pa.RecordBatch] = {}
        self._arrays: dict[tuple[int, FileRole, int, str], np.ndarray] = {}

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.manifest)

    def parts_present(self) -> list[int]:
        """Returns the parts of which this copy has any file. A host's copy needs only some."""
        return sorted({file.part for name, file in self.manifest.files.items() if (self.root / name).exists()})

    def check(self, parts: Iterable[int]) -> None:
        """Refuses missing and truncated files by name."""
        for name, file in self._files(parts):
            location = self.root / name
            if not location.exists():
                raise DataError(f"the store at {self.root} is incomplete: {name} is missing")
            size = location.size()
            if size != file.size:
                state = "truncated" if size < file.size else "damaged"
                raise DataError(f"{location} is {state}: it has {size:,} bytes and should have {file.size:,}")

    def verify(self, tell: Callable[[float], None] = lambda share: None) -> None:
        """Reads every file, and refuses by name one whose content has changed."""
        self.check(range(self.manifest.parts))
        for done, name in enumerate(self.manifest.files, 1):
            self._verify(name, self.root / name)
            tell(done / len(self.manifest.files))

    def _verify(self, name: str, copy: Location) -> None:
        if compute_crc32(copy) != self.manifest.files[name].crc32:
            raise DataError(f"{self.root / name} is damaged: its checksum differs from the manifest's")

    def prepare(self, parts: list[int], verify: bool = True, worker: int = 0, workers: int = 1) -> None:
        """Compares the files of these parts with their checksums, and caches those of a remote store on local disk.

        Several `workers` of a host can each take a share of the files. A download is always checked.
        """
        self.check(parts)
        if not self.root.is_local:
            missing = [file for _, file in self._files(parts) if not self._cache_path(file).exists()]
            self._copy.hold(sum(file.size for file in missing))
        largest_first = sorted(self._files(parts), key=lambda entry: -entry[1].size)
        for name, file in largest_first[worker::workers]:
            if not self.root.is_local:
                self._cache(name, file, verify)
            elif verify:
                self._verify(name, self.root / name)

    def map(self, parts: list[int], prepared: bool = False) -> None:
        """Memory-maps these parts, after it has called `prepare` unless they are `prepared`."""
        if not prepared:
            self.prepare(parts)
        for name, file in self._files(parts):
            path = (self.root / name).path if self.root.is_local else str(self._cache_path(file))
            try:
                batch = pa.ipc.open_file(pa.memory_map(path)).get_batch(0)
                batch.validate()
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{path} is damaged: {error}") from error
            self._mapped[file.part, file.role, file.index] = batch

    def table(self, part: int, role: FileRole, index: int = 0) -> pa.RecordBatch:
        """Returns the rows of one node type or relation, which `index` names, in a mapped part."""
        if role != "clusters":
            place = self.layout.find(part, role, index)
            return self._mapped[part, role, place.index].slice(place.first, place.count)
        if self.manifest.version == 1:
            return self._mapped[part, role, index]
        first, last = np.searchsorted(self._view_column(part, role, 0, "node_type"), [index, index + 1])
        return self._mapped[part, role, 0].slice(first, last - first)

    def array(self, part: int, role: FileRole, index: int, name: str) -> np.ndarray:
        """Returns a read-only view of one column of what `table` gives. The column must be numbers or vectors."""
        place = self.layout.find(part, role, index)
        return self._view_column(part, role, place.index, name)[place.first : place.first + place.count]

    def lists(self, part: int, relation: int) -> StoredLists:
        """Returns read-only views of a relation's neighbour lists in a mapped part."""
        offsets = self.array(part, "offsets", relation, "offset")
        if self.manifest.version == 1:
            ntype = self.manifest.node_types.index(self.manifest.node_type(self.manifest.relations[relation].dst_type))
            in_degree = self.array(part, "nodes", ntype, relation_column("in_degree", relation))
            looped = self.array(part, "nodes", ntype, relation_column("looped", relation))
            return StoredLists(None, offsets, in_degree, looped)
        nodes, in_degree, looped = (
            self.array(part, "offsets", relation, name)[:-1] for name in ("node", "in_degree", "looped")
        )
        return StoredLists(nodes, offsets, in_degree, looped)

    def _view_column(self, part: int, role: FileRole, file: int, name: str) -> np.ndarray:
        if (part, role, file, name) not in self._arrays:
            self._arrays[part, role, file, name] = to_numpy(self._mapped[part, role, file][name])
        return self._arrays[part, role, file, name]

    def _files(self, parts: Iterable[int]) -> list[tuple[str, File]]:
        wanted = set(parts)
        return [(name, file) for name, file in self.manifest.files.items() if file.part in wanted]

    @cached_property
    def _copy(self) -> CachedCopy:
        """The local copy of a remote store, which stays in the cache for as long as this object lives."""
        return CachedCopy("store", self.manifest.fingerprint, str(self.root))

    def _cache_path(self, file: File) -> Path:
        return self._copy.folder / part_folder(file.part) / f"{file.role}-{file.index}.arrow"

    def _cache(self, name: str, file: File, verify: bool) -> None:
        """Downloads a file, unless the cache has a sound copy of it."""
        path = self._cache_path(file)
        copy = Location.of(path)
        if copy.exists() and copy.size() == file.size and (not verify or compute_crc32(copy) == file.crc32):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Location.of(path.with_suffix(f".{os.getpid()}{DRAFT_SUFFIX}"))
        try:
            with name_full_disk(draft):
                self.root.fs.get_file((self.root / name).path, draft.path)
            self._verify(name, draft)
            draft.move(copy)
        finally:
            draft.remove()
