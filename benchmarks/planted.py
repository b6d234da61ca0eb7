"""Raw tables of one graph, which can be divided into any number of relations, node types, classes or files.

The nodes lie in communities, which their features show through noise. Each of 1,500 kinds of edge leads from one
community to another. So the edges stay the same however they are divided, and a model can learn where they lead.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partition.arrays import to_arrow

COMMUNITIES = 100
_KINDS = 1500
_FEATURES = 32
_NOISE = 0.5


@dataclass(frozen=True)
class PlantedGraph:
    nodes: int = 100_000
    edges: int = 1_000_000
    relations: int = 1
    node_types: int = 1
    """With several, each is a run of communities, and each pair of types that an edge joins has one relation."""
    classes: int = 10
    """With 0 there are no labels, so links are predicted."""
    files: int = 1
    """How many files the edges' table has."""
    is_local: bool = True
    """Most kinds of edge stay in their community, and the rest lead to the next. Otherwise they lead to any."""

    def with_count(self, field: str, count: Any) -> "PlantedGraph":
        return replace(self, **{field: count})

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(0)
        size = self.nodes // COMMUNITIES
        communities = np.arange(COMMUNITIES).repeat(size)
        centres = rng.normal(size=(COMMUNITIES, _FEATURES))
        features = centres[communities] + _NOISE * rng.normal(size=(len(communities), _FEATURES))
        nodes = pa.table({"id": np.arange(len(communities)), "feat": to_arrow(features.astype(np.float32))})

        src_communities = np.arange(_KINDS) % COMMUNITIES
        shifts = np.arange(_KINDS) >= 0.8 * _KINDS if self.is_local else rng.integers(COMMUNITIES, size=_KINDS)
        dst_communities = (src_communities + shifts) % COMMUNITIES
        kinds = rng.integers(_KINDS, size=self.edges)
        src = src_communities[kinds] * size + rng.integers(size, size=self.edges)
        dst = dst_communities[kinds] * size + rng.integers(size, size=self.edges)
        edges = pa.table({"src": src, "dst": dst})
        if self.relations > 1:
            names = pa.array([f"r{number}" for number in range(self.relations)])
            edges = edges.append_column("relation", names.take(kinds % self.relations))

        folder.mkdir(parents=True)
        if self.node_types > 1:
            self._write_by_type(folder, nodes, edges)
        else:
            self._write_one_type(folder, nodes, edges)

    def _write_one_type(self, folder: Path, nodes: pa.Table, edges: pa.Table) -> None:
        if self.classes:
            nodes = nodes.append_column("label", self._name_classes(len(nodes)))
            # In a drawn split some small classes would be rare, and the run would choose another metric for them.
            splits = pa.array(["train", "val", "train", "test", "train"])
            nodes = nodes.append_column("split", splits.take(np.arange(len(nodes)) % len(splits)))
        pq.write_table(nodes, folder / "nodes.parquet")
        (folder / "edges").mkdir()
        for number, rows in enumerate(np.array_split(np.arange(len(edges)), self.files)):
            pq.write_table(edges.take(rows), folder / "edges" / f"{number:05d}.parquet")

    def _write_by_type(self, folder: Path, nodes: pa.Table, edges: pa.Table) -> None:
        """Only the first community has labels, so that the examples are the same for any number of types."""
        size = len(nodes) // self.node_types
        for number in range(self.node_types):
            table = nodes.slice(number * size, size)
            if number == 0 and self.classes:
                labels = self._name_classes(len(nodes) // COMMUNITIES)
                table = table.append_column("label", pa.concat_arrays([labels, pa.nulls(size - len(labels), "string")]))
            pq.write_table(table, folder / f"nodes_t{number}.parquet")
        type_pairs = edges["src"].to_numpy() // size * self.node_types + edges["dst"].to_numpy() // size
        for pair in np.unique(type_pairs).tolist():
            src_type, dst_type = divmod(pair, self.node_types)
            pq.write_table(edges.filter(type_pairs == pair), folder / f"edges_t{src_type}__to__t{dst_type}.parquet")

    def _name_classes(self, count: int) -> pa.Array:
        """Returns labels for so many nodes. A class is a run of them."""
        names = pa.array([f"c{number}" for number in range(self.classes)])
        return names.take(np.arange(count) * self.classes // count)
