"""Brings the models of release 0.1 up to date: their settings, their weights' names, and Adam's moments.

That release had three fillings that are now a step before the mix and an ordinary filling:

    mix: token_attention    is   mix: channel_attention, and before_mix: transformer
    update: towers          is   update: linear, with before_mix: mlp
    update: two_branches    is   update: residual_mlp, with before_mix: residual_norm, and a mix that adds the groups

Every function here leaves what is up to date as it is.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]

REPLACED = {
    ("mix", "token_attention"): "write `mix: channel_attention`, and give the update `before_mix: transformer`",
    ("update", "towers"): "write `update: {name: linear, before_mix: mlp}`",
    ("update", "two_branches"): "write `update: {name: residual_mlp, before_mix: residual_norm}` and "
    "`mix: {name: concat, groups: add}`",
}
"""What a new config that names one of them is told."""

_TOWERS = [(r"towers\.(.*)", "before_mix", r"maps.\1"), (r"(.*)", "update", r"\1")]
_TWO_BRANCHES = [
    (r"bias", "before_mix", "bias"),
    (r"out\.(.*)", "before_mix", r"maps.0.\1"),
    (r"(feed\..*)", "update", r"\1"),
    (r"(norms\.[01]\..*)", "before_mix", r"\1"),
    (r"norms\.2\.(.*)", "update", r"norm.\1"),
]
_MOVES = {"towers": _TOWERS, "two_branches": _TWO_BRANCHES}
"""For each old update, in the order of its parameters: their old names, and their new module and names."""
_UPDATE_WEIGHT = re.compile(r"stack\.(\d+)\.update\.(?:(\d+)\.)?(.*)")


def upgrade_config(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the section `model` of a saved config or checkpoint, whose slots are spelled out, in today's terms."""
    layer = model.get("layer")
    if not isinstance(layer, dict) or not all(isinstance(layer.get(slot), dict) for slot in ("mix", "update")):
        return dict(model)
    mix = layer["mix"]
    update = {"before_mix": None} | layer["update"]
    if mix.get("name") == "token_attention":
        update["before_mix"] = {"name": "transformer", "blocks": mix.get("blocks", 1)}
        mix = {"name": "channel_attention"}
    elif update.get("name") == "towers":
        function = update.get("function", "relu")
        before_mix: dict[str, Any] = {"name": "mlp", "function": function}
        update = {"name": "linear", "function": function, "norm": "none", "of_sum": False, "before_mix": before_mix}
    elif update.get("name") == "two_branches":
        before_mix = {"name": "residual_norm"}
        update = {"name": "residual_mlp", "function": "relu", "expansion": 2, "before_mix": before_mix}
        mix = {"name": "concat", "groups": "add"}
    return {"stages": None, **model, "layer": layer | {"mix": mix, "update": update}}


def upgrade_checkpoint(
    model: Mapping[str, Any], groups: Mapping[str, Tensors]
) -> tuple[dict[str, Any], dict[str, Tensors]]:
    """Returns a checkpoint's model settings and tensors in today's terms.

    Args:
        model: The section `model` of its settings.
        groups: Its tensors. `model` and `best` are state dicts, and `optimizer` has Adam's state under the keys
            "position.name", for a parameter's position among the network's.
    """
    layer = model.get("layer") or {}
    upgraded = dict(groups)
    state_dicts = [name for name in ("model", "best") if name in groups]
    if layer.get("mix", {}).get("name") == "token_attention":  # Its parameters keep their positions.
        for group in state_dicts:
            upgraded[group] = {_rename_transformer(name): tensor for name, tensor in groups[group].items()}
    elif moves := _MOVES.get(layer.get("update", {}).get("name")):
        for group in state_dicts:
            upgraded[group] = {_rename_update(name, moves): tensor for name, tensor in groups[group].items()}
        if groups.get("optimizer"):
            upgraded["optimizer"] = _renumber_moments(groups["optimizer"], groups["model"], moves)
    return upgrade_config(model), upgraded


def _rename_transformer(name: str) -> str:
    return re.sub(r"^(stack\.\d+)\.mix\.(blocks|norm)\.", r"\1.before_mix.\2.", name)


def _find_move(inner_name: str, moves: list[tuple[str, str, str]]) -> int:
    for index, (pattern, _, _) in enumerate(moves):
        if re.fullmatch(pattern, inner_name):
            return index
    raise ValueError(f"an update has the unknown weight {inner_name!r}")


def _rename_update(name: str, moves: list[tuple[str, str, str]]) -> str:
    match = _UPDATE_WEIGHT.fullmatch(name)
    if match is None:
        return name
    depth, node_type, inner_name = match.groups()
    pattern, module, template = moves[_find_move(inner_name, moves)]
    parts = ["stack", depth, module, node_type, re.sub(f"^{pattern}$", template, inner_name)]
    return ".".join(part for part in parts if part is not None)


def _renumber_moments(moments: Tensors, weights: Tensors, moves: list[tuple[str, str, str]]) -> Tensors:
    """A layer's update had one run of positions, in which the parameters of the step before the mix now come first.

    A checkpoint does not say which names are parameters, nor their order. So each layer's run is found by its shapes.
    """
    shapes = {int(key.partition(".")[0]): value.shape for key, value in moments.items() if key.endswith(".exp_avg")}
    layers: dict[int, list[tuple[Any, ...]]] = {}
    for name in weights:
        if match := _UPDATE_WEIGHT.fullmatch(name):
            depth, node_type, inner_name = match.groups()
            *modules, leaf = inner_name.split(".")
            path = [part.zfill(8) if part.isdigit() else part for part in modules]
            order = (int(node_type or 0), _find_move(inner_name, moves), path, leaf != "weight")
            layers.setdefault(int(depth), []).append((*order, name))

    new_positions: dict[int, int] = {}
    start = 0
    for depth in sorted(layers):
        names = [entry[-1] for entry in sorted(layers[depth])]
        while any(shapes.get(start + offset) != weights[name].shape for offset, name in enumerate(names)):
            start += 1
            if start > max(shapes, default=0):
                raise ValueError(f"the optimiser has no state for the update of layer {depth}")
        reordered = sorted(names, key=lambda name: ".update." in _rename_update(name, moves))
        new_positions |= {start + offset: start + reordered.index(name) for offset, name in enumerate(names)}
        start += len(names)

    renumbered = {}
    for key, value in moments.items():
        position, _, moment = key.partition(".")
        renumbered[f"{new_positions.get(int(position), position)}.{moment}"] = value
    return renumbered
