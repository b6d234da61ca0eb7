"""Starts or resumes a search, and writes its leaderboard and its winner."""

import csv
import io
import json
import logging
import math
import shutil
import time
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.trial import TrialState

from launch.analysis.profile import profile
from launch.config import Config
from launch.config.analysis import ProfileConfig
from launch.config.credentials import hide_credentials
from launch.config.interpolation import escape_interpolations
from launch.config.settings import merged
from launch.errors import ConfigError
from launch.runs.folder import METRICS, differences
from launch.search.ablation import RESULT, ablate
from launch.search.space import OWN, Space, builds
from launch.search.suggestions import Suggestion, suggestions
from launch.search.trials import JOURNAL, TRIALS, Worker, open_study, ranked
from launch.search.workers import is_small, pool, shared_settings, worker_count
from launch.tasks import resolve_task
from launch.tasks.data import TaskData
from partition.files.folders import refuse_foreign_files
from partition.files.location import Location, name_full_disk
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError, Ranks
from sampling.samplers import SAMPLERS
from sampling.samplers.whole import FullSampler
from unified import ModelConfig
from unified.analysis.anatomy import slots_of

log = logging.getLogger(__name__)

LEADERBOARD, BEST_CONFIG = "leaderboard.csv", "best.yaml"
_DEFAULT_MINUTES, _SHOWN, _POLL_SECONDS = 10, 10, 2
_WHOLE = {"sampler": {"name": FullSampler.name}, "train": {"epochs": 400, "patience": 100}}
_SAMPLED = {"train": {"epochs": 30, "patience": 5}}


def search(config: Config, ranks: Ranks) -> dict[str, Any]:
    root = Location.of(config.search.output) if config.search.output else Location.of(config.path("run")) / "search"
    if not root.is_local:
        raise ConfigError(f"a search needs a local folder, and {root} is none; set search.output")
    if config.model.stages:
        raise ConfigError(
            "a search changes one layer's slots, and this model has stages; give it a model.layer instead"
        )
    graph = ShardedGraph(config.path("store"), ranks, config.verify)
    task = resolve_task(config.task, graph.manifest)
    data = TaskData(task, graph, config.sampler.temporal, config.seed, config.infer.memory)
    if not len(data.examples["val"]):
        raise ConfigError("a search chooses by validation, and no example is in the validation split")
    config = config.model_copy(update={"store": str(graph.store.root), "verify": False})  # It has been checked.
    if not (root / JOURNAL).exists():
        refuse_foreign_files(root, "search.output", {"ablation", RESULT, TRIALS, LEADERBOARD})
    with root.locked(), name_full_disk(root):
        if config.search.mode == "ablation":
            return ablate(config, graph.manifest, Path(root.path), task.config.metric)
        return _search(config, ranks, data, Path(root.path))


def _search(config: Config, ranks: Ranks, data: TaskData, folder: Path) -> dict[str, Any]:
    manifest, metric, minimizes = data.graph.manifest, data.task.config.metric, data.task.minimizes
    begun, given, asked = time.time(), shared_settings(config), config.search
    if not (folder / JOURNAL).exists() and any((folder / name).exists() for name in (TRIALS, LEADERBOARD, BEST_CONFIG)):
        raise ConfigError(f"{folder} holds files of a search but no {JOURNAL} to resume from; choose another folder")
    study = open_study(folder, minimizes)
    origin = {key: own for key, own in given.items() if key not in ("device", "backend")} | {
        "store": manifest.fingerprint
    }
    if found := differences(study.user_attrs.get("origin", origin), origin):
        raise ConfigError(f"the config contradicts the search at {folder} ({found}); choose another `run`")
    chosen = SAMPLERS[config.sampler.name] if config.sampler.name else None
    small = is_small(manifest) and not data.timed and (chosen is FullSampler or "sampler" not in given)
    given.get("sampler", {}).pop("fanouts", None)  # Their number follows each trial's depth.
    base = merged(_WHOLE if small else _SAMPLED, given)
    if "starts" not in study.user_attrs:
        _begin(study, config, ranks, Space(base, [], manifest, small))
        study.set_user_attr("origin", origin)
    _recover(study, folder)
    starts, spent = study.user_attrs["starts"], study.user_attrs.get("seconds", 0)
    minutes = asked.minutes or (math.inf if asked.trials else _DEFAULT_MINUTES)
    space = Space(base, list(dict.fromkeys(start["name"] for start in starts)), manifest, small)
    worker = Worker(folder, space, metric, minimizes, begun + 60 * minutes - spent, asked.trials or math.inf)
    count, told = worker_count(config, manifest), None
    with pool(config, count) as workers:
        running = {workers.submit(worker.work, number) for number in range(count)}
        while running:
            done, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            study.set_user_attr("seconds", spent + time.time() - begun)
            leaders = ranked(study)
            for trial in leaders[1:]:
                shutil.rmtree(folder / TRIALS / str(trial.number), ignore_errors=True)
            if leaders and leaders[0].number != told:
                told = leaders[0].number
                log.info(f"Trial {told} leads, with a validation {metric} of {leaders[0].value:.4f}")
    return _conclude(study, folder, metric)


