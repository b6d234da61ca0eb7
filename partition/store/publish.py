"""Writes a folder of files so that it appears whole, and replaces an older one only then.

Files are written under `.staging/` and moved into place; the manifest, which lists them, is replaced last.
A journal names every file that may have to go, so the next writer can clear up after a kill without ever
deleting a file that is not ours.
"""

import json
import os
import posixpath
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from partition.errors import DataError
from partition.files.bulk import map_files, select_existing
from partition.files.folders import refuse_foreign_files
from partition.files.location import Location

MANIFEST = "_manifest.json"  # Parquet readers pass over names that start with "_" or ".".
STAGING = ".staging"
_JOURNAL = f"{STAGING}/journal.json"
_NOTE = ".done"
_CHECKSUM = "crc32"
_CONFIG_KEYS = {"store": "store", "embeddings": "infer.output"}
"""The kinds that need a folder of their own, and the key that names it."""


def read_manifest(root: Location, kind: str) -> dict[str, Any] | None:
    """Returns the manifest of the `kind` of folder at `root`, or None where there is none."""
    file = root / MANIFEST
    if not file.exists():
        return None
    try:
        manifest = json.loads(file.read())
        its_kind = manifest["kind"]
        names = list(manifest["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{file} is truncated or damaged ({error})") from error
    if its_kind != kind:
        raise DataError(f"{root} holds {its_kind!r}, not {kind!r}")
    _check_inside(names, file)
    return manifest


def verify_manifest(root: Location, manifest: dict[str, Any]) -> None:
    """Refuses a manifest whose content has changed. Those of the first release have no checksum, and pass."""
    if _CHECKSUM in manifest and manifest[_CHECKSUM] != _compute_checksum(manifest):
        raise DataError(f"{root / MANIFEST} is damaged: its checksum differs")


def _compute_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in manifest.items() if key != _CHECKSUM}).encode())


def _check_inside(names: Iterable[str], listing: Location) -> None:
    for name in names:
        if posixpath.isabs(name) or ".." in name.split("/"):
            raise DataError(f"{listing} is damaged: it lists {name!r}, which lies outside its folder")


