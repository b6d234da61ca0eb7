"""SIGTERM, as a scheduler sends it before it takes a machine away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sampling.distributed.channel import Channel
from sampling.distributed.ranks import JobError


class Stopped(JobError):
    status = 128 + signal.SIGTERM


class Termination:
    """One rank's signal stops all the ranks at the same point."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._asked = channel, False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, the signal is only noted. Python lets no other thread than the main one do that."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_asked", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def check(self) -> None:
        """Collective."""
        if self._channel.any(self._asked):
            raise Stopped
