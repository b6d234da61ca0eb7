"""What a trial may choose, and the config that its choices make."""

from dataclasses import dataclass
from typing import Any

import torch
from optuna import Trial

from launch.analysis.designs import brief
from launch.config import Config
from launch.config.settings import merged
from launch.errors import ConfigError
from launch.models.build import build_model
from partition.store.manifest import Manifest
from unified import LayerError, ModelConfig
from unified.slots.registry import resolve

OWN, SAME = "yours", "same"
"""The config's own model, as a start; and a slot left as the start has it."""

FILLINGS = {
    "channels": ["one", "heads"],
    "propagation": ["identity", "mean", "symmetric", "adjacency", "max", "attention", "signed_attention"],
    "message": ["linear", "dense"],
    "mix": ["sum", "concat"],
    "ego": ["none", "linear", "initial"],
    "update": ["activation", "mlp", "gru"],
}
_SEARCHED = ("propagation", "message", "ego", "update")
_STEPS: dict[str, list[Any]] = {
    "hidden": [16, 32, 64, 128, 256],
    "layers": [1, 2, 3, 4, 6, 8, 12, 16],
    "weight_decay": [0, 1e-5, 1e-4, 5e-4, 0.002, 0.005, 0.01, 0.02],
}
"""Searched by their places, so that neighbouring values count as near."""
_MOST_SAMPLED_LAYERS = 3


def builds(model: dict[str, Any], manifest: Manifest) -> bool:
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            build_model(ModelConfig.model_validate(model), manifest, 2, 16)
    except (LayerError, ConfigError):
        return False
    return True


@dataclass
class Space:
    base: dict[str, Any]
    """The settings that all trials share."""
    starts: list[str]
    manifest: Manifest
    small: bool

    def _start(self, name: str) -> dict[str, Any]:
        return self.base["model"] if name == OWN else {"name": name}

    def _steps(self, key: str) -> list[Any]:
        return _STEPS[key][: _MOST_SAMPLED_LAYERS if key == "layers" and not self.small else None]

    def parameters(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of a start, as near as the space has them."""
        config = Config.of(self.base | {"model": self._start(name)} if name == OWN else {"model": {"name": name}})
        found = config.model.model_dump(include={"hidden", "layers", "dropout", "input_dropout", "skip", "norm"})
        found |= config.train.model_dump(include={"lr", "weight_decay"}) | settings
        for key in _STEPS:
            found[key] = min(range(len(steps := self._steps(key))), key=lambda at: abs(steps[at] - found[key]))
        found |= {key: round(min(found[key], 0.8), 1) for key in ("dropout", "input_dropout")}
        found |= {"lr": min(max(found["lr"], 0.001), 0.05), "alpha": found.get("alpha", 0.1)}
        found["norm"] = found["norm"] if found["norm"] in ("layer", "batch") else "none"
        return found | {"start": name, "change": SAME}

    def settings(self, trial: Trial) -> dict[str, Any]:
        """A choice that would not build with those before it is left out."""

        def step(key: str) -> Any:
            return self._steps(key)[trial.suggest_int(key, 0, len(self._steps(key)) - 1)]

        name = str(trial.suggest_categorical("start", self.starts))
        model, start = dict(self._start(name)), ModelConfig.model_validate(self._start(name))
        layer = brief(start.spec)
        model |= {key: round(trial.suggest_float(key, 0, 0.8, step=0.1), 1) for key in ("dropout", "input_dropout")}
        changes: list[dict[str, Any]] = [{"hidden": step("hidden")}]
        if (operator := start.spec.propagation[0]).get("coefficients") in ("pagerank", "learned"):
            alpha = round(trial.suggest_float("alpha", 0.05, 0.95, step=0.05), 2)
            model["layer"] = layer = layer | {"propagation": operator | {"alpha": alpha}}
        else:
            skip = {"skip": True, "encoder": "linear"} if trial.suggest_categorical("skip", [False, True]) else {}
            norm = trial.suggest_categorical("norm", ["none", "layer", "batch"])
            changes += [{"layers": step("layers")}, skip, {"norm": norm}]
        options = [SAME, *(f"{slot}={filling}" for slot in _SEARCHED for filling in FILLINGS[slot])]
        if (change := str(trial.suggest_categorical("change", options))) != SAME:
            slot, filling = change.split("=")
            changes.append({"layer": layer | {slot: resolve(slot, filling)}})
        for own in changes:
            model = model | own if builds(model | own, self.manifest) else model
        if "layer" in model:
            model["layer"] = brief(ModelConfig.model_validate(model).spec)
        lr = float(f"{trial.suggest_float('lr', 0.001, 0.05, log=True):.2g}")
        found = merged(self.base, {"train": {"lr": lr, "weight_decay": step("weight_decay")}})
        return found | {"model": model}
