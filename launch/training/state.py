"""All that a run must keep to go on: weights, optimiser, the best weights so far, and its progress."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from launch.config.credentials import hide_credentials
from launch.errors import ConfigError
from launch.kernels import record_kernels
from launch.models.build import get_edge_features, get_node_features
from launch.runs.checkpoint import Checkpoint, Meta
from launch.runs.folder import BEST, LAST, RunFolder, describe_differences
from launch.runs.learnable import load_embeddings, remove_unlisted, save_embeddings
from launch.training.trainer import Learner, Trainer
from launch.training.warm_start import match_weights
from sampling.data.label_table import LabelledManifest
from sampling.distributed.ranks import JobError
from unified import ModelConfig

log = logging.getLogger(__name__)

FREE_KEYS = {"epochs", "max_steps", "patience", "checkpoint_every", "tensorboard"}
"""The keys of `train` that say only when to stop and what to write, and so may change when a run is resumed."""


def _record_settings(trainer: Learner) -> dict[str, Any]:
    """Returns the keys that decide the weights. A run is resumed only with the same ones."""
    config = trainer.config
    manifest = trainer.data.graph.manifest
    if trainer.is_users_module:
        model = {"module": type(trainer.model).__qualname__, "width": trainer.width}
    else:
        model = config.model.spelled_out()
    learnable: dict[str, Any] = {"width": config.learnable_width, "lr": config.learnable.lr}
    if config.learnable.with_features:
        learnable["with_features"] = config.learnable.with_features
    return {
        "model": model,
        "learnable": learnable if trainer.embedding_tables else {},
        "sampler": trainer.loaders.sampler.describe(),
        **hide_credentials({"task": config.task.model_dump(exclude={"labels"})}),
        "train": config.train.model_dump(exclude=FREE_KEYS),
        "seed": config.seed,
        **({"the hash of task.labels": manifest.labels_digest} if isinstance(manifest, LabelledManifest) else {}),
    }


def build_meta(trainer: Learner) -> Meta:
    """Returns what a checkpoint says of the model and its task."""
    manifest = trainer.graph.manifest
    return Meta(
        settings=_record_settings(trainer),
        store=manifest.fingerprint,
        kernels=record_kernels(trainer.device),
        features=get_node_features(manifest),
        relations=get_edge_features(manifest, trainer.traits.needs),
        target=trainer.data.target,
        split_origin=manifest.split_origin(trainer.data.graph.schema(trainer.data.tables[0])),
        time_inputs=trainer.data.time_inputs,
    )


class TrainingState:
    """Keeps the best weights, and saves and restores checkpoints. Every rank must call the same methods."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer = trainer
        self.folder = folder
        self.meta = self._build_meta()
        self.progress = self.meta.standing.model_copy()
        self._modules: dict[str, nn.Module] = {
            "model": trainer.model,
            "head": trainer.network.head,
            "scalers": trainer.table_scalers,
        }
        self._best_weights: dict[str, dict[str, Tensor]] = {}
        self._best_embeddings: dict[str, Tensor] = {}
        self._best_embedding_files: dict[str, list[str]] = {}
        """The files that hold `_best_embeddings`, once those have been saved."""

    def _build_meta(self) -> Meta:
        return build_meta(self.trainer)

    @property
    def has_best(self) -> bool:
        return self.progress.best_step > 0

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up the run's last checkpoint, unless the store or the settings have changed since."""
        trainer = self.trainer
        run = self.folder.root
        groups = checkpoint.groups
        if checkpoint.meta.store != self.meta.store:
            raise JobError(
                f"the run at {run} was trained on another store than the one now at {trainer.graph.store.root}; "
                "choose another `run`"
            )
        recorded = checkpoint.meta.settings
        if "module" not in recorded["model"]:  # Its fillings may have gained options since.
            recorded = recorded | {"model": ModelConfig.from_record(recorded["model"]).spelled_out()}
        if contradictions := describe_differences(recorded, self.meta.settings):
            raise JobError(f"the config contradicts the run at {run} ({contradictions}); choose another `run`")
        self.progress = checkpoint.meta.standing
        self._load_weights(groups, f"the run at {run}")
        self._best_weights = {
            "model": groups.get("best", {}),
            "head": groups.get("best_head", {}),
            "scalers": groups.get("scalers", {}),
        }
        trainer.optimizer.dense.load_state(groups.get("optimizer", {}))
        self._best_embedding_files = checkpoint.meta.learnable.get("best", {})
        for ntype, table in trainer.embedding_tables.items():
            load_embeddings(
                self.folder, checkpoint.meta.learnable["model"][ntype], table, trainer.optimizer.rows_of(ntype)
            )
            if self.has_best:
                best = torch.zeros_like(table.weight)
                load_embeddings(self.folder, self._best_embedding_files[ntype], table, {"embedding": best})
                self._best_embeddings[ntype] = best

    def start_from(self, other: RunFolder, checkpoint: Checkpoint) -> None:
        """Takes another run's best weights and learnable embeddings, as far as they fit this run."""
        trainer = self.trainer
        with trainer.ranks.fail_together():
            groups = self._match_weights(checkpoint, str(other.root))
        self._load_weights(groups, f"train.init ({other.root})")
        for ntype, names in checkpoint.meta.learnable.get("model", {}).items():
            if table := trainer.embedding_tables.get(ntype):
                load_embeddings(other, names, table, {"embedding": table.weight})

    def _match_weights(self, checkpoint: Checkpoint, source: str) -> dict[str, dict[str, Tensor]]:
        return match_weights(self.trainer, checkpoint, source)

    def _rate(self, metrics: dict[str, float]) -> float:
        """Returns the metric that chooses the best weights, with a sign for which higher is better."""
        task = self.trainer.task
        value = metrics[str(task.config.metric)]
        return -value if task.minimizes else value

    def update_best(self, metrics: dict[str, float] | None) -> None:
        """Keeps the current weights if they validate best so far. With nothing to validate on, the latest win."""
        progress = self.progress
        score = None if metrics is None else (self._rate(metrics), -metrics["loss"])
        if score is None or progress.best_score is None or score > progress.best_score:
            self._best_weights = {name: _copy_weights(module) for name, module in self._modules.items()}
            self._best_embeddings = {
                ntype: table.weight.detach().clone() for ntype, table in self.trainer.embedding_tables.items()
            }
            self._best_embedding_files = {}
            progress.best_step = progress.step
            progress.best_score = score
            progress.stale_epochs = 0
        else:
            progress.stale_epochs += self.trainer.config.train.validate_every or 1
        progress.unvalidated = False

    def load_best(self) -> None:
        """Gives the model, the head and the learnable embeddings their best weights."""
        self._load_weights(self._best_weights, "the best epoch")
        for ntype, weight in self._best_embeddings.items():
            self.trainer.embedding_tables[ntype].weight.data.copy_(weight)

    def keep_calibration(self) -> None:
        """Takes the head for the best one again, after the final scoring has calibrated it."""
        self._best_weights["head"] = _copy_weights(self._modules["head"])

    def save(self) -> None:
        """Writes the last and the best checkpoint. Each lists its files of embeddings, and so is written after them."""
        trainer = self.trainer
        weights = [*trainer.network.parameters(), *(table.weight for table in trainer.embedding_tables.values())]
        is_finite = all(bool(weight.isfinite().all()) for weight in weights)
        if trainer.ranks.main.any(not is_finite):
            raise JobError(f"the weights are not finite after step {self.progress.step}; a lower train.lr may help")
        embedding_files = {
            ntype: save_embeddings(self.folder, table, trainer.optimizer.rows_of(ntype))
            for ntype, table in trainer.embedding_tables.items()
        }
        learnable = {"model": embedding_files, "best": self._save_best_embeddings()}
        groups = {name: module.state_dict() for name, module in self._modules.items()}
        groups["best"] = self._best_weights.get("model", {})
        groups["best_head"] = self._best_weights.get("head", {})
        groups["optimizer"] = trainer.optimizer.dense.state()
        meta = self.meta.model_copy(update={"standing": self.progress, "learnable": learnable})
        self._write(LAST, Checkpoint(meta, groups))
        self.save_best()

    def save_best(self) -> None:
        """Writes the best checkpoint, and removes the files of embeddings that no checkpoint lists any more."""
        if self.has_best:
            at_best = {"step": self.progress.best_step, "stale_epochs": 0, "unvalidated": False}
            progress = self.progress.model_copy(update=at_best)
            learnable = {"model": self._save_best_embeddings()}
            meta = self.meta.model_copy(update={"standing": progress, "learnable": learnable})
            self._write(BEST, Checkpoint(meta, self._best_weights))
        if self.trainer.embedding_tables:
            self.folder.on_first_rank(lambda: remove_unlisted(self.folder))

    def _load_weights(self, groups: dict[str, dict[str, Tensor]], source: str) -> None:
        with self.trainer.ranks.fail_together():
            self._load_modules(self._modules, groups, source)

    def _load_modules(self, modules: dict[str, nn.Module], groups: dict[str, dict[str, Tensor]], source: str) -> None:
        try:
            for name, module in modules.items():
                module.load_state_dict(groups.get(name, {}))
        except RuntimeError as error:
            raise ConfigError(
                f"the weights of {source} do not fit this model ({str(error).splitlines()[1].strip():.300})"
            ) from error

    def _save_best_embeddings(self) -> dict[str, list[str]]:
        """Writes the best learnable embeddings, unless that has been done, and returns their files by node type."""
        if not self._best_embedding_files:
            self._best_embedding_files = {
                ntype: save_embeddings(self.folder, self.trainer.embedding_tables[ntype], {"embedding": weight})
                for ntype, weight in self._best_embeddings.items()
            }
        return self._best_embedding_files

    def _write(self, name: str, checkpoint: Checkpoint) -> None:
        self.folder.on_first_rank(lambda: (self.folder.root / name).write(checkpoint.encode()))


def _copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in module.state_dict().items()}
