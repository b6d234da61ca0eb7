"""Where in a store's files each table's rows lie. docs/store.md describes the format."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from partition.store.manifest import FileRole, Manifest, NodeType, Relation


class Place(NamedTuple):
    """The rows of one table in one part: `count` of them from `first` on, in the file of this `index`."""

    index: int  # type: ignore[assignment]
    first: int
    count: int  # type: ignore[assignment]


def number_files(column_types: Iterable[Hashable]) -> list[int]:
    """Returns each table's file, given the names and types of its columns. Tables that agree in those share a file."""
    files: dict[Hashable, int] = {}
    return [files.setdefault(columns, len(files)) for columns in column_types]


def lists_every_node(num_with_edges: int | np.ndarray, num_nodes: int | np.ndarray) -> bool | np.ndarray:
    """Tells whether a part lists all its nodes for a relation. That at most doubles the rows, and saves a search."""
    return 2 * num_with_edges >= num_nodes


class Layout:
    """Finds a table in the files of either format. In format 1, every table has files of its own."""

    def __init__(self, manifest: Manifest) -> None:
        nodes, relations = manifest.node_types, manifest.relations
        self.files = {"nodes": _list_files(nodes), "edges": _list_files(relations), "graphs": [0]}
        """By role, the index of each table's file."""
        self.files["offsets"] = self.files["edges"] if manifest.version == 1 else [0] * len(relations)
        bounds = {
            "nodes": [table.bounds for table in nodes],
            "edges": [table.bounds for table in relations],
            "graphs": [manifest.graphs.bounds] if manifest.graphs else [],
            "offsets": [manifest.list_bounds(index) for index in range(len(relations))],
        }
        self.bounds = {role: np.array(rows, np.int64).reshape(-1, manifest.parts + 1) for role, rows in bounds.items()}
        """By role, [tables, parts + 1]. Those of `offsets` are the bounds of the neighbour lists."""
        self.counts = {role: np.diff(rows) + (role == "offsets") for role, rows in self.bounds.items()}
        self.firsts = {role: _find_first_rows(self.files[role], counts) for role, counts in self.counts.items()}
        """This and `counts` are, by role, [tables, parts]: where a table's rows start in its file, and how many."""

    def find(self, part: int, role: FileRole, index: int) -> Place:
        """`index` says which node type or relation. A relation's offsets include the row that closes them."""
        first = self.firsts[role][index, part]
        return Place(self.files[role][index], int(first), int(self.counts[role][index, part]))


def _list_files(tables: Sequence[NodeType | Relation]) -> list[int]:
    return [index if table.file is None else table.file for index, table in enumerate(tables)]


def _find_first_rows(files: list[int], counts: np.ndarray) -> np.ndarray:
    """Returns, for each table, where its rows start in each part. The tables of a file follow each other."""
    firsts = np.zeros_like(counts)
    latest: dict[int, int] = {}
    for table, file in enumerate(files[: len(counts)]):
        if file in latest:
            firsts[table] = firsts[latest[file]] + counts[latest[file]]
        latest[file] = table
    return firsts
