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


def find_line_range(
    file: Location, shares: tuple[float, float], num_titles: int = 0, delimiter: str | None = None
) -> ByteRange | None:
    """Returns the bytes between two shares of a UTF-8 file, from line to line, or None where it cannot be cut there.

    The range from 0 has the titles and the line below them. With a `delimiter`, cells may be quoted and hold line
    breaks. A range is then known to end between two rows only if it starts between two, so it may be used only if
    all the ranges before it were found too.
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
        start, stop = cuts
        if delimiter and shares[1] < 1:
            first_row = start or len(titles) or 3 * first_line.startswith(codecs.BOM_UTF8)
            content.seek(first_row)
            if _ends_in_quotes(_Window(content, stop - first_row), delimiter):
                return None
    return start, stop


def _ends_in_quotes(rows: _Window, delimiter: str) -> bool:
    state = _CELL_START
    while block := rows.read(_BLOCK_BYTES):
        if _QUOTE in block:
            state = _follow_quotes(np.frombuffer(block, np.uint8), ord(delimiter), state)
        elif state != _IN_QUOTES:
            state = _CELL_START if block[-1] in (ord(delimiter), _NEWLINE, _RETURN) else _IN_CELL
    return state == _IN_QUOTES


@compiled
def _follow_quotes(text: np.ndarray, delimiter: int, state: int) -> int:
    """Returns a CSV parser's state after this text. A quote opens only at a cell's start, and `""` is a quote."""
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
