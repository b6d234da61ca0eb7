"""Divides the rows of a source's tables among the ranks. Each gets a consecutive range, so rows keep their order."""

from dataclasses import dataclass

from partition.errors import DataError
from partition.external.team import Team
from partition.ingest.tables import Batches, Table, limit_rows

LEAST_TEXT_ROWS = 1024
"""A cell of text is read in the light of its neighbours, as `7.0` is among other numbers, so pieces are not tiny."""


@dataclass
class Piece:
    """Consecutive rows of the source's table number `index`."""

    index: int
    table: Table
    first: int = 0
    last: int | None = None
    """None stands for the table's end, since its `rows` may be an estimate."""
    lines: Table | None = None
    """Where a text file is cut by its bytes, the table of these. `first` and `last` then only say about where."""

    @property
    def is_whole(self) -> bool:
        return self.first == 0 and self.last is None

    @property
    def estimated_rows(self) -> int:
        return (self.last or self.table.rows) - self.first

    def batches(self, positions: list[int], rows: int) -> Batches:
        if self.lines is None:
            batches = self.table.batches_from(self.first, positions, rows)
            yield from batches if self.last is None else limit_rows(batches, self.last - self.first)
            return
        try:
            yield from self.lines.batches(positions, rows)
        except DataError:
            _count_rows(self.table.batches(positions, rows))  # This refuses it again, by its line in the whole file.
            raise

    def count_rows(self, positions: list[int], rows: int) -> int:
        return self.estimated_rows if self.table.is_counted else _count_rows(self.batches(positions, rows))

    def count_rows_before(self, positions: list[int], rows: int) -> int:
        """Returns the number of its first row in the table. That may take a pass over the file, so it is for errors."""
        if self.lines is None or not self.first:
            return self.first
        earlier = self.table.cut_lines(0, self.first)
        assert earlier is not None
        earlier.align_with_rows(False, earlier.follow_quotes()[0])
        return _count_rows(earlier.batches(positions, rows))


def _count_rows(batches: Batches) -> int:
    return sum(len(batch[0]) for batch in batches)


def take_share(team: Team, tables: list[Table]) -> list[Piece]:
    """Returns this rank's pieces of the tables. Collective."""
    share = team.share(sum(table.rows for table in tables))
    pieces = []
    num_before = 0
    for index, table in enumerate(tables):
        first, last = (_choose_cut(table, row - num_before) for row in (share.start, share.stop))
        if first < last:
            pieces.append(Piece(index, table, first, last if last < table.rows else None))
        num_before += table.rows
    if not all(table.is_counted for table in tables):
        _cut_by_bytes(team, [piece for piece in pieces if not piece.is_whole])
    return pieces


def _cut_by_bytes(team: Team, pieces: list[Piece]) -> None:
    """Gives each piece its `lines`, if all the ranks that share its file can cut it. Collective.

    Otherwise each parses the file from its start, and passes over the rows of the others. Whether a cut lies inside a
    quoted cell depends on all the bytes before it, so each rank follows the quotes of its own for both cases.
    """
    cuts = {piece.index: piece.table.cut_lines(piece.first, piece.last or piece.table.rows) for piece in pieces}
    endings = {}
    for piece in pieces:
        lines = cuts[piece.index]
        endings[str(piece.index)] = lines and (lines.follow_quotes() if piece.last else (False, False))
    endings_by_rank = team.gather_json(endings)
    for piece in pieces:
        file_endings = [others.get(str(piece.index), (False, True)) for others in endings_by_rank]
        lines = cuts[piece.index]
        if lines is None or None in file_endings:
            continue
        starts_in_quotes = False
        for ending in file_endings[: team.rank]:
            starts_in_quotes = ending[starts_in_quotes]
        lines.align_with_rows(starts_in_quotes, file_endings[team.rank][starts_in_quotes])
        piece.lines = lines


def _choose_cut(table: Table, row: int) -> int:
    """Returns the nearest row at which the table may be cut."""
    row = min(max(int(row), 0), table.rows)
    if table.is_counted:
        return row
    num_runs = max(table.rows // LEAST_TEXT_ROWS, 1)
    return round(row * num_runs / table.rows) * table.rows // num_runs