def _begin(study: optuna.Study, config: Config, ranks: Ranks, space: Space) -> None:
    figures = profile(config.model_copy(update={"profile": ProfileConfig()}), ranks)
    starts = [s for s in suggestions(figures, space.manifest, space.small) if builds({"name": s.name}, space.manifest)]
    starts = [Suggestion(OWN, "the config's own model"), *starts] if "model" in space.base else starts
    for start in starts:
        log.info(f"Starting from {start.name}: {start.reason}")
        study.enqueue_trial(space.parameters(start.name, start.settings), {"reason": start.reason}, skip_if_exists=True)
    study.set_user_attr("starts", [{"name": start.name, "reason": start.reason} for start in starts])


def _recover(study: optuna.Study, folder: Path) -> None:
    """Trials that a kill cut short count for nothing, and the suggested ones among them are made again."""
    for trial in study.get_trials(False, [TrialState.RUNNING]):
        optuna.Trial(study, trial._trial_id).set_user_attr("interrupted", True)
        study.tell(trial.number, state=TrialState.FAIL)
        shutil.rmtree(folder / TRIALS / str(trial.number), ignore_errors=True)
        if reason := trial.user_attrs.get("reason"):
            study.enqueue_trial(trial.system_attrs["fixed_params"], {"reason": reason})


def _conclude(study: optuna.Study, folder: Path, metric: str) -> dict[str, Any]:
    trials = study.get_trials(False)
    if not (leaders := ranked(study)):
        raise JobError(
            "no trial finished: " + next((t.user_attrs["error"] for t in trials if "error" in t.user_attrs), "")
        )
    rows, table = [_row(trial, metric) for trial in leaders], io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    Location.of(folder / LEADERBOARD).write(table.getvalue().encode())
    run, settings = folder / TRIALS / str(leaders[0].number), leaders[0].user_attrs["settings"]
    ready = escape_interpolations(hide_credentials(settings | {"run": str(folder / f"trained-{leaders[0].number}")}))
    Location.of(folder / BEST_CONFIG).write(yaml.safe_dump(ready, sort_keys=False, allow_unicode=True).encode())
    states = [trial.state for trial in trials]
    return {
        "best": {
            "trial": leaders[0].number,
            **json.loads((run / METRICS).read_text()),
            "model": settings["model"],
            "config": str(folder / BEST_CONFIG),
            "run": str(run),
        },
        "trials": {s.name.lower(): states.count(s) for s in (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)},
        "minutes": study.user_attrs["seconds"] / 60,
        "suggestions": study.user_attrs["starts"],
        "leaderboard_file": str(folder / LEADERBOARD),
        "leaderboard": [{k: v for k, v in row.items() if k in (*list(row)[:6], "lr")} for row in rows[:_SHOWN]],
    }


def _row(trial: optuna.trial.FrozenTrial, metric: str) -> dict[str, Any]:
    settings = trial.user_attrs["settings"]
    model = ModelConfig.model_validate(settings["model"])
    slots, start = slots_of(model.spec), slots_of(ModelConfig(name=model.name).spec) if model.name else {}
    return {
        "trial": trial.number,
        f"val_{metric}": trial.value,
        "start": model.name,
        "changed": "; ".join(f"{slot}: {own}" for slot, own in slots.items() if own != start.get(slot)),
        **model.model_dump(include={"hidden", "layers", "dropout", "input_dropout", "norm", "skip"}),
        **{key: settings["train"][key] for key in ("lr", "weight_decay")},
        **slots,
    }
