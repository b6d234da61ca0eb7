"""Describes the architectures and the fillings. `python -m unified.catalogue` prints docs/catalogue.md."""

import inspect
from itertools import groupby
from typing import Any

import torch

from unified.config import LayerStack, ModelConfig, Stage
from unified.errors import LayerError
from unified.graph import EXPANDER, NODE, PLAIN, Schema
from unified.model import Model
from unified.operations.pooling import COARSENINGS
from unified.operations.rewiring import REWIRINGS
from unified.slots.propagation.bases import BASES, COEFFICIENT_RULES
from unified.slots.propagation.feature_maps import FEATURE_MAPS
from unified.slots.propagation.pair_terms import PAIR_TERMS
from unified.slots.registry import FILLINGS, SLOTS, Choice, options_of
from unified.slots.update.before_mix import BEFORE_MIX
from unified.zoo import ZOO, architecture
from unified.zoo.left_out import LEFT_OUT

_OPENING = """# Catalogue

`model.name` takes {count} architectures. [Layers](layers.md) explains them, and [their scores](catalogue_scores.md)
show what each learns with its defaults. `ugnn models` filters this list. `make docs` writes this page from the code.

- {num_exact} are *exact*: their layers have every idea of their paper's. Any sentence after that word says which of the
  paper's forms it is, or how its details differ. A *variant* lacks what its row says. Neither word covers a paper's
  data, preprocessing or schedule of training.
- The tests compare each one's outputs and gradients with a reference. That is another library's class with our weights
  in it, or a *transcription*: the formulas on dense matrices, written by this project apart from its layers, from the
  code that the row names. A reference computes the form that its row describes. So on any point where the row says
  that we lack something or depart from the paper, the reference does too, and is no independent evidence.
- Formulas were read in their authors' code or in a library's, and not in the papers themselves."""
_RELATIONS = (PLAIN, (NODE, EXPANDER, NODE))
_REGISTRIES = {
    "Polynomial bases": BASES,
    "Coefficient rules": COEFFICIENT_RULES,
    "Kernel feature maps": FEATURE_MAPS,
    "Terms for pairs of nodes": PAIR_TERMS,
    "Steps before the mix": BEFORE_MIX,
    "Pooling between stages": COARSENINGS,
    "Rewirings": REWIRINGS,
}


def spelled(slot: str, given: Choice | list[Choice]) -> str:
    """Writes a slot's fillings with only the options that are not at their defaults."""
    if isinstance(given, list):
        return " + ".join(spelled(slot, choice) for choice in given)
    return _spell(given, options_of(slot, FILLINGS[slot][given["name"]]).model_fields)


def _spell(choice: Choice, fields: dict[str, Any]) -> str:
    options = []
    for key, value in choice.items():
        if key == "name" or (key in fields and value == fields[key].default):
            continue
        if key == "before_mix":
            value = _spell(value, options_of(None, BEFORE_MIX.classes[value["name"]]).model_fields)
        options.append(f"{key}={_text(value)}")
    return f"{choice['name']}({', '.join(options)})" if options else choice["name"]


def _text(value: Any) -> str:
    if isinstance(value, dict) and "name" in value:
        return _spell(value, {})
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    return {True: "true", False: "false", None: "null"}[value] if isinstance(value, bool | None) else str(value)


def describe(name: str) -> dict[str, Any]:
    """Returns an architecture's slots and traits. Where it has stages, a slot lists the fillings of each."""
    entry = architecture(name)
    config = ModelConfig(name=name)
    about: dict[str, Any] = {"name": name, "family": entry.family, "paper": entry.paper}
    about |= {"fidelity": entry.fidelity, "lacks": entry.lacks, "departure": entry.departure, "suits": entry.suits}
    about |= {"oracle": entry.oracle or None, "source": entry.source or None}
    specs = [stack.layer for stack in config.all_stacks()]
    for slot in SLOTS:
        fillings = [spelled(slot, getattr(spec, slot)) for spec in specs]
        about[slot] = fillings[0] if len(set(fillings)) == 1 else "; ".join(fillings)
    for edge_width in (0, 1):  # With none first, so that only what it cannot do without counts as needed.
        try:
            with torch.device("meta"), torch.random.fork_rng([]):
                model = Model(config, 8, 2, Schema(relations=_RELATIONS, edge_width=edge_width, dimensions=3))
        except LayerError as error:
            needs = [str(error)]
            continue
        return about | {
            "hops": max(layer.hops for layer in model.layers),
            "support": "global" if any(layer.global_support for layer in model.layers) else "local",
            "runs_on": "blocks and whole graphs" if model.on_blocks else "whole small graphs",
            "needs": sorted(model.needs - {"source_degrees", "out_degrees"}),
            "symmetry": model.symmetry,
        }
    return about | {"runs_on": "nothing here", "needs": needs}


