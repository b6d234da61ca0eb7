"""`ugnn search`: starts or resumes a search, and follows its workers."""

import copy
import logging
import math
import shutil
import time
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from launch.analysis.models import try_to_build
from launch.analysis.profile import profile
from launch.config import Config
from launch.config.analysis import ProfileConfig
from launch.config.credentials import hide_credentials
from launch.config.settings import merged
from launch.errors import ConfigError
from launch.runs.folder import describe_differences
from launch.search.ablation import RESULT, ablate
from launch.search.leaderboard import BEST_CONFIG, LEADERBOARD, write_results
from launch.search.space import CATALOGUE, USERS_MODEL, SearchSpace, list_suitable_architectures
from launch.search.suggestions import Suggestion, suggest_starts
from launch.search.trials import JOURNAL, TRIALS, TrialRunner, open_study, rank_trials
from launch.search.workers import OutOfMemory, Workers, count_workers, is_small, start_workers
from launch.tasks import resolve_task
from launch.tasks.data import TaskData
from launch.tasks.label_table import with_label_table
from partition.files.folders import refuse_foreign_files
from partition.files.location import Location, name_full_disk
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError, Ranks
from sampling.samplers import SAMPLERS
from sampling.samplers.whole import FullSampler

log = logging.getLogger(__name__)

_DEFAULT_MINUTES = 10
_POLL_SECONDS = 2
_TRAINING_KEYS = {
    "store",
    "plugins",
    "model",
    "backend",
    "device",
    "sampler",
    "task",
    "train",
    "learnable",
    "infer",
    "seed",
}
_FULL_GRAPH_DEFAULTS = {"sampler": {"name": FullSampler.name}, "train": {"epochs": 400, "patience": 100}}
_SAMPLED_DEFAULTS = {"train": {"epochs": 30, "patience": 5}}


