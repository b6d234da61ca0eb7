"""Adam or AdamW for the dense weights and sparse Adam for learnable embeddings, under one schedule and one clip."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from launch.config import TrainConfig
from sampling.learnable import LearnedRows
from sampling.ranks import Channel

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(
        self,
        config: TrainConfig,
        sparse_lr: float | None,
        network: nn.Module,
        learned: Mapping[str, LearnedRows],
        channel: Channel,
    ) -> None:
        """`sparse_lr` is the learning rate of the embeddings, if it is not that of the dense weights."""
        self.config = config
        self.channel = channel
        self.parameters, self.tables = list(network.parameters()), {kind: own.weight for kind, own in learned.items()}
        kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
        self.dense = kind([{"params": self.parameters}], config.lr, weight_decay=config.weight_decay)
        self.sparse = torch.optim.SparseAdam([{"params": list(self.tables.values())}])
        self.sparse_lr = config.lr if sparse_lr is None else sparse_lr
        for weight in self.tables.values():
            self.sparse.state[weight] = {name: torch.zeros_like(weight) for name in _MOMENTS}

    def share_at(self, step: int) -> float:
        """Of the learning rate, in a step that counts from 0."""
        config = self.config
        if step < config.warmup_steps:
            return (step + 1) / config.warmup_steps
        if config.schedule == "constant" or config.decay_steps is None:
            return 1.0
        done = min(1, (step - config.warmup_steps) / max(1, config.decay_steps - config.warmup_steps))
        return 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2

    def gradient_norm(self, scale: float) -> float:
        """Multiplies the dense gradients by `scale`, and returns the norm of all of them. Collective."""
        grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if scale != 1:
            for grad in grads:
                grad.mul_(scale)
        square = float(nn.utils.get_total_norm(grads)) ** 2
        if self.tables:
            own = [w.grad.values().norm().double() ** 2 for w in self.tables.values() if w.grad is not None]
            square += float(self.channel.sum(torch.stack(own).sum()))
        return math.sqrt(square)

    def step(self, step: int, norm: float) -> None:
        if self.config.clip is not None and norm > self.config.clip:
            for parameter in (*self.parameters, *self.tables.values()):
                if parameter.grad is not None:
                    parameter.grad.mul_(self.config.clip / norm)
        for weight in self.tables.values():
            self.sparse.state[weight]["step"] = step
        for optimizer, lr in ((self.dense, self.config.lr), (self.sparse, self.sparse_lr)):
            optimizer.param_groups[0]["lr"] = lr * self.share_at(step)
            optimizer.step()

    def zero_grad(self) -> None:
        self.dense.zero_grad()
        self.sparse.zero_grad()

    def rows_of(self, kind: str) -> dict[str, Tensor]:
        """This rank's learnable embeddings of a type, and their moments."""
        weight = self.tables[kind]
        return {"embedding": weight, **{name: self.sparse.state[weight][name] for name in _MOMENTS}}

    def dense_state(self) -> dict[str, Tensor]:
        moments = self.dense.state_dict()["state"]
        return {f"{i}.{name}": tensor for i, state in moments.items() for name, tensor in state.items()}

    def load_dense_state(self, tensors: Mapping[str, Tensor]) -> None:
        state = self.dense.state_dict()
        for key, tensor in tensors.items():
            parameter, _, name = key.partition(".")
            state["state"].setdefault(int(parameter), {})[name] = tensor
        self.dense.load_state_dict(state)
