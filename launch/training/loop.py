"""The one training loop: steps, validation, early stopping, checkpoints and resuming."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import Progress

from launch import console
from launch.config.settings import merged
from launch.runs.checkpoint import Checkpoint
from launch.runs.folder import LAST, METRICS, VALIDATION, RunFolder, describe_differences
from launch.runs.logs import Logs
from launch.tasks.history import describe_label_inputs
from launch.training.history import StepHistory
from launch.training.scoring import Metrics, Scorer
from launch.training.state import FREE_KEYS, TrainingState
from launch.training.stopping import Stopped, Termination
from launch.training.trainer import Learner, Trainer
from sampling.distributed.ranks import JobError
from sampling.loader import prefetch

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_EPOCH_LINES = 5
_MOST_NAMES = 10
_SECONDS_BETWEEN_STEP_LINES = 30

ShouldStop = Callable[[int, Metrics | None], bool]
"""It is called with each step, and any validation after it, and says whether to end there. All ranks must agree."""


class TrainingLoop:
    """Takes a run from its last checkpoint to its final scores. Every rank builds it and calls `run`."""

    state_class = TrainingState
    scorer_class = Scorer

    def __init__(self, trainer: Trainer, folder: RunFolder, bars: Progress, should_stop: ShouldStop) -> None:
        self.trainer = trainer
        self.folder = folder
        self.bars = bars
        self.should_stop = should_stop
        self.ranks = trainer.ranks
        self.config = trainer.config.train
        self.state = self.state_class(trainer, folder)
        self.scorer = self.scorer_class(trainer)
        self.steps_per_epoch = trainer.loader.steps_per_epoch
        self.steps_per_validation = self.steps_per_epoch * (self.config.validate_every or 1)
        self.total_steps = trainer.total_steps
        self.termination = Termination(self.ranks.main)
        self.logs: Logs | None = None
        """Only rank 0 has them."""
        self._is_stopped_by_caller = False
        self._last_line_time = 0.0

    def run(self, initial: tuple[RunFolder, Checkpoint] | None) -> dict[str, Any]:
        """Trains, and returns the metrics. A new run starts from the `initial` weights, if there are any."""
        self._check_hosts_agree()
        self._begin_or_resume(initial)
        self._describe_run()
        if not self.scorer.has_validation:
            log.warning("There is nothing to validate on, so the last weights will count as the best")
        progress = self.state.progress
        has_steps_left = self._has_steps_left()
        self.trainer.prepare(self.total_steps - progress.step if has_steps_left else 0)
        if has_steps_left or progress.unvalidated:
            self.folder.on_first_rank((self.folder.root / METRICS).remove)
            with self.termination.deferred():
                try:
                    self._train()
                except Stopped:
                    self._save(is_stopping=True)
                    raise Stopped(
                        f"stopped by SIGTERM; the same command resumes after step {progress.step:,}"
                    ) from None
        return self._score_best()

    def _describe_run(self) -> None:
        describe_task(self.trainer)

    def _check_hosts_agree(self) -> None:
        sections = {
            "train": self.config.model_dump(include=FREE_KEYS),
            "sampler": self.trainer.config.sampler.model_dump(),
        }
        first, *others = self.ranks.main.gather_json(merged(self.state.meta.settings, sections))
        for other in others:
            if contradictions := describe_differences(first, other):
                raise JobError(f"the hosts were given different configs ({contradictions})")

    def _begin_or_resume(self, initial: tuple[RunFolder, Checkpoint] | None) -> None:
        """Every refusal comes before the first write."""
        folder = self.folder
        if last := folder.read_checkpoint(LAST):
            self.state.restore(last[0])
            log.info(f"Resuming {folder.root} after step {self.state.progress.step:,}")
        else:
            folder.on_first_rank(folder.check_unused)
            if initial:
                self.state.start_from(*initial)
            self._save()

        def write_config_and_open_logs() -> Logs:
            paths = {"store": str(self.trainer.graph.store.root), "run": str(folder.root)}
            folder.write_config(self.trainer.config.model_copy(update=paths))
            return Logs(folder.root, self.state.progress.step, self.config.tensorboard)

        self.logs = folder.on_first_rank(write_config_and_open_logs)

    def _has_steps_left(self) -> bool:
        progress = self.state.progress
        if self._is_stopped_by_caller or progress.step >= self.total_steps:
            return False
        return self.config.patience is None or progress.stale_epochs < self.config.patience

    def _train(self) -> None:
        progress = self.state.progress
        if progress.unvalidated:
            self._end_epoch("resumed")
            self._save()
        bar = self.bars.add_task("training", total=self.total_steps, completed=progress.step)
        with prefetch(self.trainer.loader.batch, range(progress.step, self.total_steps)) as batches:
            history = StepHistory(self.logs)
            while self._has_steps_left():
                history.add(self.trainer.step(progress.step, next(batches), self.termination.has_signal))
                progress.step += 1
                progress.unvalidated = progress.step % self.steps_per_validation == 0
                self._end_step(history)
                self.bars.update(bar, advance=1, description=f"epoch {self._epoch}, loss {history.loss:.4f}")
        self.bars.remove_task(bar)
        if history.num_steps:
            log.info(history.describe_times())
        if progress.step < self.total_steps and not self._is_stopped_by_caller:
            log.info(f"Stopped early at step {progress.step:,}: no better in {progress.stale_epochs} epochs")

    def _end_step(self, history: StepHistory) -> None:
        """Validates, and saves a checkpoint, if either is due."""
        progress = self.state.progress
        # A GPU's last step stays unread, so that the host can queue the next one meanwhile.
        may_run_ahead = self.trainer.device.type != "cpu" and not progress.unvalidated
        history.read(leave=int(may_run_ahead))
        if history.is_stopping:
            history.read()
            raise Stopped
        line = f"step {progress.step:,} of {self.total_steps:,}: loss {history.loss:.4f}"
        metrics = None
        if progress.unvalidated:
            metrics = self._end_epoch(line)
        elif self.bars.disable and history.num_steps:
            self._log_line(line, _SECONDS_BETWEEN_STEP_LINES)
        self._is_stopped_by_caller = self.should_stop(progress.step, metrics)
        if progress.step % self.config.checkpoint_every == 0 or not self._has_steps_left():
            history.read()
            self._save()

    @property
    def _epoch(self) -> int:
        return math.ceil(self.state.progress.step / self.steps_per_epoch)

    def _end_epoch(self, line: str) -> Metrics | None:
        """Validates, keeps the weights if they are the best, and returns the metrics if there are any."""
        metrics = None
        if self.scorer.has_validation:
            with self._show_progress("validating") as report_progress:
                metrics = self.scorer.validate(report_progress)
            if self.logs:
                self.logs.add(VALIDATION, {"step": self.state.progress.step, "epoch": self._epoch, **metrics})
            line += ", validation " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        self.state.update_best(metrics)
        self._log_line(line, _SECONDS_BETWEEN_EPOCH_LINES)
        return metrics

    @contextmanager
    def _show_progress(self, description: str) -> Iterator[console.ReportProgress]:
        """Shows a bar that also looks for a SIGTERM, since a validation may outlast the time that one allows."""
        with console.watched(self.bars, description) as advance_bar:

            def report_progress(share: float) -> None:
                advance_bar(share)
                self.termination.check()

            yield report_progress

    def _log_line(self, line: str, min_seconds: float) -> None:
        """Logs the line, unless the last one is more recent than `min_seconds`."""
        if time.monotonic() - self._last_line_time > min_seconds:
            log.info(f"epoch {self._epoch}, {line}")
            self._last_line_time = time.monotonic()

    def _save(self, is_stopping: bool = False) -> None:
        is_last = is_stopping or not self._has_steps_left()
        self.folder.on_first_rank(lambda: self.logs.flush(is_last) if self.logs else None)
        self.state.save()

    def _score_best(self) -> dict[str, Any]:
        """Scores the best weights, and writes them with their predictions and their metrics."""
        state = self.state
        scorer = self.scorer
        root = self.folder.root
        writer = scorer.build_writer(self.folder)
        metrics: dict[str, Metrics] | None = None
        with console.watched(self.bars, "scoring") as report_progress:
            if state.progress.step % self.steps_per_validation:
                # The run ends between two validations, so its last weights are validated here. That comes after the
                # last save, so that a run that is later continued is the same as one never stopped.
                if scorer.validates_exactly or not (state.has_best and scorer.has_validation):
                    self.folder.on_first_rank((root / METRICS).remove)
                    metrics = scorer.score(["val", "test"], report_progress, writer)
                state.update_best(scorer.validate(report_progress) if metrics is None else metrics.get("val"))
            state.load_best()
            if metrics is None or state.progress.best_step < state.progress.step:
                metrics = scorer.score(["val", "test"], report_progress, writer)
            state.keep_calibration()
            baseline = scorer.score_baseline(list(metrics))
        report = {**metrics, "baseline": baseline} if baseline else metrics
        state.save_best()
        self.folder.on_first_rank(lambda: (root / METRICS).write(json.dumps(report, indent=1).encode() + b"\n"))
        return {"run": str(root), "steps": state.progress.step, "best_step": state.progress.best_step, **report}


def describe_task(trainer: Learner) -> None:
    """Logs every choice that was made for the user."""
    config = trainer.config
    data = trainer.data
    task = trainer.task
    counts = ", ".join(f"{len(examples):,} {split}" for split, examples in data.examples.items())
    model = type(trainer.model).__name__ if trainer.is_users_module else config.model.name or "as spelled out"
    log.info(f"Model: {model}; sampler: {config.sampler.name}; {task.name}: {counts}, from {data.splits.describe()}")
    for note in task.describe_choices(trainer.network.head):
        log.info(note)
    if data.timed:
        log.info("Each example sees only its own past; sampler.temporal=false says that time does not matter")
    if data.time_inputs:
        log.info("Ages, and summaries of earlier edges, are inputs; sampler.time_inputs=false leaves them out")
        if task.list_label_sources(data.graph.manifest):
            log.info(describe_label_inputs(data.time_inputs, data.graph.manifest))
    for index in sorted(data.timeless_copies)[:_MOST_NAMES]:
        name = trainer.graph.manifest.relations[index].name
        log.info(f"{name!r} repeats a timed relation without its times, so it is not read")
    if len(data.timeless_copies) > _MOST_NAMES:
        log.info(f"So do {len(data.timeless_copies) - _MOST_NAMES:,} more relations")
    if config.model.scaling == "auto":
        log.info("Features that are far from unit scale, or have long tails, are scaled")
    if trainer.embedding_tables:
        ntypes = list(trainer.embedding_tables)
        more = f" and {len(ntypes) - _MOST_NAMES:,} more" if len(ntypes) > _MOST_NAMES else ""
        log.info(f"These have learnable embeddings: {', '.join(ntypes[:_MOST_NAMES])}{more}")
