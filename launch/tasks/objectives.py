"""The loss for each kind of label, the tallies from which its metrics follow, and its predictions."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.checkpoint import Target
from launch.errors import ConfigError
from launch.tasks.config import TaskConfig
from partition.arrays import to_arrow


class Objective(nn.Module):
    """The loss of a batch is the sum of its `terms` over the sum of their weights."""

    mean_weight = 1.0
    """Of a training example."""

    def __init__(self, target: Target, config: TaskConfig) -> None:
        super().__init__()
        self.target, self.config = target, config

    def summarize(self, labels: Tensor) -> Tensor:
        """Sums over some training examples."""
        raise NotImplementedError

    def fit(self, summary: Tensor, count: int) -> None:
        """From the sum of those over all `count` of them."""
        raise NotImplementedError

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's weighted loss, and its weight."""
        raise NotImplementedError

    def tally(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Sums over some scored examples."""
        raise NotImplementedError

    def metrics(self, tally: Tensor) -> dict[str, float]:
        raise NotImplementedError

    def ranked(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[examples, 2, columns]: whether each is a positive, or -1 if that is unknown; and its score."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        """In the user's labels."""
        raise NotImplementedError


class _Classifying(Objective):
    weights: Tensor

    def __init__(self, target: Target, config: TaskConfig) -> None:
        super().__init__(target, config)
        self.register_buffer("weights", torch.ones(target.width), persistent=False)
        names = {str(name).lower() if isinstance(name, bool) else str(name): i for i, name in enumerate(target.classes)}
        for name, weight in config.class_weights.items() if isinstance(config.class_weights, dict) else []:
            if name not in names:
                raise ConfigError(f"task.class_weights names {name!r}, but the classes are {', '.join(names):.500}")
            self.weights[names[name]] = weight

    def metrics(self, tally: Tensor) -> dict[str, float]:
        hits, predicted, actual, right, known = tally
        scores = 2 * hits / (predicted + actual).clamp(min=1)
        found = {
            "accuracy": right.sum() / known.sum(),
            "micro_f1": 2 * hits.sum() / (predicted + actual).sum().clamp(min=1),
            "macro_f1": scores.sum() / (predicted + actual).count_nonzero().clamp(min=1),
        }
        return {name: float(found[name]) for name in found if name in ("accuracy", self.config.metric)}


class Classes(_Classifying):
    """One class for each example, under cross-entropy."""

    def summarize(self, labels: Tensor) -> Tensor:
        return torch.bincount(labels, minlength=self.target.width).double()

    def fit(self, summary: Tensor, count: int) -> None:
        if self.config.class_weights == "balanced":
            self.weights.copy_(count / summary.count_nonzero() / summary.clamp(min=1))
        self.mean_weight = float(summary @ self.weights.cpu().double()) / count

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights[labels.long()]
        return weights * nn.functional.cross_entropy(outputs, labels.long(), reduction="none"), weights

    def tally(self, outputs: Tensor, labels: Tensor) -> Tensor:
        predicted, labels = outputs.argmax(1).cpu(), labels.cpu()
        hits, actual = self.summarize(labels[predicted == labels]), self.summarize(labels)
        return torch.stack([hits, self.summarize(predicted), actual, hits, actual])

    def ranked(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels.to(outputs), outputs[:, 1] - outputs[:, 0]], 1)[..., None]

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        predicted = pa.array(self.target.classes).take(outputs.argmax(1).cpu().numpy())
        return {"prediction": predicted, "probabilities": to_arrow(outputs.softmax(1).cpu().numpy())}


class Flags(_Classifying):
    """Any set of classes, under a binary cross-entropy for each flag that is known. Weights are the positives'."""

    def summarize(self, labels: Tensor) -> Tensor:
        return torch.stack([(labels == 1).sum(0), (labels == 0).sum(0)]).double()

    def fit(self, summary: Tensor, count: int) -> None:
        if self.config.class_weights == "balanced":
            self.weights.copy_(summary[1].clamp(min=1) / summary[0].clamp(min=1))
        self.mean_weight = float(summary.sum()) / count

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        known, flags = (labels >= 0).to(outputs), (labels == 1).to(outputs)
        losses = nn.functional.binary_cross_entropy_with_logits(outputs, flags, known, None, None, "none", self.weights)
        return losses.sum(1), known.sum(1)

    def tally(self, outputs: Tensor, labels: Tensor) -> Tensor:
        known, actual = labels >= 0, labels == 1
        predicted = (outputs > 0) & known
        counted = [predicted & actual, predicted, actual, (predicted == actual) & known, known]
        return torch.stack(counted).sum(1).double().cpu()

    def ranked(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels.to(outputs), outputs], 1)

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        flags = (outputs > 0).cpu().numpy()
        offsets = np.concatenate([[0], flags.sum(1).cumsum()]).astype(np.int32)
        predicted = pa.ListArray.from_arrays(offsets, pa.array(self.target.classes).take(flags.nonzero()[1]))
        return {"prediction": predicted, "probabilities": to_arrow(outputs.sigmoid().cpu().numpy())}


class Numbers(Objective):
    """The model works in units of the training labels' deviation, under the metric's own kind of error."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, target: Target, config: TaskConfig) -> None:
        super().__init__(target, config)
        self.register_buffer("mean", torch.zeros(target.width, dtype=torch.float64))
        self.register_buffer("deviation", torch.ones(target.width, dtype=torch.float64))

    def numbers(self, labels: Tensor) -> Tensor:
        """NaN for unknown. A store keeps whole numbers as classes, and vectors of 0 and 1 as flags."""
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

    def _errors(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        values = ((self.numbers(labels) - self.mean) / self.deviation).to(outputs)
        return (outputs - values.nan_to_num()) * ~values.isnan(), ~values.isnan()

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        errors, known = self._errors(outputs, labels)
        return (errors.abs() if self.config.metric == "mae" else errors.square()).sum(1), known.sum(1)

    def tally(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors, known = self._errors(outputs.double(), labels)
        errors = errors * self.deviation
        return torch.stack([errors.square().sum(), errors.abs().sum(), known.sum()]).cpu()

    def metrics(self, tally: Tensor) -> dict[str, float]:
        return {"rmse": float((tally[0] / tally[2]).sqrt()), "mae": float(tally[1] / tally[2])}

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        values = (outputs * self.deviation + self.mean).cpu().numpy()
        return {"prediction": to_arrow(values[:, 0] if self.target.width == 1 else values)}


OBJECTIVES: dict[str, type[Objective]] = {"class": Classes, "multi": Flags, "number": Numbers}
