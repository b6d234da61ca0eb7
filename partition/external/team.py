"""The ranks that share a build, and what they say to each other. A lone process is a team of one.

This package does not import torch, so whoever starts a build on many ranks passes in the transport.
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np

from partition.errors import DataError

_Item = TypeVar("_Item")
_FAILED = -1  # in place of a count
_ROUND_BYTES = 1 << 23  # Large arrays travel in pieces, so that no rank holds a whole copy for each other rank.


class Transport(Protocol):
    """The one collective that all others are made of."""

    rank: int
    size: int

    def exchange(self, rows: np.ndarray, sending: np.ndarray, receiving: np.ndarray) -> np.ndarray:
        """Sends the next `sending[r]` rows to each rank r in turn, and returns those received, in rank order."""


class _LoneTransport:
    rank = 0
    size = 1

    def exchange(self, rows: np.ndarray, sending: np.ndarray, receiving: np.ndarray) -> np.ndarray:
        return rows


class TeamError(DataError):
    """The error of one rank, as every rank raises it."""

    def __init__(self, message: str, is_refusal: bool) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal
        """Whether the same command would meet it again, as it need not an `OSError` such as a full disk."""


def is_refusal(error: BaseException) -> bool:
    """Tells whether an error lies in the tables or the keys, so that the same command would meet it again."""
    if isinstance(error, TeamError):
        return error.is_refusal
    return isinstance(error, DataError) and not isinstance(error, OSError)


class Team:
    """All the ranks of a build. Its methods, but for `cut` and `share`, are collectives of the main thread.

    An array must have the same type, and rows of the same shape, on every rank, even where it has no rows. A result
    may share memory with the argument.
    """

    def __init__(self, transport: Transport | None = None, hosts: list[list[int]] | None = None) -> None:
        """`hosts` lists the ranks of each host. By default they all have the same."""
        self._transport = transport or _LoneTransport()
        self.rank = self._transport.rank
        self.size = self._transport.size
        self.hosts = hosts or [list(range(self.size))]
        self.local_ranks = next(ranks for ranks in self.hosts if self.rank in ranks)
        """The ranks that share this host's memory and disks."""
        self._ones = np.ones(self.size, np.int64)
        self._has_lost_contact = False

    def cut(self, count: int) -> np.ndarray:
        """Cuts `count` things into a run for each rank: rank r gets those from `bounds[r]` up to `bounds[r + 1]`."""
        return np.arange(self.size + 1) * count // self.size

    def share(self, count: int) -> range:
        """Returns this rank's run of `count` things."""
        return range(*self.cut(count)[self.rank : self.rank + 2])

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Raises the same `TeamError` on every rank if the block raises a `DataError` or an `OSError` on any.

        The block may hold collectives: a rank that has failed answers the others' next one with its message. Where
        several fail before that, the lowest rank's message counts. A lone rank's error passes as it is.
        """
        try:
            yield
        except (DataError, OSError) as error:
            if self.size == 1 or self._has_lost_contact or isinstance(error, TeamError):
                raise
            self._send(_FAILED * self._ones, self._ones, self._ones)
            raise self._agree_on_error(error) from error
        self.barrier()

    def _agree_on_error(self, error: Exception | None) -> TeamError:
        own = None if error is None else [str(error), is_refusal(error)]
        return TeamError(*next(failure for failure in self.gather_json(own) if failure))

    def _send(self, rows: np.ndarray, sending: np.ndarray, receiving: np.ndarray) -> np.ndarray:
        try:
            return self._transport.exchange(rows, sending, receiving)
        except ConnectionError:
            self._has_lost_contact = True  # The ranks that are left may be out of step, and can agree on nothing.
            raise

    def _exchange_counts(self, sending: np.ndarray) -> np.ndarray:
        """Begins every collective. It is where the ranks hear that one of them has failed."""
        receiving = self._send(sending, self._ones, self._ones)
        if (receiving == _FAILED).any():
            raise self._agree_on_error(None)
        return receiving

    def barrier(self) -> None:
        self._exchange_counts(self._ones)

    def exchange(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sends the next `counts[r]` rows to each rank r. Returns those received, by rank, and how many from each."""
        sending = np.asarray(counts, np.int64)
        receiving = self._exchange_counts(sending)
        if not math.prod(rows.shape[1:]):
            return np.empty((receiving.sum(), *rows.shape[1:]), rows.dtype), receiving
        return self._send(rows, sending, receiving), receiving

    def count_rounds(self, sending: np.ndarray, most_bytes: int) -> int:
        """Returns in how many equal rounds to send `sending[r]` bytes to each rank r, so that none gets too many."""
        return self.max(-(-int(self.reduce(np.add, sending)[self.rank]) // most_bytes))

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Returns every rank's rows, on every rank."""
        gathered, bounds = self._gather(rows)
        return [rows] if self.size == 1 else np.split(gathered, bounds[1:-1])

    def _gather(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = self._exchange_counts(len(rows) * self._ones)
        bounds = np.r_[0, counts.cumsum()]
        if self.size == 1:
            return rows, bounds
        gathered = np.empty((bounds[-1], *rows.shape[1:]), rows.dtype)
        gathered[bounds[self.rank] : bounds[self.rank + 1]] = rows
        self._spread(gathered, bounds)
        return gathered, bounds

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows of all the ranks, one rank's after another's, on every rank."""
        return self._gather(rows)[0]

    def spread(self, values: np.ndarray, bounds: np.ndarray) -> None:
        """Copies each rank r's rows from `bounds[r]` up to `bounds[r + 1]` to the same place on every other rank."""
        self.barrier()
        self._spread(values, np.asarray(bounds, np.int64))

    def broadcast(self, values: np.ndarray, root: int = 0) -> None:
        """Copies the values of the rank `root` over those of every other rank."""
        self.spread(values, len(values) * (np.arange(self.size + 1) > root))

    def _spread(self, values: np.ndarray, bounds: np.ndarray) -> None:
        if self.size == 1 or not values.size:
            return
        is_other = np.arange(self.size) != self.rank
        step = max(_ROUND_BYTES // (self.size * values[:1].nbytes), 1)
        for done in range(0, int(np.diff(bounds).max()), step):
            starts = np.minimum(bounds[:-1] + done, bounds[1:])
            counts = np.minimum(bounds[1:] - starts, step)
            own = values[starts[self.rank] :][: counts[self.rank]]
            copies = np.concatenate([own] * (self.size - 1))
            received = self._send(copies, len(own) * is_other, counts * is_other)
            for start, count in zip(starts[is_other], counts[is_other], strict=True):
                values[start : start + count] = received[:count]
                received = received[count:]

    def gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value, which JSON must be able to hold, on every rank."""
        if self.size == 1:  # A build of many tables asks thousands of times.
            return [json.loads(json.dumps(value))]
        encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(text.tobytes()) for text in self.gather(encoded)]

    def reduce(self, operation: np.ufunc, values: Any) -> np.ndarray:
        """Combines arrays of one shape over the ranks, as by `np.add` or `np.maximum`. All get the very same bits."""
        values = np.asarray(values)
        if self.size == 1:
            return values
        flat = values.reshape(-1)
        result = np.empty_like(flat)
        step = _ROUND_BYTES // flat.itemsize
        for first, last in pairwise([*range(0, len(flat), step), len(flat)]):
            bounds = self.cut(last - first)
            terms, _ = self.exchange(flat[first:last], np.diff(bounds))
            own = operation.reduce(terms.reshape(self.size, len(terms) // self.size))
            result[first + bounds[self.rank] : first + bounds[self.rank + 1]] = own
            self._spread(result[first:last], bounds)
        return result.reshape(values.shape)

    def sum(self, count: int) -> int:
        return sum(self.gather_json(int(count)))

    def max(self, count: int) -> int:
        return max(self.gather_json(int(count)))

    def min(self, count: int) -> int:
        return min(self.gather_json(int(count)))

    def any(self, flag: bool) -> bool:
        return bool(self._exchange_counts(int(flag) * self._ones).any())

    def find_bounds(self, count: int) -> list[int]:
        """Numbers the ranks' `count` things through: rank r has those from `bounds[r]` up to `bounds[r + 1]`."""
        return [0, *self._exchange_counts(count * self._ones).cumsum().tolist()]

    def in_step(self, items: Iterable[_Item]) -> Iterator[_Item | None]:
        """Yields this rank's items, and then None until no rank has any, so that the loop can hold collectives."""
        remaining = iter(items)
        while self.any((item := next(remaining, None)) is not None):
            yield item
