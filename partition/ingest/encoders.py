"""Encoders turn batches of users' columns into what the store holds. Some must survey a whole column first."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.errors import DataError
from partition.external.team import Team
from partition.ingest.arrow import to_mask
from partition.ingest.cells import Cells
from partition.ingest.vocabulary import Vocabulary
from partition.store.manifest import Encoding

MAX_CATEGORIES = 1 << 16
MAX_RELATIONS = 1 << 12


class Encoder:
    """Converts one field of a table, which is made of one column or of several."""

    surveys = False
    """Whether `survey` is to see every batch, and not only the first rows."""
    width = 1
    gives_codes = False
    """Whether its features are the digits of a category's code."""
    needs_row_numbers = False
    """Whether it goes by `Cells.rows_before`, for which the ranks must first count their rows."""
    warning: str | None = None
    """What `encode` has met that the user should hear of, once."""

    def peek(self, *cells: Cells) -> None:
        """Sees the first rows before anything else, and may decide by them whether it `surveys`."""

    def survey(self, *cells: Cells) -> None:
        """Sees the column's batches in order, before `settle`. Of many ranks, each sees its own, and maybe none."""

    def merge(self, team: Team) -> None:
        """Takes in the other ranks' surveys, so that all settle alike. Collective, and only for one that `surveys`."""

    def settle(self) -> None:
        """Comes before the first `encode`, which may then run on several threads."""

    def encode(self, *cells: Cells) -> np.ndarray | pa.Array:
        raise NotImplementedError

    def count_entries(self, *cells: Cells) -> int:
        """Returns how many of these rows' encoded values are not 0."""
        return int(np.count_nonzero(self.encode(*cells)))


class Conversion(Encoder):
    """Applies a function to each batch, and needs no survey."""

    def __init__(self, convert: Callable[..., Any]) -> None:
        self._convert = convert

    def encode(self, *cells: Cells) -> np.ndarray | pa.Array:
        return self._convert(*cells)


class RelationEncoder(Encoder):
    """Gives a code to each name in the column that divides an edge table into relations."""

    surveys = True

    def __init__(self) -> None:
        self.vocabulary = Vocabulary(MAX_RELATIONS)

    def survey(self, *cells: Cells) -> None:
        cells[0].refuse_line_breaks()
        self.vocabulary.add(cells[0], cells[0].values)
        self._refuse_overflow()

    def merge(self, team: Team) -> None:
        self.vocabulary.merge(team)
        self._refuse_overflow()

    def _refuse_overflow(self) -> None:
        if self.vocabulary.has_overflowed:
            raise DataError(
                f'{self.vocabulary.where} names over {MAX_RELATIONS:,} relations; `relation: ""` ignores it'
            )

    def settle(self) -> None:
        self.vocabulary.settle()

    def encode(self, *cells: Cells) -> np.ndarray:
        codes = self.vocabulary.encode(cells[0].values)
        cells[0].refuse(codes < 0, "a relation is needed")
        return codes.astype(np.min_scalar_type(len(self.vocabulary.words)))


class FeatureEncoder(Encoder):
    """Turns one column into `width` features."""

    def describe(self, column: str) -> Encoding:
        """Returns what the manifest records, so that later tables can be encoded alike."""
        raise NotImplementedError


def flatten_lists(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns the row of every item of every list, and the items."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return np.repeat(np.arange(len(lists)), lengths * to_mask(lists.is_valid())), lists.flatten()
