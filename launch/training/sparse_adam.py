"""Adam for the rows of learnable embeddings that a step has read, with the numbers of torch's `SparseAdam`."""

import math

import torch
from torch import Tensor

from launch.training.dense_adam import BETAS, EPSILON
from sampling.data.learnable import EmbeddingTable


class SparseAdam:
    """Updates one table where it lies. Torch's own needs distinct rows, and so would wait for a GPU to count them."""

    def __init__(self, table: EmbeddingTable) -> None:
        self.table = table
        self.moments = {name: torch.zeros_like(table.weight) for name in ("exp_avg", "exp_avg_sq")}

    @torch.no_grad()
    def step(self, step: int, lr: float, clip_factor: Tensor | None, is_skipped: Tensor) -> None:
        """Applies the table's gradient, times any `clip_factor`, unless `is_skipped`. Steps count from 0."""
        gradient = self.table.gradient
        weight = self.table.weight
        if gradient is None or (not self.table.is_on_gpu and is_skipped):
            return
        grad = gradient.values if clip_factor is None else gradient.values.mul_(clip_factor.to(weight.device))
        is_taken: Tensor | float = 1.0
        if self.table.is_on_gpu:  # A step that is skipped moves everything by zero, whatever its gradient holds.
            grad = grad.masked_fill_(is_skipped, 0)
            is_taken = (~is_skipped).float()

        # A row that is listed several times gets the same new values each time.
        rows = gradient.rows
        mean, square = (moment.index_select(0, rows) for moment in self.moments.values())
        mean.lerp_(grad, (1 - BETAS[0]) * is_taken)
        square.lerp_(grad.square_(), (1 - BETAS[1]) * is_taken)
        for moment, values in zip(self.moments.values(), (mean, square), strict=True):
            moment.index_copy_(0, rows, values)
        step_size = lr * math.sqrt(1 - BETAS[1] ** (step + 1)) / (1 - BETAS[0] ** (step + 1))
        change = mean.div_(square.sqrt_().add_(EPSILON)).mul_(step_size * is_taken)
        weight.index_copy_(0, rows, weight.index_select(0, rows).sub_(change))
