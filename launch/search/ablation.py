"""Changes one slot at a time, and measures the effect on validation over several seeds."""

import hashlib
import json
import logging
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from scipy.stats import t as student

from launch.analysis.designs import brief
from launch.config import Config
from launch.config.settings import merged
from launch.errors import ConfigError
from launch.models.build import choose_model
from launch.search.space import FILLINGS, builds
from launch.search.workers import pool, shared_settings, worker_count
from launch.training.job import train
from launch.training.stopping import Stopped
from partition.files.location import Location
from partition.store.manifest import Manifest
from sampling.distributed.ranks import JobError, get_ranks
from unified import LayerSpec
from unified.analysis.anatomy import differences
from unified.slots.registry import resolve

log = logging.getLogger(__name__)

RESULT = "ablation.json"
_CONFIDENCE = 0.95


def _score(settings: dict[str, Any], folder: Path, metric: str) -> float | str:
    """Or why there is none. A run is named after its settings, so a finished one is not trained again."""
    name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    run = folder / "ablation" / name
    config = Config.of(merged(settings, {"run": str(run), "verify": False, "train": {"tensorboard": False}}))
    try:
        return train(config, get_ranks())["val"][metric]
    except Stopped:
        raise
    except JobError as error:
        return str(error)


def _variants(config: Config, model: dict[str, Any], manifest: Manifest) -> dict[tuple[str, str], dict[str, Any]]:
    spec, found = config.model.spec, {}
    for slot, fillings in (config.search.changes or FILLINGS).items():
        for filling in fillings:
            other = LayerSpec.of(**spec.model_dump() | {slot: resolve(slot, filling)})
            changed, change = model | {"layer": brief(other)}, differences(other, spec).get(slot)
            if change and builds(changed, manifest):
                found[slot, change[0]] = changed
            elif config.search.changes:
                why = "does not go with its other slots or this store" if change else "is the model's own"
                raise ConfigError(f"search.changes: the {slot} {filling!r} {why}")
    return found


def ablate(config: Config, manifest: Manifest, folder: Path, metric: str) -> dict[str, Any]:
    if config.search.minutes or config.search.trials:
        raise ConfigError("an ablation has no budget; search.changes and search.seeds set its size")
    base, seeds = shared_settings(config), range(config.seed, config.seed + config.search.seeds)
    config = config.model_copy(update={"model": choose_model(config.model, manifest)})
    model = base.get("model", {}) | ({"name": config.model.name} if config.model.name else {})
    variants = {("", ""): model} | _variants(config, model, manifest)
    log.info(f"Training the model and {len(variants) - 1} changes of it, with {len(seeds)} seeds each")
    with pool(config, worker_count(config, manifest)) as workers:
        started = {
            key: [workers.submit(_score, base | {"model": own, "seed": seed}, folder, metric) for seed in seeds]
            for key, own in variants.items()
        }
        before = [future.result() for future in started.pop(("", ""))]
        if error := next((score for score in before if isinstance(score, str)), None):
            raise JobError(error)
        effects = [_effect(*key, before, [future.result() for future in own]) for key, own in started.items()]
    found = {"metric": metric, "seeds": len(seeds), "val": mean(before), "effects": effects}  # type: ignore[type-var]
    Location.of(folder / RESULT).write(json.dumps(found, indent=1).encode() + b"\n")
    return found


def _effect(slot: str, filling: str, before: list[Any], after: list[Any]) -> dict[str, Any]:
    """Student's interval for the mean of the differences, seed by seed."""
    about = {"slot": slot, "filling": filling}
    if error := next((score for score in after if isinstance(score, str)), None):
        return about | {"val": None, "effect": None, "interval": None, "error": error}
    changes = [new - old for old, new in zip(before, after, strict=True)]
    reach = float(student.ppf((1 + _CONFIDENCE) / 2, len(changes) - 1)) * stdev(changes) / len(changes) ** 0.5
    effect = mean(changes)
    return about | {"val": mean(after), "effect": effect, "interval": [effect - reach, effect + reach], "error": None}