def page() -> str:
    """Returns docs/catalogue.md."""
    num_exact = sum(entry.fidelity == "exact" for entry in ZOO.values())
    parts = [_OPENING.format(count=len(ZOO), num_exact=num_exact)]
    for family, entries in groupby(ZOO.values(), lambda entry: entry.family):
        described = [describe(entry.name) for entry in entries]
        slots = [[f"`{about['name']}`", *(about[slot] for slot in SLOTS)] for about in described]
        papers = [
            [f"`{about['name']}`", about["paper"], _describe_fidelity(about), _describe_reference(about), _notes(about)]
            for about in described
        ]
        parts += [
            f"## {family}",
            _table(["", "Paper", "Fidelity", "Tested against", "Notes and defaults"], papers),
            _table(["", *SLOTS], slots),
        ]
    parts += ["## Left out", _table(["", "Why it does not fit"], [[name, reason] for name, reason in LEFT_OUT.items()])]
    for slot in SLOTS:
        parts += [f"## Fillings of {slot}", _table_of_classes(FILLINGS[slot])]
    for title, registry in _REGISTRIES.items():
        parts += [f"## {title}", _table_of_classes(registry.classes)]
    return "\n\n".join(parts) + "\n"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [header, ["---"] * len(header), *rows]]
    return "\n".join(f"| {line} |" for line in lines)


def _table_of_classes(classes: dict[str, Any]) -> str:
    """Lists our own, without the options that all the fillings of a slot have."""
    rows = []
    for name, cls in classes.items():
        if cls.__module__.startswith("unified."):
            meaning = " ".join(str(inspect.getdoc(cls)).split()).replace("*", "\\*")
            options = [
                f"`{key}` ({'required' if field.is_required() else _text(field.default)})"
                for key, field in options_of(None, cls).model_fields.items()
            ]
            rows.append([f"`{name}`", meaning, ", ".join(options)])
    return _table(["", "Meaning", "Options (defaults)"], rows)


def _describe_fidelity(about: dict[str, Any]) -> str:
    sentences = [f"{about['fidelity'].capitalize()}.", about["lacks"], about["departure"]]
    return " ".join(filter(None, sentences))


def _describe_reference(about: dict[str, Any]) -> str:
    if about["oracle"]:
        return about["oracle"] + (f"; read against {about['source']}" if about["source"] else "")
    return f"a transcription of {about['source']}" if about["source"] else "a transcription, with no source at hand"


def _notes(about: dict[str, Any]) -> str:
    notes = []
    if about["hops"] != 1:
        notes.append(f"{about['hops']} hops")
    if about["support"] == "global":
        notes.append("global")
    if "blocks" not in about["runs_on"]:
        notes.append(about["runs_on"])
    if about["symmetry"]:
        notes.append(f"{about['symmetry']} symmetry")
    notes += [f"needs {need.replace('_', ' ')}" for need in about["needs"] if need != "types"]
    config = ModelConfig(name=about["name"])
    if config.stages:
        notes.append(", then ".join(map(_describe_stage, config.stages)))
    entry = ZOO[about["name"]]
    notes += [f"`{key}: {_text(value)}`" for key, value in entry.defaults.items()]
    notes += [f"`train.{key}: {_text(value)}`" for key, value in entry.training.items()]
    return "; ".join(notes)


def _describe_stage(stage: Stage) -> str:
    def describe_stack(stack: LayerStack) -> str:
        count = "`model.layers`" if stack.layers is None else stack.layers
        return f"{count} {'tied ' * stack.tied}layer{'s' * (stack.layers != 1)}"

    text = describe_stack(stage)
    if stage.towers:
        text = f"the {stage.join} of towers of {' and '.join(map(describe_stack, stage.towers))}"
    if stage.cycle:
        text = f"a cycle of {sum(stack.depth for stack in stage.cycle)} layers"
    if stage.towers or stage.cycle:
        text += f", {stage.layers or '`model.layers`'} times" * (stage.layers != 1)
    return f"{text} and {stage.pool['name']}" if stage.pool else text


if __name__ == "__main__":
    print(page(), end="")
