"""Reads one source, over all its files, as batches of the columns that the store holds."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig, NodeTableConfig
from partition.errors import DataError
from partition.external.budget import require_disk
from partition.external.workspace import Workspace
from partition.files.location import Location
from partition.ingest.arrow import is_list, is_text, simplify, to_mask
from partition.ingest.cells import AS_IS, Cells, combine_masks
from partition.ingest.columns import MASKS, Picks, guess_columns, pick_columns
from partition.ingest.encoders import (
    Conversion,
    Encoder,
    FeatureEncoder,
    RelationEncoder,
)
from partition.ingest.features.build import build_feature_encoder, join_features
from partition.ingest.features.numbers import PositionEncoder
from partition.ingest.feeds import Cursor, NpyFeed
from partition.ingest.labels import LabelEncoder
from partition.ingest.links import LINK, read_keys
from partition.ingest.missing import null_missing
from partition.ingest.sources import Pick, Source
from partition.ingest.tables import Table, fold_name
from partition.ingest.times import OptionalTimeEncoder, TimeEncoder
from partition.sparse import measure_row_bytes
from partition.store.manifest import Features, Schema, TableRecord, Times, split_column

_ENDS = ("src", "dst")
_PEEK_ROWS = 64
_MOST_BATCH_BYTES = 1 << 24


def _list_distinct(picks: Picks) -> list[Pick]:
    return list(dict.fromkeys(pick for columns in picks.values() for pick in columns))


def _count_rows(cells: dict[str, list[Cells]]) -> int:
    return len(next(iter(cells.values()))[0].values)


@dataclass
class Rows:
    """A batch of encoded columns, and the table that it came from."""

    table: Table
    columns: dict[str, Any]


class RowReader:
    """Reads the files of one source.

    A *field* is something that the store holds, such as `id`, `label` or `feat/0`. Each is made of some of the
    table's columns, its *picks*, and has an encoder.
    """

    def __init__(
        self, work: Workspace, source: Source, data: DataConfig, like: Schema | None, listed: Collection[str] = ()
    ) -> None:
        """`listed` are those of an edge table's ends whose nodes have a table of their own."""
        guesses = guess_columns(replace(source, config=data.with_defaults(source.config)), like)
        self.work = work
        self.source = guesses.source
        self.data = data
        self.like = like
        self.num_rows = sum(table.rows for table in source.tables)
        self.num_dropped = 0
        """How many edges the last pass left out for a missing end."""
        self._left_out = guesses.left_out
        self._listed = listed
        self._picks = [pick_columns(self.source, table) for table in source.tables]
        self._features = self._name_features(source.tables[0], self._picks[0]) if source.tables else {}
        self._check_tables_agree()
        self.encoders = self._make_encoders() if source.tables else {}
        first_picks = _list_distinct(self._picks[0]) if self._picks else []
        self._arrays = {path: NpyFeed(Location.of(path)) for path in first_picks if isinstance(path, str)}
        if source.files is not None:
            source.files.extend(array.file for array in self._arrays.values())
        with closing(self._read_cells(list(self.encoders), _PEEK_ROWS)) as batches:  # type: ignore[type-var]
            self._first_cells = next(batches, (None, {}))[1]
        earlier = like.features if like else None
        self._normalize = data.normalize or (earlier.normalize if earlier else "none")
        self._dtype = data.dtype or (earlier.dtype if earlier else "float32")

    def _name_features(self, table: Table, picks: Picks) -> dict[str, str]:
        """Returns the name of each feature field's column. A .npy file is called `feat`."""
        features = {name: columns[0] for name, columns in picks.items() if name.startswith("feat/")}
        return {name: fold_name(table.name(at)) if isinstance(at, int) else "feat" for name, at in features.items()}

    def _check_tables_agree(self) -> None:
        for table, picks in zip(self.source.tables, self._picks, strict=True):
            files = f"{self.source.tables[0].file} and {table.file}"
            if self._name_features(table, picks) != self._features:
                raise DataError(f"{files} do not have the same feature columns")
            if differing := sorted(picks.keys() ^ self._picks[0].keys()):
                raise DataError(f"only one of {files} has the column {differing[0]!r}")

    def _make_encoders(self) -> dict[str, Encoder]:
        source = self.source
        config = self.source.config
        earlier_encodings = (
            {encoding.column: encoding for encoding in self.like.features.encodings}
            if self.like and self.like.features
            else {}
        )
        features = {
            f"feat/{index}": feature for index, (_, feature) in enumerate(source.find_features(source.tables[0]))
        }
        converters = {"weight": Cells.to_weights, "fold": Cells.to_folds, MASKS: combine_masks}
        converters |= dict.fromkeys(("id", "graph", *_ENDS), Cells.to_ids)
        encoders: dict[str, Encoder] = {}
        for name in self._picks[0]:
            if name in features:
                earlier = earlier_encodings.get(self._features[name])
                encoders[name] = build_feature_encoder(features[name], source, earlier, self.work)
            elif name == "label":
                encoders[name] = LabelEncoder(config, source.key, self.like)
            elif name == "time":
                encoders[name] = (OptionalTimeEncoder if source.links else TimeEncoder)(config, source.key)
            elif name.startswith(LINK):
                encoders[name] = Conversion(read_keys)
            elif name == "relation":
                encoders[name] = RelationEncoder()
            elif name == "pos":
                encoders[name] = PositionEncoder()
            else:
                encoders[name] = Conversion(converters.get(name, Cells.to_splits))  # type: ignore[arg-type]
        return encoders

    def measure_times(self) -> TimeEncoder | None:
        """Reads the whole time column, if there is one, so that the store's unit can be settled before `read`."""
        encoder = self.encoders.get("time")
        if not isinstance(encoder, TimeEncoder):
            return None
        for _, cells in self._read_with_progress("surveying", ["time"]):
            encoder.measure(cells["time"][0])
        return encoder if encoder.where else None

    def estimate_row_bytes(self) -> int:
        """Estimates what a row takes in the store, apart from an edge's ends."""
        total = 0
        for name, columns in self._first_cells.items():
            values = columns[0].values
            if name in self._features:
                items = simplify(values.flatten()) if is_list(values) else values
                is_numeric = pa.types.is_floating(items.type) or pa.types.is_integer(items.type)
                num_entries = pc.not_equal(items, 0).true_count if is_numeric else len(items)
                total += self._estimate_feature_bytes(len(items) // len(values), num_entries / len(values))
            elif name.startswith(split_column("")):
                total += 1
            elif name == "label":
                total += 4 * len(columns)
            elif name not in _ENDS:
                total += 8
        return total

    def _estimate_feature_bytes(self, width: int, entries_per_row: float) -> int:
        element = np.dtype(self._dtype)
        if isinstance(self.source.config, NodeTableConfig):
            return round(measure_row_bytes(width, element, entries_per_row))
        return width * element.itemsize

    def _require_disk_for_features(self) -> None:
        """Refuses features that the scratch disk cannot hold, going by the density of the first rows."""
        if not (self._features and self._first_cells):
            return
        matrices = [self.encoders[name].encode(*self._first_cells[name]) for name in self._features]
        width = sum(self.encoders[name].width for name in self._features)
        entries_per_row = sum(np.count_nonzero(matrix) / len(matrix) for matrix in matrices)
        feature_bytes = self.num_rows * self._estimate_feature_bytes(width, float(entries_per_row))
        require_disk({f"the features of {self.source.key}": (self.work.folder, feature_bytes)})

    def _choose_batch_rows(self, fields: list[str], encoded_bytes: int = 0) -> int:
        """Returns how many rows fit a batch, if each also takes `encoded_bytes` once encoded."""
        peeked = [cells.values for name in fields for cells in self._first_cells.get(name, [])]
        row_bytes = sum(values.nbytes // len(values) for values in peeked) + encoded_bytes
        return max(min(self.work.budget.chunk_bytes // 2, _MOST_BATCH_BYTES) // max(row_bytes, 8), 1)

    def _read_cells(self, fields: list[str], rows: int) -> Iterator[tuple[Table, dict[str, list[Cells]]]]:
        """Yields the fields' columns, `rows` at a time. The ids come too, since messages name rows by them."""
        keys = ("id", *_ENDS) if self.data.dangling == "drop" else ("id",)
        fields = list(dict.fromkeys([name for name in keys if name in self.encoders] + fields))
        self.num_dropped = 0
        num_read = 0
        picks_by_table = [{name: picks[name] for name in fields} for picks in self._picks]
        cursors = {
            path: Cursor(array, rows)
            for path, array in self._arrays.items()
            if path in _list_distinct(picks_by_table[0])
        }
        for table, picks in zip(self.source.tables, picks_by_table, strict=True):
            positions = [pick for pick in _list_distinct(picks) if isinstance(pick, int)] or [0]
            row_in_table = 0
            for block in table.batches(positions, rows):
                for first in range(0, len(block[0]), rows):
                    count = min(rows, len(block[0]) - first)
                    values: dict[Pick, Any] = {}
                    for position, column in zip(positions, block, strict=True):
                        values[position] = column.slice(first, count)
                    values |= {path: cursor.take(count) for path, cursor in cursors.items()}
                    self._check_arrays(num_read + count, finished=False)
                    cells = self._wrap_cells(table, picks, values, range(row_in_table, row_in_table + count))
                    kept = self._find_whole_edges(cells) if "src" in cells else None
                    if kept is not None:
                        values = {pick: simplify(column).take(kept) for pick, column in values.items()}
                        cells = self._wrap_cells(table, picks, values, row_in_table + kept)
                    if _count_rows(cells):
                        yield table, cells
                    num_read += count
                    row_in_table += count
        self._check_arrays(num_read, finished=True)

    def _find_whole_edges(self, cells: dict[str, list[Cells]]) -> np.ndarray | None:
        """Returns the rows that have both ends, or None if all do."""
        missing = {end: cells[end][0].find_missing_ids(doubtful=end not in self._listed) for end in _ENDS}
        either: pa.Array = reduce(pc.or_, missing.values())
        if not either.true_count:
            return None
        if self.data.dangling == "error":
            for end in _ENDS:
                (column,) = cells[end]
                reason = "an end is missing"
                if self.source.key.startswith("data."):
                    reason += "; data.dangling=drop leaves such edges out"
                if is_text(column.values) and not column.values.null_count:
                    reason += AS_IS
                column.refuse(missing[end], reason)
        self.num_dropped += either.true_count
        return np.flatnonzero(~to_mask(either))

    def _wrap_cells(
        self, table: Table, picks: Picks, values: dict[Pick, Any], rows: range | np.ndarray
    ) -> dict[str, list[Cells]]:
        """Wraps a batch's columns as each field's `Cells`. `rows` are their row numbers in the table."""
        noun = "node" if isinstance(self.source.config, NodeTableConfig) else "graph"

        def name_row(field: str, row: int) -> str:
            row_id = values[picks["id"][0]][row].as_py() if "id" in picks and field != "id" else None
            return f"row {rows[row] + 1}" if row_id is None else f"{noun} {row_id!r:.80}"

        def make_cells(field: str, pick: Pick) -> Cells:
            name = table.name(pick) if isinstance(pick, int) else pick
            column = null_missing(simplify(values[pick]), self.source.config.missing)
            return Cells(table, name, column, partial(name_row, field), self.data.verbatim)

        return {field: [make_cells(field, pick) for pick in columns] for field, columns in picks.items()}

    def _check_arrays(self, rows: int, finished: bool) -> None:
        """Refuses a .npy file that has fewer rows than were read or, once `finished`, more."""
        for path, array in self._arrays.items():
            if rows > array.shape[0] or (finished and rows < array.shape[0]):
                more = f"{rows:,}" if finished else "more"
                raise DataError(f"{path} has {array.shape[0]:,} rows, but {self.source.config.origin} has {more}")

    def _read_with_progress(
        self, verb: str, fields: list[str], encoded_bytes: int = 0
    ) -> Iterator[tuple[Table, dict[str, list[Cells]]]]:
        with self.work.watch(f"{verb} {self.source.key}") as report_progress:
            num_read = 0
            for table, cells in self._read_cells(fields, self._choose_batch_rows(fields, encoded_bytes)):
                for column in chain.from_iterable(cells.values()):
                    column.rows_before = num_read
                yield table, cells
                num_read += _count_rows(cells)
                report_progress(min(num_read / self.num_rows, 1))

    def _survey(self) -> None:
        """Shows each encoder the first rows or, if it needs them, all rows, and then settles it."""
        for name, columns in self._first_cells.items():
            self.encoders[name].peek(*columns)
        surveying = [name for name, encoder in self.encoders.items() if encoder.surveys]
        for name in self._first_cells.keys() - surveying:
            self.encoders[name].survey(*self._first_cells[name])
        if surveying:
            for _, cells in self._read_with_progress("surveying", surveying):
                for name in surveying:
                    self.encoders[name].survey(*cells[name])
        for encoder in self.encoders.values():
            encoder.settle()

    def read(self) -> Iterator[Rows]:
        """Yields every row, encoded, in batches and in order."""
        self._survey()
        self._require_disk_for_features()
        encoded_bytes = 4 * sum(encoder.width for encoder in self.encoders.values())
        batches = self._read_with_progress("reading", list(self.encoders), encoded_bytes)
        yield from self.work.map(lambda batch: self._encode(*batch), batches)

    def _encode(self, table: Table, cells: dict[str, list[Cells]]) -> Rows:
        columns = {name: encoder.encode(*cells[name]) for name, encoder in self.encoders.items()}
        if MASKS in columns:
            columns[split_column("split")] = columns.pop(MASKS)
        if "label" in columns and not columns["label"].size:
            del columns["label"]
        if matrices := [columns.pop(name) for name in self._features]:
            encoders = [self.encoders[name] for name in self._features]
            raw = [cells[name][0] for name in self._features]
            columns["feat"] = join_features(encoders, raw, matrices, self._normalize, self._dtype)
            if "src" in columns:
                columns["feat"] = columns["feat"] + columns["feat"].dtype.type(0)  # As for weights: no -0.
        return Rows(table, columns)

    def describe(self, columns: list[str]) -> Schema:
        """Returns what these stored columns mean. It is called after `read`."""
        prefix = split_column("")
        schema = Schema(
            columns=columns, splits=[column.removeprefix(prefix) for column in columns if column.startswith(prefix)]
        )
        schema.dimensions = self.encoders["pos"].width if "pos" in columns else 0
        labels = self.encoders.get("label")
        if isinstance(labels, LabelEncoder) and labels.kind:
            schema.label = labels.kind
            schema.classes = labels.classes
        encodings = [
            encoder.describe(self._features[name])
            for name, encoder in self.encoders.items()
            if name in self._features and isinstance(encoder, FeatureEncoder)
        ]
        if encodings:
            schema.features = Features(encodings=encodings, normalize=self._normalize, dtype=self._dtype)
        if self.like and self.like.features:
            difference = self.like.features.difference(schema.features or Features(encodings=[]))
            if difference:
                raise DataError(f"the features of {self.source.key} differ from those of data.like: {difference}")
        return schema

    def _summarize_encodings(self) -> dict[str, str]:
        """Names the encoding of each feature column that is not just taken as it is."""
        summaries: dict[str, str] = {}
        for name, column in self._features.items():
            encoder = self.encoders[name]
            assert isinstance(encoder, FeatureEncoder)
            encoding = encoder.describe(column)
            if encoding.encode != "number":
                summaries[column] = encoding.encode
            elif encoding.missing_flag:
                summaries[column] = "number and flag"
        return summaries

    def make_record(self, times: Times | None) -> TableRecord:
        """Says, after `read`, what each column was used for."""
        config = self.source.config
        columns = dict[str, list[str]]()
        left_out = {}
        label = None
        if self.source.tables:
            table = self.source.tables[0]
            for name, picks in self._picks[0].items():
                role = name.partition(":")[0]
                if name in self._features:
                    role = "features"
                elif name == MASKS:
                    role = "split"
                columns.setdefault(role, []).extend(table.name(at) if isinstance(at, int) else at for at in picks)
            left_out = {table.name(at) or str(at): reason for at, reason in sorted(self._left_out.items())}
        labels = self.encoders.get("label")
        if isinstance(labels, LabelEncoder):
            label = labels.describe()
        time_encoder = self.encoders.get("time")
        return TableRecord(
            key=self.source.key,
            columns=columns,
            encodings=self._summarize_encodings() or None,
            left_out=left_out,
            missing=config.missing,
            time_unit=config.time_unit if isinstance(time_encoder, TimeEncoder) and time_encoder.has_numbers else None,
            time_format=config.time_format,
            label=label,
            times=times,
        )
