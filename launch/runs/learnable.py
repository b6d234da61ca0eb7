"""Learnable embeddings in a run's folder: Arrow files of the user's `id` and some matrices, which a checkpoint lists.

Each rank writes and reads its own files. Rank 0 does so for any rank that cannot reach the folder. Rows load by id
onto any ranks and any store. A file's name ends in its CRC-32, so a checkpoint's own checksum covers the files that it
lists. Every rank must call a function that is marked as collective.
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
from partition.files.bulk import map_files, select_existing
from partition.files.location import Location
from sampling.data.learnable import EmbeddingTable
from sampling.data.row_shards import RowRange
from sampling.data.shards import EMPTY
from sampling.distributed.route import Route

_FILE_NAME = re.compile(r"\.{0,2}[0-9a-f]{16}-(?P<rank>\d+)-\d+(\.(?P<crc32>[0-9a-f]{8}))?\.arrow(\.draft)?")
"""Probes, and the files of format version 2, have no checksum. A probe and a draft each add a leading dot."""


def _list_user_ids(table: EmbeddingTable, run: RowRange) -> pa.Array:
    return table.graph.user_ids(table.graph.nodes(table.kind), np.arange(run.nodes.start, run.nodes.stop))


def save_embeddings(folder: RunFolder, table: EmbeddingTable, matrices: Mapping[str, Tensor]) -> list[str]:
    """Writes this rank's rows to new files, and returns the names of all ranks' files. Collective.

    Each of the `matrices` has a row for each of this rank's rows of the `table`, as its weights and moments do.
    """
    ranks = folder.ranks
    channel = ranks.main
    token = channel.gather_json(secrets.token_hex(8))[0]
    can_write = _probe_folder(folder, token)
    is_any_cut_off = channel.any(not can_write)
    runs: list[RowRange | None] = list(table.runs())
    names = []
    for turn, run in enumerate(channel.pad_to_longest(runs, None)):
        content = b"" if run is None else _encode_rows(table, run, matrices)
        contents = {ranks.rank: content} if can_write else {}
        if is_any_cut_off:
            forwarded = channel.send_to_first(b"" if can_write else content)
            contents |= {rank: content for rank, content in enumerate(forwarded) if content}
        with ranks.fail_together():
            for rank, content in contents.items():
                if content:
                    name = f"{token}-{rank}-{turn}.{zlib.crc32(content):08x}.arrow"
                    (folder.root / LEARNABLE / name).write(content)
                    names.append(name)
    return [name for rank_names in channel.gather_json(names) for name in rank_names]


def _probe_folder(folder: RunFolder, token: str) -> bool:
    """Returns whether this rank can write to the very folder that rank 0 does. Collective.

    Another host may have a folder of its own at that path. The probes are named so that `remove_unlisted` takes them.
    """
    ranks = folder.ranks
    if len(ranks.hosts) == 1:
        return True
    first_probe = folder.root / LEARNABLE / f".{token}-0-0.arrow"
    folder.on_first_rank(lambda: first_probe.write(b""))
    if ranks.host == 0:
        return True
    try:
        first_probe.fs.invalidate_cache()
        if not first_probe.exists():
            return False
        (folder.root / LEARNABLE / f".{token}-{ranks.rank}-0.arrow").write(b"")
    except OSError:  # This host may only read there.
        return False
    return True


def _encode_rows(table: EmbeddingTable, run: RowRange, matrices: Mapping[str, Tensor]) -> bytes:
    columns = {name: to_arrow(matrix.detach()[run.rows].cpu().numpy()) for name, matrix in matrices.items()}
    batch = pa.record_batch({"id": _list_user_ids(table, run), **columns})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def load_embeddings(folder: RunFolder, names: list[str], table: EmbeddingTable, matrices: Mapping[str, Tensor]) -> int:
    """Fills the rows whose ids are in the files, and returns how many nodes those are over all ranks. Collective.

    Each file is read once. On the ranks and the store that saved it, it holds exactly one range of its reader's rows.
    Otherwise its reader hands the rows to the ranks that now keep them.
    """
    ranks = folder.ranks
    runs = list(table.runs())
    local_ids = [_list_user_ids(table, run) for run in runs]
    index = _IdIndex(local_ids)
    files: list[Location | None] = list(_choose_files(folder, names))
    num_loaded = 0
    for turn, file in enumerate(ranks.main.pad_to_longest(files, None)):
        with ranks.fail_together():
            batch = None if file is None else _read_rows(file)
        if batch is not None and turn < len(runs) and batch["id"].equals(local_ids[turn]):
            for column, matrix in matrices.items():
                matrix.detach()[runs[turn].rows] = torch.tensor(to_numpy(batch[column]))
            num_loaded += len(batch)
            batch = None
        if ranks.main.any(batch is not None):
            num_loaded += _hand_out_rows(batch, index, table, matrices)
    return int(ranks.main.sum(torch.tensor(num_loaded)))


def read_embeddings(folder: RunFolder, names: list[str]) -> tuple[pa.Array, Tensor]:
    """Returns all the ids in one type's files, and their embeddings. It is for a job of one rank."""
    batches = [_read_rows(file) for file in _choose_files(folder, names)]
    rows = np.concatenate([to_numpy(batch["embedding"]) for batch in batches])
    return pa.concat_arrays([batch["id"] for batch in batches]), torch.from_numpy(rows)


