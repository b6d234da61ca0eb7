"""The processes of a job, and every collective. A lone process is a job of one rank.

Messages are tensors or JSON. torch's object collectives are not used, because they unpickle.
"""

import atexit
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from partition.errors import DataError
from sampling.distributed.channel import TIMEOUT, Channel
from sampling.distributed.rendezvous import choose_interface, meeting
from unified import LayerError

_TIMEOUT = timedelta(seconds=TIMEOUT)

USER_ERRORS = (DataError, LayerError, OSError)
"""What is reported in one line, with no traceback."""


class JobError(Exception):
    """Raised by all ranks at once, with the same message, so that one for each host can report it."""

    status = 1
    """Of the process's exit."""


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

    def local_slice(self, values: np.ndarray) -> np.ndarray:
        """This rank's run of its host's `values`."""
        return np.array_split(values, self.local_size)[self.local_rank]

    def replicate(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Wraps a module in DDP, which averages its gradients over the ranks, by NCCL on CUDA and else by gloo."""
        group = dist.new_group(backend="nccl", timeout=self._timeout) if device.type == "cuda" else None
        return DistributedDataParallel(module, process_group=group)

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """A block, with no collective inside, that fails on every rank if it meets a mistake on any."""
        message = None
        try:
            yield
        except USER_ERRORS as error:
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
def get_ranks() -> Ranks:
    """Those of this process, for any number of jobs in turn."""
    atexit.register((ranks := Ranks()).leave)
    return ranks
