"""What a trial may choose, and the config that its choices make."""

from dataclasses import dataclass, field
from typing import Any

from optuna import Trial

from launch.analysis.designs import abbreviate_layer
from launch.analysis.models import try_to_build
from launch.config import Config
from launch.config.settings import merged
from launch.errors import ConfigError
from partition.store.manifest import Manifest
from unified import ZOO, ModelConfig
from unified.slots.registry import resolve
from unified.zoo import architecture

USERS_MODEL = "yours"
"""The name of the config's own model among the starts, which are the models that trials begin from."""
CATALOGUE = "catalogue"
"""The start that stands for any architecture of the catalogue."""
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


def list_suitable_architectures(words: list[str] | None, manifest: Manifest, is_small: bool) -> list[str]:
    """Returns the architectures that the store can feed and that trials can train, among some names and families."""
    families = {entry.family for entry in ZOO.values()}
    named = [architecture(word, "search.architectures").name for word in words or [] if word not in families]
    suitable = []
    for name, entry in ZOO.items():
        is_made_for_it = entry.suits == "nodes" or manifest.graphs is not None
        if name in named or (is_made_for_it and (words is None or entry.family in words)):
            model = try_to_build({"name": name}, manifest)
            if model and (model.on_blocks or is_small or manifest.graphs):
                suitable.append(name)
            elif name in named:
                raise ConfigError(f"search.architectures: {name} does not suit this store; see `ugnn models store=DIR`")
    return suitable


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
    architectures: list[str] = field(default_factory=list)
    """Those that the start `CATALOGUE` chooses among."""

    def to_parameters(self, start: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters that come nearest to a start with these settings."""
        config = Config.of(self.base if start == USERS_MODEL else {"model": {"name": start}})
        parameters = config.model.model_dump(include={"hidden", "layers", "dropout", "input_dropout", "skip", "norm"})
        parameters |= _get_rates(config)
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
        start = str(trial.suggest_categorical("start", self.starts + [CATALOGUE] * bool(self.architectures)))
        if start == CATALOGUE:
            start = str(trial.suggest_categorical("architecture", self.architectures))
            if _is_first_trial_of(start, trial):  # It begins with the defaults that it is known to learn with.
                own = {"model": {"name": start}}
                return own | {"train": _get_rates(Config.of(own | {"train": self.base["train"]}))}
        model = dict(self.base["model"]) if start == USERS_MODEL else {"name": start}
        spec = ModelConfig.model_validate(model).main_spec
        has_own_stages = bool(model.get("stages"))  # Their slots stay as the user has spelled them.
        layer = abbreviate_layer(spec)
        for key in ("dropout", "input_dropout"):
            model[key] = round(trial.suggest_float(key, 0, 0.8, step=0.1), 1)
        changes: list[dict[str, Any]] = [{"hidden": self._suggest_from_grid(trial, "hidden")}]
        propagation = spec.propagation[0]
        if propagation.get("coefficients") in ("pagerank", "learned") and "alpha" in propagation and not has_own_stages:
            alpha = round(trial.suggest_float("alpha", 0.05, 0.95, step=0.05), 2)
            layer["propagation"] = propagation | {"alpha": alpha}
            model["layer"] = layer
        else:
            skip = {"skip": True, "encoder": "linear"} if trial.suggest_categorical("skip", [False, True]) else {}
            norm = trial.suggest_categorical("norm", ["none", "layer", "batch"])
            changes += [{"layers": self._suggest_from_grid(trial, "layers")}, skip, {"norm": norm}]
        slot_changes = [f"{slot}={filling}" for slot in _SEARCHED_SLOTS for filling in FILLINGS[slot]]
        slot_change = str(trial.suggest_categorical("change", [NO_CHANGE, *slot_changes]))
        if slot_change != NO_CHANGE and not has_own_stages:
            slot, filling = slot_change.split("=")
            changes.append({"layer": layer | {slot: resolve(slot, filling)}})
        for change in changes:
            if try_to_build(model | change, self.manifest):
                model |= change
        if model.get("layer"):
            model["layer"] = abbreviate_layer(ModelConfig.model_validate(model).main_spec)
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


def _get_rates(config: Config) -> dict[str, float]:
    """Returns the learning rate and the weight decay: the user's, or else the architecture's."""
    values = config.train.model_dump() | config.model.training_defaults | config.train.model_dump(exclude_unset=True)
    return {key: values[key] for key in ("lr", "weight_decay")}


def _is_first_trial_of(name: str, trial: Trial) -> bool:
    earlier = [other for other in trial.study.get_trials(False) if other.number < trial.number]
    return all(other.params.get("architecture") != name or "interrupted" in other.user_attrs for other in earlier)
