"""Table formats whose folders hold superseded files: Delta is read through its log, and others are refused."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.tables import Batches, Table

DELTA_LOG = "_delta_log"


def is_delta(location: Location) -> bool:
    return location.fs.isdir((location / DELTA_LOG).path)


def refuse_table_formats(files: list[Location], key: str) -> None:
    """Refuses files that were found in a folder of Delta, Iceberg or Hudi, since only its log says which count."""
    fs = files[0].fs
    folders = set[str]()
    for file in files:
        folder = re.sub(r"(/[^/=]+=[^/]*)+$", "", file.parent.path)
        folders |= {folder, re.sub(r"/(data|metadata)$", "", folder)}
    for root in (Location(fs, folder) for folder in sorted(folders)):
        if is_delta(root):
            raise DataError(f"{root} is a Delta table, some of whose files may be superseded; set {key} to that folder")
        metadata = root / "metadata"
        if fs.isdir(metadata.path) and any(file.name.endswith("metadata.json") for file in metadata.entries()):
            raise DataError(f"{key}: {root} is an Iceberg table, which is not read; export it as Parquet or Delta")
        above = [root, root.parent, root.parent.parent, root.parent.parent.parent]  # Hudi's partitions have no "=".
        if any(fs.isdir((folder / ".hoodie").path) for folder in above):
            raise DataError(f"{key}: {root} is a Hudi table, which is not read; export it as Parquet or Delta")


class DeltaTable(Table):
    """The latest version, as it was when it was opened."""

    names: list[str]

    def __init__(self, folder: Location) -> None:
        try:
            import deltalake
        except ModuleNotFoundError:
            raise DataError(f"{folder} is a Delta table, which needs: pip install 'unified-gnn[delta]'") from None
        self.file = folder
        self._errors = (deltalake.exceptions.DeltaError, pa.ArrowException, OSError)
        with self._reading():
            self._table: Any = deltalake.DeltaTable(str(folder))
            self.names = [field.name for field in self._table.schema().fields]
            self.width = len(self.names)
            self.rows = self._table.count()
            self.rows = self.rows or sum(len(batch[0]) for batch in self.batches([0], 1 << 16))  # It has no statistics.

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise DataError(f"cannot read the Delta table {self.file}: {str(error)[:300]}") from error

    def batches(self, positions: list[int], rows: int) -> Batches:
        names = [self.names[position] for position in positions]
        with self._reading():
            for batch in self._scan(names, rows):
                yield [batch[name] for name in names]

    def _scan(self, names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        """Reads file after file, so that rows keep their order. Newer features need the engine, which has no order."""
        protocol = self._table.protocol()
        if protocol.min_reader_version == 2 or set(protocol.reader_features or []) - {"timestampNtz"}:
            yield from pa.RecordBatchReader.from_stream(self._table.scan(columns=names))
            return
        dataset = self._table.to_pyarrow_dataset()
        for fragment in sorted(dataset.get_fragments(), key=lambda fragment: fragment.path):
            yield from fragment.to_batches(dataset.schema, names, batch_size=rows, batch_readahead=1, use_threads=False)
