"""Cuts a text file into ranges of whole lines, which different ranks can parse."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from partition.caching import compiled
from partition.files.location import Location
from partition.ingest.files import open_content

ByteRange = tuple[int, int]

_BLOCK_BYTES = 1 << 22  # Longer than any line.
_QUOTE, _NEWLINE, _RETURN = b'"\n\r'
_CELL_START, _IN_CELL, _IN_QUOTES, _AFTER_QUOTE = range(4)


class _Window(io.RawIOBase):
    """The next `size` bytes of a stream."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._num_left = size

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        content = self._stream.read(self._num_left if size < 0 else min(size, self._num_left))
        self._num_left -= len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


@contextmanager
def open_range(file: Location, span: ByteRange | None, hint: str = "", key: str = "data") -> Iterator[IO[bytes]]:
    """Yields a range of a file's content or, with no `span`, all of it."""
    with open_content(file, hint, key) as (content, _):
        if span is None:
            yield content
        else:
            content.seek(span[0])
            yield io.BufferedReader(_Window(content, span[1] - span[0]))


def find_line_range(file: Location, shares: tuple[float, float], num_titles: int = 0) -> ByteRange | None:
    """Returns the bytes between two shares of a UTF-8 file, from line to line, or None where it cannot be cut there.

    The range from 0 has the titles and the line below them.
    """
    with open_content(file) as (content, raw):
        if content is not raw:
            return None
        size = file.size()
        titles = b"".join(content.readline(_BLOCK_BYTES) for _ in range(num_titles))
        first_line = content.readline(_BLOCK_BYTES)
        if b"\r" in (titles + first_line).replace(b"\r\n", b""):  # Its lines do not all end in \n.
            return None
        cuts = []
        for share in shares:
            cut = int(share * size)
            if 0 < share < 1:
                content.seek(max(cut, len(titles) + len(first_line) - 1))
                is_too_long = len(content.readline(_BLOCK_BYTES)) == _BLOCK_BYTES
                cut = content.tell()
                if is_too_long or content.read(3) == codecs.BOM_UTF8:  # A parser would take it off.
                    return None
            cuts.append(cut)
    return cuts[0], cuts[1]


def follow_quotes(file: Location, span: ByteRange, num_titles: int, delimiter: str) -> tuple[bool, bool]:
    """Tells whether some lines end inside a quoted cell if they start outside one, and if they start inside."""
    states = [_CELL_START, _IN_QUOTES]
    with open_content(file) as (content, _):
        content.seek(span[0] or len(codecs.BOM_UTF8) * (content.read(3) == codecs.BOM_UTF8))
        for _ in range(num_titles):
            content.readline()
        lines = _Window(content, max(span[1] - content.tell(), 0))
        while block := lines.read(_BLOCK_BYTES):
            new_states = {state: _pass_over(block, delimiter, state) for state in set(states)}
            states = [new_states[state] for state in states]
    return states[0] == _IN_QUOTES, states[1] == _IN_QUOTES


def find_row_end(file: Location, start: int, delimiter: str) -> int:
    """Returns where the row ends that is inside a quoted cell at the byte `start`."""
    state = _IN_QUOTES
    with open_content(file) as (content, _):
        content.seek(start)
        while state != _CELL_START and (line := content.readline()):
            state = _pass_over(line, delimiter, state)
        return content.tell()


def _pass_over(text: bytes, delimiter: str, state: int) -> int:
    """Returns a CSV parser's state after this text. Most files have no quote, which is quickly seen."""
    if _QUOTE in text:
        return _run_parser(np.frombuffer(text, np.uint8), ord(delimiter), state)
    if state == _IN_QUOTES:
        return state
    return _CELL_START if text[-1] in (ord(delimiter), _NEWLINE, _RETURN) else _IN_CELL


@compiled
def _run_parser(text: np.ndarray, delimiter: int, state: int) -> int:
    """A quote opens only at a cell's start, and `""` is a quote."""
    for byte in text:
        if state == _IN_QUOTES:
            state = _AFTER_QUOTE if byte == _QUOTE else _IN_QUOTES
        elif byte == _QUOTE and state != _IN_CELL:
            state = _IN_QUOTES
        elif byte == delimiter or byte == _NEWLINE or byte == _RETURN:  # noqa: SIM109  (It is faster in Numba.)
            state = _CELL_START
        else:
            state = _IN_CELL
    return state
