"""Where in a store's files each table's rows lie. docs/store.md describes the format."""

from collections import defaultdict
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
        self._files = {"nodes": _list_files(nodes), "edges": _list_files(relations), "graphs": [0]}
        self._files["offsets"] = self._files["edges"] if manifest.version == 1 else [0] * len(relations)
        self._counts = {
            "nodes": [np.diff(table.bounds) for table in nodes],
            "edges": [np.diff(table.bounds) for table in relations],
            "graphs": [np.diff(manifest.graphs.bounds)] if manifest.graphs else [],
            "offsets": [1 + np.diff(manifest.list_bounds(index)) for index in range(len(relations))],
        }
        self._firsts = {role: _find_first_rows(self._files[role], counts) for role, counts in self._counts.items()}

    def find(self, part: int, role: FileRole, index: int) -> Place:
        """`index` says which node type or relation. A relation's offsets include the row that closes them."""
        first = self._firsts[role][index][part]
        return Place(self._files[role][index], int(first), int(self._counts[role][index][part]))


def _list_files(tables: Sequence[NodeType | Relation]) -> list[int]:
    return [index if table.file is None else table.file for index, table in enumerate(tables)]


def _find_first_rows(files: list[int], counts: list[np.ndarray]) -> list[np.ndarray]:
    """Returns, for each table, where its rows start in each part. The tables of a file follow each other."""
    rows_so_far: dict[int, np.ndarray] = defaultdict(lambda: np.zeros_like(counts[0]))
    firsts = []
    for file, rows in zip(files, counts, strict=False):
        firsts.append(rows_so_far[file])
        rows_so_far[file] = rows_so_far[file] + rows
    return firsts
