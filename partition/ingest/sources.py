"""The files of each table, and how the config's words pick their columns."""

import re
import secrets
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic
from urllib.parse import unquote

from partition.config import (
    Column,
    Config,
    EdgeTableConfig,
    FeatureConfig,
    GraphTableConfig,
    NodeTableConfig,
    TableConfig,
)
from partition.errors import DataError
from partition.external.team import Team
from partition.files.location import Location
from partition.ingest.agreement import comparing_absence, require_same, require_same_files
from partition.ingest.copies import CopiedTable
from partition.ingest.files import list_files
from partition.ingest.lakes import DELTA_LOG, DeltaTable, is_delta, refuse_table_formats
from partition.ingest.names import abridge, mask_split, split_of_file
from partition.ingest.opening import open_files
from partition.ingest.sql import Databases
from partition.ingest.tables import Table, WithConstants, fold_name

DEFAULT_TYPE = "node"
DEFAULT_RELATION = "edge"

Pick = int | str
"""A column's position, or the path of a .npy file with a row for each of the table's."""


def _is_split_by_file(files: list[Location], tables: list[Table], config: TableConfig) -> bool:
    """Tells whether files such as train.txt and test.txt are all that says which split a row is in."""
    splits = {split_of_file(file.name) for file in files}
    if config.split is not None or None in splits or len(splits) < 2:
        return False
    names = [fold_name(name) for table in tables for name in table.names or []]
    return not any(name.startswith("split") or name == "fold" or mask_split(name) for name in names)


