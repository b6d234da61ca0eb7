"""The one training loop: steps, validation, early stopping, checkpoints and resuming."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rich.progress import Progress

from launch import console, machine
from launch.config import Config
from launch.run import BEST, HISTORY, LAST, METRICS, VALIDATION, RunFolder, StepLog, differences
from launch.settings import merged
from launch.training.state import TrainingState
from launch.training.trainer import Trainer
from sampling.loader import prefetch
from sampling.ranks import JobError, Ranks
from sampling.shards import ShardedGraph

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


def train(config: Config, ranks: Ranks) -> dict[str, Any]:
    with ranks.together():
        url = config.path("run")
    run = RunFolder(url, ranks)
    if config.store is None and (saved := run.read_config()):  # `run=DIR` alone resumes.
        with ranks.together():
            config = Config.of(merged(*(c.model_dump(mode="json", exclude_unset=True) for c in (saved, config))))
    with ranks.together():
        store = config.path("store")
    with machine.prepared(config, ranks) as device, ExitStack() as held:
        trainer = Trainer(config, ShardedGraph(store, ranks), device)
        with ranks.together():
            if ranks.rank == 0:
                held.enter_context(run.root.locked())
        return _Loop(trainer, run, held.enter_context(console.progress())).run()


class _Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, bars: Progress) -> None:
        self.trainer, self.folder, self.bars, self.ranks = trainer, folder, bars, trainer.ranks
        self.config, self.state = trainer.config.train, TrainingState(trainer)
        self.epoch_steps = trainer.loader.steps_per_epoch
        self.total = min(self.config.epochs * self.epoch_steps, self.config.max_steps or 2**62)
        self.logs: dict[str, StepLog] = {}
        self.last_line = 0.0

    def run(self) -> dict[str, Any]:
        self._open()
        if self._unfinished():
            self._on_first_rank((self.folder.root / METRICS).remove)
            self._steps()
        return self._finish()

    def _on_first_rank(self, action: Callable[[], None]) -> None:
        with self.ranks.together():
            if self.ranks.rank == 0:
                action()

    def _open(self) -> None:
        """Every refusal comes before the first write."""
        trainer, folder, state = self.trainer, self.folder, self.state
        schedule = self.config.model_dump(include={"epochs", "max_steps", "patience", "checkpoint_every"})
        first, *others = self.ranks.main.gather_json(merged(state.meta.settings, {"train": schedule}))
        if found := next(filter(None, (differences(first, other) for other in others)), None):
            raise JobError(f"the hosts were given different configs ({found})")
        if last := folder.read_checkpoint(LAST):
            with self.ranks.together():
                state.restore(last[0], str(folder.root))
            log.info(f"Resuming {folder.root} after step {state.standing.step:,}")
        else:
            self._on_first_rank(folder.check_unused)
            self._save()

        def begin() -> None:
            config = trainer.config
            hops = trainer.fanouts if trainer.model.layers[0].hops else []
            sampler = (
                config.sampler if config.sampler.name == "full" else config.sampler.model_copy(update={"fanouts": hops})
            )
            paths = {"store": str(trainer.graph.store.root), "run": str(folder.root)}
            folder.write_config(config.model_copy(update={"task": trainer.task.config, "sampler": sampler, **paths}))
            self.logs = {name: StepLog(folder.root / name, state.standing.step) for name in (HISTORY, VALIDATION)}

        self._on_first_rank(begin)
        counts = ", ".join(f"{len(nodes):,} {split}" for split, nodes in trainer.task.examples.items())
        log.info(f"Model: {trainer.config.model.name or 'as spelled out'}; nodes: {counts}, from {trainer.task.source}")
        if not len(trainer.task.examples["val"]):
            log.warning("There are no validation nodes, so the last weights will count as the best")

    def _unfinished(self) -> bool:
        standing, patience = self.state.standing, self.config.patience
        return standing.step < self.total and (patience is None or standing.stale_epochs < patience)

    def _steps(self) -> None:
        standing = self.state.standing
        bar = self.bars.add_task("training", total=self.total, completed=standing.step)
        batches = prefetch(self.trainer.loader.batch, range(standing.step, self.total))
        clock = time.perf_counter()
        while self._unfinished():
            loss = self.trainer.step(standing.step, next(batches))
            standing.step += 1
            before, clock = clock, time.perf_counter()
            self._record(HISTORY, {"step": standing.step, "loss": loss, "seconds": clock - before})
            epoch = -(-standing.step // self.epoch_steps)
            self.bars.update(bar, advance=1, description=f"epoch {epoch}, loss {loss:.4f}")
            line = f"epoch {epoch}, step {standing.step:,} of {self.total:,}: loss {loss:.4f}"
            if standing.step % self.epoch_steps == 0 and (metrics := self._validate()):
                self._record(VALIDATION, {"step": standing.step, "epoch": epoch, **metrics})
                self._say(f"{line}, validation " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
            elif self.bars.disable:
                self._say(line, 6 * _SECONDS_BETWEEN_LINES)
            if standing.step % self.config.checkpoint_every == 0 or not self._unfinished():
                self._save()
        batches.close()
        self.bars.remove_task(bar)
        if standing.step < self.total:
            log.info(f"Stopped early at step {standing.step:,}: no better in {standing.stale_epochs} epochs")

    def _say(self, line: str, pause: float = _SECONDS_BETWEEN_LINES) -> None:
        if time.monotonic() - self.last_line > pause:
            log.info(line)
            self.last_line = time.monotonic()

    def _record(self, name: str, record: dict[str, Any]) -> None:
        if self.ranks.rank == 0:
            self.logs[name].add(record)

    def _validate(self) -> dict[str, float] | None:
        metrics = None
        if len(self.trainer.task.examples["val"]):
            with console.watched(self.bars, "validating") as watch:
                metrics = self.trainer.validate(watch)
        self.state.consider(metrics)
        return metrics

    def _save(self) -> None:
        def write() -> None:
            for step_log in self.logs.values():
                step_log.flush()
            (self.folder.root / LAST).write(self.state.last_checkpoint().encode())
            if self.state.best:
                (self.folder.root / BEST).write(self.state.best_checkpoint().encode())

        self._on_first_rank(write)

    def _finish(self) -> dict[str, Any]:
        state, root = self.state, self.folder.root
        if state.standing.step % self.epoch_steps or not state.best:
            # After the last save, so that a run that is later continued is the same as one never stopped.
            self._validate()
        self.trainer.model.load_state_dict(state.best)
        with console.watched(self.bars, "scoring") as watch:
            metrics = self.trainer.score(["val", "test"], watch)

        def write() -> None:
            (root / BEST).write(state.best_checkpoint().encode())
            (root / METRICS).write(json.dumps(metrics, indent=1).encode() + b"\n")

        self._on_first_rank(write)
        return {
            "run": str(root),
            "steps": state.standing.step,
            "best_step": state.standing.best_step,
            **metrics,
        }
