"""Reads one source, over all its files, as batches of the columns that the store holds."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig, NodeTableConfig
from partition.errors import DataError
from partition.external.budget import require_disk
from partition.external.workspace import Workspace
from partition.files.location import Location
from partition.ingest.cells import AS_IS, Cells, combine_masks, is_list, is_text, simplified, to_mask, without_missing
from partition.ingest.columns import MASKS, Picks, guess_columns, pick_columns
from partition.ingest.encoders import Encoder, Feature, Plain, Positions, Relations, feature_encoder
from partition.ingest.feeds import Cursor, Npy
from partition.ingest.labels import Labels
from partition.ingest.sources import Pick, Source
from partition.ingest.tables import Table, plain
from partition.ingest.times import TimeEncoder
from partition.store.manifest import Features, Schema, TableRecord, Times, split_column

_ENDS = ("src", "dst")
_PEEK_ROWS, _MOST_BATCH_BYTES = 64, 1 << 24


def _distinct(picks: Picks) -> list[Pick]:
    return list(dict.fromkeys(pick for columns in picks.values() for pick in columns))


@dataclass
class Rows:
    table: Table
    columns: dict[str, Any]


class RowReader:
    def __init__(
        self, work: Workspace, source: Source, data: DataConfig, like: Schema | None, listed: Collection[str] = ()
    ) -> None:
        """`listed` are those of an edge table's ends whose nodes have a table of their own."""
        guesses = guess_columns(replace(source, config=data.with_defaults(source.config)), like)
        self.work, self.source, self.data, self.like = work, guesses.source, data, like
        self.count = sum(table.rows for table in source.tables)
        self.dropped = 0
        """How many edges the last pass left out for a missing end."""
        self._left_out, self._listed = guesses.left_out, listed
        self._picks = [pick_columns(self.source, table) for table in source.tables]
        self._features = self._name_features(source.tables[0], self._picks[0]) if source.tables else {}
        self._check_tables_agree()
        self.encoders = self._make_encoders() if source.tables else {}
        self._arrays = {
            p: Npy(Location.of(p)) for picks in self._picks[:1] for p in _distinct(picks) if isinstance(p, str)
        }
        if source.files is not None:
            source.files.extend(array.file for array in self._arrays.values())
        with closing(self._cells(list(self.encoders), _PEEK_ROWS)) as batches:  # type: ignore[type-var]
            self._peek = next(batches, (None, {}))[1]
        earlier = like.features if like else None
        self._normalize = data.normalize or (earlier.normalize if earlier else "none")
        self._dtype = data.dtype or (earlier.dtype if earlier else "float32")

    def _name_features(self, table: Table, picks: Picks) -> dict[str, str]:
        features = {name: found[0] for name, found in picks.items() if name.startswith("feat/")}
        return {name: plain(table.name(at)) if isinstance(at, int) else "feat" for name, at in features.items()}

    def _check_tables_agree(self) -> None:
        for table, picks in zip(self.source.tables, self._picks, strict=True):
            files = f"{self.source.tables[0].file} and {table.file}"
            if self._name_features(table, picks) != self._features:
                raise DataError(f"{files} do not have the same feature columns")
            if differing := sorted(picks.keys() ^ self._picks[0].keys()):
                raise DataError(f"only one of {files} has the column {differing[0]!r}")

    def _make_encoders(self) -> dict[str, Encoder]:
        source, config = self.source, self.source.config
        known = {e.column: e for e in self.like.features.encodings} if self.like and self.like.features else {}
        features = {f"feat/{index}": feature for index, (_, feature) in enumerate(source.features(source.tables[0]))}
        converters = {"weight": Cells.weights, "fold": Cells.folds, MASKS: combine_masks}
        converters |= dict.fromkeys(("id", "graph", *_ENDS), Cells.ids)
        encoders: dict[str, Encoder] = {}
        for name in self._picks[0]:
            if name in features:
                encoders[name] = feature_encoder(features[name], config.fill, known.get(self._features[name]))
            elif name == "label":
                encoders[name] = Labels(config, source.key, self.like)
            elif name == "time":
                encoders[name] = TimeEncoder(config, source.key)
            elif name in ("relation", "pos"):
                encoders[name] = Relations() if name == "relation" else Positions()
            else:
                encoders[name] = Plain(converters.get(name, Cells.splits))  # type: ignore[arg-type]
        return encoders

    def measure_times(self) -> TimeEncoder | None:
        """Reads the whole time column, if there is one, so that the store's unit can be settled before `read`."""
        if not isinstance(encoder := self.encoders.get("time"), TimeEncoder):
            return None
        for _, cells in self._watched("surveying", ["time"]):
            encoder.measure(cells["time"][0])
        return encoder if encoder.where else None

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
        keys = ("id", *_ENDS) if self.data.dangling == "drop" else ("id",)
        fields = list(dict.fromkeys([name for name in keys if name in self.encoders] + fields))
        total = self.dropped = 0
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
                    cells = self._named(table, picks, values, range(total - before, total - before + count))
                    if "src" in cells and (kept := self._find_whole_edges(cells)) is not None:
                        values = {pick: simplified(column).take(kept) for pick, column in values.items()}
                        cells = self._named(table, picks, values, total - before + kept)
                    if len(next(iter(cells.values()))[0].values):
                        yield table, cells
                    total += count
        self._check_arrays(total, finished=True)

    def _find_whole_edges(self, cells: dict[str, list[Cells]]) -> np.ndarray | None:
        """Returns the rows that have both ends, or None if all do."""
        missing = {end: cells[end][0].find_missing_ids(doubtful=end not in self._listed) for end in _ENDS}
        either: pa.Array = reduce(pc.or_, missing.values())
        if not either.true_count:
            return None
        for end in _ENDS if self.data.dangling == "error" else ():
            advice = "; data.dangling=drop leaves such edges out" * self.source.key.startswith("data.")
            is_word = is_text(cells[end][0].values) and not cells[end][0].values.null_count
            cells[end][0].refuse(missing[end], f"an end is missing{advice}{AS_IS * is_word}")
        self.dropped += either.true_count
        return np.flatnonzero(~to_mask(either))

    def _named(
        self, table: Table, picks: Picks, values: dict[Pick, Any], rows: range | np.ndarray
    ) -> dict[str, list[Cells]]:
        noun = "node" if isinstance(self.source.config, NodeTableConfig) else "graph"

        def row_name(field: str, row: int) -> str:
            given = values[picks["id"][0]][row].as_py() if "id" in picks and field != "id" else None
            return f"row {rows[row] + 1}" if given is None else f"{noun} {given!r:.80}"

        def cells(field: str, pick: Pick) -> Cells:
            name = table.name(pick) if isinstance(pick, int) else pick
            column = without_missing(simplified(values[pick]), self.source.config.missing)
            return Cells(table, name, column, partial(row_name, field), self.data.verbatim)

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
        if MASKS in columns:
            columns[split_column("split")] = columns.pop(MASKS)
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

    def record(self, times: Times | None) -> TableRecord:
        """Says, after `read`, what each column was used for."""
        config, columns = self.source.config, dict[str, list[str]]()
        left_out, label = {}, None
        if self.source.tables:
            table = self.source.tables[0]
            for name, picks in self._picks[0].items():
                role = "features" if name in self._features else "split" if name == MASKS else name.partition(":")[0]
                columns.setdefault(role, []).extend(table.name(at) if isinstance(at, int) else at for at in picks)
            left_out = {table.name(at) or str(at): reason for at, reason in sorted(self._left_out.items())}
        if isinstance(labels := self.encoders.get("label"), Labels):
            label = labels.describe()
        clock = self.encoders.get("time")
        return TableRecord(
            key=self.source.key,
            columns=columns,
            left_out=left_out,
            missing=config.missing,
            time_unit=config.time_unit if isinstance(clock, TimeEncoder) and clock.has_numbers else None,
            time_format=config.time_format,
            label=label,
            times=times,
        )