def _choose_files(folder: RunFolder, names: list[str]) -> list[Location]:
    """Returns the files that this rank reads. Rank 0 also takes those that their reader cannot see. Collective."""
    ranks = folder.ranks
    savers = []
    with ranks.fail_together():
        for name in names:
            if not (parsed := _FILE_NAME.fullmatch(name)):
                raise DataError(f"a checkpoint of {folder.root} is damaged: it lists the file {name!r}")
            savers.append(int(parsed["rank"]))
        has_same_ranks = max(savers, default=0) + 1 == ranks.size
        readers = savers if has_same_ranks else [number % ranks.size for number in range(len(names))]
        assigned = [name for name, reader in zip(names, readers, strict=True) if reader == ranks.rank]
        visible = [file.name for file in select_existing([folder.root / LEARNABLE / name for name in assigned])]
    taken = {name for rank_names in ranks.main.gather_json(visible) for name in rank_names}
    left_over = [name for name in names if name not in taken] if ranks.rank == 0 else []
    return [folder.root / LEARNABLE / name for name in visible + left_over]


def _read_rows(file: Location) -> pa.RecordBatch:
    """Reads one file, and refuses a damaged one by name."""
    parsed = _FILE_NAME.fullmatch(file.name)
    content = file.read()
    if parsed and parsed["crc32"] and int(parsed["crc32"], 16) != zlib.crc32(content):
        raise DataError(f"{file} is truncated or damaged (its checksum differs)")
    try:
        batch = pa.ipc.open_file(content).get_batch(0)
        batch.validate()
    except pa.ArrowException as error:
        raise DataError(f"{file} is truncated or damaged ({error})") from error
    return batch


def _hand_out_rows(
    batch: pa.RecordBatch | None, index: "_IdIndex", table: EmbeddingTable, matrices: Mapping[str, Tensor]
) -> int:
    """Shows every rank the ids that this one has read, and fills this rank's rows from any. Collective.

    Returns how many rows it has filled.
    """
    channel = table.graph.ranks.main
    message = pa.BufferOutputStream()
    if batch is not None:
        ids = batch.select(["id"])
        with pa.ipc.new_stream(message, ids.schema) as stream:
            stream.write_batch(ids)
    matches = [
        index.match(pa.ipc.open_stream(content.tobytes()).read_next_batch()["id"]) if len(content) else (EMPTY, EMPTY)
        for content in channel.gather(np.frombuffer(message.getvalue(), np.uint8))
    ]
    file_rows, table_rows = (np.concatenate(rows) for rows in zip(*matches, strict=True))
    readers = np.repeat(np.arange(channel.size), [len(rows) for rows, _ in matches])
    route = Route(file_rows, readers, channel)
    for column, matrix in matrices.items():
        answers = np.empty((0, table.width), np.float32) if batch is None else to_numpy(batch[column])[route.asked]
        rows = torch.from_numpy(route.reply(answers)[route.places])
        matrix.detach().index_copy_(0, torch.from_numpy(table_rows).to(matrix.device), rows.to(matrix.device))
    return len(table_rows)


class _IdIndex:
    """A rank's ids, sorted once for many files. Arrow's `index_in` would hash them all anew for each file."""

    def __init__(self, ids: list[pa.Array]) -> None:
        self._ids = ids
        self._type: pa.DataType | None = None

    def match(self, ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the ids that both sides have are: in `ids`, and in the index."""
        if not self._ids:
            return EMPTY, EMPTY
        if self._type is None:
            self._type = common_type(self._ids[0].type, ids.type)
            local_values = pa.chunked_array(self._ids).cast(self._type).to_numpy()
            self._order = local_values.argsort()
            self._sorted = local_values[self._order]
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
    folder.root.fs.invalidate_cache()  # Other ranks have written there.
    files = (folder.root / LEARNABLE).entries()
    map_files(Location.remove, [file for file in files if _FILE_NAME.fullmatch(file.name) and file.name not in listed])
    folder.root.fs.invalidate_cache()
