"""Sorts the edges into their parts, and writes the files `edges` and `offsets`.

All the relations that share a file go through one sort. Its keys number their neighbour lists by part, then by
relation, then by destination.
"""

import zlib
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from partition.arrays import to_arrow
from partition.caching import compiled
from partition.errors import DataError
from partition.external.batches import BatchSpill
from partition.external.csc import EdgeChunk, EdgeEnds, EdgeKeys, EdgeList, sort_edges
from partition.external.numbering import Numbering
from partition.external.routing import KeyShares
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Edges, Graph
from partition.store.layout import lists_every_node, number_files
from partition.store.manifest import File, Relation
from partition.store.write.draft import Draft
from partition.store.write.lists import (
    CUT,
    EDGES,
    LIST,
    LISTS,
    LOOPS,
    NUM_COUNTS,
    ListFinder,
    expand_lists,
    make_offsets_batch,
)


class EdgeWriter:
    """Writes all the relations: `write` for each file's index, then `write_offsets`, and then `describe`."""

    def __init__(self, work: Workspace, graph: Graph, numbering: Numbering) -> None:
        self._work = work
        self._tables = graph.edges
        self._numbering = numbering
        self._type_index = {name: index for index, name in enumerate(graph.nodes)}
        self._file_of_table = number_files(
            tuple((name, np.dtype(column.dtype), column.shape) for name, column in edges.columns.items())
            for edges in graph.edges
        )
        self.num_files = len(set(self._file_of_table))
        # These have a row for each relation, in the order of the manifest.
        num_relations = [len(edges.relations) for edges in graph.edges]
        self._files = np.array(self._file_of_table, np.int64).repeat(num_relations)
        ends = [(self._type_index[edges.src_type], self._type_index[edges.dst_type]) for edges in graph.edges]
        self._src_types, self._dst_types = np.array(ends, np.int64).reshape(-1, 2).repeat(num_relations, 0).T
        self._dst_bounds = numbering.bounds[self._dst_types]
        self._num_parts = numbering.bounds.shape[1] - 1
        self._counts = np.zeros((len(self._files), self._num_parts, NUM_COUNTS), np.int64)
        self._list_checksums = np.zeros((self.num_files, self._num_parts), np.int64)

    def write(self, draft: Draft, index: int) -> list[File]:
        """Writes the file of this index for every part, and returns this rank's share of the entries. Collective."""
        work = self._work
        tables = [edges for edges, file in zip(self._tables, self._file_of_table, strict=True) if file == index]
        relations = np.flatnonzero(self._files == index)
        num_lists = np.diff(self._dst_bounds[relations]).T
        list_starts = np.r_[0, num_lists.cumsum()]
        ranks, notes = draft.deal_unfinished(self._num_parts, "edges", index)
        columns = {name: column.read(0, 0) for name, column in tables[0].columns.items()}
        empty = _make_batch(EdgeChunk(np.empty(0, np.int32), np.empty(0, np.int64), columns))

        def join_parts() -> Iterator[tuple[int, BatchSpill, ListFinder]]:
            for part, chunks in groupby(self._sort(tables, relations, list_starts, ranks), lambda entry: entry[0]):
                rows = BatchSpill(work, empty)
                starts = list_starts[part * len(relations) :][: len(relations) + 1]
                sources = self._numbering.bounds[self._src_types[relations], part : part + 2]
                ends = np.column_stack([self._dst_bounds[relations, part], sources])
                finder = ListFinder(work, starts, ends, (self._src_types == self._dst_types)[relations])
                for _, chunk in chunks:
                    finder.add(chunk)
                    rows.append(_make_batch(chunk))
                yield part, rows, finder

        def write_part(joined: tuple[int, BatchSpill, ListFinder]) -> tuple[int, dict[str, Any]]:
            part, rows, finder = joined
            name, lists_name = (draft.name_file(part, role, index) for role in ("edges", "lists"))
            file = draft.write_batch(part, "edges", index, rows.mapped())
            rows.remove()
            lists_size, lists_checksum = draft.write_bytes(lists_name, finder.finish())
            note = {"file": file.model_dump(), "counts": finder.counts.tolist(), "lists": lists_checksum}
            draft.note(name, note, {name: file.size, lists_name: lists_size})
            return part, note

        files = []
        for part, note in [*notes.items(), *work.map(write_part, join_parts())]:
            files.append(File.model_validate(note["file"]))
            self._counts[relations, part] = note["counts"]
            self._list_checksums[index, part] = note["lists"]
        return files

    def _sort(
        self, tables: list[Edges], relations: np.ndarray, list_starts: np.ndarray, ranks: np.ndarray
    ) -> Iterator[tuple[int, EdgeChunk]]:
        """Yields the edges of this rank's parts. `list_starts` has the first list of each part and relation."""
        numbering = self._numbering
        keys = EdgeKeys(int(list_starts[-1]), int(numbering.bounds[self._src_types[relations], -1].max()))
        # [parts, relations]: what turns a destination's number into that of its list.
        shifts = list_starts[:-1].reshape(self._num_parts, -1) - self._dst_bounds[relations, :-1].T
        shifts = np.ascontiguousarray(shifts)

        def read_ends(edges: Edges, first_relation: int, first: int, last: int) -> list[EdgeEnds]:
            dst_type = self._type_index[edges.dst_type]
            src = numbering.get_new_numbers(self._type_index[edges.src_type]).take(edges.src.read(first, last))
            dst = numbering.get_new_numbers(dst_type).take(edges.dst.read(first, last))
            ends = [EdgeEnds(src, dst), EdgeEnds(dst, src)][: 1 + edges.mirrored]
            if len(relations) == 1:  # The lists are numbered as their destinations are.
                return ends
            places = np.full(last - first, first_relation, np.int32)
            if edges.codes is not None:
                places += edges.codes.read(first, last).astype(np.int32)
            bounds = numbering.bounds[dst_type]
            return [EdgeEnds(one, _number_lists(other, places, bounds, shifts)) for one, other in ends]

        first_relations = np.cumsum([0, *(len(edges.relations) for edges in tables)]).tolist()
        lists = [
            EdgeList(len(edges.src), partial(read_ends, edges, first_relation), edges.columns, edges.mirrored)
            for edges, first_relation in zip(tables, first_relations, strict=False)
        ]
        shares = _share_parts(self._work.team.rank, list_starts[:: len(relations)] << keys.shift, ranks)
        return sort_edges(self._work, "writing edges", lists, keys, shares)

    def collect_counts(self) -> None:
        """Tells every rank what the others have counted in their parts. Collective."""
        self._counts = self._work.team.reduce(np.add, self._counts)
        self._list_checksums = self._work.team.reduce(np.add, self._list_checksums)
        self._edge_bounds = _accumulate_over_parts(self._counts[:, :, EDGES])
        num_found = self._counts[:, :, LISTS]
        num_nodes = np.diff(self._dst_bounds)
        self._num_listed = np.where(lists_every_node(num_found, num_nodes), num_nodes, num_found)

    def write_offsets(self, draft: Draft, part: int) -> File:
        """Writes a part's `offsets`, from the lists that were left beside each of its `edges` files."""
        work = self._work
        lists = work.spill()
        for index in range(self.num_files):
            self._copy_lists(draft, part, index, lists)
        by_file = self._files.argsort(kind="stable")
        num_found = self._counts[by_file, part, LISTS]
        found = np.empty((len(by_file), 2), np.int64)
        found[by_file] = np.column_stack([num_found.cumsum() - num_found, num_found.cumsum()])
        nodes, edges = (bounds[:, part : part + 2].copy() for bounds in (self._dst_bounds, self._edge_bounds))
        num_listed = self._num_listed[:, part].copy()
        rows = BatchSpill(work, make_offsets_batch(np.empty(0, LIST)))
        for batch in expand_lists(work, lists.mapped().view(LIST), found, nodes, edges, num_listed):
            rows.append(batch)
        lists.remove()
        file = draft.write_batch(part, "offsets", 0, rows.mapped())
        rows.remove()
        return file

    def _copy_lists(self, draft: Draft, part: int, index: int, lists: Spill) -> None:
        staged = draft.publication.staged(draft.name_file(part, "lists", index))
        checksum = 0
        with staged.open() as file:
            while block := file.read(self._work.budget.chunk_bytes):
                checksum = zlib.crc32(block, checksum)
                lists.append(np.frombuffer(block, np.uint8))
        if checksum != self._list_checksums[index, part]:
            raise DataError(f"{staged} has changed since it was written; the same command writes the parts anew")

    def describe(self) -> list[Relation]:
        """Returns the relations for the manifest."""
        relations = [(edges, relation) for edges in self._tables for relation in edges.relations]
        list_bounds = _accumulate_over_parts(self._num_listed)
        totals = self._counts.sum(1)
        return [
            Relation(
                **dict(relation.description),
                name=relation.name,
                reverse_of=relation.reverse_of,
                src_type=edges.src_type,
                dst_type=edges.dst_type,
                file=self._files[index],
                bounds=self._edge_bounds[index].tolist(),
                list_bounds=list_bounds[index].tolist(),
                cut=totals[index, CUT],
                self_loops=totals[index, LOOPS],
            )
            for index, (edges, relation) in enumerate(relations)
        ]


