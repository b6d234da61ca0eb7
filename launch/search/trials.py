"""A worker's side of a search: it takes trials from the shared study and trains them, until the budget is spent."""

import shutil
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from launch.config.settings import merged
from launch.search.space import SearchSpace, apply_choices
from launch.search.workers import build_trial_config
from launch.training.job import train
from launch.training.stopping import Stopped
from partition.files.credentials import hide_in_message
from partition.mixing import random_key
from sampling.distributed.ranks import JobError, get_ranks

JOURNAL = "study.jsonl"
TRIALS = "trials"
_REPORTS = 10
"""How many times a whole trial reports its score to the pruner."""
_UNPRUNED_REPORTS = 2
_MAX_FAILURES = 20
"""A search gives up after this many failed trials, if none has succeeded."""


def open_study(folder: Path, minimizes: bool, seed: int = 0) -> optuna.Study:
    """Opens or creates the study whose journal is in the folder. Several processes may have it open."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=seed % 2**32, multivariate=True, group=True)
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(folder / JOURNAL))),
        sampler=sampler,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=_UNPRUNED_REPORTS + 1),
        study_name="search",
        direction="minimize" if minimizes else "maximize",
        load_if_exists=True,
    )


def rank_trials(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """Returns the finished trials, best first: by the validation metric, and then by the validation loss."""
    sign = 1 if study.direction == optuna.study.StudyDirection.MINIMIZE else -1
    finished = study.get_trials(False, [TrialState.COMPLETE])
    return sorted(finished, key=lambda trial: (sign * trial.values[0], trial.user_attrs["val"]["loss"], trial.number))


@dataclass
class TrialRunner:
    """What each worker process is given."""

    folder: Path
    space: SearchSpace
    journal_base: dict[str, Any]
    """The space's `base` without its credentials. Only the process that read the config knows them all."""
    metric: str
    minimizes: bool
    deadline: float
    max_trials: float

    def run_trials(self, worker_id: int) -> None:
        """Runs one trial after another until the budget is spent."""
        num_earlier = len(open_study(self.folder, self.minimizes).get_trials(False))
        seed = random_key(self.space.base.get("seed", 0), num_earlier, worker_id)
        study = open_study(self.folder, self.minimizes, seed)
        while self._has_budget(study):
            study.optimize(self._run_trial, 1, catch=[_TrialFailed])

    def _has_budget(self, study: optuna.Study) -> bool:
        """However short the time, one trial is made."""
        states = [trial.state for trial in study.get_trials(False) if "interrupted" not in trial.user_attrs]
        if len(states) - states.count(TrialState.WAITING) >= self.max_trials:
            return False
        any_finished = TrialState.COMPLETE in states
        if not any_finished and states.count(TrialState.FAIL) >= _MAX_FAILURES:
            return False
        return time.time() < self.deadline or not (any_finished or TrialState.RUNNING in states)

    def _run_trial(self, trial: optuna.Trial) -> float:
        """Trains one model, and returns its validation metric."""
        choices = self.space.suggest_choices(trial)
        journal_settings = apply_choices(self.journal_base, choices)
        trial.set_user_attr("settings", journal_settings)
        run = self.folder / TRIALS / str(trial.number)
        config = build_trial_config(apply_choices(self.space.base, choices), run)
        epochs_per_report = max(1, config.train.epochs // _REPORTS)
        scores: list[float] = []
        is_pruned = False

        def should_stop(step: int, metrics: dict[str, float] | None) -> bool:
            nonlocal is_pruned
            if metrics is not None:
                scores.append(metrics[self.metric])
                if len(scores) % epochs_per_report == 0:
                    trial.report(min(scores) if self.minimizes else max(scores), len(scores) // epochs_per_report)
                    # A suggestion, which has a reason, runs its course, since deep models start slowly.
                    if "reason" not in trial.user_attrs and trial.should_prune():
                        is_pruned = True
            is_late = time.time() > self.deadline
            if is_late:
                trial.set_user_attr("settings", merged(journal_settings, {"train": {"max_steps": step}}))
            return is_pruned or is_late

        try:
            result = train(config, get_ranks(), should_stop=should_stop)
        except Stopped:
            raise
        except JobError as error:
            trial.set_user_attr("error", hide_in_message(str(error)))
            shutil.rmtree(run, ignore_errors=True)
            raise _TrialFailed from error
        if is_pruned:
            shutil.rmtree(run)
            raise optuna.TrialPruned
        trial.set_user_attr("val", result["val"])
        return result["val"][self.metric]


class _TrialFailed(Exception):
    """One trial failed, as when its loss is not finite. The search goes on."""
