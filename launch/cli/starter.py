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
from launch.tasks import LinkPrediction
from partition.files.location import Location
from partition.ingest.guess import Proposal, propose
from unified import ModelConfig

log = logging.getLogger(__name__)

Notes = dict[tuple[str, ...], list[str]]
"""The comments above each key."""

_KEYS_OF_INIT = {"out", "overwrite", "format"}
_SHOWN_KEYS = {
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
    """Returns the example configs by name. An editable install has no data files, and so takes the checkout's."""
    installed = [Path(str(file.locate())) for file in files("unified-gnn") or [] if file.parent.name == "configs"]
    return {file.stem: file for file in sorted(installed or Path(__file__).parents[2].glob("configs/*.yaml"))}


def init(config: Config) -> dict[str, Any]:
    """Writes the config, and returns where it is."""
    out = config.out or "ugnn.yaml"
    file = Location.of(out)
    if not out.endswith((".yaml", ".yml")):
        raise ConfigError(f"`out` is the config to write, so its name ends in .yaml, unlike {out!r}")
    if file.exists() and not config.overwrite:
        raise ConfigError(f"{file} is there already; choose another `out`, or pass overwrite=true")
    if config.data.dir is not None and config.example is None:
        settings = config.model_dump(exclude_unset=True, exclude=_KEYS_OF_INIT)
        del settings["data"]["dir"]
        proposal = propose(config.data.dir, config.data)
        text = _format_starter(proposal, config.data.dir, settings, config.model, out)
    elif config.data.dir is None and config.example in examples():
        if others := config.model_fields_set - {"example", *_KEYS_OF_INIT}:
            raise ConfigError(f"an example is copied as it is; set `{min(others)}` in the copy, or when you run it")
        text = flatten_file(Location.of(examples()[str(config.example)].resolve()))
    else:
        raise ConfigError(f"give either data.dir=DIR, or example=NAME with one of {', '.join(examples())}")
    file.write(text.encode())
    return {"config": out}


def _format_starter(
    proposal: Proposal, folder: str, user_settings: dict[str, Any], model: ModelConfig, out: str
) -> str:
    """Returns the YAML for a folder's tables: the common keys with their help, and whatever the user has set."""
    data, data_notes = _describe_tables(proposal, folder)
    name = Location.of(folder).name
    defaults = {"store": f"stores/{name}", "run": f"runs/{name}", **_choose_model_and_task(proposal, model)}
    chosen = merged(defaults, user_settings)
    filled = Config.of(chosen)  # An architecture may have defaults of its own.
    shown = filled.model_dump(include=_SHOWN_KEYS)  # type: ignore[arg-type]
    settings = merged({"data": data}, merged(shown, chosen))
    settings = {key: settings[key] for key in (*_SHOWN_KEYS, *settings)}
    settings["partition"]["memory"] = filled.partition.memory
    notes = {tuple(key.name.split(".")): [key.description] for key in described_keys()} | data_notes

    argument = shlex.quote(f"config={out}")
    opening = ["`ugnn COMMAND --help` lists the other keys. To run it:"]
    for command in ("ugnn partition", "torchrun --nproc-per-node=2 --no-python ugnn train", "ugnn infer"):
        opening.append(f"  {command} {argument}")
    lines = [f"# {_to_one_line(line)}" for line in opening]
    lines += _format_section(escape_interpolations(settings), notes, ())
    return "\n".join(lines) + "\n"


def _describe_tables(proposal: Proposal, folder: str) -> tuple[dict[str, Any], Notes]:
    """Returns the `data` section and its comments, and logs each guess as a warning."""
    data: dict[str, Any] = {"dir": folder} if proposal.as_it_is else {}
    notes: Notes = {("data",): list(proposal.notes)}
    for note in proposal.notes:
        log.warning(note)
    for table in sorted(proposal.tables, key=lambda table: table.role != "nodes"):
        for note in table.notes:
            log.warning(f"{table.keys['path']}: {note}")
        path: tuple[str, ...]
        if proposal.as_it_is:
            path = ("data", "dir")
        elif table.role == "graphs":
            path = ("data", "graphs")
            data = merged(data, {"graphs": table.keys})
        else:
            path = ("data", table.role, table.name)
            data = merged(data, {table.role: {table.name: table.keys}})
        notes.setdefault(path, []).extend([table.description, *table.notes])
    return data, notes


def _choose_model_and_task(proposal: Proposal, config: ModelConfig) -> dict[str, Any]:
    """Returns the sections `model` and `task`, which are empty where the defaults suit the tables."""
    tables = proposal.tables
    ntypes: set[Any] = {table.name for table in tables if table.role == "nodes"}
    ntypes |= {table.keys.get(end) for table in tables for end in ("src_type", "dst_type")} - {None}
    model = {}
    if config.layer is None and config.stages is None:
        if any(table.role == "graphs" for table in tables):
            model["name"] = "gin"
        elif len(ntypes) > 1:
            model["name"] = "rgcn"
    is_unlabelled = tables and not any(table.labelled for table in tables)
    return {"model": model, "task": {"name": LinkPrediction.name} if is_unlabelled else {}}


def _to_one_line(text: str) -> str:
    """A file's or a column's name must not end its comment."""
    return printable(" ".join(text.splitlines()))


def _format_section(section: dict[str, Any], notes: Notes, path: tuple[str, ...]) -> Iterator[str]:
    """Yields the YAML lines of the section at `path`, each key under its comments."""
    indent = "  " * len(path)
    for key, value in section.items():
        if not path:
            yield ""
        for note in notes.get((*path, key), []):
            yield from (f"{indent}# {line}" for line in textwrap.wrap(_to_one_line(note), 110, break_on_hyphens=False))
        if isinstance(value, dict) and value:
            yield f"{indent}{typed(key)}:"
            yield from _format_section(value, notes, (*path, key))
        elif key == "features" and isinstance(value, list) and value:
            yield from [f"{indent}features:", *(f"{indent}  - {typed(entry)}" for entry in value)]
        else:
            yield f"{indent}{typed(key)}: {typed(value)}"
