"""`ugnn models`: lists the architectures, or those of them that meet some conditions."""

from typing import Any

import torch
from pydantic import ValidationError

from launch.config import Config
from launch.errors import ConfigError
from launch.models.build import build_model
from partition.store.manifest import Manifest
from partition.store.reader import Store
from unified import ZOO, LayerError, Model, ModelConfig
from unified.catalogue import describe

_COLUMNS = ("name", "family", "paper", "fidelity", "runs_on", "needs")


def list_models(config: Config) -> list[dict[str, Any]]:
    """Describes the entries that meet the conditions of the section `models` and that any `store` can feed."""
    options = config.models
    names = [
        name
        for name, entry in ZOO.items()
        if options.family in (None, entry.family) and options.fidelity in (None, entry.fidelity)
    ]
    if config.store:
        manifest = Store(config.store).manifest
        names = [name for name in names if try_to_build({"name": name}, manifest)]
    described = [describe(name) for name in names]
    if options.large:
        described = [about for about in described if "blocks" in about["runs_on"]]
    if config.format == "json":
        return described
    return [{column: about[column] for column in _COLUMNS} for about in described]


def try_to_build(model: dict[str, Any], manifest: Manifest) -> Model | None:
    """Returns the model that these keys of `model` make for this store, without weights, or None if they make none."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            return build_model(ModelConfig.model_validate(model), manifest, 2, 16)
    except (LayerError, ConfigError, ValidationError):
        return None
