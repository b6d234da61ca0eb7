"""Nodes' features in scratch files, as sparse rows wherever that saves most of their bytes."""

import numpy as np
from pydantic import BaseModel

from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.sparse import SparseRows, choose_index_type, measure_row_bytes, view_bits

_LEAST_DENSE_BYTES = 1 << 20  # Less than this is kept in the form that is easiest to read.


class SparseSpill(BaseModel):
    """Sparse rows in scratch files, which grow by rows."""

    offsets: Spill
    indices: Spill
    values: Spill

    @classmethod
    def create(cls, work: Workspace, index_type: str, value_type: str) -> "SparseSpill":
        offsets = work.spill().append(np.zeros(1, np.int64))
        return cls(offsets=offsets, indices=work.spill(index_type), values=work.spill(value_type))

    @property
    def num_bytes(self) -> int:
        return sum(len(spill) * spill.row_bytes for spill in (self.offsets, self.indices, self.values))

    def append(self, rows: SparseRows) -> None:
        """The offsets of `rows` start at 0."""
        self.offsets.append(rows.offsets[1:] + len(self.values))
        self.indices.append(rows.indices)
        self.values.append(rows.values)

    def mapped(self) -> SparseRows:
        return SparseRows(self.offsets.mapped(), self.indices.mapped(), self.values.mapped())

    def remove(self) -> None:
        for spill in (self.offsets, self.indices, self.values):
            spill.remove()


class FeatureWriter:
    """Collects batches of dense rows, and gives them back in the form that their density calls for.

    They are kept in the form that suits the first batch, and are converted at the end if that was not typical.
    """

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._kept: Spill | SparseSpill | None = None
        self._width = 0
        self._element = np.dtype(np.float32)
        self._num_rows = 0
        self._num_entries = 0

    def _is_sparse_enough(self) -> bool:
        row_bytes = measure_row_bytes(self._width, self._element, self._num_entries / self._num_rows)
        return row_bytes < self._width * self._element.itemsize

    def _create(self, is_sparse: bool) -> Spill | SparseSpill:
        if is_sparse:
            return SparseSpill.create(self._work, choose_index_type(self._width).str, self._element.str)
        return self._work.spill().append(np.empty((0, self._width), self._element))

    def append(self, matrix: np.ndarray) -> None:
        matrix = np.ascontiguousarray(matrix)
        self._width = matrix.shape[1]
        self._element = matrix.dtype
        self._num_rows += len(matrix)
        self._num_entries += int(np.count_nonzero(view_bits(matrix)))
        if self._kept is None:
            self._kept = self._create(self._is_sparse_enough())
        _append_dense(self._kept, matrix)

    def finish(self) -> Spill | SparseSpill | None:
        """Returns this rank's rows, in the form that suits those of all, or None if no rank has any. Collective."""
        num_own = self._num_rows
        own = [self._num_rows, self._num_entries, self._width, self._element.str]
        shares = [share for share in self._work.team.gather_json(own) if share[0]]
        if not shares:
            return None
        rows_by_rank, entries_by_rank, widths, elements = zip(*shares, strict=True)
        self._num_rows = sum(rows_by_rank)
        self._num_entries = sum(entries_by_rank)
        self._width = widths[0]
        self._element = np.dtype(elements[0])
        kept = self._create(False) if self._kept is None else self._kept
        row_bytes = self._width * self._element.itemsize
        is_sparse = self._is_sparse_enough() and self._num_rows * row_bytes >= _LEAST_DENSE_BYTES
        if is_sparse == isinstance(kept, SparseSpill):
            return kept
        converted = self._create(is_sparse)
        for first, last in self._work.spans(num_own, row_bytes):
            if isinstance(kept, Spill):
                matrix = kept.read(first, last)
            else:
                rows = kept.mapped()
                matrix = rows._replace(offsets=rows.offsets[first : last + 1]).to_dense(self._width)
            _append_dense(converted, matrix)
        kept.remove()
        return converted


def _append_dense(spill: Spill | SparseSpill, matrix: np.ndarray) -> None:
    if isinstance(spill, SparseSpill):
        spill.append(SparseRows.from_dense(matrix))
    else:
        spill.append(matrix)
