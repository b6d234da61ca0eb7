"""Changes one slot at a time, and measures the effect on validation over several seeds."""

import hashlib
import json
import logging
from concurrent.futures import Future
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from scipy.stats import t as student

from launch.analysis.designs import abbreviate_layer
from launch.analysis.models import try_to_build
from launch.config import Config
from launch.config.search import SearchConfig
from launch.errors import ConfigError
from launch.models.build import choose_model
from launch.search.space import FILLINGS
from launch.search.workers import OutOfMemory, Workers, build_trial_config, train_trial
from launch.training.stopping import Stopped
from partition.files.location import Location
from partition.store.manifest import Manifest
from sampling.distributed.ranks import JobError
from unified import LayerSpec
from unified.analysis.anatomy import differences
from unified.slots.registry import resolve

log = logging.getLogger(__name__)

RESULT = "ablation.json"
_CONFIDENCE = 0.95


def ablate(
    config: SearchConfig, settings: dict[str, Any], manifest: Manifest, folder: Path, metric: str, workers: Workers
) -> dict[str, Any]:
    """Trains the model and each change of it, and writes and returns the effects.

    `settings` holds the keys of training that the user has set.
    """
    if config.minutes or config.trials:
        raise ConfigError("an ablation has no budget; search.changes and search.seeds set its size")
    base = Config.of(settings)
    seeds = range(base.seed, base.seed + config.seeds)
    model_config = choose_model(base.model, manifest)
    model = dict(settings.get("model", {}))
    if model.get("stages"):
        raise ConfigError("an ablation changes one layer's slots, and this model has stages; give it a name or a layer")
    model.pop("stages", None)
    if model_config.name:
        model["name"] = model_config.name
    variants = _list_variants(model_config.main_spec, model, config.changes, manifest)
    log.info(f"Training the model and {len(variants)} changes of it, with {len(seeds)} seeds each")

    def submit(variant: dict[str, Any]) -> list[Future]:
        runs = [settings | {"model": variant, "seed": seed} for seed in seeds]
        return [workers.submit(_train_and_score, run, folder, metric) for run in runs]

    baseline_runs = submit(model)
    variant_runs = {change: submit(variant) for change, variant in variants.items()}
    baseline: list[Any] = [_wait_for_score(run) for run in baseline_runs]
    if error := _find_error(baseline):
        raise JobError(error)
    effects = []
    for (slot, filling), runs in variant_runs.items():
        scores = [_wait_for_score(run) for run in runs]
        effects.append({"slot": slot, "filling": filling} | _estimate_effect(baseline, scores))
    result = {"metric": metric, "seeds": len(seeds), "val": mean(baseline), "effects": effects}
    Location.of(folder / RESULT).write(json.dumps(result, indent=1).encode() + b"\n")
    return result


def _train_and_score(settings: dict[str, Any], folder: Path, metric: str) -> float | str:
    """Returns the validation metric, or the error's text.

    A run is named after its settings, so a finished one is not trained again.
    """
    name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    config = build_trial_config(settings, folder / "ablation" / name)
    try:
        return train_trial(config)["val"][metric]
    except Stopped:
        raise
    except JobError as error:
        return str(error)


def _wait_for_score(run: Future) -> float | str:
    """Returns what `_train_and_score` does, also for a run that ran out of memory."""
    try:
        return run.result()
    except OutOfMemory as error:
        return str(error)


def _list_variants(
    spec: LayerSpec, model: dict[str, Any], changes: dict[Any, list[Any]] | None, manifest: Manifest
) -> dict[tuple[str, str], dict[str, Any]]:
    """Returns the keys of `model` after each change, by slot and filling. A change that the user names must build."""
    variants = {}
    for slot, fillings in (changes or FILLINGS).items():
        for filling in fillings:
            changed_spec = LayerSpec.of(**spec.model_dump() | {slot: resolve(slot, filling)})
            variant = model | {"layer": abbreviate_layer(changed_spec)}
            difference = differences(changed_spec, spec).get(slot)
            if difference and try_to_build(variant, manifest):
                variants[slot, difference[0]] = variant
            elif changes:
                reason = "does not go with its other slots or this store" if difference else "is the model's own"
                raise ConfigError(f"search.changes: the {slot} {filling!r} {reason}")
    return variants


def _find_error(scores: list[float | str]) -> str | None:
    return next((score for score in scores if isinstance(score, str)), None)


def _estimate_effect(baseline: list[Any], scores: list[Any]) -> dict[str, Any]:
    """Returns the mean of the differences, seed by seed, with Student's interval for it."""
    if error := _find_error(scores):
        return {"val": None, "effect": None, "interval": None, "error": error}
    gains = [new - old for old, new in zip(baseline, scores, strict=True)]
    quantile = float(student.ppf((1 + _CONFIDENCE) / 2, len(gains) - 1))
    margin = quantile * stdev(gains) / len(gains) ** 0.5
    effect = mean(gains)
    return {"val": mean(scores), "effect": effect, "interval": [effect - margin, effect + margin], "error": None}
