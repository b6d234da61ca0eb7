"""The linear probe: a linear model of the labels, fitted to embeddings that it does not change."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from launch.tasks.budget import slice_rows
from launch.tasks.heads import LabelHead
from launch.tasks.objectives import Objective
from launch.tasks.target import Target
from sampling.batch import Batch
from sampling.distributed.channel import Channel

PROBE = "probe"
"""A task with examples of this name, beside its splits, has a `ProbeHead`, which is fitted to them before scoring."""

_SQUARED_LENGTH = 4.0
_MOST_ITERATIONS = 200
_GRADIENT_TOLERANCE = 1e-7


class LinearProbe(nn.Module):
    """Maps rows [examples, width] to outputs [examples, out_width]. Its weights are buffers, which `fit` sets.

    The rows are centred, and all are divided by one number, so that no result depends on their scale. The fit then
    minimises the sum of the examples' losses plus |W|^2 / 2, as scikit-learn's logistic regression does by default.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(width, out_width))
        self.register_buffer("bias", torch.zeros(out_width))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.bias, rows.float(), self.weight)

    def fit(self, rows: Tensor, compute_losses: Callable[[Tensor, slice], Tensor], channel: Channel) -> None:
        """Fits the rows of all ranks by L-BFGS. Collective.

        `compute_losses` takes the outputs for a slice of this rank's rows, and that slice.
        """
        rows = rows.detach().double()
        count = max(1.0, float(channel.sum(torch.tensor(len(rows)))))
        mean = channel.sum(rows.sum(0)) / count
        rows = rows - mean
        variance = float(channel.sum(rows.square().sum())) / count
        scale = (_SQUARED_LENGTH / variance) ** 0.5 if variance > 0 else 1.0
        rows = torch.cat([rows.mul_(scale), rows.new_ones(len(rows), 1)], 1)

        coefficients = rows.new_zeros(rows.shape[1], len(self.bias)).requires_grad_()  # The last row is the bias.
        optimizer = torch.optim.LBFGS(
            [coefficients],
            max_iter=_MOST_ITERATIONS,
            tolerance_grad=_GRADIENT_TOLERANCE,
            tolerance_change=1e-12,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def evaluate() -> Tensor:
            """Every rank gets the same loss and gradient, and so takes the same steps."""
            penalty = coefficients[:-1].square().sum() / (2 * channel.size)
            (gradient,) = torch.autograd.grad(penalty, coefficients)
            loss = penalty.detach()
            for piece in slice_rows(len(rows), len(self.bias)):
                piece_loss = compute_losses(rows[piece] @ coefficients, piece).sum()
                gradient += torch.autograd.grad(piece_loss, coefficients)[0]
                loss += piece_loss.detach()
            totals = channel.sum(torch.cat([gradient.flatten(), loss[None]]) / count)
            coefficients.grad = totals[:-1].view_as(coefficients)
            return totals[-1]

        optimizer.step(evaluate)
        weight = coefficients.detach()[:-1] * scale
        self.weight.copy_(weight)
        self.bias.copy_(coefficients.detach()[-1] - mean @ weight)


class ProbeHead(LabelHead):
    """Predicts labels from the embeddings by a linear probe."""

    def __init__(self, target: Target, objective: Objective, width: int) -> None:
        super().__init__(target, objective)
        self.probe = LinearProbe(width, target.width)

    def decode(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.probe(self.select_examples(outputs, batch))

    def fit_probe(self, rows: Tensor, labels: Tensor, channel: Channel) -> None:
        """Fits the probe to each rank's rows and their labels. Collective."""
        objective = copy.copy(self.objective)
        objective.metric = "rmse"  # Numbers are fitted by their squared error, since L-BFGS needs a smooth loss.
        self.probe.fit(rows, lambda outputs, piece: objective.terms(outputs, labels[piece])[0], channel)
