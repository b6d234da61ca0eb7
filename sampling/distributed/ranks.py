"""The processes of a job, and every collective. A lone process is a job of one rank.

Messages are tensors or JSON. torch's object collectives are not used, because they unpickle.
"""

import atexit
import json
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from partition.errors import DataError
from sampling.distributed.rendezvous import choose_interface, meeting
from unified import LayerError

MISTAKES = (DataError, LayerError, OSError)
"""What is reported in one line, with no traceback."""

T = TypeVar("T")
Parcel = tuple[np.ndarray, np.ndarray]
"""Rows, and how many of them in turn go to each rank, or came from it."""

TIMEOUT = 1800
"""In seconds. It is long because ranks also wait while another host downloads its parts."""
_TIMEOUT = timedelta(seconds=TIMEOUT)


class JobError(Exception):
    """Raised by all ranks at once, with the same message, so that one for each host can report it."""

    status = 1
    """Of the process's exit."""


@contextmanager
def in_contact() -> Iterator[None]:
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
        with in_contact():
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

    def most(self, count: int) -> int:
        return max(self.gather_json(count))

    def padded(self, turns: list[T], idle: T) -> list[T]:
        """A rank's turns of collective work, and as many idle ones as it takes to keep the busiest rank company."""
        return turns + [idle] * (self.most(len(turns)) - len(turns))

    def exchange(self, rows: np.ndarray, sending: np.ndarray, receiving: np.ndarray) -> np.ndarray:
        """Sends the next `sending[r]` rows to each rank r in turn, and returns those received, in rank order."""
        received = np.empty((int(receiving.sum()), *rows.shape[1:]), rows.dtype)
        row_bytes = rows.itemsize * int(np.prod(rows.shape[1:]))
        buffers = (np.require(a, requirements=["C", "W"]).reshape(-1).view(np.uint8) for a in (received, rows))
        sizes = ((counts * row_bytes).tolist() for counts in (receiving, sending))
        self._call(dist.all_to_all_single, *map(torch.from_numpy, buffers), *sizes)
        self.received += received.nbytes - int(receiving[self.rank]) * row_bytes
        return received

    def swap(self, parcels: list[Parcel]) -> list[Parcel]:
        """An `exchange` of each array, however many there are, in two collectives."""
        sending = np.stack([counts for _, counts in parcels], 1)
        receiving = self.announce(sending)
        widths = np.array([rows.itemsize * math.prod(rows.shape[1:]) for rows, _ in parcels])
        received = [np.empty((n, *r.shape[1:]), r.dtype) for (r, _), n in zip(parcels, receiving.sum(0), strict=True)]
        pieces = _pieces([np.ascontiguousarray(rows) for rows, _ in parcels], sending * widths)
        payload = self.exchange(np.concatenate([np.empty(0, np.uint8), *pieces]), sending @ widths, receiving @ widths)
        for piece in _pieces(received, receiving * widths):
            piece[:], payload = payload[: len(piece)], payload[len(piece) :]
        return list(zip(received, receiving.T, strict=True))

    def announce(self, sending: np.ndarray) -> np.ndarray:
        """Given how many rows this rank has for each rank, how many each rank has for this one."""
        ones = np.ones(self.size, np.int64)
        return self.exchange(sending, ones, ones)

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Every rank's rows."""
        sending = np.full(self.size, len(rows))
        receiving = self.announce(sending)
        return np.split(self.exchange(np.concatenate([rows] * self.size), sending, receiving), receiving.cumsum()[:-1])

    def union(self, numbers: np.ndarray) -> np.ndarray:
        """The distinct numbers of all ranks, in order."""
        return np.unique(np.concatenate(self.gather(numbers)))

    def send_to_first(self, content: bytes) -> list[bytes]:
        """On rank 0, every rank's bytes."""
        sending = np.where(np.arange(self.size), 0, len(content))
        receiving = self.announce(sending)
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


class Ranks:
    """Joins the job that torchrun's variables describe. A host is a torchrun node."""

    def __init__(self) -> None:
        world = os.environ.get("WORLD_SIZE", "1")
        choose_interface(one_host=world in ("1", os.environ.get("LOCAL_WORLD_SIZE")))
        self._timeout, self._joined = _TIMEOUT, list[Any]()
        if not dist.is_initialized():  # The user's own program may have joined already, with a timeout of its own.
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group("gloo", timeout=_TIMEOUT, **(alone if world == "1" else meeting(_TIMEOUT)))
            self._joined.append(dist.group.WORLD)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.main, self.background = Channel(), Channel()
        """For the main thread, and for the loader's."""
        names = self.main.gather_json(os.environ.get("GROUP_RANK") or socket.gethostname())
        self.hosts = [[rank for rank, name in enumerate(names) if name == host] for host in dict.fromkeys(names)]
        """The ranks of each host."""
        self.host = next(host for host, ranks in enumerate(self.hosts) if self.rank in ranks)
        self.local_rank, self.local_size = self.hosts[self.host].index(self.rank), len(self.hosts[self.host])

    def set_timeout(self, seconds: int) -> None:
        """For every later collective. A host that is cut off closes no connection, so only this ends the wait."""
        self._timeout = timedelta(seconds=seconds)
        for group in (self.main.group, self.background.group, *self._joined):
            group.set_timeout(self._timeout)

    def share(self, values: np.ndarray) -> np.ndarray:
        """This rank's run of its host's `values`."""
        return np.array_split(values, self.local_size)[self.local_rank]

    def replicate(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Wraps a module in DDP, which averages its gradients over the ranks, by NCCL on CUDA and else by gloo."""
        group = dist.new_group(backend="nccl", timeout=self._timeout) if device.type == "cuda" else None
        return DistributedDataParallel(module, process_group=group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block, with no collective inside, that fails on every rank if it meets a mistake on any."""
        message = None
        try:
            yield
        except MISTAKES as error:
            message = str(error)
        for found in self.main.gather_json(message):
            if found is not None:
                raise JobError(found)

    def close(self) -> None:
        self.main.barrier()
        dist.destroy_process_group()

    def leave(self) -> None:
        """Ends gloo's threads, with no wait for other ranks. One that frees a tensor as Python exits would abort it."""
        for group in (self.main.group, self.background.group, *self._joined):
            with suppress(ValueError):  # The user's program has destroyed it.
                dist.destroy_process_group(group)
        del self.main.group, self.background.group, self._joined


@cache
def own_ranks() -> Ranks:
    """Those of this process, for any number of jobs in turn."""
    atexit.register((ranks := Ranks()).leave)
    return ranks
