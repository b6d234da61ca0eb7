"""The loss for each kind of label, the tallies from which its metrics follow, and its predictions."""

import re
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.tasks.budget import slice_rows
from launch.tasks.calibration import Calibration
from launch.tasks.heads import Tally
from launch.tasks.target import Target
from partition.arrays import to_arrow

RANKING_METRICS = ("roc_auc", "average_precision")


def read_least_precision(metric: str) -> float | None:
    """Returns 0.9 for the metric `recall@precision90`, and None for a metric of another kind."""
    match = re.fullmatch(r"recall@precision(\d+(?:\.\d+)?)", metric)
    return float(match[1]) / 100 if match and 1 <= float(match[1]) <= 100 else None


def is_ranking_metric(metric: str) -> bool:
    """Tells whether the metric depends only on the order of the examples' scores."""
    return metric in RANKING_METRICS or read_least_precision(metric) is not None


class Objective(nn.Module):
    """The loss of a batch is the sum of its `terms` over the sum of their weights.

    `outputs` is [examples, target width], and `labels` has the examples' labels as the store holds them.
    """

    mean_weight = 1.0
    """The mean weight of a training example."""
    calibration: Calibration | None

    def __init__(self, target: Target, metric: str) -> None:
        super().__init__()
        self.target = target
        self.metric = metric
        self.calibration = None

    def tally(self, outputs: Tensor, labels: Any) -> Tally:
        """Returns what these examples add to the loss and the metrics of their split."""
        ranked = self.ranked(outputs, labels) if is_ranking_metric(self.metric) else None
        first, *others = slice_rows(len(outputs), self.target.width)
        loss = self._sum_scored_loss(outputs[first].double(), labels[first])
        sums = self.count(outputs[first], labels[first])
        for rows in others:
            loss += self._sum_scored_loss(outputs[rows].double(), labels[rows])
            sums += self.count(outputs[rows], labels[rows])
        return Tally(loss, sums, ranked)

    def tally_constant(self, outputs: Tensor, labels: Any) -> Tally:
        """Returns the same for a model that gives every example these outputs [target width], and is not calibrated."""
        return self.tally(outputs.expand(len(labels), -1), labels)

    def _sum_scored_loss(self, outputs: Tensor, labels: Any) -> Tensor:
        """Returns `Tally.loss`."""
        return torch.stack([terms.double().sum() for terms in self.terms(outputs, labels)])

    def summarize(self, labels: Any) -> Tensor:
        """Returns sums over some training examples, from whose total `fit` takes what it needs."""
        raise NotImplementedError

    def fit(self, summary: Tensor, count: int) -> None:
        """Sets the class weights or the labels' scale, from the summary of all `count` training examples."""
        raise NotImplementedError

    def constant_outputs(self, summary: Tensor) -> Tensor:
        """Returns the outputs of the best model that ignores its input, from the same summary."""
        raise NotImplementedError

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each example's weighted loss, and its weight."""
        raise NotImplementedError

    def count(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns sums over some scored examples, from whose total `metrics` follow."""
        raise NotImplementedError

    def metrics(self, tally: Tensor) -> dict[str, float]:
        """Returns the metrics, from the total of `count` over a split."""
        raise NotImplementedError

    def ranked(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns [examples, 2, columns]: whether each is a positive, or -1 if that is unknown; and its score."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        """Returns the column `prediction` in the user's labels, and any `probabilities`."""
        raise NotImplementedError

    def to_user_labels(self, labels: Tensor) -> pa.Array:
        """Returns stored labels as the user's table has them."""
        raise NotImplementedError


class Numbers(Objective):
    """The model works in units of the training labels' deviation, under the metric's own kind of error."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, target: Target, metric: str) -> None:
        super().__init__(target, metric)
        self.register_buffer("mean", torch.zeros(target.width, dtype=torch.float64))
        self.register_buffer("deviation", torch.ones(target.width, dtype=torch.float64))

    def numbers(self, labels: Tensor) -> Tensor:
        """Returns the labels as floats, NaN where unknown. A store keeps integers as classes, and 0/1 as flags."""
        if labels.dtype == torch.int32:
            labels = torch.tensor(self.target.classes, dtype=torch.float64, device=labels.device)[labels]
        elif labels.dtype == torch.int8:
            labels = labels.double().masked_fill(labels < 0, torch.nan)
        return labels.double().reshape(len(labels), self.target.width)

    def summarize(self, labels: Tensor) -> Tensor:
        values = self.numbers(labels)
        return torch.stack([values.isfinite().sum(0), values.nansum(0), values.square().nansum(0)])

    def fit(self, summary: Tensor, count: int) -> None:
        mean, square = summary[1:] / summary[0].clamp(min=1)
        variance = square - mean**2
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(variance > 1e-14 * square, variance, 1).sqrt())
        self.mean_weight = float(summary[0].sum()) / count

    def constant_outputs(self, summary: Tensor) -> Tensor:
        return torch.zeros(self.target.width)

    def to_user_labels(self, labels: Tensor) -> pa.Array:
        values = self.numbers(labels).cpu().numpy()
        return to_arrow(values[:, 0] if self.target.width == 1 else values)

    def _compute_errors(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        values = ((self.numbers(labels) - self.mean) / self.deviation).to(outputs)
        known = ~values.isnan()
        return (outputs - values.nan_to_num()) * known, known

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        errors, known = self._compute_errors(outputs, labels)
        return (errors.abs() if self.metric == "mae" else errors.square()).sum(1), known.sum(1)

    def count(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors, known = self._compute_errors(outputs.double(), labels)
        errors = errors * self.deviation
        return torch.stack([errors.square().sum(), errors.abs().sum(), known.sum()]).cpu()

    def metrics(self, tally: Tensor) -> dict[str, float]:
        return {"rmse": float((tally[0] / tally[2]).sqrt()), "mae": float(tally[1] / tally[2])}

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        values = (outputs * self.deviation + self.mean).cpu().numpy()
        return {"prediction": to_arrow(values[:, 0] if self.target.width == 1 else values)}
