"""Encodes free text by hashed TF-IDF, in two passes and a fixed amount of memory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.errors import DataError
from partition.external.team import Team
from partition.hashing import hash_ids
from partition.ingest.agreement import find_last
from partition.ingest.arrow import is_text, to_mask
from partition.ingest.cells import Cells
from partition.ingest.encoders import FeatureEncoder
from partition.ingest.missing import drop_missing
from partition.store.manifest import Encoding

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{So}]"
"""A character of a script that puts no spaces between its words, or an emoji."""

# Stores record their terms by these hashes, so neither they nor `_hash_terms` may ever change.
_BUCKETS = 1 << 20
_PAIR_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_ROWS_AT_ONCE = 1024  # Terms take several times the bytes of their text.


def read_text(cells: Cells) -> pa.Array:
    """Returns the cells as text, in which a missing value is empty."""
    if not is_text(cells.values) and cells.values.null_count < len(cells.values):
        raise cells.make_type_error("`encode: text` takes text")
    return drop_missing(cells.values.cast(pa.large_string()), keep_places=True).fill_null("")


class TfidfEncoder(FeatureEncoder):
    """Gives a feature to each of the `most_terms` terms that occur in the most rows.

    A term that occurs c times in a row, and in d of the n rows, has the weight (1 + ln c) (1 + ln((1 + n) / (1 + d))).
    Each row is then scaled to unit length. Terms are counted by their hashes, so no vocabulary is ever held.
    """

    def __init__(self, most_terms: int, like: Encoding | None) -> None:
        self.surveys = like is None
        self._most_terms = most_terms
        self._terms = np.array(like.terms if like else [], np.int64)
        self._idf = np.array(like.idf if like else [])
        self._row_counts = np.zeros(_BUCKETS if self.surveys else 0, np.int64)
        self._num_rows = 0
        self._where = ""

    def survey(self, *cells: Cells) -> None:
        if not self.surveys:
            return
        self._where = cells[0].where
        text = read_text(cells[0])
        self._num_rows += len(text)
        for first in range(0, len(text), _ROWS_AT_ONCE):
            _, terms, _ = _count_terms(text[first : first + _ROWS_AT_ONCE])
            np.add.at(self._row_counts, terms, 1)

    def merge(self, team: Team) -> None:
        self._where = find_last(team, self._where)
        self._num_rows = team.sum(self._num_rows)
        self._row_counts = team.reduce(np.add, self._row_counts)

    def settle(self) -> None:
        if self.surveys:
            seen = np.flatnonzero(self._row_counts)
            if not len(seen):
                raise DataError(f"{self._where} has no words")
            commonest = seen[np.argsort(-self._row_counts[seen], kind="stable")[: self._most_terms]]
            self._terms = np.sort(commonest)
            self._idf = (1 + np.log((1 + self._num_rows) / (1 + self._row_counts[self._terms]))).round(4)
        self.width = len(self._terms)

    def encode(self, *cells: Cells) -> np.ndarray:
        text = read_text(cells[0])
        matrix = np.zeros((len(text), self.width), np.float32)
        for first in range(0, len(text), _ROWS_AT_ONCE):
            rows, terms, counts = _count_terms(text[first : first + _ROWS_AT_ONCE])
            places = np.searchsorted(self._terms, terms).clip(max=self.width - 1)
            is_kept = self._terms[places] == terms
            rows, places = rows[is_kept], places[is_kept]
            weights = (1 + np.log(counts[is_kept])) * self._idf[places]
            lengths = np.sqrt(np.bincount(rows, weights**2))
            matrix[first + rows, places] = weights / lengths[rows]
        return matrix

    def describe(self, column: str) -> Encoding:
        return Encoding(
            column=column, width=self.width, encode="text", terms=self._terms.tolist(), idf=self._idf.tolist()
        )


def _count_terms(text: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each distinct pair of a row and a term's bucket, and how often it occurs."""
    rows, hashes = _hash_terms(text)
    pairs, counts = np.unique_counts(rows * _BUCKETS + (hashes % np.uint64(_BUCKETS)).astype(np.int64))
    return *np.divmod(pairs, _BUCKETS), counts


def _hash_terms(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and the hash of every term.

    A term is a run of letters and digits, whatever its case and its Unicode form. In a script without spaces, each
    character is a term, and so is each pair of neighbours.
    """
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
    text = pc.replace_substring_regex(text, rf"({UNSPACED}\pM*)", r" \1 ")
    lists = pc.split_pattern(pc.replace_substring_regex(text, r"[^\pL\pN\pM\p{So}]+", " "), " ")
    is_word = to_mask(pc.not_equal(lists.flatten(), ""))
    words = lists.flatten().filter(is_word)
    rows = pc.list_parent_indices(lists).to_numpy()[is_word].astype(np.int64)
    hashes = hash_ids(words, seed=0)
    is_character = to_mask(pc.match_substring_regex(words, f"^{UNSPACED}"))
    starts_pair = np.flatnonzero(is_character[:-1] & is_character[1:] & (rows[:-1] == rows[1:]))
    pair_hashes = hashes[starts_pair] * _PAIR_FACTOR + hashes[starts_pair + 1]
    return np.concatenate([rows, rows[starts_pair]]), np.concatenate([hashes, pair_hashes])
