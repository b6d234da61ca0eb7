"""Passes over a rank's share of a source's files, and yields the cells that each field is made of."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig, NodeTableConfig
from partition.errors import DataError
from partition.external.team import Team
from partition.files.location import Location
from partition.ingest.agreement import require_same_files
from partition.ingest.arrow import is_text, simplify, to_mask
from partition.ingest.cells import AS_IS, Cells
from partition.ingest.feeds import Cursor, NpyFeed
from partition.ingest.missing import null_missing
from partition.ingest.picks import Picks
from partition.ingest.shares import Piece, take_share
from partition.ingest.sources import Pick, Source
from partition.ingest.tables import Batches, Table

Fields = dict[str, list[Cells]]
"""A batch: for each field, the cells of its columns."""

_ENDS = ("src", "dst")
_PEEK_ROWS = 64
_COUNTED_ROWS = 1 << 16


def _list_distinct(picks: Picks) -> list[Pick]:
    return list(dict.fromkeys(pick for columns in picks.values() for pick in columns))


def _list_positions(picks: Picks) -> list[int]:
    return [pick for pick in _list_distinct(picks) if isinstance(pick, int)] or [0]


def count_rows(cells: Fields) -> int:
    return len(next(iter(cells.values()))[0].values)


class _WholeTable(Piece):
    """All the rows of a table, even of one that lies on several ranks."""

    def batches(self, positions: list[int], rows: int) -> Batches:
        """Yields copies. The first rows are kept for the whole build, and a slice would keep its whole block."""
        for block in self.table.batches(positions, rows):
            for first in range(0, len(block[0]), rows):
                yield [pa.concat_arrays([simplify(column.slice(first, rows))]) for column in block]


class Scanner:
    """Reads a source's cells, without the edges that lack an end. Its constructor is a collective."""

    def __init__(
        self, team: Team, source: Source, picks: list[Picks], data: DataConfig, listed: Collection[str]
    ) -> None:
        """`picks` are those of each table. `listed` are those of an edge table's ends whose nodes have a table."""
        self._team = team
        self._source = source
        self._picks = picks
        self._data = data
        self._listed = listed
        self.num_dropped = 0
        """How many edges this rank's last pass left out for a missing end."""
        self.rows_before = 0
        """How many rows the lower ranks yield in a pass, once `number_rows` has counted them."""
        paths = [pick for pick in _list_distinct(picks[0]) if isinstance(pick, str)] if picks else []
        self.arrays = {path: NpyFeed(Location.of(path)) for path in paths}
        for array in self.arrays.values():
            require_same_files(team, source.key, [array.file], array.file)
        self._pieces = take_share(team, source.tables)
        self.estimated_rows = sum(piece.estimated_rows for piece in self._pieces)
        self._first_array_row = 0
        if self.arrays and team.size > 1:
            self._align_arrays()

    def _align_arrays(self) -> None:
        """Finds the row of the .npy files at which this rank starts."""
        counts = [piece.count_rows(_list_positions(self._picks[piece.index]), _COUNTED_ROWS) for piece in self._pieces]
        bounds = self._team.find_bounds(sum(counts))
        self._check_arrays(bounds[-1], finished=False)
        self._check_arrays(bounds[-1], finished=True)
        self._first_array_row = bounds[self._team.rank]

    def number_rows(self, fields: list[str], rows: int) -> None:
        """Counts the rows of the lower ranks, so that `Cells.rows_before` runs through them all. Collective."""
        team = self._team
        is_last = team.rank == team.size - 1
        count = 0 if is_last else sum(count_rows(cells) for _, cells in self.scan(fields, rows))
        self.rows_before = team.find_bounds(count)[team.rank]

    def peek(self) -> Fields:
        """Returns the first rows of the whole source, which are the same on every rank. Collective."""
        pieces: list[Piece] = [_WholeTable(index, table) for index, table in enumerate(self._source.tables)]
        with closing(self._scan(pieces, 0, list(self._picks[0]) if pieces else [], _PEEK_ROWS)) as batches:  # type: ignore[type-var]
            return next(batches, (None, {}))[1]

    def scan(self, fields: list[str], rows: int) -> Iterator[tuple[Table, Fields]]:
        """Yields the fields of this rank's rows, `rows` at a time. The ids come too: messages name rows by them."""
        num_before = self.rows_before
        for table, cells in self._scan(self._pieces, self._first_array_row, fields, rows):
            for column in chain.from_iterable(cells.values()):
                column.rows_before = num_before
            yield table, cells
            num_before += count_rows(cells)

    def take_earlier_marks(self) -> bool:
        """Takes the decimal mark that a lower rank met in the same file, and tells if it differs. Collective."""
        if not any(table.decimal_comma for table in self._source.tables):
            return False
        shared = {piece.index: piece.table for piece in self._pieces if piece.table.decimal_comma}
        met = self._team.gather_json([(index, list(table.marks)) for index, table in shared.items() if table.marks])
        for index, marks in chain.from_iterable(met[: self._team.rank]):
            if index in shared and shared[index].marks - set(marks):
                shared[index].marks = set(marks)
                return True
        return False

    def _scan(self, pieces: list[Piece], num_read: int, fields: list[str], rows: int) -> Iterator[tuple[Table, Fields]]:
        """`num_read` is the row of the .npy files that goes with the first of the pieces."""
        first_picks = self._picks[0] if self._picks else {}
        keys = ("id", *_ENDS) if self._data.dangling == "drop" else ("id",)
        fields = list(dict.fromkeys([name for name in keys if name in first_picks] + fields))
        self.num_dropped = 0
        wanted = _list_distinct({name: first_picks[name] for name in fields})
        cursors = {path: Cursor(array, rows, num_read) for path, array in self.arrays.items() if path in wanted}
        for piece in pieces:
            picks = {name: self._picks[piece.index][name] for name in fields}
            positions = _list_positions(picks)
            wrap_cells = partial(
                self._wrap_cells, piece.table, picks, partial(piece.count_rows_before, positions, rows)
            )
            row_in_piece = 0
            for block in piece.batches(positions, rows):
                for first in range(0, len(block[0]), rows):
                    count = min(rows, len(block[0]) - first)
                    values: dict[Pick, Any] = {}
                    for position, column in zip(positions, block, strict=True):
                        values[position] = column.slice(first, count)
                    values |= {path: cursor.take(count) for path, cursor in cursors.items()}
                    self._check_arrays(num_read + count, finished=False)
                    cells = wrap_cells(values, range(row_in_piece, row_in_piece + count))
                    kept = self._find_whole_edges(cells) if "src" in cells else None
                    if kept is not None:
                        values = {pick: simplify(column).take(kept) for pick, column in values.items()}
                        cells = wrap_cells(values, row_in_piece + kept)
                    if count_rows(cells):
                        yield piece.table, cells
                    num_read += count
                    row_in_piece += count
        self._check_arrays(num_read, finished=self._team.size == 1)

    def _find_whole_edges(self, cells: Fields) -> np.ndarray | None:
        """Returns the rows that have both ends, or None if all do."""
        missing = {end: cells[end][0].find_missing_ids(doubtful=end not in self._listed) for end in _ENDS}
        either: pa.Array = reduce(pc.or_, missing.values())
        if not either.true_count:
            return None
        if self._data.dangling == "error":
            first_row = pc.index(either, True).as_py()
            end = next(end for end in _ENDS if missing[end][first_row].as_py())
            (column,) = cells[end]
            reason = "an end is missing"
            if self._source.key.startswith("data."):
                reason += "; data.dangling=drop leaves such edges out"
            if is_text(column.values) and column.values[first_row].is_valid:
                reason += AS_IS
            column.refuse(missing[end], reason)
        self.num_dropped += either.true_count
        return np.flatnonzero(~to_mask(either))

    def _wrap_cells(
        self,
        table: Table,
        picks: Picks,
        count_rows_before: Callable[[], int],
        values: dict[Pick, Any],
        rows: range | np.ndarray,
    ) -> Fields:
        """Wraps a batch's columns as each field's `Cells`. `rows` are their row numbers in their piece of the table."""
        noun = "node" if isinstance(self._source.config, NodeTableConfig) else "graph"

        def name_row(field: str, row: int) -> str:
            row_id = values[picks["id"][0]][row].as_py() if "id" in picks and field != "id" else None
            return f"row {count_rows_before() + rows[row] + 1}" if row_id is None else f"{noun} {row_id!r:.80}"

        def make_cells(field: str, pick: Pick) -> Cells:
            name = table.name(pick) if isinstance(pick, int) else pick
            column = null_missing(simplify(values[pick]), self._source.config.missing)
            return Cells(table, name, column, partial(name_row, field), self._data.verbatim)

        return {field: [make_cells(field, pick) for pick in columns] for field, columns in picks.items()}

    def _check_arrays(self, rows: int, finished: bool) -> None:
        """Refuses a .npy file that has fewer rows than were read or, once `finished`, more."""
        for path, array in self.arrays.items():
            if rows > array.shape[0] or (finished and rows < array.shape[0]):
                more = f"{rows:,}" if finished else "more"
                raise DataError(f"{path} has {array.shape[0]:,} rows, but {self._source.config.origin} has {more}")
