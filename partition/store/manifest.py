"""What a store says about itself. docs/store.md describes the format."""

import hashlib
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from partition.config import StoredEncode, TimeUnit
from partition.errors import DataError
from partition.files.location import Location
from partition.store.publish import MANIFEST, read_manifest, verify_manifest

KIND = "store"
VERSION = 2
SPLITS = {"train": 1, "val": 2, "test": 3}  # 0: in none of them
UNLABELLED = -1
EXPANDER = "expander"
CODE_BASE = 256
"""A category's code is stored as two digits to this base."""
FIRST_CODE = 2  # 0 is an unknown category, and 1 a missing one.

FileRole = Literal["nodes", "clusters", "offsets", "edges", "graphs", "labels"]  # Only a run has the last.
Vocabulary = list[bool] | list[int] | list[str]


def optional() -> Any:
    """A field that a manifest may lack. It is not written while it is None, so such a store keeps its fingerprint."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Times(BaseModel):
    """What a `time` column holds."""

    dated: bool
    """The times are microseconds since 1970. Otherwise they are the user's own numbers."""
    first: int | float
    last: int | float
    nanoseconds: bool | None = optional()
    """The times are nanoseconds since 1970, since microseconds would merge some. They are then not `dated`."""

    @property
    def since_1970(self) -> bool:
        return self.dated or bool(self.nanoseconds)


class TableRecord(BaseModel):
    """How one of the user's tables was read."""

    key: str
    """Where the config holds it, as in `data.nodes.paper`."""
    columns: dict[str, list[str]]
    """The names of the columns for each role, such as `id`, `src`, `label`, `time` or `features`."""
    encodings: dict[str, str] | None = optional()
    """How each feature column that is no plain number was encoded."""
    left_out: dict[str, str]
    """Why each other column was not used."""
    missing: list[str] | None = None
    time_unit: TimeUnit | None = None
    time_format: str | None = None
    label: str | None = None
    """What the label was taken for."""
    times: Times | None = None


class Encoding(BaseModel):
    """How one of the user's columns became `width` features."""

    column: str
    width: int
    encode: StoredEncode = "number"
    fill: list[float] | None = None
    separator: str | None = None
    categories: Vocabulary = []
    missing_flag: bool | None = optional()
    """The last feature is 1 where the value is missing, and the others are then 0."""
    embedding_width: int | None = optional()
    """Where the features are a category's code, the width of the vector that a model learns for it."""
    hashed: bool | None = optional()
    """The categories were too many to list, so a value's code is its hash."""
    time_unit: TimeUnit | None = optional()
    time_format: str | None = optional()
    terms: list[int] | None = optional()
    """For TF-IDF, the hash of each feature's term."""
    idf: list[float] | None = optional()
    model: str | None = optional()
    """The name or the folder of a sentence-transformers model."""
    weights: str | None = optional()
    """A hash of that model's weights."""

    @property
    def num_codes(self) -> int:
        return CODE_BASE**2 if self.hashed else FIRST_CODE + len(self.categories)

    def difference(self, other: "Encoding") -> str | None:
        """Says how the same column's features mean something else in `other`, or returns None."""
        if self.encode != other.encode:
            return f"is encoded as {self.encode} in one and as {other.encode} in the other"
        if self.weights != other.weights:
            return "is encoded by another text model in each"
        if self.missing_flag != other.missing_flag:
            return "has a flag for missing values in only one"
        if self.width != other.width:
            return f"has width {self.width} in one and {other.width} in the other"
        if list(map(str, self.categories)) != list(map(str, other.categories)):
            return "has other categories in each"
        if self.embedding_width != other.embedding_width:
            return "has embeddings of another width in each"
        if (self.terms, self.idf) != (other.terms, other.idf):
            return "has other terms, or other weights of them, in each"
        if self.fill != other.fill and self.fill and other.fill:
            return "is filled with another value in each"
        return None


