"""Learnable embeddings in a run's folder: Arrow files of the user's `id` and some matrices, which a checkpoint lists.

They pass through rank 0 a few megabytes at a time, and load by id onto any ranks and any store. A file's name
ends in its CRC-32, so a checkpoint's own checksum covers the files that it lists.
"""

import re
import secrets
import zlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from launch.runs.checkpoint import Checkpoint
from launch.runs.folder import BEST, LAST, LEARNABLE, RunFolder
from partition.arrays import common_type, to_arrow, to_numpy
from partition.errors import DataError
from sampling.data.learnable import EmbeddingTable, RowRange

_OURS = re.compile(r"\.?[0-9a-f]{16}-\d+-\d+(\.(?P<crc32>[0-9a-f]{8}))?\.arrow(\.draft)?")
"""The files of format version 2 have no checksum."""


def _ids(rows: EmbeddingTable, run: RowRange) -> pa.Array:
    return rows.graph.user_ids(rows.graph.nodes(rows.kind), np.arange(run.nodes.start, run.nodes.stop))


def save_rows(folder: RunFolder, rows: EmbeddingTable, matrices: Mapping[str, Tensor]) -> list[str]:
    """Writes this rank's matrices under new names, and returns those of all ranks. Collective."""
    channel, runs, names = folder.ranks.main, list[RowRange | None](rows.runs()), []
    token = secrets.token_hex(8)
    for turn, run in enumerate(channel.pad_to_longest(runs, None)):
        sink = pa.BufferOutputStream()
        if run is not None:
            columns = {name: to_arrow(matrix[run.rows].detach().numpy()) for name, matrix in matrices.items()}
            batch = pa.record_batch({"id": _ids(rows, run), **columns})
            with pa.ipc.new_file(sink, batch.schema) as writer:
                writer.write_batch(batch)
        contents = channel.send_to_first(sink.getvalue().to_pybytes())
        with folder.ranks.fail_together():
            for rank, content in enumerate(contents):
                if content:
                    names.append(f"{token}-{rank}-{turn}.{zlib.crc32(content):08x}.arrow")
                    (folder.root / LEARNABLE / names[-1]).write(content)
    return channel.gather_json(names)[0]


def load_rows(folder: RunFolder, names: list[str], rows: EmbeddingTable, matrices: Mapping[str, Tensor]) -> int:
    """Fills the rows whose ids are in the files, and returns how many nodes those are over all ranks. Collective."""
    own, index, found = [_ids(rows, run) for run in rows.runs()], None, 0
    for name in names:
        batch = _read_rows(folder, name)
        if own:
            index = index or _Index(pa.chunked_array(own), batch["id"].type)
            theirs, ours = index.find(batch["id"])
            for column, matrix in matrices.items():
                matrix.data[ours] = torch.from_numpy(to_numpy(batch[column])[theirs])
            found += len(ours)
    return int(folder.ranks.main.sum(torch.tensor(found)))


def _read_rows(folder: RunFolder, name: str) -> pa.RecordBatch:
    """Reads one file on every rank, and refuses a damaged one by name. Collective."""
    file, parsed = folder.root / LEARNABLE / name, _OURS.fullmatch(name)
    content = folder.read(f"{LEARNABLE}/{name}") if parsed else b""
    with folder.ranks.fail_together():
        if parsed and parsed["crc32"] and int(parsed["crc32"], 16) != zlib.crc32(content):
            raise DataError(f"{file} is truncated or damaged (its checksum differs)")
        try:
            batch = pa.ipc.open_file(content).get_batch(0)
            batch.validate()
        except pa.ArrowException as error:
            raise DataError(f"{file} is truncated or damaged ({error})") from error
    return batch


class _Index:
    def __init__(self, ids: pa.ChunkedArray, other: pa.DataType) -> None:
        self._type = common_type(ids.type, other)
        values = ids.cast(self._type).to_numpy()
        self._order = values.argsort()
        self._sorted = values[self._order]

    def find(self, ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The places of those that are known, among the given ones and among ours."""
        values = ids.cast(self._type).to_numpy(zero_copy_only=False)
        places = np.searchsorted(self._sorted, values).clip(max=len(self._sorted) - 1)
        known = np.flatnonzero(self._sorted[places] == values)
        return known, self._order[places[known]]


def remove_unlisted(folder: RunFolder) -> None:
    """Our files that neither checkpoint lists: those of earlier ones, and what a kill left. For rank 0."""
    files, listed = folder.root / LEARNABLE, set[str]()
    for file in filter(lambda file: file.exists(), (folder.root / LAST, folder.root / BEST)):
        for group in Checkpoint.decode(file.read(), str(file)).meta.learnable.values():
            listed.update(*group.values())
    for file in files.entries():
        if _OURS.fullmatch(file.name) and file.name not in listed:
            file.remove()
