"""The version of an output that is being served, and the switch to a newer one."""

import gc
import hashlib
import json
import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launch.serving.live import LiveService
from launch.serving.node_table import NodeTable, unpack_node_table
from partition.errors import DataError
from partition.external.workspace import digest
from partition.files.cache import CachedCopy
from partition.files.checksums import compute_crc32
from partition.files.location import Location, name_full_disk
from partition.store.publish import MANIFEST, read_manifest, verify_manifest

log = logging.getLogger(__name__)

_CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class Version:
    """One finished output, with a table for each node type. Its name is a hash of its manifest."""

    name: str
    tables: dict[str, NodeTable]
    live: LiveService | str
    """The model behind it, or why there is none."""


OpenLive = Callable[[dict, dict[str, NodeTable]], LiveService | str]
"""Takes an output's manifest and its tables, and returns `Version.live`."""


class Versions:
    """Holds the version that is served. A request reads `current` once, and so sees one version throughout."""

    def __init__(
        self,
        output: Location,
        metric: str | None,
        similarity: str = "cosine",
        verify: bool = True,
        open_live: OpenLive = lambda manifest, tables: "no model was loaded",
    ) -> None:
        """With the `metric` "auto", an output's manifest names it, and `similarity` serves for one that does not."""
        self._output = output
        self._metric = metric
        self._similarity = similarity
        self._verify = verify
        self._open_live = open_live
        key = digest([str(output), metric, similarity])
        self._copy = CachedCopy("output", f"serving/{key}", key)
        self._cache = self._copy.folder
        self.failure: str | None = None
        """Why the newest version is not the one being served."""
        self.current = self._load(*self._read_newest())

    def _read_newest(self) -> tuple[str, dict]:
        """Returns the name and the manifest of the version that is now at the output's path."""
        self._output.fs.invalidate_cache()
        if (manifest := read_manifest(self._output, "embeddings")) is None:
            raise DataError(
                f"there is no finished output at {self._output} ({MANIFEST} is missing); `ugnn infer` writes one"
            )
        verify_manifest(self._output, manifest)
        return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16], manifest

    def _load(self, name: str, manifest: dict) -> Version:
        """Opens a version from the cache, where it is unpacked if need be, and removes the other versions there."""
        if manifest.get("holds") == "pairs":
            raise DataError(f"{self._output} holds the scores of pairs, and no embeddings")
        if manifest.get("holds") == "users":
            raise DataError(f"{self._output} holds the lists of infer.top_k, and no embeddings")
        files_by_type: dict[str, dict[Location, int]] = {}
        for file, entry in manifest["files"].items():
            ntype = file.partition("/")[0]
            files_by_type.setdefault(ntype, {})[self._output / file] = entry["rows"]
        metric = manifest.get("similarity", self._similarity) if self._metric == "auto" else self._metric
        folder = self._cache / name
        draft = self._cache / "draft"
        self._copy.hold()
        with Location.of(self._cache).locked(wait=True), name_full_disk(self._cache):  # Servers may share the cache.
            if not self._is_unpacked(folder):
                log.info(f"Preparing version {name} of {self._output}{', and its index' if metric else ''}")
                self._verify_files(manifest)
                for stale in (folder, draft):
                    shutil.rmtree(stale, ignore_errors=True)
                draft.mkdir()
                for index, files in enumerate(files_by_type.values()):
                    unpack_node_table(draft / str(index), files, metric)
                if self._verify:
                    (draft / _CHECKSUMS).write_text(_list_checksums(draft))
                draft.rename(folder)
            for other in set(self._cache.iterdir()) - {folder}:
                shutil.rmtree(other)
            tables = {ntype: NodeTable(folder / str(index), metric) for index, ntype in enumerate(files_by_type)}
        return Version(name, tables, self._open_live(manifest, tables))

    def _is_unpacked(self, folder: Path) -> bool:
        """Tells whether an earlier server has left this version in the cache, and it is undamaged."""
        if not self._verify:
            return folder.exists()
        checksums = folder / _CHECKSUMS
        return checksums.exists() and checksums.read_bytes() == _list_checksums(folder).encode()

    def _verify_files(self, manifest: dict) -> None:
        """Refuses a changed file by name. The outputs of the first release have no checksums."""
        for name, entry in manifest["files"].items():
            file = self._output / name
            if self._verify and "crc32" in entry and (not file.exists() or compute_crc32(file) != entry["crc32"]):
                raise DataError(f"{file} is missing or damaged: its checksum differs from the manifest's")

    def follow(self, seconds: float, stop: threading.Event) -> None:
        """Looks for a newer version at this interval. Until one is wholly ready, the old one is served."""
        while not stop.wait(seconds):
            try:
                name, manifest = self._read_newest()
                if name != self.current.name:
                    self.current = self._load(name, manifest)
                    log.info(f"Serving version {name}")
                    gc.collect()  # The old model refers to itself, and holds scratch files.
                self.failure = None
            except Exception as error:  # A file system can fail in any way, and the server must outlive that.
                if str(error) != self.failure:
                    log.warning(f"Still serving version {self.current.name}: {error}")
                self.failure = str(error)


def _list_checksums(folder: Path) -> str:
    """Returns JSON with the CRC-32 of each file of an unpacked version."""
    files = sorted(folder.glob("*/*"))
    return json.dumps({str(file.relative_to(folder)): compute_crc32(Location.of(file)) for file in files})
