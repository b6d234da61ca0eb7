"""What the user sees: a log and progress bars on standard error, and reports on standard output."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

# Users' text is never read as markup.
_errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_output = Console(markup=False, emoji=False, highlight=False)
_log = logging.getLogger("launch")
_SECONDS_BETWEEN_LINES = 30


def _printable(text: str) -> str:
    """Escapes control characters, which in an id or a column name could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _errors.print(_printable(record.getMessage()), style="yellow" if record.levelno > logging.INFO else None)


def start_logging(speak: bool) -> None:
    for package in ("launch", "partition"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO if speak else logging.ERROR)


def show_error(error: BaseException) -> None:
    _errors.print(f"error: {_printable(str(error))}", style="red")


def progress() -> Progress:
    """Bars for the rank that speaks, if standard error is a terminal."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    shown = _errors.is_terminal and _log.isEnabledFor(logging.INFO)
    return Progress(*columns, console=_errors, transient=True, disable=not shown)


@contextmanager
def watched(bars: Progress, description: str) -> Iterator[Callable[[float], None]]:
    """A bar for one piece of work. Yields the function to tell what share of it is done.

    Where there is no terminal, long work logs a line now and then.
    """
    bar = bars.add_task(description, total=100)
    start = said = time.monotonic()

    def tell(share: float) -> None:
        nonlocal said
        bars.update(bar, completed=100 * share)
        if bars.disable and share > 0.01 and (now := time.monotonic()) - said > _SECONDS_BETWEEN_LINES:
            said = now
            _log.info(f"{description}: {share:.0%}, about {(now - start) * (1 - share) / share:,.0f} s left")

    yield tell
    bars.remove_task(bar)


def report(value: dict[str, Any] | list[dict[str, Any]], format: str) -> None:
    if format == "json":
        print(json.dumps(value), flush=True)
        return
    rows = [list(row.values()) for row in value] if isinstance(value, list) else list(flatten(value))
    table = Table(box=None, show_header=isinstance(value, list), pad_edge=False)
    for name in value[0] if isinstance(value, list) else ("", ""):
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    _output.print(table)


def flatten(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, entry in value.items():
        if isinstance(entry, dict):
            yield from flatten(entry, f"{prefix}{key}.")
        else:
            yield prefix + key, entry


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if isinstance(value, float) else _printable(value)