def search(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Runs a search or an ablation, and returns what the command prints."""
    root = Location.of(config.search.output) if config.search.output else Location.of(config.path("run")) / "search"
    if not root.is_local:
        raise ConfigError(f"a search needs a local folder, and {root} is none; set search.output")
    if config.tasks:
        raise ConfigError("a search takes one `task`, and not `tasks`")
    graph = ShardedGraph(config.path("store"), ranks, config.verify)
    graph = with_label_table(graph, config.task, config.infer.memory)
    task = resolve_task(config.task, graph.manifest)
    data = TaskData(task, graph, config.sampler.temporal, config.seed, config.infer.memory)
    if not len(data.examples["val"]):
        raise ConfigError("a search chooses by validation, and no example is in the validation split")
    config = config.model_copy(update={"store": str(graph.store.root), "verify": False})  # It has been checked.
    if not (root / JOURNAL).exists():
        refuse_foreign_files(root, "search.output", {"ablation", RESULT, TRIALS, LEADERBOARD})
    with root.locked(), name_full_disk(root):
        folder = Path(root.path)
        settings = config.model_dump(mode="json", exclude_unset=True, include=_TRAINING_KEYS)
        num_workers = count_workers(config.search, config.device, graph.manifest)
        if config.search.mode == "ablation":
            with start_workers(num_workers, config.threads) as workers:
                return ablate(config.search, settings, graph.manifest, folder, task.config.metric, workers)

        start_time = time.time()
        study = _open_own_study(folder, task.minimizes)
        origin = _check_origin(study, settings, graph.manifest.fingerprint, folder)
        space = _build_space(settings, data)
        if "starts" not in study.user_attrs:
            architectures = list_suitable_architectures(config.search.architectures, graph.manifest, space.is_small)
            study.set_user_attr("architectures", architectures)
            for name in architectures if config.search.architectures else []:
                parameters = {"start": CATALOGUE, "architecture": name}
                study.enqueue_trial(parameters, {"reason": "search.architectures"}, skip_if_exists=True)
            _enqueue_starts(study, space, profile(config.model_copy(update={"profile": ProfileConfig()}), ranks))
            study.set_user_attr("origin", origin)
        _retry_interrupted(study, folder)
        space.starts = list(dict.fromkeys(start["name"] for start in study.user_attrs["starts"]))
        space.architectures = study.user_attrs.get("architectures", [])

        start_time -= study.user_attrs.get("seconds", 0)  # Earlier launches count against the budget.
        minutes = config.search.minutes or (math.inf if config.search.trials else _DEFAULT_MINUTES)
        deadline = start_time + 60 * minutes
        max_trials = config.search.trials or math.inf
        journal_base = hide_credentials(space.base)
        earlier_failures = sum("error" in trial.user_attrs for trial in study.get_trials(False))
        runner = TrialRunner(
            folder, space, journal_base, task.config.metric, task.minimizes, deadline, max_trials, earlier_failures
        )
        with start_workers(num_workers, config.threads) as workers:
            _run_trials(study, runner, workers, num_workers, start_time)
        return write_results(study, folder, runner.metric)


def _open_own_study(folder: Path, minimizes: bool) -> optuna.Study:
    """Opens the study, unless a new one would overwrite the results of another."""
    if not (folder / JOURNAL).exists() and any((folder / name).exists() for name in (TRIALS, LEADERBOARD, BEST_CONFIG)):
        raise ConfigError(f"{folder} holds files of a search but no {JOURNAL} to resume from; choose another folder")
    return open_study(folder, minimizes)


def _check_origin(study: optuna.Study, settings: dict[str, Any], fingerprint: str, folder: Path) -> dict[str, Any]:
    """Returns all that decides the trials' scores, and refuses to resume a study for which that was different."""
    origin = hide_credentials({key: value for key, value in settings.items() if key not in ("device", "backend")})
    origin["store"] = fingerprint
    recorded = hide_credentials(study.user_attrs.get("origin", origin))
    if contradictions := describe_differences(recorded, origin):
        raise ConfigError(f"the config contradicts the search at {folder} ({contradictions}); choose another `run`")
    return origin


def _build_space(settings: dict[str, Any], data: TaskData) -> SearchSpace:
    """Returns the space, with no starts yet. A small graph is trained on whole, unless the user chose a sampler."""
    manifest = data.graph.manifest
    settings = copy.deepcopy(settings)
    sampler = settings.get("sampler")
    allows_full_graph = sampler is None or (sampler.get("name") and SAMPLERS[sampler["name"]] is FullSampler)
    on_full_graph = bool(allows_full_graph) and is_small(manifest) and not data.timed
    if sampler is not None:
        sampler.pop("fanouts", None)  # Their number follows each trial's depth.
    defaults = _FULL_GRAPH_DEFAULTS if on_full_graph else _SAMPLED_DEFAULTS
    return SearchSpace(merged(defaults, settings), [], manifest, on_full_graph)


def _enqueue_starts(study: optuna.Study, space: SearchSpace, graph_profile: dict[str, Any]) -> None:
    """Makes the first trials those of the user's own model, and of the models that the graph's profile suggests."""
    starts = suggest_starts(graph_profile, space.manifest, space.is_small)
    starts = [start for start in starts if try_to_build({"name": start.name}, space.manifest)]
    if "model" in space.base:
        starts.insert(0, Suggestion(USERS_MODEL, "the config's own model"))
    for start in starts:
        log.info(f"Starting from {start.name}: {start.reason}")
        parameters = space.to_parameters(start.name, start.settings)
        study.enqueue_trial(parameters, {"reason": start.reason}, skip_if_exists=True)
    study.set_user_attr("starts", [{"name": start.name, "reason": start.reason} for start in starts])


def _retry_interrupted(study: optuna.Study, folder: Path) -> None:
    """Trials that a kill cut short count for nothing, and the suggested ones among them are made again."""
    for trial in study.get_trials(False, [TrialState.RUNNING]):
        optuna.Trial(study, trial._trial_id).set_user_attr("interrupted", True)
        study.tell(trial.number, state=TrialState.FAIL)
        shutil.rmtree(folder / TRIALS / str(trial.number), ignore_errors=True)
        if reason := trial.user_attrs.get("reason"):
            study.enqueue_trial(trial.system_attrs["fixed_params"], {"reason": reason})


def _run_trials(
    study: optuna.Study, runner: TrialRunner, workers: Workers, num_workers: int, start_time: float
) -> None:
    """Keeps the workers going. Meanwhile it records the time, logs each new leader, and removes the beaten runs."""
    running = {workers.submit(runner.run_trials, worker_id): worker_id for worker_id in range(num_workers)}
    leader = None
    while running:
        for future in wait(running, _POLL_SECONDS, FIRST_EXCEPTION).done:
            worker_id = running.pop(future)
            try:
                future.result()
            except OutOfMemory as error:
                failed = runner.fail_trial_of(worker_id, study, str(error))
                if failed is None:  # A worker that cannot even start would fail in the same way again.
                    raise JobError(str(error)) from None
                log.warning(f"Trial {failed} failed, and the search goes on: {error}")
                running[workers.submit(runner.run_trials, worker_id)] = worker_id
        study.set_user_attr("seconds", time.time() - start_time)
        ranking = rank_trials(study)
        for trial in ranking[1:]:
            shutil.rmtree(runner.folder / TRIALS / str(trial.number), ignore_errors=True)
        if ranking and ranking[0].number != leader:
            leader = ranking[0].number
            log.info(f"Trial {leader} leads, with a validation {runner.metric} of {ranking[0].value:.4f}")
