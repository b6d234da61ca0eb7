"""Learnable embeddings in a run's folder: Arrow files of the user's `id` and some matrices, which a checkpoint lists.

They pass through rank 0 a few megabytes at a time, and load by id onto any ranks and any store. A file's name
ends in its CRC-32, so a checkpoint's own checksum covers the files that it lists. Every rank must call a function
that is marked as collective.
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

_FILE_NAME = re.compile(r"\.?[0-9a-f]{16}-\d+-\d+(\.(?P<crc32>[0-9a-f]{8}))?\.arrow(\.draft)?")
"""The files of format version 2 have no checksum."""


def _list_user_ids(table: EmbeddingTable, run: RowRange) -> pa.Array:
    return table.graph.user_ids(table.graph.nodes(table.kind), np.arange(run.nodes.start, run.nodes.stop))


def save_embeddings(folder: RunFolder, table: EmbeddingTable, matrices: Mapping[str, Tensor]) -> list[str]:
    """Writes this rank's rows to new files, and returns the names of all ranks' files. Collective.

    Each of the `matrices` has a row for each of this rank's rows of the `table`, as its weights and moments do.
    """
    channel = folder.ranks.main
    token = secrets.token_hex(8)
    runs: list[RowRange | None] = list(table.runs())
    names = []
    for turn, run in enumerate(channel.pad_to_longest(runs, None)):
        sink = pa.BufferOutputStream()
        if run is not None:
            columns = {name: to_arrow(matrix[run.rows].detach().numpy()) for name, matrix in matrices.items()}
            batch = pa.record_batch({"id": _list_user_ids(table, run), **columns})
            with pa.ipc.new_file(sink, batch.schema) as writer:
                writer.write_batch(batch)
        contents = channel.send_to_first(sink.getvalue().to_pybytes())
        with folder.ranks.fail_together():
            for rank, content in enumerate(contents):
                if content:
                    name = f"{token}-{rank}-{turn}.{zlib.crc32(content):08x}.arrow"
                    (folder.root / LEARNABLE / name).write(content)
                    names.append(name)
    return channel.gather_json(names)[0]


def load_embeddings(folder: RunFolder, names: list[str], table: EmbeddingTable, matrices: Mapping[str, Tensor]) -> int:
    """Fills the rows whose ids are in the files, and returns how many nodes those are over all ranks. Collective."""
    local_ids = [_list_user_ids(table, run) for run in table.runs()]
    index = None
    num_loaded = 0
    for name in names:
        batch = _read_rows(folder, name)
        if not local_ids:
            continue
        if index is None:
            index = _IdIndex(pa.chunked_array(local_ids), batch["id"].type)
        file_rows, table_rows = index.match(batch["id"])
        for column, matrix in matrices.items():
            matrix.data[table_rows] = torch.from_numpy(to_numpy(batch[column])[file_rows])
        num_loaded += len(table_rows)
    return int(folder.ranks.main.sum(torch.tensor(num_loaded)))


def _read_rows(folder: RunFolder, name: str) -> pa.RecordBatch:
    """Reads one file on every rank, and refuses a damaged one by name. Collective."""
    file = folder.root / LEARNABLE / name
    parsed = _FILE_NAME.fullmatch(name)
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


class _IdIndex:
    """A rank's ids, sorted once for many files. Arrow's `index_in` would hash them all anew for each file."""

    def __init__(self, ids: pa.ChunkedArray, file_type: pa.DataType) -> None:
        self._type = common_type(ids.type, file_type)
        values = ids.cast(self._type).to_numpy()
        self._order = values.argsort()
        self._sorted = values[self._order]

    def match(self, ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the ids that both sides have are: in `ids`, and in the index."""
        values = ids.cast(self._type).to_numpy(zero_copy_only=False)
        positions = np.searchsorted(self._sorted, values).clip(max=len(self._sorted) - 1)
        matched = np.flatnonzero(self._sorted[positions] == values)
        return matched, self._order[positions[matched]]


def remove_unlisted(folder: RunFolder) -> None:
    """Removes our files that neither checkpoint lists: earlier ones, and what a kill left. Only rank 0 calls it."""
    listed: set[str] = set()
    for checkpoint in (folder.root / LAST, folder.root / BEST):
        if checkpoint.exists():
            for names_by_type in Checkpoint.decode(checkpoint.read(), str(checkpoint)).meta.learnable.values():
                listed.update(*names_by_type.values())
    for file in (folder.root / LEARNABLE).entries():
        if _FILE_NAME.fullmatch(file.name) and file.name not in listed:
            file.remove()
