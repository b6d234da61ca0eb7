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

_MATRICES = ("embedding", "probabilities")
_METRICS = {"cosine": "cos", "dot": "ip", "euclidean": "l2sq"}
_VALUES_AT_ONCE, _IDS_AT_ONCE = 1 << 22, 1 << 16
_SEARCH_BREADTH = 128


def _keys(ids: Sequence[Id]) -> np.ndarray:
    """Of their text, so that 7 and "7" are one id, as they are in a store."""
    digests = (hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(b"".join(digests), np.uint64)


def stock(folder: Path, files: dict[Location, int], metric: str | None) -> None:
    """Writes a shelf from Parquet files, given how many rows each must have. Only ids and labels are held."""
    folder.mkdir()
    narrow, shapes = [], {}
    for file, rows in files.items():
        try:
            with file.open() as stream:
                parquet = pq.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)
                if (found := parquet.metadata.num_rows) != rows:
                    raise DataError(f"{file} has {found:,} rows, and the output's manifest says {rows:,}")
                schema = parquet.schema_arrow
                shapes = {name: schema.field(name).type.list_size for name in _MATRICES if name in schema.names}
                for batch in parquet.iter_batches(1 + _VALUES_AT_ONCE // sum(shapes.values())):
                    for name in shapes:
                        with (folder / name).open("ab") as matrix:
                            matrix.write(to_numpy(batch[name]).data)
                    narrow.append(batch.drop_columns(list(shapes)))
        except (pa.ArrowException, FileNotFoundError) as error:
            raise DataError(f"{file} is missing or damaged ({error})") from error
    table = pa.Table.from_batches(narrow)
    if pa.types.is_string(table["id"].type):  # Which holds at most 2 GB in one piece.
        table = table.set_column(0, "id", table["id"].cast(pa.large_string()))
    keys = np.concatenate(
        [_keys(table["id"][at : at + _IDS_AT_ONCE].to_pylist()) for at in range(0, len(table), _IDS_AT_ONCE)]
    )
    served = _find_latest_rows(table, next(iter(files)).parent)
    order = served[keys[served].argsort()]
    (folder / "keys").write_bytes(np.stack([keys[order], order.astype(np.uint64)]).data)
    with pa.ipc.new_file(folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table.combine_chunks())
    (folder / "widths.json").write_text(json.dumps(shapes))
    if metric:
        index = Index(ndim=shapes["embedding"], metric=_METRICS[metric], dtype="f32")
        embeddings = np.memmap(folder / "embedding", np.float32, "r").reshape(len(table), -1)
        index.add(served, embeddings if len(served) == len(table) else embeddings[served])
        try:
            index.save(folder / "index")
        except (RuntimeError, ValueError) as error:
            raise OSError(f"cannot write {folder / 'index'}: {error}") from error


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


class Shelf:
    """Its files may be removed while it is in use."""

    def __init__(self, folder: Path, metric: str | None) -> None:
        self.metric, self._rows = metric, pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).get_batch(0)
        self._keys, self._order = np.memmap(folder / "keys", np.uint64, "r").reshape(2, -1)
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

    def find(self, ids: Sequence[Id]) -> np.ndarray:
        """Each id's row, or -1."""
        keys, rows = _keys(ids), np.full(len(ids), -1)
        places, left = self._keys.searchsorted(keys), np.arange(len(ids))
        while len(left := left[places[left] < len(self._keys)]):  # Again only where two ids have one key.
            left = left[self._keys[places[left]] == keys[left]]
            found = self._order[places[left]]
            names = self._rows["id"].take(found).to_pylist()
            same = np.array([str(name) == str(ids[i]) for name, i in zip(names, left, strict=True)], bool)
            rows[left[same]], left = found[same], left[~same]
            places[left] += 1
        return rows

    def take(self, name: str, rows: np.ndarray) -> pa.Array:
        return to_arrow(np.asarray(self.matrices[name][rows])) if name in self.matrices else self._rows[name].take(rows)

    def nearest(self, vectors: np.ndarray, k: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each vector, rows from the nearest on, and their cosines, dot products or distances."""
        found = (self._index.search(vector, min(k, len(self._keys)), threads=1) for vector in vectors)
        return [
            (own.keys, np.sqrt(own.distances) if self.metric == "euclidean" else 1 - own.distances) for own in found
        ]
