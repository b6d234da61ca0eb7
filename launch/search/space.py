"""What a trial may choose, and the config that its choices make."""

from dataclasses import dataclass
from typing import Any

import torch
from optuna import Trial

from launch.analysis.designs import abbreviate_layer
from launch.config import Config
from launch.config.settings import merged
from launch.errors import ConfigError
from launch.models.build import build_model
from partition.store.manifest import Manifest
from unified import LayerError, ModelConfig
from unified.slots.registry import resolve

USERS_MODEL = "yours"
"""The name of the config's own model among the starts, which are the models that trials begin from."""
NO_CHANGE = "same"
"""The choice that leaves every slot as the start has it."""

FILLINGS = {
    "channels": ["one", "heads"],
    "propagation": ["identity", "mean", "symmetric", "adjacency", "max", "attention", "signed_attention"],
    "message": ["linear", "dense"],
    "mix": ["sum", "concat"],
    "ego": ["none", "linear", "initial"],
    "update": ["activation", "mlp", "gru"],
}
_SEARCHED_SLOTS = ("propagation", "message", "ego", "update")
_GRIDS: dict[str, list[Any]] = {
    "hidden": [16, 32, 64, 128, 256],
    "layers": [1, 2, 3, 4, 6, 8, 12, 16],
    "weight_decay": [0, 1e-5, 1e-4, 5e-4, 0.002, 0.005, 0.01, 0.02],
}
"""These are searched by their index in the list, so that neighbouring values count as near."""
_MAX_SAMPLED_LAYERS = 3


def can_build(model: dict[str, Any], manifest: Manifest) -> bool:
    """Tells whether these keys of `model` make a model for this store. No weights are allocated."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            build_model(ModelConfig.model_validate(model), manifest, 2, 16)
    except (LayerError, ConfigError):
        return False
    return True


def apply_choices(base: dict[str, Any], choices: dict[str, Any]) -> dict[str, Any]:
    """Returns a trial's settings. Its model replaces the base's, and its keys of `train` are merged in."""
    return merged(base, {"train": choices["train"]}) | {"model": choices["model"]}


@dataclass
class SearchSpace:
    """Turns a trial's parameters into a config, and a start into a trial's parameters."""

    base: dict[str, Any]
    """The settings that all trials share."""
    starts: list[str]
    manifest: Manifest
    is_small: bool
    """Whether trials train on the whole graph, and so may be deep."""

    def to_parameters(self, start: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters that come nearest to a start with these settings."""
        config = Config.of(self.base if start == USERS_MODEL else {"model": {"name": start}})
        parameters = config.model.model_dump(include={"hidden", "layers", "dropout", "input_dropout", "skip", "norm"})
        parameters |= config.train.model_dump(include={"lr", "weight_decay"})
        parameters |= settings
        for key in _GRIDS:
            distances = [abs(value - parameters[key]) for value in self._get_grid(key)]
            parameters[key] = distances.index(min(distances))
        for key in ("dropout", "input_dropout"):
            parameters[key] = round(min(parameters[key], 0.8), 1)
        parameters["lr"] = min(max(parameters["lr"], 0.001), 0.05)
        parameters.setdefault("alpha", 0.1)
        if parameters["norm"] not in ("layer", "batch"):
            parameters["norm"] = "none"
        return parameters | {"start": start, "change": NO_CHANGE}

    def suggest_choices(self, trial: Trial) -> dict[str, Any]:
        """Returns a trial's `model`, and its keys of `train`. A choice that does not build is left out."""
        start = str(trial.suggest_categorical("start", self.starts))
        model = dict(self.base["model"]) if start == USERS_MODEL else {"name": start}
        spec = ModelConfig.model_validate(model).spec
        layer = abbreviate_layer(spec)
        for key in ("dropout", "input_dropout"):
            model[key] = round(trial.suggest_float(key, 0, 0.8, step=0.1), 1)
        changes: list[dict[str, Any]] = [{"hidden": self._suggest_from_grid(trial, "hidden")}]
        propagation = spec.propagation[0]
        if propagation.get("coefficients") in ("pagerank", "learned"):
            alpha = round(trial.suggest_float("alpha", 0.05, 0.95, step=0.05), 2)
            layer["propagation"] = propagation | {"alpha": alpha}
            model["layer"] = layer
        else:
            skip = {"skip": True, "encoder": "linear"} if trial.suggest_categorical("skip", [False, True]) else {}
            norm = trial.suggest_categorical("norm", ["none", "layer", "batch"])
            changes += [{"layers": self._suggest_from_grid(trial, "layers")}, skip, {"norm": norm}]
        slot_changes = [f"{slot}={filling}" for slot in _SEARCHED_SLOTS for filling in FILLINGS[slot]]
        slot_change = str(trial.suggest_categorical("change", [NO_CHANGE, *slot_changes]))
        if slot_change != NO_CHANGE:
            slot, filling = slot_change.split("=")
            changes.append({"layer": layer | {slot: resolve(slot, filling)}})
        for change in changes:
            if can_build(model | change, self.manifest):
                model |= change
        if "layer" in model:
            model["layer"] = abbreviate_layer(ModelConfig.model_validate(model).spec)
        lr = float(f"{trial.suggest_float('lr', 0.001, 0.05, log=True):.2g}")
        weight_decay = self._suggest_from_grid(trial, "weight_decay")
        return {"model": model, "train": {"lr": lr, "weight_decay": weight_decay}}

    def _get_grid(self, key: str) -> list[Any]:
        if key == "layers" and not self.is_small:
            return _GRIDS[key][:_MAX_SAMPLED_LAYERS]
        return _GRIDS[key]

    def _suggest_from_grid(self, trial: Trial, key: str) -> Any:
        grid = self._get_grid(key)
        return grid[trial.suggest_int(key, 0, len(grid) - 1)]
