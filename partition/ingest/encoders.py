"""Turn batches of users' columns into what the store holds. Some must survey a whole column before they can."""

import logging
from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import FeatureConfig, Fill
from partition.errors import DataError
from partition.ingest.cells import Cells, to_mask
from partition.ingest.vocabulary import UNKNOWN, Vocabulary
from partition.store.manifest import Encoding

log = logging.getLogger(__name__)

MAX_CATEGORIES, MAX_RELATIONS = 1 << 16, 1 << 12


class Encoder:
    surveys = False
    """Whether `survey` is to see every batch, and not only the first rows."""
    width = 1

    def survey(self, *cells: Cells) -> None:
        """Sees the column's batches in order, before `settle`."""

    def settle(self) -> None:
        """Comes before the first `encode`, which may then run on several threads."""

    def encode(self, *cells: Cells) -> np.ndarray | pa.Array:
        raise NotImplementedError


class Plain(Encoder):
    def __init__(self, convert: Callable[..., np.ndarray | pa.Array]) -> None:
        self._convert = convert

    def encode(self, *cells: Cells) -> np.ndarray | pa.Array:
        return self._convert(*cells)


class Relations(Encoder):
    surveys = True

    def __init__(self) -> None:
        self.vocabulary = Vocabulary(MAX_RELATIONS)

    def survey(self, *cells: Cells) -> None:
        cells[0].one_line()
        self.vocabulary.add(cells[0], cells[0].values)
        if self.vocabulary.overflowed:
            raise DataError(f'{cells[0].where} names over {MAX_RELATIONS:,} relations; `relation: ""` ignores it')

    def settle(self) -> None:
        self.vocabulary.settle()

    def encode(self, *cells: Cells) -> np.ndarray:
        codes = self.vocabulary.codes(cells[0].values)
        cells[0].refuse(codes < 0, "a relation is needed")
        return codes


class Feature(Encoder):
    def describe(self, column: str) -> Encoding:
        raise NotImplementedError


class Numbers(Feature):
    """Numbers or vectors. With a fill, the longest vector sets the width; without, the most common length."""

    def __init__(self, fill: Fill | None, like: Encoding | None = None) -> None:
        self._fill, self._like, self._where = fill, like, ""
        self._values = None if like is None or like.fill is None else np.array(like.fill, np.float32)
        self.surveys = fill is not None and self._values is None
        self._lengths: Counter[int] = Counter()
        self._sums = np.zeros((2, 0))

    def survey(self, *cells: Cells) -> None:
        self._where = cells[0].where
        self._lengths.update(dict(zip(*np.unique_counts(cells[0].lengths()), strict=True)))
        if self.surveys and self._fill == "mean":
            matrix = cells[0].matrix()
            finite = np.isfinite(matrix)
            self._sums = np.pad(self._sums, [(0, 0), (0, max(matrix.shape[1] - self._sums.shape[1], 0))])
            self._sums[:, : matrix.shape[1]] += matrix.sum(0, np.float64, where=finite), finite.sum(0)

    def settle(self) -> None:
        lengths = {length: count for length, count in self._lengths.items() if length}
        usual = max(lengths, key=None if self.surveys else lambda length: (lengths[length], length), default=1)
        self.width = self._like.width if self._like else int(usual)
        if self.surveys and self._fill != "mean":
            self._values = np.array([self._fill], np.float32)
        elif self.surveys:
            if self._sums.shape[1] < self.width or not self._sums[1].all():
                raise DataError(f"{self._where} has no value to take the mean of; give `fill` a number")
            self._values = (self._sums[0] / self._sums[1]).astype(np.float32)[: self.width]

    def encode(self, *cells: Cells) -> np.ndarray:
        matrix = cells[0].matrix(self.width)
        if (finite := np.isfinite(matrix)).all():
            return matrix
        if self._values is None:
            advice = "; `fill: 0` or `fill: mean` says what to put in its place"
            lengths = cells[0].lengths()
            cells[0].refuse(
                (lengths > 0) & (lengths < self.width), f"the other vectors have {self.width} values{advice}"
            )
            cells[0].refuse(~finite.all(1), f"only finite numbers can be used{advice}")
        return np.where(finite, matrix, self._values)  # type: ignore[arg-type]

    def describe(self, column: str) -> Encoding:
        return Encoding(column=column, width=self.width, fill=None if self._values is None else self._values.tolist())


class Positions(Numbers):
    def __init__(self) -> None:
        super().__init__(None)

    def survey(self, *cells: Cells) -> None:
        try:
            super().survey(*cells)
        except DataError:
            raise DataError(f'{cells[0].where} does not hold positions; `pos: ""` ignores it') from None


class Categories(Feature):
    """One-hot or multi-hot. A missing value, or one that `like` does not know, sets no feature."""

    surveys = True

    def __init__(self, multi: bool, separator: str | None, like: Encoding | None) -> None:
        self._multi, self._separator, self._like = multi, separator, like
        self._vocabulary, self._where, self._warned = Vocabulary(MAX_CATEGORIES), "", False

    def _items(self, cells: Cells) -> tuple[np.ndarray, pa.Array]:
        return items(cells.lists(self._separator)) if self._multi else (np.arange(len(cells.values)), cells.values)

    def survey(self, *cells: Cells) -> None:
        self._where = cells[0].where
        cells[0].one_line()
        self._vocabulary.add(cells[0], self._items(cells[0])[1])
        if self._vocabulary.overflowed:
            raise DataError(f"{self._where} has over {MAX_CATEGORIES:,} categories, and each would be a feature")

    def settle(self) -> None:
        self._vocabulary.settle(self._like.categories if self._like else None, grow=self._like is None)
        self.width = len(self._vocabulary.words)
        if not self.width:
            raise DataError(f"{self._where} is empty, so it has no categories")

    def encode(self, *cells: Cells) -> np.ndarray:
        rows, values = self._items(cells[0])
        codes, matrix = self._vocabulary.codes(values), np.zeros((len(cells[0].values), self.width), np.float32)
        matrix[rows[codes >= 0], codes[codes >= 0]] = 1
        if not self._warned and (codes == UNKNOWN).any():
            self._warned, value = True, values[int(codes.argmin())].as_py()
            log.warning(f"{self._where} has categories that data.like has not, such as {value!r}; they set no feature")
        return matrix

    def describe(self, column: str) -> Encoding:
        return Encoding(
            column=column,
            width=self.width,
            encode="multi_hot" if self._multi else "categorical",
            separator=self._separator,
            categories=self._vocabulary.words,
        )


def items(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Every item of every list, and the row that it is in."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return np.repeat(np.arange(len(lists)), lengths * to_mask(lists.is_valid())), lists.flatten()


def feature_encoder(config: FeatureConfig, fill: Fill | None, like: Encoding | None) -> Feature:
    """What the config leaves unsaid is as in `like`."""
    encode = config.encode or (like.encode if like else "number")
    if like and encode != like.encode:
        raise DataError(f"the column {like.column!r} is encoded as {like.encode} in data.like, not as {encode}")
    if encode == "number":
        return Numbers(fill if config.fill is None else config.fill, like)
    return Categories(encode == "multi_hot", config.separator or (like.separator if like else None), like)