class Features(BaseModel):
    """How a table's columns became its one matrix of features."""

    encodings: list[Encoding]
    normalize: Literal["none", "row"] = "none"
    dtype: Literal["float32", "float16"] = "float32"

    @property
    def width(self) -> int:
        return sum(encoding.width for encoding in self.encodings)

    def list_positions(self) -> list[tuple[Encoding, range]]:
        """Returns each column's encoding, and the positions of its features."""
        stops = accumulate(encoding.width for encoding in self.encodings)
        return [
            (encoding, range(stop - encoding.width, stop)) for encoding, stop in zip(self.encodings, stops, strict=True)
        ]

    def difference(self, other: "Features") -> str | None:
        """Says the first way in which a value means something else in `other`, or returns None."""
        if self.normalize != other.normalize:
            return f"data.normalize is {self.normalize} in one and {other.normalize} in the other"
        for ours, theirs in zip_longest(self.encodings, other.encodings):
            if ours is None or theirs is None or ours.column != theirs.column:
                return f"the feature column {(ours or theirs).column!r} is in only one, or in another place"
            if difference := ours.difference(theirs):
                return f"the column {ours.column!r} {difference}"
        return None


class Schema(BaseModel):
    """What the columns of a node type, a relation or a set of graphs mean."""

    columns: list[str] = []
    features: Features | None = None
    sparse: bool | None = optional()
    """The column `feat` lists only the entries that are not 0. Only that of nodes ever does."""
    dimensions: int = 0
    """How many coordinates a position has, or 0 where there are none."""
    label: Literal["class", "multi", "number"] | None = None
    classes: Vocabulary = []
    splits: list[str] = []
    random_split: bool = False
    split_origin: int | str | None = optional()
    """Where a drawn split comes from: the seed of its hash, or the fingerprint of an older store that it copies."""
    folds: list[int] = []
    times: Times | None = optional()


class NodeType(Schema):
    """One type of node, or the graphs of a set."""

    name: str
    bounds: list[int]
    """Part p holds the nodes numbered from bounds[p] up to bounds[p + 1]."""
    id_type: str
    file: int | None = optional()
    """Which of a part's `nodes` files has its rows. In format 1, that of its own position."""

    @property
    def count(self) -> int:
        return self.bounds[-1]


class Relation(Schema):
    """One type of edge. Its edges lie in the part of their destination."""

    name: str
    src_type: str
    dst_type: str
    bounds: list[int]
    """Part p holds the edges numbered from bounds[p] up to bounds[p + 1]."""
    reverse_of: str | None
    self_loops: int
    cut: int
    file: int | None = optional()
    """Which of a part's `edges` files has its rows. In format 1, that of its own position."""
    list_bounds: list[int] | None = optional()
    """Part p has the neighbour lists numbered from list_bounds[p] up to list_bounds[p + 1]. A list is one node's
    in-edges in this relation. In format 1 every node has one."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.src_type, self.name, self.dst_type

    @property
    def count(self) -> int:
        return self.bounds[-1]


class File(BaseModel):
    """One file of the store, with the size and the checksum that it should have."""

    part: int
    role: FileRole
    index: int
    """Its number among the part's files of this role."""
    size: int
    crc32: int


class _NameIndex:
    """The positions of a manifest's node types and relations by their names, so that no look-up scans them all."""

    def __init__(self, node_types: list[NodeType], relations: list[Relation]) -> None:
        self.node_types = {node_type.name: index for index, node_type in enumerate(node_types)}
        self.relations = {relation.key: index for index, relation in enumerate(relations)}
        self.relations_named: dict[str, list[int]] = {}
        self.relations_into: dict[str, list[int]] = {}
        self.transposes: dict[int, int | None] = {}
        """For each reverse that the store added, its original, and the other way round."""
        for index, relation in enumerate(relations):
            for name in (relation.name, "__".join(relation.key)):
                self.relations_named.setdefault(name, []).append(index)
            self.relations_into.setdefault(relation.dst_type, []).append(index)
            if relation.reverse_of:
                original = self.relations.get((relation.dst_type, relation.reverse_of, relation.src_type))
                self.transposes[index] = original
                if original is not None:
                    self.transposes[original] = index


