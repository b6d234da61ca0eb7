"""Encodes a few rows that come as JSON objects, with the encoders that built one of a store's tables."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from partition.config import EdgeTableConfig, FeatureConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.arrow import simplify
from partition.ingest.cells import Cells
from partition.ingest.encoders import FeatureEncoder
from partition.ingest.features.build import build_feature_encoder, join_features
from partition.ingest.features.sentences import LoadedSentenceEncoder
from partition.ingest.labels import LabelEncoder
from partition.ingest.links import Keys, read_keys
from partition.ingest.missing import null_missing
from partition.ingest.request import match_unit
from partition.ingest.sources import Source
from partition.ingest.tables import Batches, Table, fold_name
from partition.ingest.times import OptionalTimeEncoder
from partition.store.manifest import Encoding, Manifest, NodeType, Relation, TableRecord

Record = Mapping[str, Any]
"""One row: its values by column."""

_ROLES = ("weight", "pos", "time", "label")


@dataclass
class EncodedRecords:
    """Some rows, as a store would hold them."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Any of `feat`, `weight`, `pos`, `label` and `time`. A row without a time has that of `choose_no_time`."""
    classes: list = field(default_factory=list)
    """Those that `label` counts: the store's, and then any new ones."""
    links: dict[str, Keys] = field(default_factory=dict)
    """The foreign keys, by the name of the relation that each makes."""


class _RecordTable(Table):
    """Presents the records as a table whose values have types, as one of JSON Lines does."""

    names: list[str]

    def __init__(self, name: str, records: Sequence[Record]) -> None:
        self.file = name
        self._records = [{fold_name(column): value for column, value in record.items()} for record in records]
        self.names = list(dict.fromkeys(column for record in self._records for column in record))
        self.width = len(self.names)
        self.rows = len(records)

    def batches(self, positions: list[int], rows: int) -> Batches:
        yield [self.read_column([self.names[position]]) for position in positions]

    def read_column(self, spellings: Sequence[str]) -> pa.Array:
        """Returns the column that goes by any of these names. A row that lacks it has null."""
        values = [next((record[name] for name in spellings if name in record), None) for record in self._records]
        if any(isinstance(value, str) for value in values):  # Numbers beside text are text, as in a CSV file.
            values = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        try:
            return simplify(pa.array(values))
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(f"{self.file}, column {spellings[0]!r}: its values cannot be read ({error})") from None


