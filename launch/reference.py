"""Writes docs/config.md and launch/keys.json from the config's classes: `python -m launch.reference`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from launch.config import Config, section_of
from launch.settings import typed
from launch.usage import Key

_NAMED = {"data.nodes": "<type>", "data.edges": "<relation>"}
_OPENING = """\
# Config

Every command takes `config=FILE` and `key=value` overrides, and either may stand alone. One file can hold every
stage. Relative paths are relative to the working directory, and a path may be any fsspec URL. Text stays as it is
typed: `run=010` is a folder named `010`. An unknown key is an error, and `null` leaves a key unset.

```sh
ugnn train config=ugnn.yaml run=runs/other train.lr=0.005 'sampler.fanouts=[10,5]'
```

`ugnn COMMAND --help` lists the keys that a command reads. `make docs` writes this page from the code."""
_SECTIONS = {
    "data": "[Your data](data.md) explains these.",
    "partition": "[Partitioning](partitioning.md) explains these.",
    "model learnable": "[Layers](layers.md) and the [catalogue](catalogue.md) explain these.",
    "sampler task": "[Samplers and tasks](tasks.md) explains these.",
    "train": "[Training](training.md) explains these.",
    "infer serve": "[Inference and serving](inference.md) explains these.",
    "explain profile diagnose designs search": "[Analysis and search](analysis.md) explains these.",
}


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [] if get_origin(kind) is dict else [choice for member in get_args(kind) for choice in _choices(member)]


def describe(section: BaseModel, prefix: str = "") -> Iterator[Key]:
    """A section with a docstring of its own is one key."""
    for name, field in type(section).model_fields.items():
        key = prefix + name
        if field.description is None and (inner := section_of(field)):
            defaults = getattr(section, name) or inner.model_construct()
            yield from describe(defaults, f"{key}.{_NAMED[key]}." if key in _NAMED else f"{key}.")
            continue
        text, choices = " ".join((field.description or "").split()), _choices(field.annotation)
        if len(choices) > 1:
            some = "Any" if get_origin(field.annotation) is list else "One"
            text += f" {some} of {', '.join(f'`{choice}`' for choice in choices)}."
        yield Key(key, "(required)" if field.is_required() else typed(getattr(section, name)), text)


def _table(keys: list[Key]) -> str:
    rows = [f"| `{key.name}` | {'' if key.default == 'null' else key.default} | {key.description} |" for key in keys]
    return "\n".join(["| Key | Default | |", "|---|---|---|", *rows])


def files() -> dict[str, str]:
    """Their contents, by path in the repository."""
    keys = list(describe(Config()))
    parts = [_OPENING, _table([key for key in keys if "." not in key.name])]
    for names, pointer in _SECTIONS.items():
        parts += [f"## {', '.join(names.split())}", pointer, _table([key for key in keys if key.is_in(names)])]
    lines = ",\n".join(map(json.dumps, keys))
    return {"docs/config.md": "\n\n".join(parts) + "\n", "launch/keys.json": f"[\n{lines}\n]\n"}


if __name__ == "__main__":
    for path, content in files().items():
        Path(path).write_text(content)
