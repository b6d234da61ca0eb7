"""All that a run must keep to go on: weights, optimiser, the best weights so far, and its standing."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from launch.config.credentials import hide_credentials
from launch.errors import ConfigError
from launch.models.build import features_of, relations_of
from launch.runs.checkpoint import Checkpoint, Meta
from launch.runs.folder import BEST, LAST, RunFolder, describe_differences
from launch.runs.learned import load_rows, remove_unlisted, save_rows
from launch.training.trainer import Trainer
from launch.training.warm_start import match_weights
from sampling.distributed.ranks import JobError

log = logging.getLogger(__name__)

FREE_KEYS = {"epochs", "max_steps", "patience", "checkpoint_every", "tensorboard"}
"""Those of `train` that say only when to stop and what to write."""


def _settings(trainer: Trainer) -> dict[str, Any]:
    """The keys that decide the weights."""
    config = trainer.config
    model = config.model.spelled_out()
    return {
        "model": {"module": type(trainer.model).__qualname__, "width": trainer.width}
        if trainer.is_users_module
        else model,
        "learnable": {"width": config.learnable_width, "lr": config.learnable.lr} if trainer.learned else {},
        "sampler": trainer.loaders.sampler.describe(),
        **hide_credentials({"task": config.task.model_dump()}),
        "train": config.train.model_dump(exclude=FREE_KEYS),
        "seed": config.seed,
    }


class TrainingState:
    """Methods that read or write are collective."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.folder, manifest = trainer, folder, trainer.graph.manifest
        self.meta = Meta(
            settings=_settings(trainer),
            store=manifest.fingerprint,
            features=features_of(manifest),
            relations=relations_of(manifest, trainer.traits.needs),
            target=trainer.data.target,
        )
        self.standing = self.meta.standing.model_copy()
        self._modules: dict[str, nn.Module] = {
            "model": trainer.model,
            "head": trainer.network.head,
            "scalers": trainer.table_scalers,
        }
        self._best: dict[str, dict[str, Tensor]] = {}
        self._best_rows: dict[str, Tensor] = {}
        self._best_files: dict[str, list[str]] = {}

    @property
    def has_best(self) -> bool:
        return self.standing.best_step > 0

    def restore(self, checkpoint: Checkpoint) -> None:
        trainer, run, groups = self.trainer, self.folder.root, checkpoint.groups
        if checkpoint.meta.store != self.meta.store:
            raise JobError(
                f"the run at {run} was trained on another store than the one now at {trainer.graph.store.root}; "
                "choose another `run`"
            )
        if found := describe_differences(checkpoint.meta.settings, self.meta.settings):
            raise JobError(f"the config contradicts the run at {run} ({found}); choose another `run`")
        self.standing = checkpoint.meta.standing
        self._load(groups, f"the run at {run}")
        self._best = {
            "model": groups.get("best", {}),
            "head": groups.get("best_head", {}),
            "scalers": groups.get("scalers", {}),
        }
        trainer.optimizer.load_dense_state(groups.get("optimizer", {}))
        self._best_files = checkpoint.meta.learnable.get("best", {})
        for kind, rows in trainer.learned.items():
            load_rows(self.folder, checkpoint.meta.learnable["model"][kind], rows, trainer.optimizer.rows_of(kind))
            if self.has_best:
                self._best_rows[kind] = torch.zeros_like(rows.weight)
                load_rows(self.folder, self._best_files[kind], rows, {"embedding": self._best_rows[kind]})

    def _load(self, groups: dict[str, dict[str, Tensor]], source: str) -> None:
        with self.trainer.ranks.fail_together():
            try:
                for name, module in self._modules.items():
                    module.load_state_dict(groups.get(name, {}))
            except RuntimeError as error:
                raise ConfigError(
                    f"the weights of {source} do not fit this model ({str(error).splitlines()[1].strip():.300})"
                ) from error

    def start_from(self, other: RunFolder, checkpoint: Checkpoint) -> None:
        """Takes another run's best weights and learnable embeddings, as far as they fit this run."""
        trainer = self.trainer
        with trainer.ranks.fail_together():
            groups = match_weights(trainer, checkpoint, str(other.root))
        self._load(groups, f"train.init ({other.root})")
        for ntype, names in checkpoint.meta.learnable.get("model", {}).items():
            if rows := trainer.learned.get(ntype):
                load_rows(other, names, rows, {"embedding": rows.weight})

    def consider(self, metrics: dict[str, float] | None) -> None:
        """Keeps the current weights if they validate best so far. With nothing to validate on, the latest win."""
        standing, metric = self.standing, str(self.trainer.config.task.metric)
        sign = -1 if self.trainer.task.minimizes else 1
        score = None if metrics is None else (sign * metrics[metric], -metrics["loss"])
        if score is None or standing.best_score is None or score > standing.best_score:
            self._best = {n: {k: v.clone() for k, v in m.state_dict().items()} for n, m in self._modules.items()}
            self._best_rows = {kind: rows.weight.detach().clone() for kind, rows in self.trainer.learned.items()}
            self._best_files = {}
            standing.best_step, standing.best_score, standing.stale_epochs = standing.step, score, 0
        else:
            standing.stale_epochs += 1
        standing.unvalidated = False

    def take_best(self) -> None:
        self._load(self._best, "the best epoch")
        for kind, rows in self._best_rows.items():
            self.trainer.learned[kind].weight.data.copy_(rows)

    def save(self) -> None:
        """A checkpoint lists its files of embeddings, and so is written after them."""
        trainer, groups = self.trainer, {name: module.state_dict() for name, module in self._modules.items()}
        weights = [*trainer.network.parameters(), *(rows.weight for rows in trainer.learned.values())]
        if trainer.ranks.main.any(not all(bool(weight.isfinite().all()) for weight in weights)):
            raise JobError(f"the weights are not finite after step {self.standing.step}; a lower train.lr may help")
        files = {
            kind: save_rows(self.folder, own, trainer.optimizer.rows_of(kind)) for kind, own in trainer.learned.items()
        }
        groups |= {"best": self._best.get("model", {}), "best_head": self._best.get("head", {})}
        learnable = {"model": files, "best": self._saved_best_rows()}
        meta = self.meta.model_copy(update={"standing": self.standing, "learnable": learnable})
        self._write(LAST, Checkpoint(meta, groups | {"optimizer": trainer.optimizer.dense_state()}))
        self.save_best()

    def save_best(self) -> None:
        if self.has_best:
            standing = self.standing.model_copy(
                update={"step": self.standing.best_step, "stale_epochs": 0, "unvalidated": False}
            )
            meta = self.meta.model_copy(update={"standing": standing, "learnable": {"model": self._saved_best_rows()}})
            self._write(BEST, Checkpoint(meta, self._best))
        if self.trainer.learned:
            self.folder.on_first_rank(lambda: remove_unlisted(self.folder))

    def _saved_best_rows(self) -> dict[str, list[str]]:
        self._best_files = self._best_files or {
            kind: save_rows(self.folder, self.trainer.learned[kind], {"embedding": rows})
            for kind, rows in self._best_rows.items()
        }
        return self._best_files

    def _write(self, name: str, checkpoint: Checkpoint) -> None:
        self.folder.on_first_rank(lambda: (self.folder.root / name).write(checkpoint.encode()))
