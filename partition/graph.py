"""One rank's share of a graph in scratch files, between reading and writing.

The nodes of each type are numbered over all ranks, in the order they were read. Every rank has the same tables with
the same descriptions, and columns of the same types and shapes, even where it holds none of their rows.
"""

import numpy as np
from pydantic import BaseModel

from partition.external.budget import Size
from partition.external.sparse import SparseSpill
from partition.external.spill import Ids, Spill
from partition.external.team import Team
from partition.store.manifest import SPLITS, Schema, TableRecord, split_column


class ForeignKey(BaseModel):
    """A column of a node table that holds ids of the node type `target`, before they are looked up."""

    column: str
    target: str
    rows: Spill
    """The rows whose key is not null."""
    ids: Ids


class Nodes(BaseModel):
    """A consecutive range of the nodes of one type, or of the graphs of a set."""

    ids: Ids
    bounds: list[int]
    """Rank r holds the rows from `bounds[r]` up to `bounds[r + 1]`."""
    columns: dict[str, Spill] = {}
    description: Schema = Schema()
    foreign_keys: list[ForeignKey] = []
    sparse_features: SparseSpill | None = None
    """In place of the column `feat`."""

    @property
    def count(self) -> int:
        """Returns the number of rows on all ranks together."""
        return self.bounds[-1]

    def list_columns(self) -> list[str]:
        return [*self.columns, *(["feat"] if self.sparse_features else [])]

    def find_training_rows(self) -> np.ndarray:
        """Returns a mask of this rank's rows that train, going by the first split."""
        if not self.description.splits:
            return np.zeros(len(self.ids), bool)
        return self.columns[split_column(self.description.splits[0])].mapped() == SPLITS["train"]


class EdgeType(BaseModel):
    """One of the relations of an edge table."""

    name: str
    description: Schema = Schema()
    reverse_of: str | None = None


class Edges(BaseModel):
    """Any share of the rows of one edge table, in any order. `src` and `dst` hold their nodes' numbers, as int32."""

    src_type: str
    dst_type: str
    relations: list[EdgeType]
    """The table's relations, in the order of the manifest. They all have its columns."""
    src: Spill
    dst: Spill
    codes: Spill | None = None
    """Each row's position in `relations`, in any type of integer. With one relation there may be none."""
    columns: dict[str, Spill] = {}
    mirrored: bool = False
    """Whether rows without a reverse row are to be given one. Such a table has one relation."""

    @property
    def is_reverse(self) -> bool:
        """Tells whether it has the files of another table, with the ends swapped."""
        return self.relations[0].reverse_of is not None

    def reverse(self) -> "Edges":
        relations = [
            EdgeType(name=f"rev_{relation.name}", description=relation.description, reverse_of=relation.name)
            for relation in self.relations
        ]
        ends = {"src_type": self.dst_type, "dst_type": self.src_type, "src": self.dst, "dst": self.src}
        return self.model_copy(update={**ends, "relations": relations})


class Graph(BaseModel):
    """All that was read from the user's tables."""

    nodes: dict[str, Nodes] = {}
    edges: list[Edges] = []
    """The manifest lists their relations table after table."""
    graphs: Nodes | None = None
    """For a set of small graphs. Every node type then has the column `graph`, with its graphs' numbers."""
    directed: bool = False
    tables: list[TableRecord] = []

    @property
    def num_nodes(self) -> int:
        return sum(nodes.count for nodes in self.nodes.values())

    def measure(self, team: Team) -> Size:
        """Returns the size of the whole graph. Collective."""

        def sum_bytes(tables: list[Nodes] | list[Edges]) -> int:
            return sum(len(column) * column.row_bytes for table in tables for column in table.columns.values())

        tables = [*self.nodes.values(), *([self.graphs] if self.graphs else [])]
        sparse_bytes = sum(table.sparse_features.num_bytes for table in tables if table.sparse_features)
        id_bytes = sum(8 * len(table.ids) + len(table.ids.values) for table in tables)
        listed_edges = [edges for edges in self.edges if not edges.is_reverse]
        return Size(
            nodes=sum(table.count for table in tables),
            node_bytes=team.sum(sparse_bytes + sum_bytes(tables) + id_bytes),
            edges=team.sum(sum(len(edges.src) for edges in listed_edges)),
            edge_bytes=team.sum(sum_bytes(listed_edges)),
            relation_nodes=sum(self.nodes[edges.dst_type].count * len(edges.relations) for edges in self.edges),
        )
