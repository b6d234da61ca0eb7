"""The version of an output that is being served, and the switch to a newer one."""

import hashlib
import json
import logging
import shutil
import threading
from dataclasses import dataclass

from launch.serving.shelf import Shelf, stock
from partition.errors import DataError
from partition.location import Location, cache_folder
from partition.publish import MANIFEST, read_manifest
from partition.workspace import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    name: str
    shelves: dict[str, Shelf]
    """By node type."""


class Versions:
    """A request reads `current` once, and so sees one version from start to end."""

    def __init__(self, output: Location, metric: str | None) -> None:
        self._output, self._metric = output, metric
        self._cache = cache_folder() / "serving" / digest([str(output), metric])
        self.failure: str | None = None
        """Why the newest version is not the one being served."""
        self.current = self._load(*self._newest())

    def _newest(self) -> tuple[str, dict]:
        self._output.fs.invalidate_cache()
        if (manifest := read_manifest(self._output, "embeddings")) is None:
            raise DataError(
                f"there is no finished output at {self._output} ({MANIFEST} is missing); `ugnn infer` writes one"
            )
        return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16], manifest

    def _load(self, name: str, manifest: dict) -> Version:
        if manifest.get("holds") == "pairs":
            raise DataError(f"{self._output} holds the scores of pairs, and no embeddings")
        kinds: dict[str, dict[Location, int]] = {}
        for file, about in manifest["files"].items():
            kinds.setdefault(file.partition("/")[0], {})[self._output / file] = about["rows"]
        folder, draft = self._cache / name, self._cache / "draft"
        with Location.of(self._cache).locked(wait=True):  # Several servers may share the cache.
            if not folder.exists():
                log.info(f"Preparing version {name} of {self._output}" + ", and its index" * bool(self._metric))
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                for place, files in enumerate(kinds.values()):
                    stock(draft / str(place), files, self._metric)
                draft.rename(folder)
            for other in set(self._cache.iterdir()) - {folder}:
                shutil.rmtree(other)
            return Version(name, {kind: Shelf(folder / str(place), self._metric) for place, kind in enumerate(kinds)})

    def follow(self, seconds: float, stop: threading.Event) -> None:
        """Looks for a newer version at this interval. Until one is wholly ready, the old one is served."""
        while not stop.wait(seconds):
            try:
                name, manifest = self._newest()
                if name != self.current.name:
                    self.current = self._load(name, manifest)
                    log.info(f"Serving version {name}")
                self.failure = None
            except Exception as error:  # A file system can fail in any way, and the server must outlive that.
                if str(error) != self.failure:
                    log.warning(f"Still serving version {self.current.name}: {error}")
                self.failure = str(error)
