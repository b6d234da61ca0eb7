"""Finds a table's files, and opens them whether they are compressed or not."""

import bz2
import csv
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa

from partition.errors import DataError
from partition.files.location import Location

_CODECS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    "lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
}
COMPRESSED = rf"(?:\.(?:{'|'.join(_CODECS)}))?"
_SAMPLE_BYTES = 1 << 23
_UNREADABLE = (
    UnicodeError,
    pa.ArrowException,
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    csv.Error,
)


@contextmanager
def open_content(file: Location, hint: str = "", key: str = "data") -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields the file's content, and the file as it is stored. A failure to read or parse it names the file."""
    advice = f"if it is text, set {key}.encoding, as in cp1252 or utf-16"
    try:
        with open(file.path, "rb") if file.is_local else file.open() as raw:  # fsspec's wrapper slows every call.
            codec = _CODECS.get(file.name.lower().rpartition(".")[2])
            # Parquet that compresses its own pages is often named *.gz too.
            if codec is None or _is_parquet(raw):
                yield raw, raw
            else:
                with codec(raw) as content:
                    yield content, raw
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not {error.encoding.upper()} text, Parquet, Arrow or .npy; {advice}") from error
    except _UNREADABLE as error:
        if "invalid UTF8" in str(error):
            raise DataError(f"{file} is not UTF-8 text; {advice}") from error
        shown_hint = hint if "parse error" in str(error) else ""
        raise DataError(f"cannot read {file}: {str(error)[:300]}{shown_hint}") from error


def _is_parquet(stream: IO[bytes]) -> bool:
    magic = stream.read(4)
    stream.seek(0)
    return magic == b"PAR1"


def count_lines(file: Location) -> int:
    """Estimates a file's lines from its first megabytes."""
    with open_content(file) as (content, raw):
        sample = content.read(_SAMPLE_BYTES)
        share = raw.tell() / file.size() if len(sample) == _SAMPLE_BYTES else 1
    characters = np.frombuffer(sample, np.uint8)
    return int((1 + max(np.count_nonzero(characters == line_end) for line_end in b"\n\r")) / share)


def list_files(location: Location, key: str) -> list[Location]:
    """Lists a file, the files under a folder, or a glob's matches. Markers such as _SUCCESS are passed over."""
    fs = location.fs
    if fs.isfile(location.path):
        return [location]
    matches = [location.path] if fs.isdir(location.path) else fs.glob(location.path)
    paths = set()
    for match in matches:
        if match != location.path and re.search(r"/[._][^/]*/?$", match):
            continue
        for path in fs.find(match):
            below = path[len(match.rstrip("/")) :]
            if not re.search(r"/[._]|/$", below):
                paths.add(path)
    if not paths:
        raise DataError(f"{key}: there is no file at {location}")
    # part-2 comes before part-10, as people count: the rows of a .npy file follow this order.
    order = sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path) + path)
    return [Location(fs, path) for path in order]
