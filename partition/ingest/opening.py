"""Opens files as tables. Each rank looks into some of the files, and tells the others what it has found."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from partition.config import EdgeTableConfig, TableConfig
from partition.errors import DataError
from partition.external.team import Team
from partition.files.location import Location
from partition.ingest.feeds import open_npy_table
from partition.ingest.files import COMPRESSED, open_content
from partition.ingest.market import BANNER, MatrixMarketTable
from partition.ingest.names import split_of_file
from partition.ingest.sql import SQLITE_MAGIC
from partition.ingest.tables import ArrowTable, JsonTable, ParquetTable, Table
from partition.ingest.text import TextTable, read_two_long_rows

# All that these know of a file is plain values, which can be sent as JSON.
_DESCRIBED: dict[str, type[Table]] = {form.__name__: form for form in (ArrowTable, JsonTable, ParquetTable, TextTable)}


def open_files(files: list[Location], config: TableConfig, key: str, known: Collection[str], team: Team) -> list[Table]:
    """Returns the table of each file, on every rank. Collective."""
    config = _follow_training_file(files, config, key)
    open_file = partial(_open_table, config=config, key=key, known=known)
    (first,) = _open_together(team, files[:1], config, open_file)
    return [first, *_open_together(team, files[1:], config, partial(open_file, model=first))]


def _open_together(
    team: Team, files: list[Location], config: TableConfig, open_file: Callable[[Location], Table]
) -> list[Table]:
    if not files:
        return []
    step = -(-len(files) // team.size)  # Rounded up, so that a lone file goes to rank 0, whose log is shown.
    opened = {index: open_file(files[index]) for index in range(len(files))[team.rank * step :][:step]}
    described = team.gather_json([_describe_table(table) for table in opened.values()])
    tables = []
    for index, file in enumerate(files):
        description = described[index // step][index % step]
        if index in opened:
            tables.append(opened[index])
        else:
            tables.append(_restore_table(description, file, config) if description else open_file(file))
    return tables


def _describe_table(table: Table) -> list | None:
    form = type(table).__name__
    if form not in _DESCRIBED:
        return None
    return [form, {name: value for name, value in vars(table).items() if name not in ("file", "_config", "marks")}]


def _restore_table(description: list[Any], file: Location, config: TableConfig) -> Table:
    form, findings = description
    table = object.__new__(_DESCRIBED[form])
    vars(table).update(findings, file=file, _config=config, marks=set())
    return table


def _open_table(
    file: Location, config: TableConfig, key: str, known: Collection[str] = (), model: Table | None = None
) -> Table:
    """Opens a file by its first bytes, since Spark's and Hive's have no suffix. `key` is the config's."""
    with open_content(file) as (content, _):
        start = content.read(16)
    if start.startswith(b"PAR1") or (start and file.name.lower().endswith(".parquet")):
        return ParquetTable(file)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ArrowTable(file, is_stream=start[0] == 0xFF)
    if start.startswith(b"\x93NUMPY"):
        return open_npy_table(file, edges=isinstance(config, EdgeTableConfig))
    if re.search(rf"\.(jsonl?|ndjson){COMPRESSED}$", file.name.lower()):
        return JsonTable(file, config.encoding, key)
    if start == SQLITE_MAGIC:
        raise DataError(f"{file} is a SQLite database; set {key}.url=sqlite:///{file} and {key}.table, and no path")
    if start.startswith(BANNER):
        return MatrixMarketTable(file, key)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{file} is a workbook or a zip archive; save its table as CSV or Parquet")
    return read_two_long_rows(file, config, key) or TextTable(file, config, key, known, model)


def _follow_training_file(files: list[Location], config: TableConfig, key: str) -> TableConfig:
    """Where train.txt has no header, the much shorter test.txt beside it has none either."""
    training = [file for file in files if split_of_file(file.name) == "train"]
    if len(files) > 1 and config.header is None and training and _open_table(training[0], config, key).names is None:
        return config.model_copy(update={"header": False})
    return config
