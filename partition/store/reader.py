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
from partition.store.slices import MappedColumn, Slices, StackedSlices, stack_slices

_SPANS = "spans"  # It is the offsets as overlapping pairs. No file has a column of this name.


class StoredLists(NamedTuple):
    """A relation's neighbour lists, by mapped part. List i has the edges from `offsets[i]` up to `offsets[i + 1]`."""

    nodes: Slices | None
    """Whose in-edges each list is, in rising order. None stands for all the nodes."""
    offsets: Slices
    spans: Slices
    """The offsets as overlapping pairs, one for each list."""
    in_degree: Slices
    looped: Slices


class Store:
    """A partitioned graph in a folder or at a URL. `map` some parts, and then read their tables."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.root = Location.of(url)
        self.manifest = Manifest.read(self.root)
        self._mapped: dict[tuple[int, FileRole, int], pa.RecordBatch] = {}
        self._parts: list[int] = []
        self._columns: dict[tuple[FileRole, int, str], MappedColumn] = {}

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

    def verify(self, tell: Callable[[float], None] = lambda share: None, share: slice = slice(None)) -> None:
        """Reads every file, or a `share` of them, and refuses by name one whose content has changed."""
        self.check(range(self.manifest.parts))
        names = list(self.manifest.files)[share]
        for done, name in enumerate(names, 1):
            self._verify(name, self.root / name)
            tell(done / len(names))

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
        self._parts = sorted({*self._parts, *parts})
        self._columns.clear()

    def table(self, part: int, role: FileRole, index: int = 0) -> pa.RecordBatch:
        """Returns the rows of one node type or relation, which `index` names, in a mapped part."""
        if role != "clusters":
            place = self.layout.find(part, role, index)
            return self._mapped[part, role, place.index].slice(place.first, place.count)
        if self.manifest.version == 1:
            return self._mapped[part, role, index]
        first, last = np.searchsorted(self._map_column(role, 0, "node_type").arrays[part], [index, index + 1])
        return self._mapped[part, role, 0].slice(first, last - first)

    def array(self, part: int, role: FileRole, index: int, name: str) -> np.ndarray:
        """Returns a read-only view of one column of what `table` gives. The column must be numbers or vectors."""
        return self.slices(role, index, name)[part]

    def slices(self, role: FileRole, index: int, name: str) -> Slices:
        """Returns what `array` does for every mapped part."""
        layout = self.layout
        column = self._map_column(role, layout.files[role][index], name)
        return Slices(column, layout.firsts[role][index], layout.counts[role][index])

    def lists(self, relation: int) -> StoredLists:
        """Returns read-only views of a relation's neighbour lists."""
        offsets = self.slices("offsets", relation, "offset")
        file = self.layout.files["offsets"][relation]
        num_lists = offsets.counts - 1

        def select(name: str) -> Slices:
            return Slices(self._map_column("offsets", file, name), offsets.firsts, num_lists)

        if self.manifest.version > 1:
            return StoredLists(select("node"), offsets, select(_SPANS), select("in_degree"), select("looped"))
        ntype = self.manifest.find_node_type(self.manifest.relations[relation].dst_type)
        in_degree, looped = (self.slices("nodes", ntype, relation_column(x, relation)) for x in ("in_degree", "looped"))
        return StoredLists(None, offsets, select(_SPANS), in_degree, looped)

    def stack(self, role: FileRole, name: str) -> StackedSlices:
        """Finds a column that every relation's `edges` have, or its `offsets`. These have a row for each list."""
        layout = self.layout
        files, which = np.unique(layout.files[role], return_inverse=True)
        columns = [self._map_column(role, file, name) for file in files.tolist()]
        return stack_slices(columns, which, layout.firsts[role], np.diff(layout.bounds[role]))

    def check_lists(self) -> None:
        """Refuses mapped lists whose offsets or nodes would lead a kernel outside its part."""
        layout = self.layout
        files = np.array(layout.files["offsets"], np.int64)
        dst_types = [self.manifest.find_node_type(relation.dst_type) for relation in self.manifest.relations]
        node_bounds = layout.bounds["nodes"][dst_types]
        for file in np.unique(files).tolist():
            relations = np.flatnonzero(files == file)
            for part in self._parts:
                firsts = layout.firsts["offsets"][relations, part]
                lasts = firsts + layout.counts["offsets"][relations, part] - 1
                offsets = self._map_column("offsets", file, "offset").arrays[part]
                is_sound = _spans_all_edges(offsets, firsts, lasts, layout.bounds["edges"][relations, part : part + 2])
                if is_sound and self.manifest.version > 1:
                    nodes = self._map_column("offsets", file, "node").arrays[part]
                    is_sound = _lists_each_once(nodes, firsts, lasts, node_bounds[relations, part : part + 2])
                if not is_sound:
                    raise DataError(f"part {part} of the store is damaged: its offsets do not match its edges")

    def _map_column(self, role: FileRole, file: int, name: str) -> MappedColumn:
        if (role, name) == ("offsets", _SPANS) and (role, file, name) not in self._columns:
            self._columns[role, file, name] = self._map_column(role, file, "offset").pair_rows()
        if (role, file, name) not in self._columns:
            arrays = {part: to_numpy(self._mapped[part, role, file][name]) for part in self._parts}
            self._columns[role, file, name] = MappedColumn(arrays, self.manifest.parts)
        return self._columns[role, file, name]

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


def _spans_all_edges(offsets: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, edge_bounds: np.ndarray) -> bool:
    """Tells whether each relation's offsets, in the rows from its first to its last, rise between its two bounds."""
    if offsets.dtype != np.int64 or offsets.shape != (lasts[-1] + 1,):
        return False
    falls = offsets[1:] < offsets[:-1]
    falls[lasts[:-1]] = False
    return not falls.any() and np.array_equal(np.stack([offsets[firsts], offsets[lasts]], 1), edge_bounds)


def _lists_each_once(nodes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, node_bounds: np.ndarray) -> bool:
    """Tells whether each relation's nodes rise inside its two bounds. Its last row only closes its offsets."""
    repeats = nodes[1:] <= nodes[:-1]
    has_lists = lasts > firsts
    repeats[lasts[:-1]] = False
    repeats[lasts[has_lists] - 1] = False
    low, high = node_bounds[has_lists].T
    return not repeats.any() and bool(((low <= nodes[firsts[has_lists]]) & (nodes[lasts[has_lists] - 1] < high)).all())
