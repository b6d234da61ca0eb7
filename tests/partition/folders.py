"""Builds a store from a folder of small files, each given as its text or as its columns."""

import pyarrow as pa
import pyarrow.parquet as pq

from partition.config import DataConfig
from tests.graphs import Stored, build
from tests.partition.ranks import compare_ranks


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            pq.write_table(pa.table(content), folder / name)
    return folder


def from_files(folder, files, **data):
    """A directed store in one part. `data.dir` is the folder of the files. Three ranks must read them as one does."""
    data = {"dir": str(save(folder / "tables", files)), "directed": True, **data}
    compare_ranks(DataConfig(**data), sizes=[3])
    return Stored(build(folder, 1, "hash", **data))


def csv(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [[header], *rows])


def ring(count=30, first=0):
    return [(first + i, first + (i + 1) % count) for i in range(count)]


RING = csv("src,dst", ring())
