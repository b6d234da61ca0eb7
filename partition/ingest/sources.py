"""From the `data` section to files and columns."""

import re
from dataclasses import dataclass
from typing import Generic, TypeVar

from partition.config import Column, DataConfig, EdgeTableConfig, NodeTableConfig, TableConfig
from partition.errors import DataError
from partition.ingest.tables import Table, open_table, plain
from partition.location import Location

DEFAULT_TYPE, DEFAULT_RELATION = "node", "edge"
_LAYOUT = re.compile(r"(nodes|edges|graphs)(?:_(.+?))?(?:\.(?:parquet|pq|csv|tsv|txt)(?:\.(?:gz|bz2|xz))?)?")

Config = TypeVar("Config", bound=TableConfig)


@dataclass
class Source(Generic[Config]):
    """The files of one node type or relation."""

    key: str
    config: Config
    tables: list[Table]

    @classmethod
    def open(cls, key: str, config: Config) -> "Source[Config]":
        tables = [open_table(file, config, key) for file in _list_files(Location.of(config.path), key)]
        return cls(key, config, [table for table in tables if not table.is_empty()])

    def values(self) -> int:
        return sum(table.values() for table in self.tables)

    def find(self, table: Table, setting: str, column: Column | None, usual: str) -> int | None:
        """The position of the column that a setting names or, when it is unset, of the one called `usual`."""
        if column == "":
            return None
        if isinstance(column, int):
            if column < table.width:
                return column
            raise DataError(
                f"{self.key}.{setting} is position {column}, but {table.file} has {table.width} columns, "
                "counted from 0; quote a name that is a number"
            )
        wanted, names = usual if column is None else column, table.names or []
        found = [i for i, name in enumerate(names) if name == wanted]
        found = found or [i for i, name in enumerate(names) if plain(name) == plain(wanted)]
        if len(found) > 1:
            raise DataError(
                f"{table.file} has several columns named {wanted!r}; set {self.key}.{setting} to a position"
            )
        if not found and column is not None:
            raise self.missing(table, setting, wanted)
        return found[0] if found else None

    def missing(self, table: Table, setting: str, name: str) -> DataError:
        names = table.names or []
        has = f"its columns are {', '.join(names[:20])}{', ...' * (len(names) > 20)}" if names else "it has no header"
        return DataError(f"{table.file} has no column {name!r} ({has}); set {self.key}.{setting}")

    def features(self, table: Table) -> list[int]:
        positions: list[int] = []
        for column in [None] if self.config.features is None else self.config.features:
            if isinstance(column, str) and (span := re.fullmatch(r"(\d+)\s*\.\.\s*(\d+)", column)):
                first, last = int(span[1]), int(span[2])
                if first > last:
                    raise DataError(f"{self.key}.features has the empty range {column}")
                self.find(table, "features", last, "")
                positions += range(first, last + 1)
            elif (position := self.find(table, "features", column, "feat")) is not None:
                positions.append(position)
        return positions

    def splits(self, table: Table) -> dict[str, int]:
        if self.config.split is None:
            return {plain(n): i for i, n in enumerate(table.names or []) if plain(n).startswith("split")}
        position = self.find(table, "split", self.config.split, "")
        return {} if position is None else {plain(table.name(position)) if table.names else "split": position}


@dataclass
class Sources:
    nodes: dict[str, Source[NodeTableConfig]]
    edges: dict[tuple[str, str, str], Source[EdgeTableConfig]]

    @classmethod
    def open(cls, data: DataConfig) -> "Sources":
        nodes, edges = _scan(Location.of(data.dir)) if data.dir is not None else (data.nodes, list(data.edges.items()))
        if not edges:
            raise DataError("no edge table is given; set data.dir, or data.edges.<name>.path")
        sources = cls({name: Source.open(f"data.nodes.{name}", config) for name, config in nodes.items()}, {})
        for name, config in edges:
            key = f"data.edges.{name}"
            src = _end_type(config.src_type, f"{key}.src_type", list(nodes))
            dst = _end_type(config.dst_type, f"{key}.dst_type", list(nodes))
            sources.edges[src, name, dst] = Source.open(key, config)
        for name in [*nodes, *(name for key in sources.edges for name in key[::2])]:
            if not name or name[0] in "._" or re.search(r"[/\\\0]", name):
                raise DataError(f"the node type {name!r} will name a folder: no slashes, and no leading '.' or '_'")
        return sources


def _end_type(given: str | None, key: str, types: list[str]) -> str:
    if given is None and len(types) > 1:
        raise DataError(f"there are several node types ({', '.join(types)}); set {key}")
    return given if given is not None else types[0] if types else DEFAULT_TYPE


def _scan(folder: Location) -> tuple[dict[str, NodeTableConfig], list[tuple[str, EdgeTableConfig]]]:
    if not folder.fs.isdir(folder.path):
        raise DataError(f"data.dir: there is no folder {folder}")
    nodes, edges = {}, []
    seen: dict[tuple[str, str | None], Location] = {}
    for path in sorted(folder.fs.ls(folder.path, detail=False)):
        file = Location(folder.fs, path.rstrip("/"))
        match = _LAYOUT.fullmatch(file.name)
        if not match:
            continue
        kind, name = match.groups()
        if seen.setdefault((kind, name), file) != file:
            raise DataError(
                f"data.dir holds both {seen[kind, name].name} and {file.name}; keep one, or name the tables"
            )
        if kind == "graphs":
            raise DataError(f"{file} describes a set of small graphs, which a store cannot hold")
        if kind == "nodes":
            nodes[name or DEFAULT_TYPE] = NodeTableConfig(path=str(file))
        elif name is None:
            edges.append((DEFAULT_RELATION, EdgeTableConfig(path=str(file))))
        elif len(words := name.split("__")) == 3:
            edges.append((words[1], EdgeTableConfig(path=str(file), src_type=words[0], dst_type=words[2])))
        else:
            raise DataError(f"{file} is not named edges_<source type>__<relation>__<target type>")
    if not edges:
        raise DataError(f"data.dir: {folder} has no edge table, such as edges.parquet or edges.csv")
    return nodes, edges


def _list_files(location: Location, key: str) -> list[Location]:
    """A file, the files under a folder, or those that a glob matches; markers such as _SUCCESS are passed over."""
    fs = location.fs
    if fs.isfile(location.path):
        return [location]
    if fs.isdir(location.path):
        paths = [path for path in fs.find(location.path) if not re.search(r"/[._]", path[len(location.path) :])]
    else:
        paths = [path for path in fs.glob(location.path) if not re.search(r"/[._][^/]*$", path) and fs.isfile(path)]
    if not paths:
        raise DataError(f"{key}.path: there is no file at {location}")
    return [Location(fs, path) for path in sorted(paths)]