@dataclass
class Publication:
    """The writing of one folder. `kind` says what it holds, such as a store or embeddings."""

    root: Location
    kind: str
    overwrite: bool

    def check(self) -> list[str]:
        """Refuses a folder that may not be replaced; returns the files that a commit would replace."""
        manifest = read_manifest(self.root, self.kind)
        if manifest is not None and not self.overwrite:
            raise DataError(f"{self.root} already exists; pass overwrite=true to replace it")
        if manifest is None and self.kind in _CONFIG_KEYS:
            left_by_a_kill = {name.partition("/")[0] for name in self._read_journal()}
            refuse_foreign_files(self.root, _CONFIG_KEYS[self.kind], left_by_a_kill)
        return list(manifest["files"]) if manifest else []

    def _load_journal(self) -> dict[str, Any]:
        """Returns the `files` that an unfinished writer has named, if there is one, and its `label`."""
        file = self.root / _JOURNAL
        if not file.exists():
            return {"files": [], "label": None}
        try:
            content = json.loads(file.read())
            journal: dict[str, Any] = content if isinstance(content, dict) else {"files": content, "label": None}
            _check_inside(journal["files"], file)
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{file} is damaged ({error}); remove {file.parent} to start anew") from error
        return journal

    def _read_journal(self) -> list[str]:
        return self._load_journal()["files"]

    def read_label(self) -> Any:
        """Returns the label that an unfinished writer gave to `writing`, or None."""
        self.root.fs.invalidate_cache()
        return self._load_journal().get("label")

    def staged(self, name: str) -> Location:
        """Returns where to write the file that will be `name`. The suffix hides it from recursive globs."""
        return self.root / STAGING / f"{name}.tmp"

    @contextmanager
    def writing(self, names: list[str], resumable: bool = False, label: Any = None) -> Iterator[bool]:
        """Inside, write each of `names` to `staged(name)` and then `commit`.

        If `resumable`, the files and notes of a writer that fails are kept for the next with the same names, which is
        told so. It can `read_label` beforehand, to learn what they were made from.
        """
        with self.root.locked():
            old = self.check()
            journal = self.root / _JOURNAL
            files = [*names, *old]
            listing = json.dumps({"files": files, "label": label} if label else files).encode()
            resumed = resumable and journal.exists() and journal.read() == listing
            if not resumed:
                self.clear_up()
                if foreign := select_existing([self.root / name for name in sorted(set(names) - set(old))]):
                    raise DataError(f"{foreign[0]} exists and was not written by ugnn; it is left as it is")
                journal.write(listing)
            try:
                yield resumed
                resumable = False
            finally:
                if not resumable:
                    self.clear_up()

    def note(self, name: str, value: Any) -> None:
        """Leaves word, for a writer that resumes, that this file is whole."""
        self.staged(name + _NOTE).write(json.dumps(value).encode())

    def read_notes(self, names: list[str]) -> dict[str, Any]:
        """Returns what `note` left about those of the files that have a note."""
        name_of_note = {self.staged(name + _NOTE): name for name in names}
        notes = select_existing(list(name_of_note))
        contents = map_files(Location.read, notes)
        return {name_of_note[note]: json.loads(content) for note, content in zip(notes, contents, strict=True)}

    def is_writing(self, names: list[str]) -> bool:
        """Lets another process check that it sees the folder in which `writing(names)` has begun."""
        self.root.fs.invalidate_cache()
        return (self.root / _JOURNAL).exists() and set(names) <= set(self._read_journal())

    def commit(self, manifest: dict[str, Any]) -> None:
        """Moves the staged files into place, and then writes the manifest, which makes them count."""
        self.move_into_place(list(manifest["files"]))
        self.write_manifest(manifest)

    def move_into_place(self, names: list[str]) -> None:
        """Does the first half of a commit for some of its files. Several processes can share it in this way."""
        targets = {self.staged(name): self.root / name for name in names}
        existing = set(select_existing([*targets, *targets.values()]))
        # A commit that was killed has moved some of them already.
        to_move = [staged for staged, target in targets.items() if staged in existing or target not in existing]
        map_files(lambda staged: staged.move(targets[staged]), to_move)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        """Ends a commit, once all of its files are in place."""
        manifest = {**manifest, "kind": self.kind}
        manifest[_CHECKSUM] = _compute_checksum(manifest)
        (self.root / MANIFEST).write(json.dumps(manifest, indent=1).encode())

    def remove_litter(self, kept: Collection[str], share: slice = slice(None)) -> list[Location]:
        """Removes the journal's files but for those that are `kept`, and returns all the places where it looked.

        After a commit, several processes can each take a `share` of the journal. They are told what the manifest
        lists, since a network disk may still show another host the old one.
        """
        names = self._read_journal()[share]
        notes = [self.staged(name + _NOTE) for name in names if name.endswith(".parquet")]
        notes += [note.draft for note in notes]
        files = [*map(self.staged, names), *(self.root / name for name in names if name not in kept)]
        for litter in (notes, files):  # No note outlasts its file.
            map_files(Location.remove, select_existing(litter))
        return notes + files

    def clear_up(self) -> None:
        """Removes the litter, and then the journal and the folders that are left empty."""
        journal = self.root / _JOURNAL
        if not journal.exists():
            return
        litter = self.remove_litter((read_manifest(self.root, self.kind) or {}).get("files", {}))
        journal.remove()
        if self.root.is_local:
            folders = {file.parent.path for file in [*litter, journal]} - {self.root.path}
            for folder in sorted(folders, reverse=True):
                with suppress(OSError):  # Not empty.
                    os.rmdir(folder)
