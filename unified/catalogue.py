"""Describes the architectures and the fillings. `python -m unified.catalogue` prints docs/catalogue.md."""

import inspect
from itertools import groupby
from typing import Any

import torch

from unified.errors import LayerError
from unified.graph import EXPANDER, NODE, PLAIN, Schema
from unified.model import Model, ModelConfig
from unified.slots.registry import FILLINGS, SLOTS, Choice, options_of
from unified.zoo import ZOO, architecture

_RELATIONS = (PLAIN, (NODE, EXPANDER, NODE))


def spelled(slot: str, given: Choice | list[Choice]) -> str:
    """With only the options that are not at their defaults."""
    if isinstance(given, list):
        return " + ".join(spelled(slot, choice) for choice in given)
    fields = options_of(slot, FILLINGS[slot][given["name"]]).model_fields
    options = [
        f"{key}={_text(value)}" for key, value in given.items() if key != "name" and value != fields[key].default
    ]
    return given["name"] + f"({', '.join(options)})" * bool(options)


def _text(value: Any) -> str:
    return {True: "true", False: "false", None: "null"}[value] if isinstance(value, bool | None) else str(value)


def describe(name: str) -> dict[str, Any]:
    entry = architecture(name)
    found = {"name": name, "family": entry.family, "paper": entry.paper, "departure": entry.departure}
    found |= {slot: spelled(slot, given) for slot, given in entry.layer}
    for edge_width in (0, 1):  # With none first, so that only what it cannot do without counts as needed.
        try:
            with torch.device("meta"), torch.random.fork_rng([]):
                model = Model(
                    ModelConfig(name=name), 8, 2, Schema(relations=_RELATIONS, edge_width=edge_width, dimensions=3)
                )
        except LayerError as error:
            needs = [str(error)]
            continue
        layer = model.layers[0]
        return found | {
            "hops": layer.hops,
            "support": "global" if layer.global_support else "local",
            "runs_on": "blocks and whole graphs" if model.on_blocks else "whole small graphs",
            "needs": sorted(layer.needs - {"source_degrees", "out_degrees"}),
            "symmetry": layer.symmetry,
        }
    return found | {"runs_on": "nothing here", "needs": needs}


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |"
        for row in [header, ["---"] * len(header), *rows]
    )


def page() -> str:
    parts = [
        "# Catalogue",
        "Every architecture that `model.name` takes, and every filling. [Layers](layers.md) explains them. "
        "`make docs` writes this page from the code.",
    ]
    for family, entries in groupby(ZOO.values(), lambda entry: entry.family):
        described = [describe(entry.name) for entry in entries]
        slots = [[f"`{found['name']}`", *(found[slot] for slot in SLOTS)] for found in described]
        notes = [[f"`{found['name']}`", found["paper"], _traits(found), found["departure"]] for found in described]
        parts += [
            f"## {family}",
            _table(["", *SLOTS], slots),
            _table(["", "Paper", "Notes", "Departure from it"], notes),
        ]
    for slot in SLOTS:
        rows = []
        for name, cls in FILLINGS[slot].items():
            fields = options_of(slot, cls).model_fields
            options = [
                f"`{key}` ({_text(field.default)})"
                for key, field in fields.items()
                if "share" not in key or slot != "propagation"
            ]
            if cls.__module__.startswith("unified."):
                rows.append(
                    [f"`{name}`", " ".join(str(inspect.getdoc(cls)).split()).replace("*", "\\*"), ", ".join(options)]
                )
        parts += [f"## Fillings of {slot}", _table(["", "Meaning", "Options (defaults)"], rows)]
    return "\n\n".join(parts) + "\n"


def _traits(found: dict[str, Any]) -> str:
    traits = [f"{found['hops']} hops"] * (found["hops"] != 1) + ["global"] * (found["support"] == "global")
    traits += [found["runs_on"]] * ("blocks" not in found["runs_on"]) + [f"{found['symmetry']} symmetry"] * bool(
        found["symmetry"]
    )
    traits += [f"needs {need.replace('_', ' ')}" for need in found["needs"] if need != "types"]
    return "; ".join([*traits, *(f"`{key}: {_text(value)}`" for key, value in ZOO[found["name"]].defaults.items())])


if __name__ == "__main__":
    print(page(), end="")
