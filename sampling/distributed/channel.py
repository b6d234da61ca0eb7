"""The collectives that ranks communicate by.

Messages are tensors or JSON. torch's object collectives are not used, because they unpickle.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sampling.distributed.order import LOADER_THREAD

T = TypeVar("T")
Parcel = tuple[np.ndarray, np.ndarray]
"""Rows that are grouped by rank, and how many of them go to each rank, or came from it."""

TIMEOUT = 1800
"""How many seconds a collective may wait. It is long because a host may be downloading its parts."""


@contextmanager
def explain_lost_contact() -> Iterator[None]:
    """Turns gloo's transport errors into a `ConnectionError`.

    They have no class of their own, but each names the source file that raised it.
    """
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        cause = str(error).split("] ", 1)[-1]
        raise ConnectionError(f"lost contact with another rank, whose log may have the cause ({cause})") from error


class Channel:
    """A group of all the ranks, for the use of one thread.

    Arrays, JSON and CPU tensors go by gloo. A GPU's tensors go by NCCL, straight from one device to another, and the
    host does not wait for them.

    Every method is collective: all the ranks must make the same calls in the same order.
    """

    def __init__(self, members: list[int] | None = None) -> None:
        """With `members`, only those ranks may use the channel, though every rank must make it."""
        self.group = dist.new_group(members, backend="gloo", timeout=timedelta(seconds=TIMEOUT))
        self.device_group: Any = None
        """The group for a GPU's tensors, once `Ranks.use_device` has made it."""
        self.rank = dist.get_rank(self.group)
        self.size = dist.get_world_size(self.group)
        self.seconds = 0.0
        """The time spent in collectives so far, waiting for other ranks included."""
        self.num_calls = 0
        """How many collectives it has issued so far."""
        self.received = 0
        """The bytes that exchanges have brought from other ranks so far."""

    def _call(self, collective: Callable[..., Any], *args: Any) -> None:
        """Runs one of torch's collectives, in the group that suits the device of its first argument."""
        group = self.group
        if args and args[0].device.type != "cpu":
            group = self.device_group
            LOADER_THREAD.wait_for_turn()
        start = time.perf_counter()
        with explain_lost_contact():
            collective(*args, group=group)
        self.num_calls += 1
        self.seconds += time.perf_counter() - start

    def barrier(self) -> None:
        self._call(dist.barrier)

    def sum(self, values: Tensor) -> Tensor:
        """Returns the sum over ranks. Gradients flow back to every rank's term."""
        return _Sum.apply(values, self)

    def sum_in_place(self, values: Tensor) -> None:
        """Replaces a contiguous tensor by its sum over ranks, with no gradient."""
        if self.size > 1:
            self._call(dist.all_reduce, values)

    def stack(self, values: Tensor) -> Tensor:
        """Returns [ranks, ...]: every rank's values, by one all-reduce. Gradients flow back to each rank."""
        slots = [values if rank == self.rank else torch.zeros_like(values) for rank in range(self.size)]
        return self.sum(torch.stack(slots))

    def concat(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Concatenates every rank's rows, given how many each has. Gradients flow back to each rank."""
        return _Concat.apply(rows, counts, self)

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def max(self, count: int) -> int:
        return max(self.gather_json(count))

    def pad_to_longest(self, items: list[T], filler: T) -> list[T]:
        """Pads this rank's list to the length of the longest rank's, so that a loop over it can hold collectives."""
        return items + [filler] * (self.max(len(items)) - len(items))

    def exchange(self, rows: np.ndarray, sending: np.ndarray, receiving: np.ndarray) -> np.ndarray:
        """Sends the next `sending[r]` rows to each rank r in turn, and returns those received, in rank order."""
        received = np.empty((int(receiving.sum()), *rows.shape[1:]), rows.dtype)
        row_bytes = rows.itemsize * int(np.prod(rows.shape[1:]))
        output_sizes = (receiving * row_bytes).tolist()
        input_sizes = (sending * row_bytes).tolist()
        self._call(dist.all_to_all_single, _as_byte_tensor(received), _as_byte_tensor(rows), output_sizes, input_sizes)
        self.received += received.nbytes - int(receiving[self.rank]) * row_bytes
        return received

    def exchange_tensor(self, rows: Tensor, sending: np.ndarray, receiving: np.ndarray) -> Tensor:
        """Does an `exchange` of a tensor's rows, on its own device and with no gradient."""
        if self.size == 1:
            return rows.detach()
        received = rows.new_empty(int(receiving.sum()), *rows.shape[1:])
        self._call(dist.all_to_all_single, received, rows.detach().contiguous(), receiving.tolist(), sending.tolist())
        self.received += received.nbytes - received[: int(receiving[self.rank])].nbytes
        return received

    def exchange_many(self, parcels: list[Parcel]) -> list[Parcel]:
        """Does an `exchange` of each parcel, however many there are, in two collectives."""
        sending = np.stack([counts for _, counts in parcels], 1)  # [ranks, parcels]
        receiving = self.exchange_counts(sending)
        arrays = [np.ascontiguousarray(rows) for rows, _ in parcels]
        row_bytes = np.array([rows.itemsize * math.prod(rows.shape[1:]) for rows in arrays])
        outgoing = np.concatenate([np.empty(0, np.uint8), *_split_bytes_by_rank(arrays, sending * row_bytes)])
        incoming = self.exchange(outgoing, sending @ row_bytes, receiving @ row_bytes)
        received = [
            np.empty((num_rows, *rows.shape[1:]), rows.dtype)
            for rows, num_rows in zip(arrays, receiving.sum(0), strict=True)
        ]
        for piece in _split_bytes_by_rank(received, receiving * row_bytes):
            piece[:] = incoming[: len(piece)]
            incoming = incoming[len(piece) :]
        return list(zip(received, receiving.T, strict=True))

    def exchange_counts(self, sending: np.ndarray) -> np.ndarray:
        """Given how many rows this rank has for each rank, returns how many each rank has for this one."""
        ones = np.ones(self.size, np.int64)
        return self.exchange(sending, ones, ones)

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Returns every rank's rows, on every rank."""
        if self.size == 1:
            return [rows.copy()]
        sending = np.full(self.size, len(rows))
        receiving = self.exchange_counts(sending)
        received = self.exchange(np.concatenate([rows] * self.size), sending, receiving)
        return np.split(received, receiving.cumsum()[:-1])

    def union(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the distinct numbers of all the ranks, sorted."""
        return np.unique(np.concatenate(self.gather(numbers)))

    def send_to_first(self, content: bytes) -> list[bytes]:
        """Returns every rank's bytes on rank 0, and empty ones on the others."""
        sending = np.zeros(self.size, np.int64)
        sending[0] = len(content)
        receiving = self.exchange_counts(sending)
        received = self.exchange(np.frombuffer(content, np.uint8), sending, receiving)
        return [piece.tobytes() for piece in np.split(received, receiving.cumsum()[:-1])]

    def gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value, which JSON must be able to hold, on every rank."""
        encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(text.tobytes()) for text in self.gather(encoded)]

    def broadcast(self, content: bytes) -> bytes:
        """Returns rank 0's bytes on every rank."""
        size = int(self.sum(torch.tensor(len(content) if self.rank == 0 else 0)))
        buffer = np.frombuffer(content, np.uint8).copy() if self.rank == 0 else np.empty(size, np.uint8)
        self._call(dist.broadcast, torch.from_numpy(buffer), 0)
        return buffer.tobytes()


def _as_byte_tensor(array: np.ndarray) -> Tensor:
    """Returns the array's bytes. They share its memory, if it is contiguous and writable."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))


def _split_bytes_by_rank(arrays: list[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
    """Returns views of the arrays' bytes, those of rank 0 first. `sizes` is [ranks, arrays], in bytes."""
    stops = sizes.cumsum(0)
    starts = stops - sizes
    flat = [array.reshape(-1).view(np.uint8) for array in arrays]
    return [flat[i][starts[rank, i] : stops[rank, i]] for rank, i in zip(*sizes.nonzero(), strict=True)]


class _Sum(torch.autograd.Function):
    """An all-reduce, which is its own gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, channel: Channel) -> Tensor:
        ctx.channel = channel
        total = values.clone(memory_format=torch.contiguous_format)
        channel.sum_in_place(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.channel.sum(grad), None


class _Concat(torch.autograd.Function):
    """An all-gather of unequal numbers of rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: np.ndarray, channel: Channel) -> Tensor:
        ctx.channel = channel
        ctx.counts = counts
        copies = torch.cat([rows] * channel.size)
        return channel.exchange_tensor(copies, np.full(channel.size, len(rows)), counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _ReduceScatter.apply(grad, ctx.counts, ctx.channel), None, None


class _ReduceScatter(torch.autograd.Function):
    """Gives each rank the sum over ranks of its own slice of rows. It and `_Concat` are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: np.ndarray, channel: Channel) -> Tensor:
        ctx.channel = channel
        ctx.counts = counts
        num_rows = int(counts[channel.rank])
        terms = channel.exchange_tensor(rows, counts, np.full(channel.size, num_rows))
        return terms.unflatten(0, (channel.size, num_rows)).sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Concat.apply(grad, ctx.counts, ctx.channel), None, None
