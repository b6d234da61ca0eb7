"""A whole graph in memory, between reading and writing. Nodes are numbered in the order they were read."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from partition.manifest import SPLITS, Features


@dataclass
class Nodes:
    ids: pa.Array
    features: np.ndarray | None = None
    feature_schema: Features | None = None
    labels: np.ndarray | None = None
    """Positions in `classes`, or float32 where labels are numbers."""
    classes: list = field(default_factory=list)
    splits: dict[str, np.ndarray] = field(default_factory=dict)
    random_split: bool = False
    folds: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def in_training(self) -> np.ndarray:
        """Which nodes train, going by the first split."""
        if not self.splits:
            return np.zeros(len(self), bool)
        return next(iter(self.splits.values())) == SPLITS["train"]


@dataclass
class Edges:
    src_type: str
    name: str
    dst_type: str
    src: np.ndarray
    dst: np.ndarray
    data: dict[str, np.ndarray] = field(default_factory=dict)
    feature_schema: Features | None = None
    mirrored: bool = False
    """Whether rows without a reverse row are to be given one."""
    reverse_of: str | None = None


@dataclass
class Graph:
    nodes: dict[str, Nodes]
    edges: list[Edges]
    directed: bool

    def by_type(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Splits an array over all nodes, type after type."""
        ends = np.cumsum([len(nodes) for nodes in self.nodes.values()])
        return dict(zip(self.nodes, np.split(values, ends[:-1]), strict=True))