class RecordEncoder:
    """Encodes new rows of one node type or relation.

    Args:
        schema: That node type or relation.
        wanted: Those of the stored columns `feat`, `weight`, `pos`, `time` and `label` that are to be made.
    """

    def __init__(self, manifest: Manifest, schema: NodeType | Relation, wanted: Collection[str]) -> None:
        self._manifest = manifest
        self._schema = schema
        self._wanted = set(wanted) & set(schema.columns)
        record = _find_table_record(manifest, schema)
        spellings = record.model_dump(include={"missing", "time_unit", "time_format"})
        config = NodeTableConfig(**spellings) if isinstance(schema, NodeType) else EdgeTableConfig(**spellings)
        self._source: Source = Source(record.key, config, [])
        self._own_names = {role: list(map(fold_name, names)) for role, names in record.columns.items()}
        encodings = schema.features.encodings if schema.features else []
        self._encodings = encodings if "feat" in self._wanted else []
        self._link_columns = [
            relation.name
            for relation in manifest.relations
            if relation.src_type == schema.name and fold_name(relation.name) in self._own_names.get("links", [])
        ]
        self._inputs = [encoding.column for encoding in encodings] + list(map(fold_name, self._link_columns))
        self._inputs += [role for role in _ROLES if role in schema.columns]
        self._other_names = {*(encoding.column for encoding in encodings), *map(fold_name, record.left_out)}
        self._accepted = {*self._inputs, *self._other_names}
        for role, names in self._own_names.items():
            if role not in ("split", "fold") or isinstance(schema, NodeType):  # A request holds no edge out.
                self._accepted.update(names)
        # A one-hot encoder remembers the values that it has seen, so each call gets a new one.
        self._encoders = {
            position: self._build_encoder(encoding)
            for position, encoding in enumerate(self._encodings)
            if encoding.encode not in ("categorical", "multi_hot")
        }
        for encoder in self._encoders.values():
            encoder.settle()

    def _build_encoder(self, encoding: Encoding) -> FeatureEncoder:
        if encoding.model:
            return LoadedSentenceEncoder(encoding)
        return build_feature_encoder(FeatureConfig(column=encoding.column), self._source, encoding, None)

    def group_equal(self, records: Sequence[Record]) -> np.ndarray:
        """Returns a number for each row, which two share if they agree in all the columns that a store holds."""
        stored = {*self._inputs, *(name for role in _ROLES for name in self._own_names.get(role, []))}
        numbers: dict[str, int] = {}
        groups = []
        for record in records:
            values = {fold_name(name): value for name, value in record.items() if fold_name(name) in stored}
            groups.append(numbers.setdefault(json.dumps(values, sort_keys=True), len(numbers)))
        return np.array(groups)

    def make_example(self) -> dict[str, Any]:
        """Returns a row that can be encoded, and that takes each encoder through its usual steps."""
        example: dict[str, Any] = {"weight": 1} if "weight" in self._wanted else {}
        if "pos" in self._wanted:
            example["pos"] = [0.5] * self._schema.dimensions
        for encoding in self._encodings:
            if encoding.encode in ("number", "duration"):
                example[encoding.column] = [0.5] * (encoding.width - bool(encoding.missing_flag))
            elif encoding.encode == "multi_hot":
                example[encoding.column] = encoding.categories[:1]
            else:
                example[encoding.column] = "2020-01-01" if encoding.encode == "timestamp" else "word"
        return example

    def encode(self, name: str, records: Sequence[Record], name_row: Callable[[int], str]) -> EncodedRecords:
        """Encodes one or more rows. An error calls them `name`, and one of them what `name_row` says."""
        table = _RecordTable(name, records)
        if unknown := [column for column in table.names if column not in self._accepted]:
            inputs = ", ".join(dict.fromkeys(self._inputs)) or "none"
            raise DataError(f"{name} take no column {unknown[0]!r:.80}; their columns are: {inputs:.500}")

        def read_cells(*spellings: str) -> Cells:
            values = null_missing(table.read_column(spellings), self._source.config.missing)
            return Cells(table, spellings[0], values, name_row, verbatim=True)

        try:
            return self._encode_cells(read_cells)
        except pa.ArrowException as error:
            raise DataError(f"{name} have a value of a type that their column cannot hold ({error})") from None

    def _encode_cells(self, read_cells: Callable[..., Cells]) -> EncodedRecords:
        def read_role(role: str) -> Cells:
            """A role goes by the name of the user's column, and by its own unless another column has that."""
            own_name = f"({role})" if role in self._other_names else role
            return read_cells(*self._own_names.get(role, [])[:1], own_name)

        encoded = EncodedRecords(links={name: read_keys(read_cells(fold_name(name))) for name in self._link_columns})
        if self._encodings:
            encoded.columns["feat"] = self._encode_features([read_cells(each.column) for each in self._encodings])
        if "weight" in self._wanted:
            encoded.columns["weight"] = read_role("weight").to_weights()
        if "pos" in self._wanted:
            cells = read_role("pos")
            positions = encoded.columns["pos"] = cells.to_matrix(self._schema.dimensions)
            cells.refuse(~np.isfinite(positions).all(1), f"a position is {self._schema.dimensions} finite numbers")
        if "time" in self._wanted:
            encoded.columns["time"] = self._encode_times(read_role("time"))
        if "label" in self._wanted:
            names = self._own_names.get("label", [])
            labels = list(map(read_cells, names)) if len(names) > 1 else [read_role("label")]
            encoder = LabelEncoder(self._source.config, self._source.key, self._schema)
            encoder.survey(*labels)
            encoder.settle()
            if encoder.kind:
                encoded.columns["label"] = encoder.encode(*labels)
                encoded.classes = encoder.classes
        return encoded

    def _encode_features(self, columns: list[Cells]) -> np.ndarray:
        encoders = []
        for position, cells in enumerate(columns):
            encoder = self._encoders.get(position)
            if encoder is None:
                encoder = self._build_encoder(self._encodings[position])
                encoder.survey(cells)
                encoder.settle()
            encoders.append(encoder)
        matrices = [encoder.encode(cells) for encoder, cells in zip(encoders, columns, strict=True)]
        features = self._schema.features
        assert features is not None
        return join_features(encoders, columns, matrices, features.normalize, features.dtype)

    def _encode_times(self, cells: Cells) -> np.ndarray:
        encoder = OptionalTimeEncoder(self._source.config, self._source.key)
        encoder.measure(cells)
        if encoder.where:
            match_unit(encoder, self._source.config, self._manifest)
        return encoder.encode(cells)


def _find_table_record(manifest: Manifest, schema: NodeType | Relation) -> TableRecord:
    """Returns how the table behind a node type or a relation was read, or an empty record if that is not known."""
    is_nodes = isinstance(schema, NodeType)
    key = f"data.{'nodes' if is_nodes else 'edges'}.{schema.name}"
    records = [record for record in manifest.tables or [] if record.key == key]
    if not records and not is_nodes:  # A column may have divided one table into relations.
        records = [record for record in manifest.tables or [] if "relation" in record.columns]
    features = [encoding.column for encoding in schema.features.encodings] if schema.features else []
    alike = [record for record in records if list(map(fold_name, record.columns.get("features", []))) == features]
    return next(iter(alike or records), TableRecord(key=key, columns={}, left_out={}))