def _add_hive_columns(table: Table, file: Location, root: Location) -> Table:
    """Adds a column for each folder such as `relation=cites` in a file's path, from the folder or glob `root` on."""
    if not table.names:
        return table
    above_root = re.split(r"[*?\[]", root.path)[0].rpartition("/")[0]
    constants = {}
    for name, value in re.findall(r"([^/=]+)=([^/]*)/", file.path[len(above_root) :]):
        if unquote(name) not in table.names:
            constants[unquote(name)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return WithConstants(table, constants) if constants else table


def _open_delta(folder: Location, key: str, team: Team, scratch: Path | None) -> list[Table]:
    """Ranks cannot divide rows that come in no fixed order, nor guess from them alike, so rank 0 deals them out."""
    delta = DeltaTable(folder)
    require_same(team, key, {folder.name: [delta.version, delta.rows, delta.names]})
    if not delta.rows:
        return []
    if delta.keeps_order or team.size == 1:
        return [delta]
    return [CopiedTable(str(folder), iter(()) if team.rank else delta.scan(delta.names), scratch, team)]


@dataclass
class Source(Generic[Config]):
    """The files of one node type, of one or more relations, or of the graphs of a set."""

    key: str
    config: Config
    tables: list[Table]
    files: list[Location] | None = None
    """All that it reads. None for a graph in memory."""
    digest: str | None = None
    """A hash of the rows that it has taken from a database."""

    @classmethod
    def open(
        cls,
        key: str,
        config: Config,
        at: Location | list[Location] | None = None,
        known: Collection[str] = (),
        databases: Databases | None = None,
        team: Team | None = None,
        scratch: Path | None = None,
    ) -> "Source[Config]":
        """Opens the config's files or database, or the files `at` a place. A first row with a `known` name is a header.

        Sources that are given the same `databases` see one state of each. With a `team` it is a collective, and
        any copy lies on the disk of `scratch`.
        """
        team = team or Team()
        if config.is_sql:
            if config.url is None:
                raise DataError(f"{key}.url is required, to say which database holds {config.origin}")
            with nullcontext(databases) if databases else Databases(team=team) as connections:
                copy = connections.copy_table(config.url, config.table, config.query, key)
            return cls(key, config, [copy] if copy.rows else [], [], copy.digest)
        if not (at or config.path):
            raise DataError(f"{key}.path is required, or {key}.table or {key}.query")
        at = at or Location.of(config.path)
        if isinstance(at, list):
            files = at
            at = files[0]
        elif is_delta(at):
            return cls(key, config, _open_delta(at, key, team, scratch), list_files(at / DELTA_LOG, f"{key}.path"))
        else:
            with comparing_absence(team, key):
                files = list_files(at, f"{key}.path")
            if files != [at]:
                refuse_table_formats(files, f"{key}.path")
        require_same_files(team, key, files, at)
        tables = open_files(files, config, key, known, team)
        tables = [_add_hive_columns(table, file, at) for file, table in zip(files, tables, strict=True)]
        if _is_split_by_file(files, tables, config):
            tables = [
                WithConstants(table, {"split": split_of_file(file.name)})
                for file, table in zip(files, tables, strict=True)
            ]
            if headerless := [table for table in tables if table.rows and table.names is None]:
                if len({table.width for table in tables if table.rows}) > 1:
                    raise DataError(f"the files of {config.path} have different numbers of columns")
                config = config.model_copy(update={"split": headerless[0].width - 1})
        return cls(key, config, [table for table in tables if table.rows], files)

    @property
    def links(self) -> dict[str, str]:
        """Returns the node type that each of its foreign keys points to. Only node tables have any."""
        return self.config.links if isinstance(self.config, NodeTableConfig) else {}

    def list_shapes(self) -> list[tuple[list[str] | None, int]]:
        """Returns each table's columns and number of rows."""
        return [(table.names, table.rows) for table in self.tables]

    def find(self, table: Table, setting: str, column: Column | None, usual: str) -> Pick | None:
        """Returns the column that a setting names or, when it is unset, the one called `usual`, if any."""
        if column == "":
            return None
        if isinstance(column, int):
            if column < table.width:
                return column
            raise DataError(
                f"{self.key}.{setting} is position {column}, but {table.file} has {table.width} columns, "
                "counted from 0; quote a name that is a number"
            )
        wanted = usual if column is None else column
        names = table.names or []
        positions = [at for at, name in enumerate(names) if name == wanted]
        positions = positions or [at for at, name in enumerate(names) if fold_name(name) == fold_name(wanted)]
        if len(positions) > 1:
            raise DataError(
                f"{table.file} has several columns named {wanted!r}; set {self.key}.{setting} to a position"
            )
        if not positions and wanted.endswith(".npy"):
            return wanted
        if not positions and column is not None:
            raise self.make_missing_error(table, setting, wanted)
        return positions[0] if positions else None

    def make_missing_error(self, table: Table, setting: str, name: str) -> DataError:
        names = table.names or []
        has = f"its columns are {abridge(names, 20)}" if names else "it has no header"
        return DataError(f"{table.file} has no column {name!r} ({has[:400]}); set {self.key}.{setting}")

    def find_range(self, table: Table, setting: str, column: Column | None, usual: str) -> list[Pick]:
        """Finds columns as `find` does, but also takes an inclusive range of positions such as 1..20."""
        span = re.fullmatch(r"(\d+)\s*\.\.\s*(\d+)", column) if isinstance(column, str) else None
        if span:
            first, last = int(span[1]), int(span[2])
            if first > last:
                raise DataError(f"{self.key}.{setting} has the empty range {column}")
            self.find(table, setting, last, "")
            return list(range(first, last + 1))
        pick = self.find(table, setting, column, usual)
        return [] if pick is None else [pick]

    def find_features(self, table: Table) -> list[tuple[Pick, FeatureConfig]]:
        """Returns each feature's column and its options."""
        if self.config.features is None:
            return [(pick, FeatureConfig(column=pick)) for pick in self.find_range(table, "features", None, "feat")]
        return [
            (pick, feature)
            for feature in self.config.features
            for pick in self.find_range(table, "features", feature.column, "")
        ]

    def find_labels(self, table: Table) -> list[Pick]:
        columns = [None] if self.config.label is None else self.config.label
        return [pick for column in columns for pick in self.find_range(table, "label", column, "label")]

    def find_splits(self, table: Table) -> dict[str, Pick]:
        """Returns the column of each split, by the split's name."""
        if self.config.split is None:
            return {
                fold_name(name): at for at, name in enumerate(table.names or []) if fold_name(name).startswith("split")
            }
        pick = self.find(table, "split", self.config.split, "")
        if pick is None:
            return {}
        return {fold_name(table.name(pick)) if table.names and isinstance(pick, int) else "split": pick}


@dataclass
class Sources:
    """All the tables of a graph."""

    nodes: dict[str, Source[NodeTableConfig]] = field(default_factory=dict)
    edges: dict[tuple[str, str, str], Source[EdgeTableConfig]] = field(default_factory=dict)
    graphs: Source[GraphTableConfig] | None = None

    def list_all(self) -> list[Source]:
        return [*self.nodes.values(), *self.edges.values(), *([self.graphs] if self.graphs else [])]

    def stamp(self) -> Any:
        """Returns a value that changes when any of the files, or of the databases' rows, does."""
        sources = self.list_all()
        stamps = [
            secrets.token_hex() if source.files is None else [file.fs.info(file.path) for file in source.files]
            for source in sources
        ]
        return stamps + [source.digest for source in sources if source.digest]
