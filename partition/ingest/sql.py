"""Tables and queries of SQLite and PostgreSQL, through ADBC.

Each is streamed once, by rank 0, into a copy which every later pass reads. All that one command takes from a database
comes from one read-only transaction, so the tables agree with each other whatever is being written meanwhile.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from partition.errors import DataError
from partition.external.team import Team
from partition.files.credentials import drop_hidden_password, hide_in_message, remove_password
from partition.files.location import FULL_DISK
from partition.ingest.copies import CopiedTable
from partition.ingest.tables import BLOCK_BYTES

SQLITE_MAGIC = b"SQLite format 3\0"


def quote(identifier: str) -> str:
    """Writes a name so that SQL takes it as a name, whatever is in it."""
    return '"' + identifier.replace('"', '""') + '"'


def find_sqlite_file(url: str) -> Path:
    """Returns the file of `sqlite:///relative.db` or `sqlite:////absolute.db`. People often drop a slash."""
    path = url.removeprefix("sqlite://")
    relative = Path(path.removeprefix("/"))
    return (Path(path) if Path(path).is_file() and not relative.is_file() else relative).resolve()


@dataclass(frozen=True)
class DeclaredKey:
    """A primary key or, where it has a `target`, a foreign key."""

    table: str
    columns: list[str]
    target: str | None
    target_column: str | None
    """The first column that it refers to. None stands for the target's primary key."""


class Database(ABC):
    """A connection in its read-only transaction."""

    driver: ClassVar[str]
    begin: ClassVar[tuple[str, ...]]
    """The statements that start the transaction."""
    list_tables_query: ClassVar[str]
    list_keys_query: ClassVar[str]
    """Gives a row for each column of each key: its table, its key's number, itself, and any table and column meant."""

    def __init__(self, url: str, key: str) -> None:
        self.name = remove_password(url)
        try:
            dbapi = importlib.import_module(f"{self.driver}.dbapi")
        except ModuleNotFoundError:
            raise DataError(f"{key}.url names a database, which needs: pip install 'unified-gnn[sql]'") from None
        self._errors = (dbapi.Error, pa.ArrowException, OSError)
        with self.reporting(f"{key}.url: cannot open {self.name}"):
            self._connection = dbapi.connect(self.make_uri(url), autocommit=True)
            try:
                for statement in self.begin:
                    self.fetch(statement)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def reporting(self, failure: str) -> Iterator[None]:
        """Turns the driver's errors into one line. They are not chained, since they may quote the URL."""
        try:
            yield
        except self._errors as error:
            reason = hide_in_message(" ".join(str(error).split()))[:400]
            if getattr(error, "errno", None) in FULL_DISK:
                reason = "the disk that holds its copy is full (partition.scratch or, outside a build, TMPDIR)"
            elif "no password supplied" in reason:
                reason += "; put it in PGPASSWORD or ~/.pgpass"
            raise DataError(f"{failure}: {reason}") from None

    def fetch(self, statement: str) -> list[tuple]:
        """Returns all the rows of a small result."""
        with self._connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()

    def list_tables(self) -> list[str]:
        with self.reporting(f"cannot list the tables of {self.name}"):
            return sorted(name for (name,) in self.fetch(self.list_tables_query))

    def list_keys(self) -> list[DeclaredKey]:
        keys: dict[tuple, DeclaredKey] = {}
        with self.reporting(f"cannot list the keys of {self.name}"):
            for table, number, column, target, target_column in self.fetch(self.list_keys_query):
                key = keys.setdefault((table, number), DeclaredKey(table, [], target or None, target_column or None))
                key.columns.append(column)
        return list(keys.values())

    def quote_table(self, name: str) -> str:
        return quote(name)

    @abstractmethod
    def make_uri(self, url: str) -> str:
        """Returns what the driver connects to."""

    @abstractmethod
    def stream(self, rows: str) -> Iterator[pa.RecordBatch]:
        """Yields the result of `SELECT * FROM rows`, in at least one batch."""

    def _run(self, statement: str, options: dict[str, Any]) -> Iterator[pa.RecordBatch]:
        with self._connection.cursor() as cursor:
            cursor.adbc_statement.set_options(**options)
            cursor.execute(statement)
            reader = cursor.fetch_record_batch()
            yield from reader
            yield pa.RecordBatch.from_pylist([], reader.schema)


