"""The copy of a table that only one rank can read, of which each keeps its own range of rows in an unnamed file."""

import hashlib
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from partition.external.team import Team
from partition.ingest.tables import BLOCK_BYTES, Batches, Table


def _name_postgres_type(field: pa.Field) -> str | None:
    """Names a type that the driver passes on as text or as bytes, since Arrow has none like it."""
    return (
        getattr(field.type, "type_name", None) or (field.metadata or {}).get(b"ADBC:postgresql:typname", b"").decode()
    )


def _exchange_batches(team: Team, batches: list[pa.RecordBatch], schema: pa.Schema) -> list[pa.RecordBatch]:
    """Sends `batches[r]` to each rank r, as far as the list goes. Returns those received that have rows, by rank."""
    messages = [batch.serialize().to_pybytes() if len(batch) else b"" for batch in batches]
    sizes = [*map(len, messages), *[0] * (team.size - len(messages))]
    received, counts = team.exchange(np.frombuffer(b"".join(messages), np.uint8), np.array(sizes))
    pieces = np.split(received, counts.cumsum()[:-1])
    return [pa.ipc.read_record_batch(pa.py_buffer(piece), schema) for piece in pieces if len(piece)]


class CopiedTable(Table):
    """Batches that were streamed into unnamed files, which the system removes when the process ends.

    `batches_from` gives a rank's own rows, those of `Team.share`. `batches` gives all, and is a collective.
    """

    names: list[str]

    def __init__(self, name: str, batches: Iterator[pa.RecordBatch], folder: Path | None, team: Team) -> None:
        """Only rank 0 has `batches`, and at least one. The copy lies on the disk of `folder`, which need not exist."""
        self.file = name
        self.rows = 0
        self._folder = folder and next(path for path in (folder, *folder.parents) if path.is_dir())
        self._team = team
        self._are_whole: dict[int, bool] = {}
        """For each of PostgreSQL's `numeric` columns, whether all its values fit an int64."""
        self._hasher = hashlib.sha256()
        first = list(islice(batches, 1))
        schema = first[0].schema.serialize().to_pybytes() if first else b""
        self._schema = pa.ipc.read_schema(pa.py_buffer(team.concatenate(np.frombuffer(schema, np.uint8))))
        self.names = self._schema.names
        self.width = len(self.names)
        surveyed = map(self._survey, chain(first, batches))
        # How many rows there are is known only at the end, so they are first dealt out as they come.
        self._content = self._save(self._deal(surveyed) if team.size > 1 else surveyed)
        self._hasher.update(schema)
        found = [self.rows, self._hasher.hexdigest(), list(self._are_whole.items())]
        self.rows, self.digest, are_whole = team.gather_json(found)[0]
        self._are_whole = dict(are_whole)
        if team.size > 1:
            self._content = self._save(self._move_to_owners())

    def _survey(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        self._hasher.update(batch.serialize())
        self.rows += len(batch)
        for at, field in enumerate(batch.schema):
            if _name_postgres_type(field) == "numeric" and self._are_whole.setdefault(at, True):
                try:
                    getattr(batch[at], "storage", batch[at]).cast(pa.int64())
                except pa.ArrowInvalid:
                    self._are_whole[at] = False
        return batch

    def _save(self, batches: Iterable[pa.RecordBatch]) -> pa.Buffer:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            with pa.ipc.new_stream(file, self._schema) as writer:
                for batch in filter(len, batches):
                    writer.write_batch(batch)
            file.flush()
            return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _deal(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yields this rank's batches, when rank 0 gives one to each rank in turn."""
        filled = filter(len, batches)
        rounds = iter(lambda: list(islice(filled, self._team.size)), [])
        for dealt in self._team.in_step(rounds):
            yield from _exchange_batches(self._team, dealt or [], self._schema)

    def _move_to_owners(self) -> Iterator[pa.RecordBatch]:
        """Yields this rank's range of the rows that were dealt out."""
        team = self._team
        num_moved = 0
        for batch in team.in_step(pa.ipc.open_stream(self._content)):
            bounds = team.find_bounds(0 if batch is None else len(batch))
            cuts = np.maximum(team.cut(self.rows) - num_moved - bounds[team.rank], 0).tolist()
            pieces = [] if batch is None else [batch[first:last] for first, last in pairwise(cuts)]
            yield from _exchange_batches(team, pieces, self._schema)
            num_moved += bounds[-1]

    def _read_own(self, positions: list[int]) -> Iterator[pa.RecordBatch]:
        return (batch.select(positions) for batch in pa.ipc.open_stream(self._content))

    def _read_all(self, positions: list[int]) -> Iterator[pa.RecordBatch]:
        team = self._team
        schema = pa.schema([self._schema.field(at) for at in positions])
        for owner in range(team.size):
            for batch in team.in_step(self._read_own(positions) if owner == team.rank else []):
                yield from _exchange_batches(team, [] if batch is None else [batch] * team.size, schema)

    def batches(self, positions: list[int], rows: int) -> Batches:
        return self._join(self._read_all(positions), positions, rows)

    def batches_from(self, first: int, positions: list[int], rows: int) -> Batches:
        assert first == self._team.share(self.rows).start
        return self._join(self._read_own(positions), positions, rows)

    def _join(self, batches: Iterator[pa.RecordBatch], positions: list[int], rows: int) -> Batches:
        """SQLite's batches are short, and a column's type is guessed from the first."""
        names = list(map(str, positions))
        waiting = list[pa.RecordBatch]()
        for batch in batches:
            waiting.append(pa.record_batch(list(map(self._convert, positions, batch.columns)), names))
            if sum(map(len, waiting)) >= rows or sum(part.nbytes for part in waiting) >= BLOCK_BYTES:
                yield pa.Table.from_batches(waiting).columns
                waiting = []
        if waiting:
            yield pa.Table.from_batches(waiting).columns

    def _convert(self, at: int, values: pa.Array) -> pa.Array:
        if at in self._are_whole:
            return getattr(values, "storage", values).cast(pa.int64() if self._are_whole[at] else pa.float64())
        if _name_postgres_type(self._schema.field(at)) == "uuid":
            return getattr(values, "storage", values).cast(pa.binary(16))
        return values
