"""All that a run must keep to go on: weights, optimiser, the best weights so far, and its standing."""

from typing import Any

from torch import Tensor

from launch.checkpoint import Checkpoint, Meta
from launch.errors import ConfigError
from launch.models import features_of, relations_of
from launch.run import differences
from launch.training.trainer import Trainer


class TrainingState:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, nodes, config = trainer, trainer.task.nodes, trainer.config
        settings: dict[str, Any] = {
            "model": config.model.model_dump() | {"layer": config.model.spec.model_dump()},
            "sampler": {"name": config.sampler.name, "fanouts": trainer.fanouts},
            "task": trainer.task.config.model_dump(),
            # The other keys say only when to stop and when to save.
            "train": config.train.model_dump(exclude={"epochs", "max_steps", "patience", "checkpoint_every"}),
            "seed": config.seed,
        }
        manifest = trainer.graph.manifest
        self.meta = Meta(
            settings=settings,
            store=manifest.fingerprint,
            features=features_of(manifest),
            relations=relations_of(manifest, trainer.model),
            classes=nodes.classes,
        )
        self.standing = self.meta.standing
        self.best: dict[str, Tensor] = {}

    def restore(self, checkpoint: Checkpoint, run: str) -> None:
        if checkpoint.meta.store != self.meta.store:
            raise ConfigError(
                f"the run at {run} was trained on another store than the one now at {self.trainer.graph.store.root}; "
                "choose another `run`"
            )
        if found := differences(checkpoint.meta.settings, self.meta.settings):
            raise ConfigError(f"the config contradicts the run at {run} ({found}); choose another `run`")
        self.standing, self.best = checkpoint.meta.standing, checkpoint.groups.get("best", {})
        self.trainer.model.load_state_dict(checkpoint.groups["model"])
        optimizer = self.trainer.optimizer.state_dict()
        for key, tensor in checkpoint.groups.get("optimizer", {}).items():
            parameter, _, name = key.partition(".")
            optimizer["state"].setdefault(int(parameter), {})[name] = tensor
        self.trainer.optimizer.load_state_dict(optimizer)

    def consider(self, metrics: dict[str, float] | None) -> None:
        """Keeps the current weights if they validate best so far. With nothing to validate on, the latest win."""
        standing = self.standing
        score = None if metrics is None else (metrics[self.trainer.task.config.metric], -metrics["loss"])
        if score is None or standing.best_score is None or score > standing.best_score:
            self.best = {name: tensor.clone() for name, tensor in self.trainer.model.state_dict().items()}
            standing.best_step, standing.best_score, standing.stale_epochs = standing.step, score, 0
        else:
            standing.stale_epochs += 1

    def last_checkpoint(self) -> Checkpoint:
        moments = self.trainer.optimizer.state_dict()["state"]
        optimizer = {f"{i}.{name}": tensor for i, state in moments.items() for name, tensor in state.items()}
        groups = {"model": self.trainer.model.state_dict(), "optimizer": optimizer, "best": self.best}
        return Checkpoint(self.meta.model_copy(update={"standing": self.standing}), groups)

    def best_checkpoint(self) -> Checkpoint:
        standing = self.standing.model_copy(update={"step": self.standing.best_step, "stale_epochs": 0})
        return Checkpoint(self.meta.model_copy(update={"standing": standing}), {"model": self.best})
