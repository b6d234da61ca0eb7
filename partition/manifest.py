"""What a store says about itself. docs/store.md describes the format."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ValidationError

from partition.errors import DataError
from partition.location import Location
from partition.publish import MANIFEST, read_manifest

KIND = "store"
VERSION = 1
SPLITS = {"train": 1, "val": 2, "test": 3}  # 0: in none of them
UNLABELLED = -1

FileRole = Literal["nodes", "clusters", "offsets", "edges"]


class Features(BaseModel):
    columns: list[str]
    width: int
    normalize: str = "none"


class NodeType(BaseModel):
    name: str
    bounds: list[int]
    """Part p holds the nodes numbered from bounds[p] up to bounds[p + 1]."""
    id_type: str
    features: Features | None
    label: Literal["class", "number"] | None
    classes: list[bool] | list[int] | list[str]
    splits: list[str]
    random_split: bool
    folds: list[int]

    @property
    def count(self) -> int:
        return self.bounds[-1]


class Relation(BaseModel):
    name: str
    src_type: str
    dst_type: str
    bounds: list[int]
    """Part p holds the edges numbered from bounds[p] up to bounds[p + 1]."""
    columns: list[str]
    features: Features | None
    reverse_of: str | None
    self_loops: int
    cut: int

    @property
    def key(self) -> tuple[str, str, str]:
        return self.src_type, self.name, self.dst_type

    @property
    def count(self) -> int:
        return self.bounds[-1]


class File(BaseModel):
    part: int
    role: FileRole
    index: int
    """Which node type, or which relation."""
    size: int
    crc32: int


class Manifest(BaseModel):
    version: int = VERSION
    parts: int
    method: str
    directed: bool
    node_types: list[NodeType]
    relations: list[Relation]
    train_nodes: list[int]
    files: dict[str, File]

    @property
    def fingerprint(self) -> str:
        """Depends on content alone, so equal builds at different paths share it."""
        content = self.model_dump_json(exclude={"files"}) + "".join(f.model_dump_json() for f in self.files.values())
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def node_type(self, name: str) -> NodeType:
        return {node_type.name: node_type for node_type in self.node_types}[name]

    @classmethod
    def read(cls, root: Location) -> "Manifest":
        raw = read_manifest(root, KIND)
        if raw is None:
            raise DataError(f"there is no store at {root} ({MANIFEST} is missing); `ugnn partition` builds one")
        if raw.get("version") != VERSION:
            raise DataError(
                f"the store at {root} has format version {raw.get('version')}; this release reads version {VERSION}"
            )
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


def relation_column(name: Literal["in_degree", "out_degree", "looped"], relation: int) -> str:
    """A column of the node files that describes one relation over the whole graph."""
    return f"{name}:{relation}"