class Manifest(BaseModel):
    """All that is known about a store without opening its parts."""

    version: int = VERSION
    parts: int
    method: str
    directed: bool
    node_types: list[NodeType]
    relations: list[Relation]
    graphs: NodeType | None
    """Where the store is a set of small graphs, they are numbered and described as nodes are."""
    train_nodes: list[int]
    files: dict[str, File]
    tables: list[TableRecord] | None = optional()
    """The tables that it was built from. They are no part of the fingerprint."""

    @property
    def fingerprint(self) -> str:
        """Returns a hash of the content alone, so equal builds at different paths share it."""
        content = self.model_dump_json(exclude={"files", "tables"})
        content += "".join(file.model_dump_json() for file in self.files.values())
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    @property
    def times(self) -> Times | None:
        """Returns the unit and the range of all the store's times, or None where it records none."""
        schemas = [*self.node_types, *self.relations, *([self.graphs] if self.graphs else [])]
        ranges = [schema.times for schema in schemas if schema.times]
        if not ranges:
            return None
        first, last = min(times.first for times in ranges), max(times.last for times in ranges)
        return ranges[0].model_copy(update={"first": first, "last": last})

    @property
    def node_count(self) -> int:
        return sum(node_type.count for node_type in self.node_types)

    @cached_property
    def _index(self) -> "_NameIndex":
        return _NameIndex(self.node_types, self.relations)

    @property
    def has_reverses(self) -> bool:
        """Tells whether relations of their own hold the out-edges."""
        return bool(self._index.transposes)

    @property
    def undirected(self) -> bool:
        """Tells whether every edge has a mirror image in its own relation."""
        return not (self.directed or self.has_reverses)

    def find_node_type(self, name: str) -> int:
        """Returns the index of the node type with this name."""
        return self._index.node_types[name]

    def node_type(self, name: str) -> NodeType:
        return self.node_types[self._index.node_types[name]]

    def find_relation(self, key: tuple[str, str, str]) -> int | None:
        """Returns the index of the relation with this source type, name and destination type, if there is one."""
        return self._index.relations.get(key)

    def relations_into(self, ntype: str) -> list[int]:
        """Returns the indices of the relations whose destinations are of this type."""
        return list(self._index.relations_into.get(ntype, ()))

    def list_bounds(self, index: int) -> list[int]:
        """Returns the bounds of a relation's neighbour lists. They are its destinations' if every node has a list."""
        relation = self.relations[index]
        return relation.list_bounds or self.node_type(relation.dst_type).bounds

    def split_origin(self, table: Schema) -> int | str | None:
        """Returns a value that two tables share if their drawn splits agree on every id, or None for a given split."""
        if not table.random_split:
            return None
        return self.fingerprint if table.split_origin is None else table.split_origin

    def transpose_of(self, index: int) -> int | None:
        """Returns the relation that the store keeps this one's edges in the other way round, if there is one."""
        relation = self.relations[index]
        if self.undirected or relation.name == EXPANDER:
            return index
        return self._index.transposes.get(index)

    def relations_named(self, name: str, key: str) -> list[int]:
        """Returns the indices of the relations with this name, or with this `<source>__<name>__<target>`.

        `key` is the config's, for the message where there is none.
        """
        indices = list(self._index.relations_named.get(name, ()))
        if not indices:
            known = ", ".join(dict.fromkeys(relation.name for relation in self.relations))
            raise DataError(f"{key} names {name!r}, but the store's relations are {known:.500}")
        return indices

    def table(self, role: FileRole, index: int) -> NodeType | Relation:
        """Returns the description of the node type, the relation or the graphs whose files have this role."""
        if role == "graphs" and self.graphs:
            return self.graphs
        return self.relations[index] if role == "edges" else self.node_types[index]

    @classmethod
    def read(cls, root: Location) -> "Manifest":
        """Reads and checks the manifest of the store at `root`."""
        raw = read_manifest(root, KIND)
        if raw is None:
            raise DataError(f"there is no store at {root} ({MANIFEST} is missing); `ugnn partition` builds one")
        if raw.get("version") not in range(1, VERSION + 1):
            raise DataError(
                f"{root / MANIFEST} has format version {raw.get('version')}; this release reads 1 to {VERSION}"
            )
        verify_manifest(root, raw)
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise DataError(f"{root / MANIFEST} is damaged ({key}: {first['msg']})") from error


def part_folder(part: int) -> str:
    return f"part-{part:05d}"


def split_column(name: str) -> str:
    return f"split:{name}"


def relation_column(name: Literal["in_degree", "looped"], relation: int) -> str:
    """Names a column of the nodes that describes one relation. Format 1 stores it, and a job derives it."""
    return f"{name}:{relation}"


def is_labelled(labels: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows that have any label."""
    has_value = ~np.isnan(labels) if labels.dtype.kind == "f" else labels != UNLABELLED
    return has_value.reshape(len(labels), -1).any(1)
