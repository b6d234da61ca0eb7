"""Reads a rank's share of one source, over all its files, as batches of the columns that the store holds."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig, NodeTableConfig
from partition.errors import DataError
from partition.external.budget import require_disk
from partition.external.workspace import Workspace
from partition.ingest.agreement import find_first, read_in_step
from partition.ingest.arrow import is_list, simplify
from partition.ingest.cells import Cells, combine_masks
from partition.ingest.columns import guess_columns
from partition.ingest.encoders import Conversion, Encoder, FeatureEncoder, RelationEncoder
from partition.ingest.features.build import build_feature_encoder, join_features
from partition.ingest.features.numbers import PositionEncoder
from partition.ingest.labels import LabelEncoder
from partition.ingest.links import LINK, read_keys
from partition.ingest.picks import MASKS, Picks, pick_columns
from partition.ingest.scanner import Fields, Scanner, count_rows
from partition.ingest.sources import Source
from partition.ingest.tables import Table, fold_name
from partition.ingest.times import OptionalTimeEncoder, TimeEncoder
from partition.sparse import measure_row_bytes
from partition.store.manifest import Features, Schema, TableRecord, Times, split_column

log = logging.getLogger(__name__)

_ENDS = ("src", "dst")
_MOST_BATCH_BYTES = 1 << 24
_FEW_ROWS = 1 << 16


@dataclass
class Rows:
    """A batch of encoded columns, and the table that it came from."""

    table: Table
    columns: dict[str, Any]


class RowReader:
    """Reads the files of one source.

    A *field* is something that the store holds, such as `id`, `label` or `feat/0`. Each is made of some of the
    table's columns, its *picks*, and has an encoder. Every rank guesses from the same first rows, surveys its own
    share, and settles its encoders on the surveys of all. The constructor, `measure_times` and reading are collectives.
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
        self._left_out = guesses.left_out
        self._is_stopped = False
        self._picks = self._pick_columns()
        self._features = self._name_features(source.tables[0], self._picks[0]) if source.tables else {}
        self.encoders = self._make_encoders() if source.tables else {}
        self._scanner = Scanner(work.team, self.source, self._picks, data, listed)
        if source.files is not None:
            source.files.extend(array.file for array in self._scanner.arrays.values())
        is_short_edge_list = self.encoders.keys() == set(_ENDS) and self.num_rows <= _FEW_ROWS
        self._first_cells = {} if is_short_edge_list else self._scanner.peek()
        """They size the batches and show the encoders their columns. A short list of ends needs neither."""
        earlier = like.features if like else None
        self._normalize = data.normalize or (earlier.normalize if earlier else "none")
        self._dtype = data.dtype or (earlier.dtype if earlier else "float32")

    @property
    def num_dropped(self) -> int:
        """Returns how many edges this rank's last pass left out for a missing end."""
        return self._scanner.num_dropped

    def _name_features(self, table: Table, picks: Picks) -> dict[str, str]:
        """Returns the name of each feature field's column. A .npy file is called `feat`."""
        features = {name: columns[0] for name, columns in picks.items() if name.startswith("feat/")}
        return {name: fold_name(table.name(at)) if isinstance(at, int) else "feat" for name, at in features.items()}

    def _pick_columns(self) -> list[Picks]:
        """Returns each table's picks, which must give the same fields. Tables with the same header share theirs."""
        tables = self.source.tables
        headers = [(table.width, *(table.names or [])) for table in tables]
        picks_by_header: dict[tuple, Picks] = {}
        for table, header in zip(tables, headers, strict=True):
            if header in picks_by_header:
                continue
            picks = picks_by_header[header] = pick_columns(self.source, table)
            first_picks = picks_by_header[headers[0]]
            files = f"{tables[0].file} and {table.file}"
            if self._name_features(table, picks) != self._name_features(tables[0], first_picks):
                raise DataError(f"{files} do not have the same feature columns")
            if differing := sorted(picks.keys() ^ first_picks.keys()):
                raise DataError(f"only one of {files} has the column {differing[0]!r}")
        return [picks_by_header[header] for header in headers]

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
        encoder.merge(self.work.team)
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
        num_entries = sum(self.encoders[name].count_entries(*self._first_cells[name]) for name in self._features)
        width = sum(self.encoders[name].width for name in self._features)
        team = self.work.team
        rows_on_host = self.num_rows * len(team.local_ranks) // team.size
        feature_bytes = rows_on_host * self._estimate_feature_bytes(width, num_entries / count_rows(self._first_cells))
        require_disk({f"the features of {self.source.key}": (self.work.folder, feature_bytes)})

    def _choose_batch_rows(self, fields: list[str], encoded_bytes: int = 0) -> int:
        """Returns how many rows fit a batch, if each also takes `encoded_bytes` once encoded."""
        peeked = [cells.values for name in fields for cells in self._first_cells.get(name, [])]
        row_bytes = sum(values.nbytes // len(values) for values in peeked) + encoded_bytes
        return max(min(self.work.budget.chunk_bytes // 2, _MOST_BATCH_BYTES) // max(row_bytes, 8), 1)

    def _read_with_progress(
        self, verb: str, fields: list[str], encoded_bytes: int = 0
    ) -> Iterator[tuple[Table, Fields]]:
        with self.work.watch(f"{verb} {self.source.key}") as report_progress:
            num_read = 0
            for table, cells in self._scanner.scan(fields, self._choose_batch_rows(fields, encoded_bytes)):
                yield table, cells
                num_read += count_rows(cells)
                report_progress(min(num_read / self._scanner.estimated_rows, 1))

    def _survey(self) -> None:
        """Shows each encoder the first rows or, if it needs them, all rows, and then settles it."""
        for name, columns in self._first_cells.items():
            self.encoders[name].peek(*columns)
        surveying = [name for name, encoder in self.encoders.items() if encoder.surveys]
        for name, columns in self._first_cells.items():
            if name not in surveying:
                self.encoders[name].survey(*columns)
        if any(encoder.needs_row_numbers for encoder in self.encoders.values()):
            self._scanner.number_rows(surveying, self._choose_batch_rows(surveying))
        if surveying:
            for _, cells in self._read_with_progress("surveying", surveying):
                for name in surveying:
                    self.encoders[name].survey(*cells[name])
        for name in surveying:
            self.encoders[name].merge(self.work.team)
        for encoder in self.encoders.values():
            encoder.settle()

    def read(self) -> Iterator[Rows]:
        """Yields each of this rank's rows, encoded, in batches and in order."""
        return filter(None, self.read_in_step(exchanges=False))

    def read_in_step(self, exchanges: bool) -> Iterator[Rows | None]:
        """Is `read`. If the loop over it `exchanges` anything, it yields None while only other ranks have rows left."""
        team = self.work.team
        self._survey()
        self._require_disk_for_features()
        yield from read_in_step(team, self._encode_all()) if exchanges else self._encode_all()
        if self._scanner.take_earlier_marks():
            for _ in self._encode_all():  # This refuses the first cell with the other mark.
                pass
        for name in self._features:
            if self.like and (warning := find_first(team, self.encoders[name].warning)):
                log.warning(warning)

    def stop(self) -> None:
        """Ends this rank's batches early, where it has met a fault that it will report with the others."""
        self._is_stopped = True

    def _encode_all(self) -> Iterator[Rows]:
        encoded_bytes = 4 * sum(encoder.width for encoder in self.encoders.values())
        batches = self._read_with_progress("reading", list(self.encoders), encoded_bytes)
        apply = map if self.num_rows <= _FEW_ROWS and not self._features else self.work.map  # Threads cost a start.
        return apply(lambda batch: self._encode(*batch), takewhile(lambda _: not self._is_stopped, batches))

    def _encode(self, table: Table, cells: Fields) -> Rows:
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

    def describe_times(self, extremes: tuple[float, float] | None) -> Times | None:
        """Returns what stored times mean that run from one of the `extremes` to the other."""
        encoder = self.encoders.get("time")
        return encoder.describe(*extremes) if extremes and isinstance(encoder, TimeEncoder) else None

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
