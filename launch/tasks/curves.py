"""Exact areas under the ROC and precision-recall curves, for more scores than memory holds.

Each rank sorts its scores in runs, which go to a scratch file. The runs of all ranks are then merged from the highest
score down, a block at a time, and each column's curve is added up on the way.
"""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np

from launch.tasks.objectives import read_least_precision
from partition.files.location import name_full_disk
from sampling.distributed.channel import Channel

_BYTES_PER_KEY = 128  # with the temporaries of sorting and of the sums
_ENTRY_BYTES = 16
_COLUMN_SHIFT = 33
_END = np.iinfo(np.int64).max


class RankedScores:
    """The scores of a split's positives and negatives, in one or more columns, held within `memory` bytes.

    A *key* packs a column, a score and a flag, so that keys rise by column and then as scores fall. A run is a sorted
    array of *entries*: distinct keys, each with its count.
    """

    def __init__(self, memory: int) -> None:
        self._keys_at_once = max(1, memory // _BYTES_PER_KEY)
        self._file = SpooledTemporaryFile(self._keys_at_once * _ENTRY_BYTES, prefix="ugnn-scratch-")  # noqa: SIM115
        self._runs: list[range] = []
        """The places of each run's entries in the file."""
        self._unsorted: list[np.ndarray] = []
        self._num_unsorted = 0
        self._num_columns = 0

    def add(self, ranked: np.ndarray) -> None:
        """Takes float32 [examples, 2, columns], as `Tally.ranked` describes."""
        self._num_columns = ranked.shape[2]
        num_rows = max(1, self._keys_at_once // self._num_columns)
        for start in range(0, len(ranked), num_rows):
            keys = _encode_keys(ranked[start : start + num_rows])
            if self._num_unsorted + len(keys) > self._keys_at_once:
                self._write_run()
            self._unsorted.append(keys)
            self._num_unsorted += len(keys)

    def compute_mean_area(self, metric: str, channel: Channel) -> float | None:
        """Returns the mean over the columns that have both positives and negatives. Collective, and called once."""
        least_precision = read_least_precision(metric)
        positives, negatives, areas = np.zeros((3, self._num_columns))
        with self._file:
            self._write_run()
            for entries in self._merge_runs(channel):
                columns, new_positives, new_negatives = _count_by_score(entries)
                true_positives = _continue_sums(positives, columns, new_positives)
                false_positives = _continue_sums(negatives, columns, new_negatives)
                precisions = true_positives / (true_positives + false_positives)
                if least_precision is not None:
                    np.maximum.at(areas, columns, true_positives * (precisions >= least_precision))
                elif metric == "roc_auc":  # A tie counts as half.
                    np.add.at(areas, columns, new_negatives * (true_positives - new_positives / 2))
                else:
                    np.add.at(areas, columns, new_positives * precisions)
        has_both = (positives > 0) & (negatives > 0)
        totals = positives * negatives if metric == "roc_auc" else positives
        return float(np.mean(areas[has_both] / totals[has_both])) if has_both.any() else None

    def _write_run(self) -> None:
        if not self._num_unsorted:
            return
        entries = np.stack(np.unique(np.concatenate(self._unsorted), return_counts=True), 1)
        self._unsorted.clear()
        self._num_unsorted = 0
        first = self._runs[-1].stop if self._runs else 0
        self._runs.append(range(first, first + len(entries)))
        with name_full_disk(gettempdir()):
            self._file.write(entries.data)

    def _read(self, places: range) -> np.ndarray:
        self._file.seek(places.start * _ENTRY_BYTES)
        return np.frombuffer(self._file.read(len(places) * _ENTRY_BYTES), np.int64).reshape(-1, 2)

    def _merge_runs(self, channel: Channel) -> Iterator[np.ndarray]:
        """Yields the entries of all ranks in blocks, on every rank. Each block has all the entries of its scores."""
        runs = list(self._runs)
        num_runs = sum(channel.gather_json(len(runs)))
        share = 2 + self._keys_at_once // max(1, num_runs)
        last_key = 0 if num_runs else _END
        while last_key < _END:
            heads = [self._read(run[:share]) for run in runs]
            # The other flag of a head's last score may be still unread, so a block ends at the entry before.
            ends = [int(head[-2, 0]) | 1 for head, run in zip(heads, runs, strict=True) if len(run) > share]
            last_key = min(channel.gather_json(min(ends, default=int(_END))))
            taken = [head[head[:, 0] <= last_key] for head in heads]
            runs = [run[len(entries) :] for run, entries in zip(runs, taken, strict=True)]
            yield np.concatenate(channel.gather(np.concatenate([np.empty((0, 2), np.int64), *taken])))


def _encode_keys(ranked: np.ndarray) -> np.ndarray:
    """Returns a key for each score whose flag is known."""
    flags = ranked[:, 0]
    bits = (ranked[:, 1] + np.float32(0)).view(np.uint32)  # Adding zero turns -0.0 into 0.0.
    falling = np.where(bits >> 31, bits, bits ^ 0x7FFFFFFF).astype(np.int64)
    keys = np.arange(ranked.shape[2]) << _COLUMN_SHIFT | falling << 1 | (flags == 1)
    return keys[flags >= 0]


def _count_by_score(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns, for each distinct score of each column in order: the column, its positives and its negatives."""
    keys, counts = entries.T
    scores, places = np.unique(keys >> 1, return_inverse=True)
    positives = np.bincount(places, counts * (keys & 1))
    negatives = np.bincount(places, counts) - positives
    return scores >> (_COLUMN_SHIFT - 1), positives, negatives


def _continue_sums(totals: np.ndarray, columns: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the running sum of the counts within each of the rising columns. It goes on from `totals`, which grow."""
    by_column = np.bincount(columns, counts, len(totals))
    before_column = by_column.cumsum() - by_column
    sums = counts.cumsum() + (totals - before_column)[columns]
    totals += by_column
    return sums
