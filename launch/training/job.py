"""The one training loop: steps, validation, early stopping, checkpoints and resuming."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.progress import Progress
from torch import nn

from launch import console, machine
from launch.config import Config
from launch.config.settings import merged
from launch.runs.checkpoint import Checkpoint
from launch.runs.folder import BEST, HISTORY, LAST, METRICS, VALIDATION, RunFolder, describe_differences
from launch.runs.logs import Logs
from launch.training.inheritance import inherit_from_checkpoint, inherit_from_init
from launch.training.predictions import PredictionWriter
from launch.training.scoring import Metrics, Scorer, Watch
from launch.training.state import FREE_KEYS, TrainingState
from launch.training.stopping import Stopped, Termination
from launch.training.trainer import Trainer
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError, Ranks
from sampling.loader import prefetch

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5
_STAGES = ("sampling", "exchange", "compute")

Halts = Callable[[int, Metrics | None], bool]
"""Hears of each step, and of any validation after it, and says whether to end there. All ranks must say the same."""


def train(
    config: Config, ranks: Ranks, module: nn.Module | None = None, halts: Halts = lambda *_: False
) -> dict[str, Any]:
    with ranks.fail_together():
        url = config.path("run")
    run = RunFolder(url, ranks)
    if config.store is None and (saved := run.read_config()):  # `run=DIR` alone resumes.
        with ranks.fail_together():
            config = Config.of(merged(*(c.model_dump(mode="json", exclude_unset=True) for c in (saved, config))))
    with ranks.fail_together():
        store = config.path("store")
    last = run.read_checkpoint(LAST)
    initial = _read_initial(config.train.init, ranks) if config.train.init and not last else None
    with machine.set_up_rank(config, ranks) as device, ExitStack() as held:
        graph = ShardedGraph(store, ranks, config.verify)
        with ranks.fail_together():
            if last:
                config = inherit_from_checkpoint(config, last[0].meta)
            elif initial:
                config = inherit_from_init(config, initial[1].meta, graph.manifest)
        del last  # It is read again once the run is locked.
        trainer = Trainer(config, graph, device, module)
        run.on_first_rank(lambda: held.enter_context(run.root.locked()))
        return _Loop(trainer, run, held.enter_context(console.progress()), halts).run(initial)


def _read_initial(url: str, ranks: Ranks) -> tuple[RunFolder, Checkpoint]:
    """Returns the run that `train.init` names, and its best checkpoint."""
    other = RunFolder(url, ranks)
    if (best := other.read_checkpoint(BEST)) is None:
        raise JobError(f"train.init: there is no trained model at {other.root} ({BEST} is missing)")
    return other, best[0]


class _Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, bars: Progress, halts: Halts) -> None:
        self.halts, self.halted = halts, False
        self.trainer, self.folder, self.bars, self.ranks = trainer, folder, bars, trainer.ranks
        self.config, self.state, self.scorer = trainer.config.train, TrainingState(trainer, folder), Scorer(trainer)
        self.epoch_steps, self.total = trainer.loader.steps_per_epoch, trainer.total
        self.logs: Logs | None = None
        self.termination, self.last_line = Termination(self.ranks.main), 0.0

    def run(self, initial: tuple[RunFolder, Checkpoint] | None) -> dict[str, Any]:
        self._open(initial)
        standing, unfinished = self.state.standing, self._unfinished()
        self.trainer.prepare((self.total - standing.step) * unfinished)
        if unfinished or standing.unvalidated:
            self.folder.on_first_rank((self.folder.root / METRICS).remove)
            with self.termination.deferred():
                try:
                    self._steps()
                except Stopped:
                    self._save(stopped=True)
                    raise Stopped(
                        f"stopped by SIGTERM; the same command resumes after step {standing.step:,}"
                    ) from None
        return self._finish()

    def _open(self, initial: tuple[RunFolder, Checkpoint] | None) -> None:
        """Every refusal comes before the first write."""
        trainer, folder, state = self.trainer, self.folder, self.state
        alike = {"train": self.config.model_dump(include=FREE_KEYS), "sampler": trainer.config.sampler.model_dump()}
        first, *others = self.ranks.main.gather_json(merged(state.meta.settings, alike))
        if found := next(filter(None, (describe_differences(first, other) for other in others)), None):
            raise JobError(f"the hosts were given different configs ({found})")
        if last := folder.read_checkpoint(LAST):
            state.restore(last[0])
            log.info(f"Resuming {folder.root} after step {state.standing.step:,}")
        else:
            folder.on_first_rank(folder.check_unused)
            if initial:
                state.start_from(*initial)
            self._save()

        def begin() -> Logs:
            paths = {"store": str(trainer.graph.store.root), "run": str(folder.root)}
            folder.write_config(trainer.config.model_copy(update=paths))
            return Logs(folder.root, state.standing.step, self.config.tensorboard)

        self.logs = folder.on_first_rank(begin)
        _describe_run(trainer)

    def _unfinished(self) -> bool:
        standing, patience = self.state.standing, self.config.patience
        return not self.halted and standing.step < self.total and (patience is None or standing.stale_epochs < patience)

    def _steps(self) -> None:
        standing, spent = self.state.standing, dict.fromkeys(_STAGES, 0.0)
        if standing.unvalidated:
            self._end_epoch("resumed")
            self._save()
        bar, first = self.bars.add_task("training", total=self.total, completed=standing.step), standing.step
        with prefetch(self.trainer.loader.batch, range(first, self.total)) as batches:
            clock = time.perf_counter()
            while self._unfinished():
                record = self.trainer.step(standing.step, next(batches))
                standing.step += 1
                standing.unvalidated = standing.step % self.epoch_steps == 0
                before, clock = clock, time.perf_counter()
                self._record(HISTORY, {"loss": record["loss"], "seconds": clock - before} | record)
                spent = {stage: seconds + record[stage] for stage, seconds in spent.items()}
                self.bars.update(bar, advance=1, description=f"epoch {self._epoch}, loss {record['loss']:.4f}")
                line = f"step {standing.step:,} of {self.total:,}: loss {record['loss']:.4f}"
                self.termination.check()
                metrics = None
                if standing.unvalidated:
                    metrics = self._end_epoch(line)
                elif self.bars.disable:
                    self._say(line, 6 * _SECONDS_BETWEEN_LINES)
                self.halted = self.halts(standing.step, metrics)
                if standing.step % self.config.checkpoint_every == 0 or not self._unfinished():
                    self._save()
        self.bars.remove_task(bar)
        if steps := standing.step - first:
            log.info("A step took " + ", ".join(f"{1000 * s / steps:,.1f} ms of {stage}" for stage, s in spent.items()))
        if standing.step < self.total and not self.halted:
            log.info(f"Stopped early at step {standing.step:,}: no better in {standing.stale_epochs} epochs")

    @property
    def _epoch(self) -> int:
        return -(-self.state.standing.step // self.epoch_steps)

    def _end_epoch(self, line: str) -> Metrics | None:
        metrics = None
        if len(self.trainer.data.examples["val"]):
            with self._watched("validating") as watch:
                metrics = self.scorer.validate(watch)
            self._record(VALIDATION, {"epoch": self._epoch, **metrics})
            line += ", validation " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        self.state.consider(metrics)
        self._say(line)
        return metrics

    @contextmanager
    def _watched(self, description: str) -> Iterator[Watch]:
        """A long validation must not outlast the time that a SIGTERM allows."""
        with console.watched(self.bars, description) as tell:

            def watch(share: float) -> None:
                tell(share)
                self.termination.check()

            yield watch

    def _say(self, line: str, pause: float = _SECONDS_BETWEEN_LINES) -> None:
        if time.monotonic() - self.last_line > pause:
            log.info(f"epoch {self._epoch}, {line}")
            self.last_line = time.monotonic()

    def _record(self, name: str, record: dict[str, Any]) -> None:
        if self.logs:
            self.logs.add(name, {"step": self.state.standing.step, **record})

    def _save(self, stopped: bool = False) -> None:
        last = stopped or not self._unfinished()
        self.folder.on_first_rank(lambda: self.logs.flush(last) if self.logs else None)
        self.state.save()

    def _finish(self) -> dict[str, Any]:
        """Scores the best weights, and writes them with their predictions and their metrics."""
        state, scorer, trainer, root = self.state, self.scorer, self.trainer, self.folder.root
        writer = PredictionWriter(self.folder, trainer.data, trainer.network.head, trainer.config.infer.probabilities)
        metrics: dict[str, Metrics] | None = None
        with console.watched(self.bars, "scoring") as watch:
            if state.standing.step % self.epoch_steps:
                # After the last save, so that a run that is later continued is the same as one never stopped.
                if scorer.validates_exactly or not (state.has_best and len(trainer.data.examples["val"])):
                    self.folder.on_first_rank((root / METRICS).remove)
                    metrics = scorer.score(["val", "test"], watch, writer)
                state.consider(scorer.validate(watch) if metrics is None else metrics.get("val"))
            state.take_best()
            if metrics is None or state.standing.best_step < state.standing.step:
                metrics = scorer.score(["val", "test"], watch, writer)
            baseline = scorer.score_baseline(list(metrics))
        report = {**metrics, "baseline": baseline} if baseline else metrics
        state.save_best()
        self.folder.on_first_rank(lambda: (root / METRICS).write(json.dumps(report, indent=1).encode() + b"\n"))
        return {"run": str(root), "steps": state.standing.step, "best_step": state.standing.best_step, **report}


def _describe_run(trainer: Trainer) -> None:
    """Logs every choice that was made for the user."""
    config, data, task = trainer.config, trainer.data, trainer.task
    counts = ", ".join(f"{len(examples):,} {split}" for split, examples in data.examples.items())
    model = type(trainer.model).__name__ if trainer.is_users_module else config.model.name or "as spelled out"
    log.info(f"Model: {model}; sampler: {config.sampler.name}; {task.name}: {counts}, from {data.splits.describe()}")
    for note in task.describe_choices(trainer.network.head):
        log.info(note)
    if data.timed:
        log.info("Each example sees only its own past; sampler.temporal=false says that time does not matter")
    for index in data.timeless_copies:
        name = trainer.graph.manifest.relations[index].name
        log.info(f"{name!r} repeats a timed relation without its times, so it is not read")
    if config.model.scaling == "auto":
        log.info("Features that are far from unit scale, or have long tails, are scaled")
    if trainer.learned:
        log.info(f"With no features, these have learnable embeddings: {', '.join(trainer.learned)}")
    if not len(data.examples["val"]):
        log.warning("There is nothing to validate on, so the last weights will count as the best")
