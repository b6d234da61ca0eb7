"""`ugnn init`: a commented config for a folder of tables, or a copy of an example."""

import logging
import shlex
import textwrap
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path
from typing import Any

from launch.cli.usage import described_keys
from launch.config import Config
from launch.config.interpolation import escape_interpolations
from launch.config.settings import flatten_file, merged, typed
from launch.console import printable
from launch.errors import ConfigError
from partition.files.location import Location
from partition.ingest.guess import Proposal, propose

log = logging.getLogger(__name__)

Notes = dict[tuple[str, ...], list[str]]
"""The comments above each key."""

_OWN = {"out", "overwrite", "format"}
_SHOWN = {
    "data": {"directed"},
    "store": True,
    "partition": {"parts", "memory"},
    "model": {"name", "hidden", "layers", "dropout", "scaling"},
    "sampler": {"name", "fanouts"},
    "task": {"name", "metric"},
    "train": {"epochs", "batch_size", "lr"},
    "seed": True,
    "run": True,
}


def examples() -> dict[str, Path]:
    """By name. An editable install has no data files, and so takes the checkout's."""
    installed = [Path(str(file.locate())) for file in files("unified-gnn") or [] if file.parent.name == "configs"]
    return {file.stem: file for file in sorted(installed or Path(__file__).parents[2].glob("configs/*.yaml"))}


def init(config: Config) -> dict[str, Any]:
    out = config.out or "ugnn.yaml"
    file = Location.of(out)
    if not out.endswith((".yaml", ".yml")):
        raise ConfigError(f"`out` is the config to write, so its name ends in .yaml, unlike {out!r}")
    if file.exists() and not config.overwrite:
        raise ConfigError(f"{file} is there already; choose another `out`, or pass overwrite=true")
    if config.data.dir is not None and config.example is None:
        text = _starter(config, config.data.dir, out)
    elif config.data.dir is None and config.example in examples():
        if others := config.model_fields_set - {"example", *_OWN}:
            raise ConfigError(f"an example is copied as it is; set `{min(others)}` in the copy, or when you run it")
        text = flatten_file(Location.of(examples()[str(config.example)].resolve()))
    else:
        raise ConfigError(f"give either data.dir=DIR, or example=NAME with one of {', '.join(examples())}")
    file.write(text.encode())
    return {"config": out}


def _starter(config: Config, folder: str, out: str) -> str:
    proposal = propose(folder, config.data)
    data, notes = _data(proposal, folder)
    given = config.model_dump(exclude_unset=True, exclude=_OWN)
    del given["data"]["dir"]
    name = Location.of(folder).name
    chosen = merged({"store": f"stores/{name}", "run": f"runs/{name}", **_choices(proposal, config)}, given)
    filled = Config.of(chosen)  # An architecture may have defaults of its own.
    settings = merged({"data": data}, merged(filled.model_dump(include=_SHOWN), chosen))  # type: ignore[arg-type]
    settings = {key: settings[key] for key in (*_SHOWN, *settings)}
    settings["partition"]["memory"] = filled.partition.memory
    notes = {tuple(key.name.split(".")): [key.description] for key in described_keys()} | notes
    settings = escape_interpolations(settings)
    argument = shlex.quote(f"config={out}")
    commands = ["ugnn partition", "torchrun --nproc-per-node=2 --no-python ugnn train", "ugnn infer"]
    opening = ["`ugnn COMMAND --help` lists the other keys. To run it:", *(f"  {c} {argument}" for c in commands)]
    return "\n".join([*(f"# {_one_line(line)}" for line in opening), *_lines(settings, notes, ())]) + "\n"


def _data(proposal: Proposal, folder: str) -> tuple[dict[str, Any], Notes]:
    data: dict[str, Any] = {"dir": folder} if proposal.as_it_is else {}
    notes: Notes = {("data",): list(proposal.notes)}
    for note in proposal.notes:
        log.warning(note)
    for table in sorted(proposal.tables, key=lambda table: table.role != "nodes"):
        for note in table.notes:
            log.warning(f"{table.keys['path']}: {note}")
        at = ("data", "graphs") if table.role == "graphs" else ("data", table.role, table.name)
        notes.setdefault(("data", "dir") if proposal.as_it_is else at, []).extend([table.description, *table.notes])
        if not proposal.as_it_is:
            data = merged(data, {table.role: table.keys if table.role == "graphs" else {table.name: table.keys}})
    return data, notes


def _choices(proposal: Proposal, config: Config) -> dict[str, Any]:
    tables, model = proposal.tables, dict[str, Any]()
    types = {table.name for table in tables if table.role == "nodes"}
    types |= {table.keys.get(end) for table in tables for end in ("src_type", "dst_type")} - {None}  # type: ignore[arg-type]
    is_spelled_out = config.model.layer is not None or config.model.stages is not None
    if not is_spelled_out and any(table.role == "graphs" for table in tables):
        model["name"] = "gin"
    elif not is_spelled_out and len(types) > 1:
        model["name"] = "rgcn"
    unlabelled = tables and not any(table.labelled for table in tables)
    return {"model": model, "task": {"name": "link_prediction"} if unlabelled else {}}


def _one_line(text: str) -> str:
    """A file's or a column's name must not end its comment."""
    return printable(" ".join(text.splitlines()))


def _lines(section: dict[str, Any], notes: Notes, above: tuple[str, ...]) -> Iterator[str]:
    indent = "  " * len(above)
    for key, value in section.items():
        yield from [""] * (not above)
        for note in notes.get((*above, key), []):
            yield from (f"{indent}# {line}" for line in textwrap.wrap(_one_line(note), 110, break_on_hyphens=False))
        if isinstance(value, dict) and value:
            yield f"{indent}{typed(key)}:"
            yield from _lines(value, notes, (*above, key))
        elif key == "features" and isinstance(value, list) and value:
            yield from [f"{indent}features:", *(f"{indent}  - {typed(entry)}" for entry in value)]
        else:
            yield f"{indent}{typed(key)}: {typed(value)}"
