"""Collectives."""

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

T = TypeVar("T")
Parcel = tuple[np.ndarray, np.ndarray]
"""Rows, and how many of them in turn go to each rank, or came from it."""

TIMEOUT = 1800
"""In seconds. It is long because ranks also wait while another host downloads its parts."""
_TIMEOUT = timedelta(seconds=TIMEOUT)


@contextmanager
def explain_lost_contact() -> Iterator[None]:
    """Around collectives. Gloo's errors have no class of their own, but each names the source file that raised it."""
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        cause = str(error).split("] ", 1)[-1]
        raise ConnectionError(f"lost contact with another rank, whose log may have the cause ({cause})") from error


class Channel:
    """A gloo group of all the ranks. One thread uses it, and every rank makes the same calls in order."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.seconds = 0.0
        """Spent in collectives so far, waiting for other ranks included."""
        self.received = 0
        """The bytes that exchanges have brought from other ranks so far."""

    def _call(self, collective: Callable[..., Any], *args: Any) -> None:
        start = time.perf_counter()
        with explain_lost_contact():
            collective(*args, group=self.group)
        self.seconds += time.perf_counter() - start

    def barrier(self) -> None:
        self._call(dist.barrier)

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks. Gradients flow back to every rank's term."""
        return _Sum.apply(values, self)

    def stack(self, values: Tensor) -> Tensor:
        """Every rank's values, in one all-reduce. Gradients flow back likewise."""
        return self.sum(
            torch.stack([values if rank == self.rank else torch.zeros_like(values) for rank in range(self.size)])
        )

    def concat(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Every rank's rows, given how many each has. Gradients flow back likewise."""
        return _Concat.apply(rows, counts, self)

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def max(self, count: int) -> int:
        return max(self.gather_json(count))

    def pad_to_longest(self, turns: list[T], idle: T) -> list[T]:
        """A rank's turns of collective work, and as many idle ones as it takes to keep the busiest rank company."""
        return turns + [idle] * (self.max(len(turns)) - len(turns))

    def exchange(self, rows: np.ndarray, sending: np.ndarray, receiving: np.ndarray) -> np.ndarray:
        """Sends the next `sending[r]` rows to each rank r in turn, and returns those received, in rank order."""
        received = np.empty((int(receiving.sum()), *rows.shape[1:]), rows.dtype)
        row_bytes = rows.itemsize * int(np.prod(rows.shape[1:]))
        buffers = (np.require(a, requirements=["C", "W"]).reshape(-1).view(np.uint8) for a in (received, rows))
        sizes = ((counts * row_bytes).tolist() for counts in (receiving, sending))
        self._call(dist.all_to_all_single, *map(torch.from_numpy, buffers), *sizes)
        self.received += received.nbytes - int(receiving[self.rank]) * row_bytes
        return received

    def exchange_many(self, parcels: list[Parcel]) -> list[Parcel]:
        """An `exchange` of each array, however many there are, in two collectives."""
        sending = np.stack([counts for _, counts in parcels], 1)
        receiving = self.exchange_counts(sending)
        widths = np.array([rows.itemsize * math.prod(rows.shape[1:]) for rows, _ in parcels])
        received = [np.empty((n, *r.shape[1:]), r.dtype) for (r, _), n in zip(parcels, receiving.sum(0), strict=True)]
        pieces = _pieces([np.ascontiguousarray(rows) for rows, _ in parcels], sending * widths)
        payload = self.exchange(np.concatenate([np.empty(0, np.uint8), *pieces]), sending @ widths, receiving @ widths)
        for piece in _pieces(received, receiving * widths):
            piece[:], payload = payload[: len(piece)], payload[len(piece) :]
        return list(zip(received, receiving.T, strict=True))

    def exchange_counts(self, sending: np.ndarray) -> np.ndarray:
        """Given how many rows this rank has for each rank, how many each rank has for this one."""
        ones = np.ones(self.size, np.int64)
        return self.exchange(sending, ones, ones)

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Every rank's rows."""
        sending = np.full(self.size, len(rows))
        receiving = self.exchange_counts(sending)
        return np.split(self.exchange(np.concatenate([rows] * self.size), sending, receiving), receiving.cumsum()[:-1])

    def union(self, numbers: np.ndarray) -> np.ndarray:
        """The distinct numbers of all ranks, in order."""
        return np.unique(np.concatenate(self.gather(numbers)))

    def send_to_first(self, content: bytes) -> list[bytes]:
        """On rank 0, every rank's bytes."""
        sending = np.where(np.arange(self.size), 0, len(content))
        receiving = self.exchange_counts(sending)
        received = self.exchange(np.frombuffer(content, np.uint8), sending, receiving)
        return [piece.tobytes() for piece in np.split(received, receiving.cumsum()[:-1])]

    def gather_json(self, value: Any) -> list[Any]:
        return [json.loads(text.tobytes()) for text in self.gather(np.frombuffer(json.dumps(value).encode(), np.uint8))]

    def broadcast(self, content: bytes) -> bytes:
        """Rank 0's bytes."""
        size = int(self.sum(torch.tensor(len(content) * (self.rank == 0))))
        buffer = np.frombuffer(content, np.uint8).copy() if self.rank == 0 else np.empty(size, np.uint8)
        self._call(dist.broadcast, torch.from_numpy(buffer), 0)
        return buffer.tobytes()


def _pieces(arrays: list[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
    """The arrays' bytes for one rank after another, given how many each rank has of each."""
    ends, flat = sizes.cumsum(0), [array.reshape(-1).view(np.uint8) for array in arrays]
    return [flat[i][ends[rank, i] - sizes[rank, i] : ends[rank, i]] for rank, i in zip(*sizes.nonzero(), strict=True)]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, channel: Channel) -> Tensor:
        ctx.channel = channel
        total = values.to("cpu", copy=True).contiguous()
        channel._call(dist.all_reduce, total)
        return total.to(values.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.channel.sum(grad), None


class _Concat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: np.ndarray, channel: Channel) -> Tensor:
        ctx.channel, ctx.counts = channel, counts
        copies = np.concatenate([rows.detach().cpu().numpy()] * channel.size)
        return torch.from_numpy(channel.exchange(copies, np.full(channel.size, len(rows)), counts)).to(rows.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _ReduceScatter.apply(grad, ctx.counts, ctx.channel), None, None


class _ReduceScatter(torch.autograd.Function):
    """Gives each rank the sum over ranks of its own run of rows. It and `_Concat` are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: np.ndarray, channel: Channel) -> Tensor:
        ctx.channel, ctx.counts = channel, counts
        num_rows = int(counts[channel.rank])
        terms = channel.exchange(rows.detach().cpu().numpy(), counts, np.full(channel.size, num_rows))
        return torch.from_numpy(terms).unflatten(0, (channel.size, num_rows)).sum(0).to(rows.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Concat.apply(grad, ctx.counts, ctx.channel), None, None
