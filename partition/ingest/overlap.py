"""Keeps a store out of the folders that tables are read from, where its files would later be read as rows."""

import posixpath
import re

from fsspec.utils import glob_translate

from partition.config import DataConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.layout import LAYOUT
from partition.ingest.ogb import is_ogb
from partition.store.manifest import part_folder


def refuse_store_among_tables(data: DataConfig, store: Location) -> None:
    """Refuses a store whose files would be read as tables. A folder of its own in `data.dir` will do."""
    target = store.fs.unstrip_protocol(_resolve(store))
    for key, url in {"data.dir": data.dir, **{f"{key}.path": table.path for key, table in data.tables.items()}}.items():
        if not url:
            continue
        tables = Location.of(url)
        path = tables.fs.unstrip_protocol(_resolve(tables))
        inner = target.removeprefix(f"{path}/").partition("/")[0] if target.startswith(f"{path}/") else None
        if key == "data.dir":
            is_read = inner and (LAYOUT.fullmatch(inner) or (inner in ("raw", "split") and is_ogb(tables)))
        elif tables.exists():
            is_read = inner or (tables.fs.isfile(tables.path) and posixpath.dirname(path) == target)
        else:
            is_read = posixpath.dirname(path) == target or _is_matched(path, target)
        if is_read or path == target:
            raise DataError(
                f"store={store} would be written among the tables of {key}={url}; choose a folder of its own"
            )


def _resolve(location: Location) -> str:
    return (posixpath.realpath(location.path) if location.is_local else location.path).rstrip("/")


def _is_matched(glob: str, store: str) -> bool:
    """Tells whether a glob takes in a file of the store, or a folder above it."""
    steps = f"{store}/{part_folder(0)}/nodes-0.0.arrow".split("/")
    return any(re.match(glob_translate(glob), "/".join(steps[:depth])) for depth in range(1, len(steps) + 1))
