"""Encodes categories: as a feature for each, or as a code whose embedding the model learns."""

import numpy as np
import pyarrow as pa

from partition.config import FeatureConfig
from partition.errors import DataError
from partition.external.team import Team
from partition.hashing import hash_ids
from partition.ingest.arrow import to_mask
from partition.ingest.cells import Cells
from partition.ingest.encoders import MAX_CATEGORIES, FeatureEncoder, flatten_lists
from partition.ingest.missing import drop_missing
from partition.ingest.vocabulary import MISSING, UNKNOWN, Vocabulary
from partition.store.manifest import CODE_BASE, FIRST_CODE, Encoding

MOST_ONE_HOT = 200
"""With `encode: categorical`, a node's column of more categories than this gets an embedding."""
MOST_EMBEDDED = CODE_BASE**2 - FIRST_CODE
_EMBEDDING_WIDTH = 16


class CategoryEncoder(FeatureEncoder):
    """Makes one-hot or multi-hot features, or codes for an embedding.

    Of one-hot features, a missing value, or one that `like` lacks, sets none. A code is 0 for a value that `like`
    lacks, 1 for a missing one, and counts the categories from 2. It is stored as two digits to the base 256, which
    are exact in every type of float. A column with more values than there are codes shares them out by a hash.
    """

    def __init__(self, config: FeatureConfig, like: Encoding | None) -> None:
        self._encode = config.encode
        self._separator = config.separator or (like.separator if like else None)
        self._embedding_width = config.width or (like and like.embedding_width) or _EMBEDDING_WIDTH
        self._like = like
        self._is_hashed = bool(like and like.hashed)
        self._vocabulary = Vocabulary(MAX_CATEGORIES if self._is_one_hot else MOST_EMBEDDED)
        self.surveys = like is None or self._is_one_hot

    @property
    def _where(self) -> str:
        return self._vocabulary.where

    @property
    def _is_one_hot(self) -> bool:
        return self._encode in ("one_hot", "multi_hot")

    def _list_values(self, cells: Cells) -> tuple[np.ndarray, pa.Array]:
        """Returns the row of each category that the cells hold, and the categories."""
        if self._encode == "multi_hot":
            return flatten_lists(cells.to_lists(self._separator))
        return np.arange(len(cells.values)), cells.values

    def survey(self, *cells: Cells) -> None:
        cells[0].refuse_line_breaks()
        self._vocabulary.add(cells[0], self._list_values(cells[0])[1])
        self._refuse_overflow()

    def merge(self, team: Team) -> None:
        self._vocabulary.merge(team)
        self._refuse_overflow()

    def _refuse_overflow(self) -> None:
        if self._vocabulary.has_overflowed and self._is_one_hot:
            raise DataError(f"{self._where} has over {MAX_CATEGORIES:,} categories, and each would be a feature")

    def settle(self) -> None:
        self._is_hashed |= self._vocabulary.has_overflowed
        if self._encode == "categorical":
            has_many = self._is_hashed or len(set(self._vocabulary.parse_values().values()) - {None}) > MOST_ONE_HOT
            self._encode = "embedding" if has_many else "one_hot"
        if not self._is_hashed:
            # Among thousands of towns or brands, some will differ only in case, and nobody can mend them all.
            known = self._like.categories if self._like else None
            self._vocabulary.settle(known, grow=self._like is None, refuse_similar=self._is_one_hot)
            if not self._vocabulary.words:
                raise DataError(f"{self._where} is empty, so it has no categories")
        self.width = len(self._vocabulary.words) if self._is_one_hot else 2
        self.gives_codes = not self._is_one_hot

    def _find_places(self, cells: Cells, values: pa.Array) -> np.ndarray:
        """Returns each value's place among the categories, or MISSING, or UNKNOWN."""
        if self._is_hashed:
            return _hash_categories(values)
        if self.surveys:
            return self._vocabulary.encode(values)
        vocabulary = Vocabulary(len(values))  # Of this batch alone, since any number of values may be new.
        vocabulary.add(cells, values)
        vocabulary.settle(self._vocabulary.words, grow=False, refuse_similar=False)
        return vocabulary.encode(values)

    def encode(self, *cells: Cells) -> np.ndarray:
        rows, values = self._list_values(cells[0])
        places = self._find_places(cells[0], values)
        if self.warning is None and (places == UNKNOWN).any():
            value = values[int(places.argmin())].as_py()
            self.warning = (
                f"{self._where} has categories that data.like has not, such as {value!r}; they set no feature"
            )
        if not self._is_one_hot:
            return np.stack(np.divmod(places - UNKNOWN, CODE_BASE), 1).astype(np.float32)
        matrix = np.zeros((len(cells[0].values), self.width), np.float32)
        matrix[rows[places >= 0], places[places >= 0]] = 1
        return matrix

    def describe(self, column: str) -> Encoding:
        encoding = Encoding(
            column=column, width=self.width, separator=self._separator, categories=self._vocabulary.words
        )
        if self._is_one_hot:
            encoding.encode = "multi_hot" if self._encode == "multi_hot" else "categorical"
        else:
            encoding.encode = "embedding"
            encoding.embedding_width = self._embedding_width
            encoding.hashed = self._is_hashed or None
        return encoding


def _hash_categories(values: pa.Array) -> np.ndarray:
    """Returns for each value one of the `MOST_EMBEDDED` places, or MISSING."""
    text = drop_missing(values, keep_places=True).cast(pa.large_string())
    places = (hash_ids(text.fill_null(""), seed=0) % np.uint64(MOST_EMBEDDED)).astype(np.int32)
    return np.where(to_mask(text.is_valid()), places, MISSING)
