"""Reads the columns that a node or edge table contributes, file by file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from partition.config import EdgeTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.cells import Cells, concatenate
from partition.ingest.sources import Source
from partition.ingest.tables import Table
from partition.location import Location
from partition.manifest import Features, split_column

Wanted = dict[str, tuple[int | None, Callable[[Cells], Any]]]
"""For each column to keep: its position, if the table has it, and its conversion."""


@dataclass
class Rows:
    columns: dict[str, Any]
    features: Features | None
    files: list[Location]
    ends: np.ndarray

    def file_of(self, row: int) -> Location:
        return self.files[int(np.searchsorted(self.ends, row, side="right"))]


def read_nodes(source: Source[NodeTableConfig]) -> Rows:
    def wanted(table: Table) -> Wanted:
        config = source.config
        position = source.find(table, "id", config.id, "id")
        if position is None and table.names is not None:
            raise source.missing(table, "id", "id")
        return {
            "id": (position or 0, Cells.ids),
            "label": (source.find(table, "label", config.label, "label"), Cells.labels),
            "fold": (source.find(table, "split", None if config.split is None else "", "fold"), Cells.folds),
        }

    if not source.tables:
        raise DataError(f"{source.config.path} has no rows")
    return _read(source, wanted)


def read_edges(source: Source[EdgeTableConfig]) -> Rows:
    def wanted(table: Table) -> Wanted:
        config = source.config
        src, dst = source.find(table, "src", config.src, "src"), source.find(table, "dst", config.dst, "dst")
        if table.width >= 2 and (table.names is None or table.width == 2):
            src = src if src is not None else 1 if dst == 0 else 0
            dst = dst if dst is not None else 0 if src == 1 else 1
        if src is None or dst is None:
            setting = "src" if src is None else "dst"
            raise source.missing(table, setting, setting)
        if src == dst:
            raise DataError(f"{source.key}.src and {source.key}.dst are the same column of {table.file}")
        return {
            "src": (src, Cells.ids),
            "dst": (dst, Cells.ids),
            "weight": (source.find(table, "weight", config.weight, "weight"), Cells.weights),
            "time": (source.find(table, "time", config.time, "time"), Cells.times),
        }

    if not source.tables:
        none = pa.chunked_array([], pa.int64())
        return Rows({"src": none, "dst": none}, None, [], np.empty(0))
    return _read(source, wanted)


def _read(source: Source, wanted: Callable[[Table], Wanted]) -> Rows:
    pieces = [_read_file(source, table, wanted(table)) for table in source.tables]
    files = [table.file for table in source.tables]
    first, features = pieces[0]
    for file, (columns, other) in zip(files, pieces, strict=True):
        if differing := sorted(columns.keys() ^ first.keys()):
            raise DataError(f"only one of {files[0]} and {file} has the column {differing[0]!r}")
        if other != features:
            raise DataError(f"the features of {files[0]} ({features}) differ from those of {file} ({other})")
    joined = {}
    for name, example in first.items():
        parts = [columns[name] for columns, _ in pieces]
        join: Any = np.concatenate if isinstance(example, np.ndarray) else concatenate
        joined[name] = join(parts) if len(parts) > 1 else example
    return Rows(joined, features, files, np.cumsum([len(next(iter(columns.values()))) for columns, _ in pieces]))


def _read_file(source: Source, table: Table, wanted: Wanted) -> tuple[dict[str, Any], Features | None]:
    wanted |= {split_column(name): (position, Cells.splits) for name, position in source.splits(table).items()}
    features = source.features(table)
    for name in ("id", "label"):
        if name in wanted and (position := wanted[name][0]) in features:
            raise DataError(
                f"{source.key}.features includes the {name} column {table.name(position)!r} of {table.file}"
            )
    positions = [position for position, _ in wanted.values() if position is not None] + features
    raw = dict(zip(positions, table.read(positions), strict=True))
    columns: dict[str, Any] = {}

    def row_name(row: int) -> str:
        return f"node {columns['id'][row].as_py()!r}" if "id" in columns else f"row {row + 1}"

    for name, (position, convert) in wanted.items():
        if position is not None:
            columns[name] = convert(Cells(table, position, raw[position], row_name))
    if not features:
        return columns, None
    matrices = [Cells(table, position, raw[position], row_name).matrix() for position in features]
    columns["feat"] = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
    return columns, Features(columns=[table.name(p).casefold() for p in features], width=columns["feat"].shape[1])
