"""Keeps stores, runs and outputs out of folders that hold the user's own data."""

import re
from collections.abc import Collection

from partition.errors import DataError
from partition.files.location import Location

_HARMLESS = re.compile(
    r"""
      \..*                                                          # hidden, as are our drafts and staging folders
    | lost\+found | ugnn-scratch-[0-9a-f]+(-\d+)?
    | .*\.(ya?ml|toml|md|py|ipynb|sh|sbatch|log|out|err)            # configs, scripts and logs
    | (.*[-_.])?(logs?|stdout|stderr|notes|readme)(\.txt)? | config\.json
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MARKS_OF_OUR_FOLDERS = {"_manifest.json", "last.safetensors", "study.jsonl", "ablation.json"}
"""A folder with one of these is a store, an output, a run or a search, and may lie inside another."""


def refuse_foreign_files(root: Location, key: str, ours: Collection[str] = ()) -> None:
    """Refuses a folder that holds more than configs, scripts, logs, our own folders and the entries named `ours`.

    `key` is that of the config which names the folder, for the message.
    """
    root.fs.invalidate_cache()
    try:
        if root.fs.isfile(root.path):
            raise DataError(f"{root} is a file; set `{key}` to a new or empty folder")
        entries = root.entries() if root.exists() else []
        foreign = _find_foreign_file([entry for entry in entries if entry.name not in ours])
    finally:
        root.fs.invalidate_cache()  # A listing that is kept would hide what other hosts write later.
    if foreign is not None:
        name = foreign.path.removeprefix(root.path).lstrip("/")
        raise DataError(f"{root} holds other files, such as {name}; set `{key}` to a new or empty folder")


def _find_foreign_file(entries: list[Location]) -> Location | None:
    for entry in entries:
        if _HARMLESS.fullmatch(entry.name):
            continue
        if not entry.fs.isdir(entry.path):
            # An empty file may be where the shell is sending this command's output.
            if not entry.exists() or entry.size():
                return entry
            continue
        children = entry.entries()
        if _MARKS_OF_OUR_FOLDERS.isdisjoint(child.name for child in children):
            foreign = _find_foreign_file(children)
            if foreign is not None:
                return foreign
    return None
