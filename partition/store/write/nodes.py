"""Writes the ids and columns of the nodes, or of the graphs of a set, in the store's order."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from partition.external.batches import BatchSpill, RowShuffle, map_column
from partition.external.numbering import Numbering
from partition.external.workspace import Workspace
from partition.graph import Nodes
from partition.store.layout import number_files
from partition.store.manifest import File, FileRole
from partition.store.write.draft import Draft


class NodeWriter:
    """Writes the files of one role. All the node types that have the same columns are sorted together."""

    def __init__(
        self, work: Workspace, role: FileRole, tables: list[Nodes], numbering: Numbering, graphs: np.ndarray | None
    ) -> None:
        """For the nodes of a set, `graphs` has each graph's new number."""
        self._work = work
        self.role = role
        self._tables = tables
        self._numbering = numbering
        self._graphs = graphs
        self._empty_batches = [self._read_rows(ntype, 0, 0) for ntype in range(len(tables))]
        self.file_of_type = number_files(tuple(batch.schema) for batch in self._empty_batches)
        self.num_files = len(set(self.file_of_type))

    def _read_rows(self, ntype: int, first: int, last: int) -> pa.RecordBatch:
        """Returns some of this rank's rows, with the columns that the store gives them."""
        nodes = self._tables[ntype]
        id_type = pa.large_string() if nodes.ids.type == "string" else pa.type_for_alias(nodes.ids.type)
        columns = {"id": nodes.ids.mapped()[first:last].cast(id_type)}
        columns |= {name: map_column(spill)[first:last] for name, spill in nodes.columns.items()}
        if self._graphs is not None:
            columns["graph"] = pa.array(self._graphs[nodes.columns["graph"].read(first, last)])
        if nodes.sparse_features:
            columns["feat"] = map_column(nodes.sparse_features)[first:last]
        return pa.record_batch(columns)

    def write(self, draft: Draft, index: int) -> list[File]:
        """Writes the file of this index for every part, and returns this rank's share of the entries. Collective."""
        work = self._work
        ntypes = [ntype for ntype, file in enumerate(self.file_of_type) if file == index]
        empty = self._empty_batches[ntypes[0]]
        bounds = self._numbering.part_positions
        ranks, notes = draft.deal_unfinished(len(bounds) - 1, self.role, index)

        def read_chunk(spans: list[tuple[int, int, int]]) -> tuple[np.ndarray, pa.RecordBatch]:
            positions = []
            batches = []
            for place, first_byte, last_byte in spans:
                nodes = self._tables[ntypes[place]]
                first, last = _find_rows(nodes, first_byte, last_byte)
                start = nodes.bounds[work.team.rank]
                positions.append(self._numbering.find_positions(ntypes[place], start + first, start + last))
                batches.append(self._read_rows(ntypes[place], first, last))
            return np.concatenate(positions), batches[0] if len(batches) == 1 else pa.concat_batches(batches)

        shuffle = RowShuffle(work, empty, bounds, ranks)
        sizes = [_RowSizes(self._tables[ntype]).total for ntype in ntypes]
        shuffle.send(f"sorting {self.role}", work.pack_spans(sizes, 1), read_chunk)

        def join_parts() -> Iterator[tuple[int, BatchSpill]]:
            for part in shuffle.parts:
                rows = BatchSpill(work, empty)
                for batch in shuffle.receive(part):
                    rows.append(batch)
                yield part, rows

        def write_part(joined: tuple[int, BatchSpill]) -> File:
            part, rows = joined
            file = draft.write_batch(part, self.role, index, rows.mapped())
            rows.remove()
            name = draft.name_file(part, self.role, index)
            draft.note(name, file.model_dump(), {name: file.size})
            return file

        files = [File.model_validate(note) for note in notes.values()]
        with work.watch(f"writing {self.role}") as report_progress:
            for done, file in enumerate(work.map(write_part, join_parts()), 1):
                files.append(file)
                report_progress(done / len(shuffle.parts))
        return files


class _RowSizes:
    """Counts the bytes of a rank's rows, which differ where there are text ids or sparse features."""

    def __init__(self, nodes: Nodes) -> None:
        self._fixed_bytes = 32 + sum(column.row_bytes for column in nodes.columns.values())  # with an id and an order
        self._offsets = []
        if nodes.ids.offsets is not None:
            self._offsets.append((nodes.ids.offsets.mapped(), 1))
        if sparse := nodes.sparse_features:
            self._offsets.append((sparse.offsets.mapped(), sparse.indices.row_bytes + sparse.values.row_bytes))
        self.total = self.count_before(len(nodes.ids))

    def count_before(self, row: int) -> int:
        return row * self._fixed_bytes + sum(int(offsets[row]) * size for offsets, size in self._offsets)


def _find_rows(nodes: Nodes, first_byte: int, last_byte: int) -> tuple[int, int]:
    """Returns the run of rows that start within these bytes."""
    rows = range(len(nodes.ids))
    count_before = _RowSizes(nodes).count_before
    return bisect_left(rows, first_byte, key=count_before), bisect_left(rows, last_byte, key=count_before)
