"""One node type of an output, in files that can be memory-mapped, which Parquet cannot."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from usearch.index import Index

from partition.arrays import to_arrow, to_numpy
from partition.errors import DataError
from partition.files.location import Location

Id = int | str

_MATRIX_COLUMNS = ("embedding", "probabilities")
_USEARCH_METRICS = {"cosine": "cos", "dot": "ip", "euclidean": "l2sq"}
_VALUES_AT_ONCE = 1 << 22
_IDS_AT_ONCE = 1 << 16
_SEARCH_BREADTH = 128


def _hash_ids(ids: Sequence[Id]) -> np.ndarray:
    """Returns a 64-bit hash of each id's text, so that 7 and "7" are one id, as they are in a store."""
    digests = (hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(b"".join(digests), np.uint64)


def unpack_node_table(folder: Path, files: dict[Location, int], metric: str | None) -> None:
    """Writes the files of a `NodeTable`. Only the ids and the labels are held in memory.

    Args:
        folder: Where to write. It must not exist yet.
        files: The Parquet files of one node type, each with the number of rows that it must have.
        metric: The metric of the nearest-neighbour index, or None to build no index.
    """
    folder.mkdir()
    table, widths = _unpack_matrices(folder, files)
    if pa.types.is_string(table["id"].type):  # That type holds at most 2 GB in one piece.
        table = table.set_column(0, "id", table["id"].cast(pa.large_string()))
    starts = range(0, len(table), _IDS_AT_ONCE)
    hashes = np.concatenate([_hash_ids(table["id"][start : start + _IDS_AT_ONCE].to_pylist()) for start in starts])
    served_rows = _find_latest_rows(table, next(iter(files)).parent)
    order = served_rows[hashes[served_rows].argsort()]
    (folder / "keys").write_bytes(np.stack([hashes[order], order.astype(np.uint64)]).data)
    with pa.ipc.new_file(folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table.combine_chunks())
    (folder / "widths.json").write_text(json.dumps(widths))
    if metric:
        index = Index(ndim=widths["embedding"], metric=_USEARCH_METRICS[metric], dtype="f32")
        embeddings = np.memmap(folder / "embedding", np.float32, "r").reshape(len(table), -1)
        index.add(served_rows, embeddings if len(served_rows) == len(table) else embeddings[served_rows])
        try:
            index.save(folder / "index")
        except (RuntimeError, ValueError) as error:
            raise OSError(f"cannot write {folder / 'index'}: {error}") from error


def _unpack_matrices(folder: Path, files: dict[Location, int]) -> tuple[pa.Table, dict[str, int]]:
    """Writes each matrix column to a raw file. Returns the other columns, and the width of each matrix."""
    other_columns = []
    widths = {}
    for file, expected_rows in files.items():
        try:
            with file.open() as stream:
                parquet = pq.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)
                num_rows = parquet.metadata.num_rows
                if num_rows != expected_rows:
                    raise DataError(f"{file} has {num_rows:,} rows, and the output's manifest says {expected_rows:,}")
                schema = parquet.schema_arrow
                widths = {name: schema.field(name).type.list_size for name in _MATRIX_COLUMNS if name in schema.names}
                for batch in parquet.iter_batches(1 + _VALUES_AT_ONCE // sum(widths.values())):
                    for name in widths:
                        with (folder / name).open("ab") as matrix:
                            matrix.write(to_numpy(batch[name]).data)
                    other_columns.append(batch.drop_columns(list(widths)))
        except (pa.ArrowException, FileNotFoundError) as error:
            raise DataError(f"{file} is missing or damaged ({error})") from error
    return pa.Table.from_batches(other_columns), widths


def _find_latest_rows(table: pa.Table, source: Location) -> np.ndarray:
    """Returns the rows to serve: all of them or, where rows are as of a `time`, the latest of each id."""
    if "time" not in table.column_names:
        return np.arange(len(table))
    if pa.types.is_string(table["time"].type) or pa.types.is_large_string(table["time"].type):
        raise DataError(f"the times of {source} are text, so an id's latest row is not known")
    # A row with no time has seen everything, and sorts last.
    by_time = table.select(["id", "time"]).append_column("row", pa.array(np.arange(len(table)))).sort_by("time")
    latest = by_time.group_by("id", use_threads=False).aggregate([("row", "last")])
    return np.sort(latest["row_last"].to_numpy())


class NodeTable:
    """The served rows of one node type, by id and by similarity. Its files may be removed while it is in use."""

    def __init__(self, folder: Path, metric: str | None) -> None:
        self.metric = metric
        self._rows = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).get_batch(0)
        self._sorted_hashes, self._row_of_hash = np.memmap(folder / "keys", np.uint64, "r").reshape(2, -1)
        self.matrices = {
            name: np.memmap(folder / name, np.float32, "r", shape=(len(self), width))
            for name, width in json.loads((folder / "widths.json").read_text()).items()
        }
        self.columns = [*self._rows.schema.names, *self.matrices]
        self.classes = json.loads((self._rows.schema.metadata or {}).get(b"classes", "null"))
        if metric:
            self._index = Index.restore(folder / "index", view=True)
            self._index.expansion_search = _SEARCH_BREADTH

    def __len__(self) -> int:
        return len(self._rows)

    def find_rows(self, ids: Sequence[Id]) -> np.ndarray:
        """Returns each id's row, or -1 for an unknown id."""
        hashes = _hash_ids(ids)
        rows = np.full(len(ids), -1)
        positions = self._sorted_hashes.searchsorted(hashes)
        pending = np.arange(len(ids))
        while True:  # It goes round again only where two ids have one hash.
            pending = pending[positions[pending] < len(self._sorted_hashes)]
            if not len(pending):
                return rows
            pending = pending[self._sorted_hashes[positions[pending]] == hashes[pending]]
            candidates = self._row_of_hash[positions[pending]]
            stored_ids = self._rows["id"].take(candidates).to_pylist()
            matches = np.array([str(name) == str(ids[i]) for name, i in zip(stored_ids, pending, strict=True)], bool)
            rows[pending[matches]] = candidates[matches]
            pending = pending[~matches]
            positions[pending] += 1

    def take(self, column: str, rows: np.ndarray) -> pa.Array:
        """Returns some rows of a column."""
        if column in self.matrices:
            return to_arrow(np.asarray(self.matrices[column][rows]))
        return self._rows[column].take(rows)

    def find_nearest(self, vectors: np.ndarray, k: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns, for each vector, up to `k` rows, nearest first, and their cosines, dot products or distances."""
        results = []
        for vector in vectors:
            matches = self._index.search(vector, min(k, len(self._sorted_hashes)), threads=1)
            scores = np.sqrt(matches.distances) if self.metric == "euclidean" else 1 - matches.distances
            results.append((matches.keys, scores))
        return results
