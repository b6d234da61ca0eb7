"""A store while it is being written: the staging folder that all the ranks share, and what it keeps through a kill.

The placement and the finished files lie there, not among a rank's scratch files, so any ranks can go on with them.
"""

import json
import secrets
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from partition.assign import Placement
from partition.errors import DataError
from partition.external.team import Team, is_refusal
from partition.external.workspace import log_finished_stage
from partition.files.bulk import map_files, select_existing
from partition.files.checksums import ChecksumWriter
from partition.files.location import Location
from partition.store.manifest import File, FileRole, Manifest, part_folder
from partition.store.publish import Publication, read_manifest

_PROBE = ".ugnn-probe"


class _Label(BaseModel):
    """What the journal says of the build that wrote it."""

    build: str
    """It is in every name, so that no file of an older store is overwritten."""
    inputs: list[str]
    """A digest of the tables and the keys, for each copy of the tables that its hosts had."""


class Draft:
    """One rank's view of the staging folder. Its methods are collectives, but for those on a single file."""

    def __init__(self, publication: Publication, team: Team) -> None:
        self.publication = publication
        self._team = team
        self._label = _Label(build="", inputs=[])
        self._open = ExitStack()
        self._is_resumed = False
        self.num_reused = 0
        """How many files an earlier run had finished."""
        self.is_committed = False
        """Whether a killed build had published this very store, and only its clearing up is left."""

    def __enter__(self) -> Self:
        """Refuses a folder that may not be replaced, or that not every host can see."""
        with self._team.fail_together():
            if self._team.rank == 0 and not self._was_published(self._read_label()):
                self.publication.check()
        self._require_shared_folder()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Clears up, unless the build was interrupted and may go on."""
        if error is None and self.is_committed and self._team.rank == 0:
            self.publication.clear_up()
        if error is None or is_refusal(error):
            self._open.close()
        else:
            self._open.__exit__(kind, error, traceback)

    def _read_label(self) -> _Label | None:
        label = self.publication.read_label()
        return label and _Label.model_validate(label)

    def _was_published(self, label: _Label | None) -> bool:
        manifest = label and read_manifest(self.publication.root, self.publication.kind)
        return bool(label and manifest and any(f".{label.build}." in name for name in manifest["files"]))

    def _require_shared_folder(self) -> None:
        root = self.publication.root
        probe = root / _PROBE
        team = self._team
        is_new = not root.exists()
        try:
            if team.size > 1:
                token = secrets.token_hex(8)
                if team.rank == 0:
                    with probe.create() as file:
                        file.write(token.encode())
                token = team.gather_json(token)[0]
                root.fs.invalidate_cache()
                # Listing the folder makes a network disk look again.
                is_seen = root.exists() and probe in root.entries() and probe.read() == token.encode()
                if not all(sightings := team.gather_json(is_seen)):
                    raise DataError(
                        f"the host of rank {sightings.index(False)} does not see what rank 0 writes to {root}; "
                        "set `store` to a folder on a shared disk, or to a URL"
                    )
        finally:
            if team.rank == 0 and (team.size > 1 or probe.exists()):
                probe.remove()
                if is_new and root.is_local and root.exists() and not root.entries():
                    root.fs.rmdir(root.path)
            root.fs.invalidate_cache()

    def identify(self, inputs: str) -> None:
        """Takes over what a killed build has left, if it had the same `inputs`, a digest of the tables and the keys."""
        copies = sorted(set(self._team.gather_json(inputs)))
        found = None
        if self._team.rank == 0:
            label = self._read_label()
            if label is None or not set(copies) <= set(label.inputs):
                label = _Label(build=secrets.token_hex(4), inputs=copies)
            is_committed = self._was_published(label)
            if not is_committed:
                self.publication.check()
            found = [label.model_dump(), is_committed]
        fields, self.is_committed = self._team.gather_json(found)[0]
        self._label = _Label.model_validate(fields)

    def name_file(self, part: int, role: str, index: int) -> str:
        return f"{part_folder(part)}/{role}-{index}.{self._label.build}.arrow"

    @property
    def _placement_name(self) -> str:
        return f"placement.{self._label.build}"

    def load_placement(self, num_nodes: int, num_graphs: int) -> Placement | None:
        """Returns the placement that an earlier run has saved, if one has. Rank 0 reads it for all."""
        team = self._team
        note = self.read_notes([self._placement_name] * (team.rank == 0)).get(self._placement_name)
        if not (note := team.gather_json(note)[0]):
            return None
        forms = [(num_nodes, "int16"), (num_nodes, "int32"), (num_graphs, "int16")]
        arrays: list[np.ndarray] = [np.empty(count, dtype) for count, dtype in forms]
        if team.rank == 0:
            with self.publication.staged(self._placement_name).open() as file:
                for values in arrays:
                    values[:] = np.frombuffer(file.read(values.nbytes), values.dtype)
        for values in arrays:
            team.broadcast(values)
        log_finished_stage("placement")
        return Placement(note["method"], len(note["train"]), note["train"], *arrays)

    def begin(self, names: list[str], placement: Placement) -> None:
        """Opens the staging folder for these files and their notes, and saves the placement there."""
        name = self._placement_name
        if self._team.rank == 0:
            names = [_name_note(name), name, *names]
            writing = self.publication.writing(names, resumable=True, label=self._label.model_dump())
            self._is_resumed = self._open.enter_context(writing)
            if not self.read_notes([name]):
                arrays = [placement.parts, placement.clusters, placement.graphs]
                size, _ = self.write_bytes(name, (values.view(np.uint8) for values in arrays))
                self.note(name, {"method": placement.method, "train": placement.train}, {name: size})
        self._is_resumed = self._team.gather_json(self._is_resumed)[0]

    def write_bytes(self, name: str, blocks: Iterable[np.ndarray]) -> tuple[int, int]:
        """Writes a file that is no part of the store. Returns its size and its CRC-32."""
        with self.publication.staged(name).create() as file:
            sink = ChecksumWriter(file)
            for block in blocks:
                sink.write(block.data)
        return sink.size, sink.crc32

    def write_batch(self, part: int, role: FileRole, index: int, batch: pa.RecordBatch) -> File:
        """Writes one file of the store, and returns its entry for the manifest."""
        options = pa.ipc.IpcWriteOptions(allow_64bit=True)
        with self.publication.staged(self.name_file(part, role, index)).create() as file:
            sink = ChecksumWriter(file)
            with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema, options=options) as writer:
                writer.write_batch(batch)
        return File(part=part, role=role, index=index, size=sink.size, crc32=sink.crc32)

    def note(self, name: str, value: Any, sizes: dict[str, int]) -> None:
        """Leaves word that a file is whole. `sizes` has it, and any others that the note stands for."""
        with self.publication.staged(_name_note(name)).open("wb") as file:  # If it is lost, the file is written again.
            file.write(json.dumps({"value": value, "sizes": sizes}).encode())

    def read_notes(self, names: list[str]) -> dict[str, Any]:
        """Returns the values of the notes that are whole, and whose files are still there."""
        name_of_note = {self.publication.staged(_name_note(name)): name for name in names}
        notes = select_existing(list(name_of_note))
        values = map_files(self._read_note, notes)
        return {name_of_note[note]: value for note, value in zip(notes, values, strict=True) if value is not None}

    def _read_note(self, file: Location) -> Any:
        try:
            note = json.loads(file.read())
        except ValueError:  # A kill has cut it short.
            return None
        for name, size in note["sizes"].items():
            staged = self.publication.staged(name)
            copy = staged if staged.exists() else self.publication.root / name  # A killed commit has moved some.
            if not copy.exists() or copy.size() != size:
                return None
        return note["value"]

    def list_with_note(self, part: int, role: str, index: int) -> list[str]:
        """Returns the names of a file's note and of the file, in the order in which they are removed."""
        name = self.name_file(part, role, index)
        return [_name_note(name), name]

    def deal_unfinished(self, num_parts: int, role: FileRole, index: int) -> tuple[np.ndarray, dict[int, Any]]:
        """Shares out the parts for which no earlier run has finished this file.

        Returns each part's rank, or -1 for a finished one, and the notes of this rank's share of the finished ones.
        """
        team = self._team
        part_of_name = {self.name_file(part, role, index): part for part in team.share(num_parts)}
        notes = self.read_notes(list(part_of_name)) if self._is_resumed else {}
        finished = team.concatenate(np.array([part_of_name[name] for name in notes], np.int64))
        self.num_reused += len(finished)
        unfinished = np.setdiff1d(np.arange(num_parts), finished)
        ranks = np.full(num_parts, -1, np.int32)
        ranks[unfinished] = np.arange(team.size).repeat(np.diff(team.cut(len(unfinished))))
        return ranks, {part_of_name[name]: note for name, note in notes.items()}

    def commit(self, manifest: Manifest) -> None:
        """Moves the files into place, each rank those of some parts, and then writes the manifest."""
        share = self._team.share(manifest.parts)
        self.publication.move_into_place([name for name, file in manifest.files.items() if file.part in share])
        self._team.barrier()
        if self._team.rank == 0:
            self.publication.write_manifest(manifest.model_dump())
        self._team.barrier()


def _name_note(name: str) -> str:
    return f"{name}.note"