def _make_batch(chunk: EdgeChunk) -> pa.RecordBatch:
    return pa.record_batch({name: to_arrow(values) for name, values in {"src": chunk.src, **chunk.data}.items()})


def _accumulate_over_parts(counts: np.ndarray) -> np.ndarray:
    return np.column_stack([np.zeros(len(counts), np.int64), counts.cumsum(1)])


def _share_parts(rank: int, key_bounds: np.ndarray, ranks: np.ndarray) -> KeyShares:
    """Part p has the keys from `key_bounds[p]` up to `key_bounds[p + 1]`, and goes to `ranks[p]`."""
    segments = {part: tuple(key_bounds[part : part + 2].tolist()) for part in np.flatnonzero(ranks == rank).tolist()}
    return KeyShares(key_bounds, ranks, segments)


@compiled(inline="always")
def _find_range(bounds: np.ndarray, value: int) -> int:
    """Returns the last range that starts at or below the value. It has no branch that depends on the value."""
    found = 0
    count = len(bounds) - 1
    while count > 1:
        half = count >> 1
        found += half * (bounds[np.uint64(found + half)] <= value)
        count -= half
    return found


@compiled
def _number_lists(dst: np.ndarray, relations: np.ndarray, bounds: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    lists = np.empty(len(dst), np.int64)
    for row in range(len(dst)):
        lists[row] = dst[row] + shifts[_find_range(bounds, dst[row]), relations[row]]
    return lists
