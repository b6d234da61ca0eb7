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


def printable(text: str) -> str:
    """Escapes control characters, which in an id or a column name could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _errors.print(printable(record.getMessage()), style="yellow" if record.levelno > logging.INFO else None)


def start_logging(speak: bool) -> None:
    for package in ("launch", "partition"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO if speak else logging.ERROR)


def show_error(error: BaseException | str) -> None:
    _errors.print(f"error: {printable(str(error))}", style="red")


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
    entries = {"": value} if isinstance(value, list) else dict(flatten(value))
    tables = {
        key: rows for key, rows in entries.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    if plain := [entry for entry in entries.items() if entry[0] not in tables]:
        _print_table(["", ""], plain)
    for title, rows in tables.items():
        if title:
            _output.print(f"\n{title}")
        if len(rows[0]) == 1:  # Lines to be copied, which must not be folded.
            _output.print("\n".join(_cell(*row.values()) for row in rows), soft_wrap=True)
        else:
            _print_table(list(rows[0]), [list(row.values()) for row in rows])


def _print_table(header: list[str], rows: list[Any]) -> None:
    table = Table(box=None, show_header=any(header), pad_edge=False)
    for name in header:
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
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 1e-4 else f"{value:.4f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))
