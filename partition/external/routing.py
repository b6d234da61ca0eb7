"""Sends the records of a sorted run to the ranks that their keys belong to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from partition.caching import compiled
from partition.external.team import Team

Records = tuple[np.ndarray, np.ndarray]
"""Non-negative 64-bit keys, and a row of bytes for each. The rows may have no width."""

KeyRange = tuple[int, int]
"""The keys from one even number up to another."""


@dataclass
class KeyShares:
    """Which keys each rank gets: those from `bounds[i]` up to `bounds[i + 1]` go to `ranks[i]`, or nowhere if -1."""

    bounds: np.ndarray
    ranks: np.ndarray
    segments: dict[int, KeyRange]
    """This rank's keys lie in these ranges, which have numbers. A segment's files go as soon as it has been merged."""


def route_run(team: Team, shares: KeyShares, run: Records, round_bytes: int) -> Iterator[list[Records]]:
    """Yields, round after round, a sorted piece from each rank. All are for this one. Collective.

    A rank gets about `round_bytes` in a round, even if the others have nothing for anyone else.
    """
    keys, rows = run
    row_bytes = rows.shape[1]
    # The run is read as if its ranges were in the order of their ranks, with this rank's last, since those stay.
    places = np.searchsorted(keys, shares.bounds)
    wanted = np.flatnonzero((shares.ranks >= 0) & (np.diff(places) > 0))
    ranks = shares.ranks[wanted]
    order = np.where(ranks == team.rank, team.size, ranks).argsort(kind="stable")
    starts = places[wanted[order]]
    lengths = np.diff(places)[wanted[order]]
    records_before = np.r_[0, lengths.cumsum()]
    counts = np.bincount(ranks[order], lengths, team.size).astype(np.int64)
    is_other = np.arange(team.size) != team.rank
    firsts = (counts * is_other).cumsum() - counts * is_other
    firsts[team.rank] = counts[is_other].sum()

    def copy_records(spans: np.ndarray) -> Records:
        count = int(np.diff(spans).sum())
        piece = np.empty(count, np.int64), np.empty((count, row_bytes), np.uint8)
        _copy_spans(keys, 1, starts, records_before, spans, piece[0])
        if row_bytes:
            _copy_spans(rows.reshape(-1), row_bytes, starts, records_before, spans, piece[1].reshape(-1))
        return piece

    num_rounds = team.count_rounds(counts * (8 + row_bytes), round_bytes)
    for turn in range(num_rounds):
        spans = np.column_stack([firsts + counts * turn // num_rounds, firsts + counts * (turn + 1) // num_rounds])
        sending = (spans[:, 1] - spans[:, 0]) * is_other
        outgoing = copy_records(spans[is_other])
        received_keys, receiving = team.exchange(outgoing[0], sending)
        received_rows = team.exchange(outgoing[1], sending)[0] if row_bytes else np.empty((receiving.sum(), 0), "u1")
        cuts = receiving.cumsum()[:-1]
        pieces = list(zip(np.split(received_keys, cuts), np.split(received_rows, cuts), strict=True))
        pieces[team.rank] = copy_records(spans[~is_other])
        yield pieces


@compiled
def _copy_spans(
    values: np.ndarray, width: int, starts: np.ndarray, records_before: np.ndarray, spans: np.ndarray, out: np.ndarray
) -> None:
    """Copies some spans of the records, as they would be numbered if the ranges at `starts` followed each other.

    A record is `width` values.
    """
    num_copied = 0
    index = 0
    for span in range(len(spans)):
        record, last = spans[span, 0], spans[span, 1]
        while record < last:
            while records_before[index + 1] <= record:
                index += 1
            count = min(last, records_before[index + 1]) - record
            source = values[(starts[index] + record - records_before[index]) * width :]
            target = out[num_copied * width :]
            for at in range(count * width):
                target[at] = source[at]
            record += count
            num_copied += count
