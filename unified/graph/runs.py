"""Rows that come in consecutive runs, such as the edges of one relation after another's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unified.graph.adjacency import Adjacency
from unified.graph.indexing import upload


@dataclass(eq=False)
class Runs:
    """Run i has the rows from `offsets[i]` to `offsets[i + 1]`. The host knows them, so it never waits for a GPU."""

    offsets: np.ndarray
    device: torch.device

    @classmethod
    def of_lengths(cls, lengths: list[int], device: torch.device) -> "Runs":
        return cls(np.cumsum([0, *lengths]), device)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_rows(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def filled(self) -> np.ndarray:
        """The runs that have rows or, if none has, the first. Every rank then makes calls of the same kinds."""
        return np.flatnonzero(self.lengths) if self.num_rows else np.zeros(1, np.int64)

    def without_empty(self) -> "Runs":
        """Returns the `filled` runs alone."""
        return Runs(np.append(self.offsets[self.filled], self.num_rows), self.device)

    def between(self, first: int, last: int) -> "Runs":
        """Returns some consecutive runs, with their rows numbered from 0."""
        return Runs(self.offsets[first : last + 1] - self.offsets[first], self.device)

    def as_edges(self, sources: Tensor, num_src: int) -> Adjacency:
        """Returns edges for the primitives, whose destinations are the runs. Row i is an edge from `sources[i]`."""
        none = torch.empty(0, device=self.device)
        return Adjacency(self.upload(self.offsets), sources, num_src, none, none.bool())

    @cached_property
    def rows_as_edges(self) -> Adjacency:
        """`as_edges`, with each row as its own source."""
        return self.as_edges(torch.arange(self.num_rows, device=self.device), self.num_rows)

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self.device)
