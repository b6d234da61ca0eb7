"""Table formats whose folders hold superseded files: Delta is read through its log, and others are refused."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.tables import Batches, Table, skip_rows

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
    is_counted = False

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
            self.version: int = self._table.version()
            protocol = self._table.protocol()
            features = set(protocol.reader_features or []) - {"timestampNtz"}
            self.keeps_order = protocol.min_reader_version != 2 and not features
            """Whether its rows come in the same order in every pass."""
            self.rows = self._table.count()
            self.rows = self.rows or sum(len(batch[0]) for batch in self.batches([0], 1 << 16))  # It has no statistics.

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise DataError(f"cannot read the Delta table {self.file}: {str(error)[:300]}") from error

    def scan(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Yields these columns through Delta's engine, which knows the newer features and keeps no order."""
        with self._reading():
            yield from pa.RecordBatchReader.from_stream(self._table.scan(columns=names))

    def batches(self, positions: list[int], rows: int) -> Batches:
        return self.batches_from(0, positions, rows)

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        """Reads file after file, so that rows keep their order, unless the table needs the engine."""
        names = [self.names[position] for position in positions]

        def list_columns(batches: Iterator[pa.RecordBatch]) -> Batches:
            return ([batch[name] for name in names] for batch in batches)

        with self._reading():
            if not self.keeps_order:
                yield from list_columns(self.scan(names))
                return
            dataset = self._table.to_pyarrow_dataset()
            options = {"batch_size": rows, "batch_readahead": 1, "use_threads": False}
            for fragment in sorted(dataset.get_fragments(), key=lambda fragment: fragment.path):
                if first and first >= (num_rows := fragment.metadata.num_rows):
                    first -= num_rows
                    continue
                yield from skip_rows(list_columns(fragment.to_batches(dataset.schema, names, **options)), first)
                first = 0