class Sqlite(Database):
    driver = "adbc_driver_sqlite"
    begin = ("BEGIN", "SELECT count(*) FROM sqlite_master")  # The first read takes the snapshot.
    list_tables_query = r"SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"
    list_keys_query = f"""
        SELECT t.name, -1, c.name, '', '' FROM ({list_tables_query}) t, pragma_table_info(t.name) c WHERE c.pk
        UNION ALL
        SELECT t.name, k.id, k."from", k."table", coalesce(k."to", '')
        FROM ({list_tables_query}) t, pragma_foreign_key_list(t.name) k
    """

    def make_uri(self, url: str) -> str:
        file = find_sqlite_file(url)
        if not file.is_file():
            raise FileNotFoundError(f"there is no file {file}")
        return f"{file.as_uri()}?mode=ro"

    def stream(self, rows: str) -> Iterator[pa.RecordBatch]:
        """In SQLite each cell has its own type, and the driver goes by the first rows.

        So one pass finds each column's widest type, and a first row of those types is put before the others.
        """
        names = list(self._run(f"SELECT * FROM {rows} LIMIT 0", {}))[-1].schema.names
        columns = list(map(quote, names))
        ranks = "WHEN 'real' THEN 1 WHEN 'blob' THEN 2 WHEN 'text' THEN 3 ELSE 0"
        widest = ", ".join(f"coalesce(max(CASE typeof({column}) {ranks} END), 0)" for column in columns)
        types = [("INTEGER", "REAL", "BLOB", "TEXT")[rank] for rank in self.fetch(f"SELECT {widest} FROM {rows}")[0]]
        first_row = ", ".join(f"CAST(0 AS {type_name})" for type_name in types)
        cells = ", ".join(f"CAST({column} AS {type_name})" for column, type_name in zip(columns, types, strict=True))
        for index, batch in enumerate(self._run(f"SELECT {first_row} UNION ALL SELECT {cells} FROM {rows}", {})):
            yield batch.rename_columns(names).slice(int(index == 0))


class Postgres(Database):
    driver = "adbc_driver_postgresql"
    # A scan that joined another's would start in the middle of the table, and give its rows in another order.
    begin = ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "SET LOCAL synchronize_seqscans = off")
    _visible_tables = """
        SELECT oid, relname::text FROM pg_class
        WHERE relkind IN ('r', 'p') AND NOT relispartition AND pg_table_is_visible(oid)
        AND relnamespace <> 'pg_catalog'::regnamespace AND has_table_privilege(oid, 'SELECT')
    """
    list_tables_query = f"SELECT relname FROM ({_visible_tables}) t"
    list_keys_query = f"""
        SELECT t.relname, k.oid::int8, c.attname::text, target.relname, meant.attname::text
        FROM pg_constraint k
        JOIN ({_visible_tables}) t ON t.oid = k.conrelid
        JOIN pg_attribute c ON c.attrelid = k.conrelid AND c.attnum = ANY (k.conkey)
        LEFT JOIN ({_visible_tables}) target ON target.oid = k.confrelid
        LEFT JOIN pg_attribute meant ON meant.attrelid = k.confrelid AND meant.attnum = k.confkey[1]
        WHERE k.contype = 'p' OR (k.contype = 'f' AND target.oid IS NOT NULL)
    """

    def make_uri(self, url: str) -> str:
        return drop_hidden_password(url)

    def quote_table(self, name: str) -> str:
        """A dot divides a schema from its table, unless a table has that very name."""
        if "." not in name or name in self.list_tables():
            return quote(name)
        return ".".join(map(quote, name.split(".", 1)))

    def stream(self, rows: str) -> Iterator[pa.RecordBatch]:
        return self._run(f"SELECT * FROM {rows}", {"adbc.postgresql.batch_size_hint_bytes": str(BLOCK_BYTES)})


class Databases(ExitStack):
    """Keeps one transaction for each URL until it is closed. The tables that it has copied outlive it."""

    def __init__(self, scratch: Path | None = None, most_rows: int | None = None, team: Team | None = None) -> None:
        """The copies lie on the disk of `scratch`, and hold the first `most_rows` rows, or all."""
        super().__init__()
        self._folder = scratch
        self._most_rows = most_rows
        self._team = team or Team()
        self._open: dict[str, Database] = {}

    def connect(self, url: str, key: str) -> Database:
        if url not in self._open:
            self._open[url] = (Sqlite if url.startswith("sqlite:") else Postgres)(url, key)
            self.callback(self._open[url].close)
        return self._open[url]

    def copy_table(self, url: str, table: str | None, query: str | None, key: str) -> CopiedTable:
        """Copies a table, or the result of a query. `key` is the config's, for messages. Collective."""
        name = f"the result of {key}.query" if table is None else f"the table {table!r} of {remove_password(url)}"
        if self._team.rank:
            return CopiedTable(name, iter(()), self._folder, self._team)
        database = self.connect(url, key)
        subquery = f"(\n{str(query).strip().rstrip(';')}\n) AS query"  # It may end in a comment.
        rows = subquery if table is None else database.quote_table(table)
        if self._most_rows is not None:
            rows = f"(SELECT * FROM {rows} LIMIT {self._most_rows}) AS first_rows"
        with database.reporting(f"cannot read {name}"):
            return CopiedTable(name, database.stream(rows), self._folder, self._team)
