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

from launch.config import Config
from launch.config.settings import merged
from launch.search.space import Space
from launch.training.job import train
from launch.training.stopping import Stopped
from partition.mixing import random_key
from sampling.distributed.ranks import JobError, get_ranks

JOURNAL, TRIALS = "study.jsonl", "trials"
_REPORTS, _UNPRUNED_REPORTS = 10, 2  # in a whole trial, and at its start
_MOST_FAILURES = 20  # with no success


def open_study(folder: Path, minimizes: bool, seed: int = 0) -> optuna.Study:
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


def ranked(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """The finished trials, best first: by the validation metric, and then by the validation loss."""
    sign = 1 if study.direction == optuna.study.StudyDirection.MINIMIZE else -1
    done = study.get_trials(False, [TrialState.COMPLETE])
    return sorted(done, key=lambda trial: (sign * trial.values[0], trial.user_attrs["val"]["loss"], trial.number))


@dataclass
class Worker:
    folder: Path
    space: Space
    metric: str
    minimizes: bool
    deadline: float
    most_trials: float

    def work(self, number: int) -> None:
        begun = len(open_study(self.folder, self.minimizes).get_trials(False))
        study = open_study(self.folder, self.minimizes, random_key(self.space.base.get("seed", 0), begun, number))
        while self._goes_on(study):
            study.optimize(self._objective, 1, catch=[_Failed])

    def _goes_on(self, study: optuna.Study) -> bool:
        """However short the time, one trial is made."""
        states = [t.state for t in study.get_trials(False) if "interrupted" not in t.user_attrs]
        begun, any_done = len(states) - states.count(TrialState.WAITING), TrialState.COMPLETE in states
        if begun >= self.most_trials or (not any_done and states.count(TrialState.FAIL) >= _MOST_FAILURES):
            return False
        return time.time() < self.deadline or not (any_done or TrialState.RUNNING in states)

    def _objective(self, trial: optuna.Trial) -> float:
        settings, run, pruned = self.space.settings(trial), self.folder / TRIALS / str(trial.number), []
        trial.set_user_attr("settings", settings)
        config = Config.of(merged(settings, {"run": str(run), "verify": False, "train": {"tensorboard": False}}))
        best, epochs = min if self.minimizes else max, list[float]()

        def halts(step: int, metrics: dict[str, float] | None) -> bool:
            if metrics is not None:
                epochs.append(metrics[self.metric])
                if len(epochs) % (period := max(1, config.train.epochs // _REPORTS)) == 0:
                    trial.report(best(epochs), len(epochs) // period)
                    # A suggestion runs its course, since deep models start slowly.
                    pruned.append("reason" not in trial.user_attrs and trial.should_prune())
            if late := time.time() > self.deadline:
                trial.set_user_attr("settings", merged(settings, {"train": {"max_steps": step}}))
            return any(pruned) or late

        try:
            found: dict[str, Any] = train(config, get_ranks(), halts=halts)
        except Stopped:
            raise
        except JobError as error:
            trial.set_user_attr("error", str(error))
            shutil.rmtree(run, ignore_errors=True)
            raise _Failed from error
        if any(pruned):
            shutil.rmtree(run)
            raise optuna.TrialPruned
        trial.set_user_attr("val", found["val"])
        return found["val"][self.metric]


class _Failed(Exception):
    """Of one trial, such as one whose loss was not finite."""
