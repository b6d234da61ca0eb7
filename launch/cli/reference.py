"""Writes docs/config.md and launch/cli/keys.json from the config's classes: `python -m launch.cli.reference`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from launch.cli.usage import Key
from launch.config.schema import Config, find_subsection
from launch.config.settings import typed

_NAMED = {"data.nodes": "<type>", "data.edges": "<relation>"}
_OPENING = r"""# Config

Every command takes `config=FILE` and `key=value` overrides, and either may stand alone. One file can hold every stage,
from the tables to serving. Here two experiments share their data and training settings:

```yaml
# shared.yaml
store: ${oc.env:STORES,stores}/mine
model: {hidden: 32}
train: {epochs: 5, lr: 0.01}
run: runs/${model.name}-${model.hidden}
```

```yaml
# attention.yaml
include: [shared.yaml]
model:
  name: gat
  layer: {propagation: {name: attention, dropout: 0.3}}
train: {lr: 0.005}
```

```sh
ugnn train config=shared.yaml model.name=gcn
ugnn train config=attention.yaml model.hidden=16 model.layer.propagation.dropout=0.1 'sampler.fanouts=[10,5]'
```

Both read `stores/mine`, unless the environment variable `STORES` names another folder. The first writes `runs/gcn-32`.
The second writes `runs/gat-16`, and trains for the 5 epochs of `shared.yaml` at its own rate of 0.005.

## How settings combine

Later settings win. The order is: what a file includes, that file, further `config=` files, the overrides, and last the
keyword arguments of Python's `Job`. Sections are merged key by key, and a list replaces the one before it.

`include` lists files to merge first, in order. Each is relative to the file that includes it, or is any fsspec URL. All
other relative paths are relative to the working directory, and they too may be fsspec URLs.

A slot of `model.layer` takes one filling, so a value that names a filling replaces the earlier one, options and all.
To change one option and keep the others, give its own key, as `model.layer.propagation.dropout=0.1` does above.

Text stays as it is typed: `run=010` is a folder named `010`, and `id: no` is a column named `no`. An unknown key is an
error, and `null` leaves a key unset.

## Interpolation

[OmegaConf](https://omegaconf.readthedocs.io) resolves these once everything is merged, so they see the overrides.

| Write | To get |
|---|---|
| `${model.hidden}` | Another key or a whole section. A file or an argument must set it: defaults are not seen. |
| `${oc.env:NAME}` | An environment variable, as text. It is an error if it is not set. |
| `${oc.env:NAME,DEFAULT}` | The same, with a value for when it is not set. |
| `\${` | A literal `${`. |

Inside `[...]` or `{...}`, YAML needs quotes around an interpolation: `data: {dir: '${out}'}`. In a shell, put the whole
argument in single quotes: `'run=runs/${model.name}'`.

## The config that a run saves

`<run>/config.yaml` holds the resolved values, and is never interpolated again. It has `***` in place of a URL's
password or token, and of any variable that is named like a credential, such as `PGPASSWORD`, `HF_TOKEN`, `API_KEY` or
`CLIENT_SECRET`. To resume or infer from a store whose URL holds one, give `store` again.

## Top-level keys

`ugnn COMMAND --help` lists the keys that a command reads. `make docs` writes this page from the code."""
_SECTIONS = {
    "data": "[Your data](data.md) explains these.",
    "partition": "[Partitioning](partitioning.md) explains these.",
    "model learnable": "[Layers](layers.md) and the [catalogue](catalogue.md) explain these.",
    "sampler task": "[Samplers and tasks](tasks.md) explains these.",
    "train": "[Training](training.md) explains these.",
    "infer serve": "[Inference and serving](inference.md) explains these.",
    "models explain profile diagnose designs search": "[Analysis and search](analysis.md) explains these.",
}


def _list_choices(annotation: Any) -> list[str]:
    """Returns the literal values that a field's type allows."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is dict:
        return []
    return [choice for member in get_args(annotation) for choice in _list_choices(member)]


def describe(section: BaseModel, prefix: str = "") -> Iterator[Key]:
    """Yields each key of a section and of those inside it. A section with a docstring of its own is one key."""
    for name, field in type(section).model_fields.items():
        key = prefix + name
        if field.description is None and (inner := find_subsection(field)):
            defaults = getattr(section, name) or inner.model_construct()
            yield from describe(defaults, f"{key}.{_NAMED[key]}." if key in _NAMED else f"{key}.")
            continue
        text = " ".join((field.description or "").split())
        choices = _list_choices(field.annotation)
        if len(choices) > 1:
            some = "Any" if get_origin(field.annotation) is list else "One"
            text += f" {some} of {', '.join(f'`{choice}`' for choice in choices)}."
        yield Key(key, "(required)" if field.is_required() else typed(getattr(section, name)), text)


def _format_table(keys: list[Key]) -> str:
    rows = [f"| `{key.name}` | {'' if key.default == 'null' else key.default} | {key.description} |" for key in keys]
    return "\n".join(["| Key | Default | |", "|---|---|---|", *rows])


def files() -> dict[str, str]:
    """Returns the contents of the generated files, by path in the repository."""
    keys = list(describe(Config()))
    parts = [_OPENING, _format_table([key for key in keys if "." not in key.name])]
    for names, pointer in _SECTIONS.items():
        parts += [f"## {', '.join(names.split())}", pointer, _format_table([key for key in keys if key.is_in(names)])]
    lines = ",\n".join(map(json.dumps, keys))
    return {"docs/config.md": "\n\n".join(parts) + "\n", "launch/cli/keys.json": f"[\n{lines}\n]\n"}


if __name__ == "__main__":
    for path, content in files().items():
        Path(path).write_text(content)
