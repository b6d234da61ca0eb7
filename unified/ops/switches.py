"""Turns off every fast path, to check that they change no result."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_planning = ContextVar("planning", default=True)


def planning() -> bool:
    return _planning.get()


@contextmanager
def unplanned() -> Iterator[None]:
    """Layers compute their equation as it is written: messages first, and one slot or primitive at a time."""
    token = _planning.set(False)
    try:
        yield
    finally:
        _planning.reset(token)
