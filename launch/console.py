"""What the user sees: a log and progress bars on standard error, and reports on standard output."""

import json
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from partition.files.credentials import hide_in_message

# Users' text is never read as markup.
_errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_output = Console(markup=False, emoji=False, highlight=False)
_log = logging.getLogger("launch")
_SECONDS_BETWEEN_LINES = 30
_MOST_LINES_OF_A_KIND = 24


def printable(text: str) -> str:
    """Escapes control characters, which in an id or a column name could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(hide_in_message(record.getMessage()))
        _errors.print(message, style="yellow" if record.levelno > logging.INFO else None)


def start_logging(verbose: bool) -> None:
    """Sends the log to standard error. A process that is not `verbose`, such as any rank but 0, logs only errors."""
    for package in ("launch", "partition"):
        logger = logging.getLogger(package)
        logger.handlers = [_Handler()]
        logger.propagate = False
        logger.setLevel(logging.INFO if verbose else logging.ERROR)


@contextmanager
def abridge_log(package: str) -> Iterator[None]:
    """Inside, each statement of a package logs only so many lines. The rest are counted at the end."""
    counts: Counter[tuple[str, int]] = Counter()
    last_hidden: dict[tuple[str, int], logging.LogRecord] = {}

    def is_shown(record: logging.LogRecord) -> bool:
        statement = record.pathname, record.lineno
        counts[statement] += 1
        if counts[statement] > _MOST_LINES_OF_A_KIND:
            last_hidden[statement] = record
        return statement not in last_hidden

    handlers = [handler for handler in logging.getLogger(package).handlers if isinstance(handler, _Handler)]
    for handler in handlers:
        handler.addFilter(is_shown)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_shown)
        for statement, record in last_hidden.items():
            num_hidden = counts[statement] - _MOST_LINES_OF_A_KIND
            _log.log(record.levelno, f"{num_hidden:,} more lines were left out, such as: {record.getMessage()}")


def show_error(error: BaseException | str) -> None:
    _errors.print(f"error: {printable(hide_in_message(str(error)))}", style="red")


def progress() -> Progress:
    """Returns a display of progress bars. It shows only on the rank that logs, and only on a terminal."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    shown = _errors.is_terminal and _log.isEnabledFor(logging.INFO)
    return Progress(*columns, console=_errors, transient=True, disable=not shown)


ReportProgress = Callable[[float], None]
"""Long work calls this with the share of it that is done, from 0 to 1."""


@contextmanager
def watched(bars: Progress, description: str) -> Iterator[ReportProgress]:
    """Shows a bar for one piece of work, and yields the function that advances it.

    Where there is no terminal, long work logs a line now and then.
    """
    bar = bars.add_task(description, total=100)
    start = time.monotonic()
    last_logged = start

    def report_progress(share: float) -> None:
        nonlocal last_logged
        bars.update(bar, completed=100 * share)
        now = time.monotonic()
        if bars.disable and share > 0.01 and now - last_logged > _SECONDS_BETWEEN_LINES:
            last_logged = now
            _log.info(f"{description}: {share:.0%}, about {(now - start) * (1 - share) / share:,.0f} s left")

    yield report_progress
    bars.remove_task(bar)


def report(result: dict[str, Any] | list[dict[str, Any]], format: str) -> None:
    """Prints a command's result: as JSON, or as its plain values followed by a table for each list of rows."""
    if format == "json":
        print(json.dumps(result), flush=True)
        return
    entries = {"": result} if isinstance(result, list) else dict(flatten(result))
    tables = {key: value for key, value in entries.items() if _is_table(value)}
    plain_values = [(key, value) for key, value in entries.items() if key not in tables]
    if plain_values:
        _print_table(["", ""], plain_values)
    for title, rows in tables.items():
        if title:
            _output.print(f"\n{title}")
        if len(rows[0]) == 1:  # Lines to be copied, which must not be folded.
            _output.print("\n".join(_format_cell(*row.values()) for row in rows), soft_wrap=True)
        else:
            _print_table(list(rows[0]), [list(row.values()) for row in rows])


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)


def _print_table(header: list[str], rows: list[Any]) -> None:
    table = Table(box=None, show_header=any(header), pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    _output.print(table)


def flatten(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of nested mappings under its dotted key."""
    for key, entry in value.items():
        if isinstance(entry, dict):
            yield from flatten(entry, f"{prefix}{key}.")
        else:
            yield prefix + key, entry


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 1e-4 else f"{value:.4f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else printable(str(value))
