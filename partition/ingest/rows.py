"""Reads one source, over all its files, as batches of the columns that the store holds."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from partition.budget import require_disk
from partition.config import DataConfig, EdgeTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.cells import Cells, is_list, simplified
from partition.ingest.encoders import Encoder, Feature, Plain, Positions, Relations, Times, feature_encoder
from partition.ingest.feeds import Cursor, Npy
from partition.ingest.labels import Labels
from partition.ingest.sources import ENDS, Pick, Source
from partition.ingest.tables import Table, plain
from partition.location import Location
from partition.manifest import Features, Schema, split_column
from partition.workspace import Workspace

Picks = dict[str, list[Pick]]
"""For each field, the columns of a table that it is made of. The fields `feat/0`, `feat/1` ... make the features."""

_PEEK_ROWS, _MOST_BATCH_BYTES = 64, 1 << 24


def _distinct(picks: Picks) -> list[Pick]:
    return list(dict.fromkeys(pick for columns in picks.values() for pick in columns))


@dataclass
class Rows:
    table: Table
    columns: dict[str, Any]


class RowReader:
    def __init__(self, work: Workspace, source: Source, data: DataConfig, like: Schema | None) -> None:
        self.work, self.source, self.data, self.like = work, source, data, like
        self.count = sum(table.rows for table in source.tables)
        self.encoders: dict[str, Encoder] = {}
        self._features: dict[str, str] = {}
        self._picks = [self._pick(table) for table in source.tables]
        self._arrays = {
            p: Npy(Location.of(p)) for picks in self._picks[:1] for p in _distinct(picks) if isinstance(p, str)
        }
        if source.files is not None:
            source.files = source.files + [array.file for array in self._arrays.values()]
        with closing(self._cells(list(self.encoders), _PEEK_ROWS)) as batches:  # type: ignore[type-var]
            self._peek = next(batches, (None, {}))[1]
        earlier = like.features if like else None
        self._normalize = data.normalize or (earlier.normalize if earlier else "none")
        self._dtype = data.dtype or (earlier.dtype if earlier else "float32")

    def _pick(self, table: Table) -> Picks:
        """The first table's choice makes the encoders, and the others must match it."""
        source, config = self.source, self.source.config
        fields: dict[str, tuple[list[Pick], Callable[[], Encoder]]] = {}

        def one(name: str, setting: str, usual: str, make: Callable[[], Encoder]) -> None:
            if (pick := source.find(table, setting, getattr(config, setting), usual)) is not None:
                fields[name] = [pick], make

        ids = partial(Plain, Cells.ids)
        fields |= {name: ([pick], ids) for name, pick in self._id_columns(table).items()}
        if isinstance(config, EdgeTableConfig):
            one("relation", "relation", "relation", Relations)
            one("weight", "weight", "weight", partial(Plain, Cells.weights))
        elif config.split is None and (fold := source.find(table, "split", None, "fold")) is not None:
            fields["fold"] = [fold], partial(Plain, Cells.folds)
        if isinstance(config, NodeTableConfig):
            one("graph", "graph", "graph_id", ids)
            one("pos", "pos", "pos", Positions)
        if labels := source.labels(table):
            fields["label"] = labels, partial(Labels, config.label_separator, self.like)
        one("time", "time", "time", Times)
        fields |= {split_column(n): ([pick], partial(Plain, Cells.splits)) for n, pick in source.splits(table).items()}
        known = {e.column: e for e in self.like.features.encodings} if self.like and self.like.features else {}
        fill, features = self.data.fill if config.fill is None else config.fill, {}
        for index, (pick, feature) in enumerate(source.features(table)):
            name = plain(table.name(pick)) if isinstance(pick, int) else "feat"
            for role in ("id", "label"):
                if role in fields and pick in fields[role][0]:
                    raise DataError(f"{source.key}.features includes the {role} column {name!r} of {table.file}")
            features[f"feat/{index}"] = name
            fields[f"feat/{index}"] = [pick], partial(feature_encoder, feature, fill, known.get(name))
        # A column that is named as a feature is not also taken for what its name suggests.
        taken = [fields[name][0] for name in features]
        for name in ("relation", "weight", "pos", "time"):
            if name in fields and getattr(config, name) is None and fields[name][0] in taken:
                del fields[name]
        if not self.encoders:
            self.encoders, self._features = {name: make() for name, (_, make) in fields.items()}, features
        files = f"{source.tables[0].file} and {table.file}"
        if features != self._features:
            raise DataError(f"{files} do not have the same feature columns")
        if differing := sorted(fields.keys() ^ self.encoders.keys()):
            raise DataError(f"only one of {files} has the column {differing[0]!r}")
        return {name: columns for name, (columns, _) in fields.items()}

    def _id_columns(self, table: Table) -> dict[str, Pick]:
        source, config = self.source, self.source.config
        if not isinstance(config, EdgeTableConfig):
            usual = "id" if isinstance(config, NodeTableConfig) else "graph_id"
            found = [source.find(table, "id", config.id, name) for name in (usual, "id")]
            if found == [None, None] and table.names is not None:
                raise source.missing(table, "id", usual)
            return {"id": next((pick for pick in found if pick is not None), 0)}
        src, dst = source.find(table, "src", config.src, "src"), source.find(table, "dst", config.dst, "dst")
        names = [plain(name) for name in table.names or []]
        for pair in ENDS:
            if src is None and dst is None and all(names.count(name) == 1 for name in pair):
                src, dst = map(names.index, pair)
        if table.width >= 2 and not any(names[2:]):  # Headerless, or of two columns and perhaps some blank ones.
            src = src if src is not None else int(dst == 0)
            dst = dst if dst is not None else int(src != 1)
        if src is None or dst is None:
            setting = "src" if src is None else "dst"
            raise source.missing(table, setting, setting)
        if src == dst:
            raise DataError(f"{source.key}.src and {source.key}.dst are the same column of {table.file}")
        return {"src": src, "dst": dst}

    def row_bytes(self) -> int:
        """About what a row takes in the store, apart from an edge's ends."""
        total = 0
        for name, columns in self._peek.items():
            values = columns[0].values
            if name in self._features:
                width = len(values.flatten()) // len(values) if is_list(values) else 1
                total += width * np.dtype(self._dtype).itemsize
            elif name not in ("src", "dst"):
                total += 1 if name.startswith(split_column("")) else 4 * len(columns) if name == "label" else 8
        return total

    def _batch_rows(self, fields: list[str], encoded: int = 0) -> int:
        peeked = [cells.values for name in fields for cells in self._peek.get(name, [])]
        row_bytes = sum(values.nbytes // len(values) for values in peeked) + encoded
        return max(min(self.work.budget.chunk_bytes // 2, _MOST_BATCH_BYTES) // max(row_bytes, 8), 1)

    def _cells(self, fields: list[str], rows: int) -> Iterator[tuple[Table, dict[str, list[Cells]]]]:
        """The fields' columns, `rows` at a time. The ids come too, since messages name rows by them."""
        fields, total = list(dict.fromkeys(["id"] * ("id" in self.encoders) + fields)), 0
        chosen = [{name: picks[name] for name in fields} for picks in self._picks]
        cursors = {path: Cursor(array, rows) for path, array in self._arrays.items() if path in _distinct(chosen[0])}
        for table, picks in zip(self.source.tables, chosen, strict=True):
            positions, before = [pick for pick in _distinct(picks) if isinstance(pick, int)] or [0], total
            for block in table.batches(positions, rows):
                for first in range(0, len(block[0]), rows):
                    count = min(rows, len(block[0]) - first)
                    values: dict[Pick, Any] = dict(zip(positions, (c.slice(first, count) for c in block), strict=True))
                    values |= {path: cursor.take(count) for path, cursor in cursors.items()}
                    self._check_arrays(total + count, finished=False)
                    yield table, self._named(table, picks, values, total - before)
                    total += count
        self._check_arrays(total, finished=True)

    def _named(self, table: Table, picks: Picks, values: dict[Pick, Any], first: int) -> dict[str, list[Cells]]:
        noun = "node" if isinstance(self.source.config, NodeTableConfig) else "graph"

        def row_name(field: str, row: int) -> str:
            given = values[picks["id"][0]][row].as_py() if "id" in picks and field != "id" else None
            return f"row {first + row + 1}" if given is None else f"{noun} {given!r:.80}"

        def cells(field: str, pick: Pick) -> Cells:
            name = table.name(pick) if isinstance(pick, int) else pick
            return Cells(table, name, simplified(values[pick]), partial(row_name, field), self.data.verbatim)

        return {field: [cells(field, pick) for pick in columns] for field, columns in picks.items()}

    def _check_arrays(self, rows: int, finished: bool) -> None:
        for path, array in self._arrays.items():
            if rows > array.shape[0] or (finished and rows < array.shape[0]):
                more = f"{rows:,}" if finished else "more"
                raise DataError(f"{path} has {array.shape[0]:,} rows, but {self.source.config.path} has {more}")

    def _watched(
        self, verb: str, fields: list[str], encoded: int = 0
    ) -> Iterator[tuple[Table, dict[str, list[Cells]]]]:
        with self.work.watch(f"{verb} {self.source.key}") as tell:
            done = 0
            for table, cells in self._cells(fields, self._batch_rows(fields, encoded)):
                yield table, cells
                done += len(next(iter(cells.values()))[0].values)
                tell(min(done / self.count, 1))

    def _survey(self) -> None:
        surveying = [name for name, encoder in self.encoders.items() if encoder.surveys]
        for name in self._peek.keys() - surveying:
            self.encoders[name].survey(*self._peek[name])
        for _, cells in self._watched("surveying", surveying) if surveying else []:
            for name in surveying:
                self.encoders[name].survey(*cells[name])
        for encoder in self.encoders.values():
            encoder.settle()

    def read(self) -> Iterator[Rows]:
        self._survey()
        width = sum(self.encoders[name].width for name in self._features)
        require_disk(
            {
                f"the features of {self.source.key}": (
                    self.work.folder,
                    self.count * width * np.dtype(self._dtype).itemsize,
                )
            }
        )
        encoded = 4 * sum(encoder.width for encoder in self.encoders.values())
        yield from self.work.map(
            lambda batch: self._encode(*batch), self._watched("reading", list(self.encoders), encoded)
        )

    def _encode(self, table: Table, cells: dict[str, list[Cells]]) -> Rows:
        columns = {name: encoder.encode(*cells[name]) for name, encoder in self.encoders.items()}
        if "label" in columns and not columns["label"].size:
            del columns["label"]
        if matrices := [columns.pop(name) for name in self._features]:
            features = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
            if self._normalize == "row":
                sums = np.abs(features).sum(1, keepdims=True, dtype=np.float64)
                features = np.divide(features, np.where(sums > 0, sums, 1), out=np.empty_like(features))
            elif self._dtype == "float16":
                for name, matrix in zip(self._features, matrices, strict=True):
                    cells[name][0].refuse((np.abs(matrix) > 65504).any(1), "data.dtype=float16 holds at most 65,504")
            columns["feat"] = features.astype(self._dtype, copy=False)
            if "src" in columns:
                columns["feat"] = columns["feat"] + columns["feat"].dtype.type(0)  # As for weights: no -0.
        return Rows(table, columns)

    def describe(self, columns: list[str]) -> Schema:
        """After `read`."""
        prefix = split_column("")
        about = Schema(columns=columns, splits=[c.removeprefix(prefix) for c in columns if c.startswith(prefix)])
        about.dimensions = self.encoders["pos"].width if "pos" in columns else 0
        if isinstance(labels := self.encoders.get("label"), Labels) and labels.kind:
            about.label, about.classes = labels.kind, labels.classes
        features = [(e, self._features[name]) for name, e in self.encoders.items() if name in self._features]
        if encodings := [encoder.describe(name) for encoder, name in features if isinstance(encoder, Feature)]:
            about.features = Features(encodings=encodings, normalize=self._normalize, dtype=self._dtype)
        if self.like and self.like.features:
            found = self.like.features.difference(about.features or Features(encodings=[]))
            if found:
                raise DataError(f"the features of {self.source.key} differ from those of data.like: {found}")
        return about
