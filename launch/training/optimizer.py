"""Adam or AdamW for the dense weights and sparse Adam for learnable embeddings, under one schedule and one clip."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from launch.config import TrainConfig
from launch.errors import ConfigError
from launch.training.dense_adam import DenseAdam
from launch.training.sparse_adam import SparseAdam
from sampling.data.learnable import EmbeddingTable
from sampling.distributed.channel import Channel
from unified import UnifiedLayer

_CLIP_EPSILON = 1e-6  # as in torch's own clipping


class Optimizer:
    def __init__(
        self,
        config: TrainConfig,
        sparse_lr: float | None,
        network: nn.Module,
        learned: Mapping[str, EmbeddingTable],
        channel: Channel,
    ) -> None:
        """`sparse_lr` is the learning rate of the embeddings, if it is not that of the dense weights."""
        self.config = config
        self.channel = channel
        self.parameters = list(network.parameters())
        self.trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        self.tables = learned
        weight_decays = _list_weight_decays(config, network)
        self.dense = DenseAdam(self.parameters, weight_decays, decoupled=config.optimizer == "adamw")
        self.sparse = {ntype: SparseAdam(table) for ntype, table in learned.items()}
        self.sparse_lr = config.lr if sparse_lr is None else sparse_lr
        self._schedule = _build_schedule(config)

    def lr_factor(self, step: int) -> float:
        """Returns the share of the learning rates in a step, which counts from 0 and never goes back."""
        if self._schedule is None:
            return 1.0
        # A resumed run catches up here. The schedule has an optimiser of its own, which takes no steps.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            while self._schedule.last_epoch < step:
                self._schedule.step()
        return float(self._schedule.get_last_lr()[0])

    def gradient_norm(self, scale: Tensor) -> Tensor:
        """Multiplies the dense gradients by `scale`, and returns the norm of all the gradients. Collective."""
        grads = [parameter.grad for parameter in self.trainable if parameter.grad is not None]
        square = torch.zeros_like(scale)
        if grads:
            torch._foreach_mul_(grads, scale)
            square = nn.utils.get_total_norm(grads).double().square()
        if self.tables:  # Each rank has the gradients of its own share of the embeddings.
            norms = [table.gradient.norm for table in self.tables.values() if table.gradient is not None]
            square = square + self.channel.sum(torch.stack(norms).double().square().sum())
        return square.sqrt().float()

    def step(self, step: int, gradient_norm: Tensor, is_skipped: Tensor) -> None:
        """Updates the weights, unless `is_skipped`. Both tensors are scalars on the device."""
        clip_factor = None
        if self.config.clip is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip, gradient_norm)
            if self.tables:
                clip_factor = (self.config.clip / (gradient_norm + _CLIP_EPSILON)).clamp(max=1)
        self.dense.step(self.config.lr * self.lr_factor(step), is_skipped)
        for sparse in self.sparse.values():
            sparse.step(step, self.sparse_lr * self.lr_factor(step), clip_factor, is_skipped)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        for table in self.tables.values():
            table.gradient = None

    def rows_of(self, ntype: str) -> dict[str, Tensor]:
        """Returns this rank's learnable embeddings of a type, and their moments."""
        return {"embedding": self.tables[ntype].weight, **self.sparse[ntype].moments}


def _list_weight_decays(config: TrainConfig, network: nn.Module) -> list[float]:
    """Returns the weight decay of each of the network's parameters."""
    if config.layer_weight_decay is None:
        return [config.weight_decay for _ in network.parameters()]
    layers = [module for module in network.get_submodule("model").modules() if isinstance(module, UnifiedLayer)]
    if not layers:
        raise ConfigError("train.layer_weight_decay is for a model's unified layers, and this module has none")
    of_layers = {parameter for layer in layers for parameter in layer.parameters()}
    return [config.layer_weight_decay if each in of_layers else config.weight_decay for each in network.parameters()]


def _build_schedule(config: TrainConfig) -> lr_scheduler.LRScheduler | None:
    """Returns torch's scheduler for a learning rate of 1, whose value scales both optimisers. None is constant."""
    warmup = config.warmup_steps
    decays = config.schedule != "constant" and config.decay_steps is not None
    if not (warmup or decays):
        return None
    unit = torch.optim.SGD([{"params": []}], lr=1.0)
    phases: dict[int, lr_scheduler.LRScheduler] = {}  # by their first steps
    if warmup:
        phases[0] = lr_scheduler.LinearLR(unit, start_factor=1 / warmup, total_iters=max(1, warmup - 1))
    if decays:
        length = max(1, (config.decay_steps or 0) - warmup)
        if config.schedule == "linear":
            phases[warmup] = lr_scheduler.PolynomialLR(unit, total_iters=length)
        else:
            phases[warmup] = lr_scheduler.CosineAnnealingLR(unit, T_max=length)
        phases[warmup + length] = lr_scheduler.LambdaLR(unit, lambda _: 0.0)  # A cosine would rise again.
    return lr_scheduler.SequentialLR(unit, list(phases.values()), milestones=list(phases)[1:])
