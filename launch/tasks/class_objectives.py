"""The objectives of classification: one class for each example, or any set of classes."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.errors import ConfigError
from launch.tasks.calibration import Calibration
from launch.tasks.cross_entropy import MANY_CLASSES, compute_cross_entropies
from launch.tasks.heads import Tally
from launch.tasks.objectives import Objective, is_ranking_metric
from launch.tasks.target import Target
from partition.arrays import to_arrow

ClassWeights = Literal["balanced"] | dict[str, float] | None

_RARE_SHARE = 0.4  # of an even share: of two classes, one with under a fifth of the examples
_LEAST_WEIGHT = 1e-6  # A weight of 0 has no logarithm.


def find_rare_classes(counts: Tensor) -> Tensor:
    """Marks the classes that occur among the training labels, but far less often than an even share."""
    even_share = counts.sum() / counts.count_nonzero().clamp(min=1)
    return (counts > 0) & (counts < _RARE_SHARE * even_share)


class _Classifying(Objective):
    weights: Tensor

    def __init__(
        self,
        target: Target,
        metric: str,
        class_weights: ClassWeights = None,
        focal_gamma: float | None = None,
        is_calibrated: bool = False,
    ) -> None:
        super().__init__(target, metric)
        self.class_weights = class_weights
        self.focal_gamma = focal_gamma
        self._judges_probabilities = metric == "brier" or is_ranking_metric(metric)
        if is_calibrated:
            # A bias would move the decisions by which accuracy or F1 chose the weights. A temperature moves none.
            self.calibration = Calibration(target.width, self._judges_probabilities or class_weights is not None)
        self.register_buffer("weights", torch.ones(target.width), persistent=False)
        names = {str(name).lower() if isinstance(name, bool) else str(name): i for i, name in enumerate(target.classes)}
        named_weights = class_weights if isinstance(class_weights, dict) else {}
        for name, weight in named_weights.items():
            if name not in names:
                raise ConfigError(f"task.class_weights names {name!r}, but the classes are {', '.join(names):.500}")
            self.weights[names[name]] = weight

    @cached_property
    def _class_names(self) -> pa.Array:
        return pa.array(self.target.classes)

    def fit_calibration(self, logits: Tensor, labels: Tensor) -> None:
        """Takes validation examples as `gather_sample` gives them."""
        assert self.calibration is not None
        expected_bias = self._undo_weights().cpu().double()
        self.calibration.fit(logits, labels, self._sum_log_loss, expected_bias)

    def _sum_scored_loss(self, outputs: Tensor, labels: Any) -> Tensor:
        """With a calibration it is the log loss of the probabilities, so that it follows from the predictions."""
        if self.calibration is None:
            return super()._sum_scored_loss(outputs, labels)
        columns = (labels if labels.ndim == 2 else labels[:, None]).to(outputs)
        return torch.stack([self._sum_log_loss(self.calibration(outputs), columns), (columns >= 0).double().sum()])

    def _sum_log_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the negative log-likelihood of float labels [examples, columns], with no weights and no focus."""
        raise NotImplementedError

    def _undo_weights(self) -> Tensor:
        """A class's weight multiplies the odds that the model learns for it. Returns the bias that divides them."""
        return -self.weights.clamp(min=_LEAST_WEIGHT).log()

    def _start_calibration(self) -> None:
        """Until it is fitted, and with nothing to validate on, it only undoes the class weights."""
        if self.calibration is not None:
            self.calibration.bias.copy_(self._undo_weights())

    def _calibrate(self, outputs: Tensor) -> Tensor:
        return outputs if self.calibration is None else self.calibration(outputs)

    def _decide(self, outputs: Tensor) -> Tensor:
        """Returns the logits that choose the prediction. Class weights are costs of errors, which it must keep."""
        return self._calibrate(outputs) if self.class_weights is None else outputs

    def _focus(self, losses: Tensor, cross_entropies: Tensor) -> Tensor:
        """Multiplies each loss by (1 - p)^gamma, where p = exp(-cross-entropy) is the right answer's probability."""
        if not self.focal_gamma:
            return losses
        # Under a gamma below 1, the slope at p = 1 is infinite.
        return losses * (1 - (-cross_entropies).exp()).clamp(min=1e-12) ** self.focal_gamma

    def metrics(self, tally: Tensor) -> dict[str, float]:
        true_positives, predicted, actual, correct, known, squared_errors = tally
        f1_by_class = 2 * true_positives / (predicted + actual).clamp(min=1)
        metrics = {
            "accuracy": correct.sum() / known.sum(),
            "micro_f1": 2 * true_positives.sum() / (predicted + actual).sum().clamp(min=1),
            "macro_f1": f1_by_class.sum() / (predicted + actual).count_nonzero().clamp(min=1),
            "brier": squared_errors.sum() / known.sum(),
        }
        reported = ("accuracy", "brier" if self._judges_probabilities else self.metric)
        return {name: float(metrics[name]) for name in metrics if name in reported}


class Classes(_Classifying):
    """One class for each example, under cross-entropy."""

    positive = 1
    """Of two classes, the one that average precision is about."""

    def summarize(self, labels: Tensor) -> Tensor:
        return torch.bincount(labels, minlength=self.target.width).double()

    def fit(self, summary: Tensor, count: int) -> None:
        if self.class_weights == "balanced":
            self.weights.copy_(count / summary.count_nonzero() / summary.clamp(min=1))
        self.mean_weight = float(summary @ self.weights.cpu().double()) / count
        self._start_calibration()
        # 1 and true are the positives by custom. Words are in no such order: "fraud" comes before "ok".
        has_words = isinstance(self.target.classes[0], str)
        if len(summary) == 2 and (has_words or find_rare_classes(summary).any()):
            self.positive = int(summary[1] <= summary[0])

    def constant_outputs(self, summary: Tensor) -> Tensor:
        return summary.clamp(min=0.5).log()

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights[labels.long()]
        cross_entropies = compute_cross_entropies(outputs, labels.long())
        return self._focus(weights * cross_entropies, cross_entropies), weights

    def _sum_log_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, labels[:, 0].long(), reduction="sum")

    def count(self, outputs: Tensor, labels: Tensor) -> Tensor:
        predicted = self._choose_classes(outputs)
        labels = labels.cpu()
        squared_errors = torch.zeros(self.target.width, dtype=torch.float64)
        if self._judges_probabilities:
            errors = self._calibrate(outputs).softmax(1).cpu().double()
            errors[torch.arange(len(labels)), labels.long()] -= 1
            # Two classes have the same error, and by custom the Brier score counts it once.
            squared_errors = errors.square().sum(0) / (2 if self.target.width == 2 else 1)
        return self._stack_counts(predicted, labels, squared_errors)

    def _choose_classes(self, outputs: Tensor) -> Tensor:
        """Returns each example's predicted class, on the host. There, NumPy finds it several times as fast as torch."""
        logits = self._decide(outputs).detach()
        return torch.from_numpy(logits.numpy().argmax(1)) if logits.device.type == "cpu" else logits.argmax(1).cpu()

    def _stack_counts(self, predicted: Tensor, labels: Tensor, squared_errors: Tensor) -> Tensor:
        true_positives = self.summarize(labels[predicted == labels])
        actual = self.summarize(labels)
        return torch.stack([true_positives, self.summarize(predicted), actual, true_positives, actual, squared_errors])

    def tally_constant(self, outputs: Tensor, labels: Any) -> Tally:
        """With many classes it makes no row of them for each example, since all follows from the classes' counts."""
        if self.target.width <= MANY_CLASSES:
            return super().tally_constant(outputs, labels)
        actual = self.summarize(labels)
        cross_entropies = -outputs.double().log_softmax(0)
        weights = actual * self.weights
        loss = torch.stack([self._focus(weights * cross_entropies, cross_entropies).sum(), weights.sum()])
        probabilities = (-cross_entropies).exp()
        squared_errors = actual * (1 - probabilities) ** 2 + (len(labels) - actual) * probabilities**2
        return Tally(loss, self._stack_counts(outputs.argmax().expand(len(labels)), labels, squared_errors))

    def ranked(self, outputs: Tensor, labels: Tensor) -> Tensor:
        log_odds = outputs[:, self.positive] - outputs[:, 1 - self.positive]
        return torch.stack([(labels == self.positive).to(outputs), log_odds], 1)[..., None]

    def to_user_labels(self, labels: Tensor) -> pa.Array:
        return self._class_names.take(labels.cpu().numpy())

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        predicted = self.to_user_labels(self._choose_classes(outputs))
        return {"prediction": predicted, "probabilities": to_arrow(self._calibrate(outputs).softmax(1).cpu().numpy())}


class Flags(_Classifying):
    """Any set of classes, under a binary cross-entropy for each flag that is known. Weights are the positives'."""

    def summarize(self, labels: Tensor) -> Tensor:
        return torch.stack([(labels == 1).sum(0), (labels == 0).sum(0)]).double()

    def fit(self, summary: Tensor, count: int) -> None:
        if self.class_weights == "balanced":
            self.weights.copy_(summary[1].clamp(min=1) / summary[0].clamp(min=1))
        self.mean_weight = float(summary.sum()) / count
        self._start_calibration()

    def constant_outputs(self, summary: Tensor) -> Tensor:
        num_positive, num_negative = summary.clamp(min=0.5)
        return (num_positive / num_negative).log()

    def terms(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        known = (labels >= 0).to(outputs)
        flags = (labels == 1).to(outputs)
        losses = nn.functional.binary_cross_entropy_with_logits(
            outputs, flags, weight=known, reduction="none", pos_weight=self.weights
        )
        if self.focal_gamma:
            plain = nn.functional.binary_cross_entropy_with_logits(outputs, flags, reduction="none")
            losses = self._focus(losses, plain)
        return losses.sum(1), known.sum(1)

    def _sum_log_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        known = (labels >= 0).to(logits)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels.clamp(min=0), known, reduction="sum")

    def count(self, outputs: Tensor, labels: Tensor) -> Tensor:
        known = labels >= 0
        actual = labels == 1
        predicted = (self._decide(outputs) > 0) & known
        counted = [predicted & actual, predicted, actual, (predicted == actual) & known, known]
        errors = (self._calibrate(outputs).sigmoid().double() - actual.double()) * known
        return torch.cat([torch.stack(counted).sum(1).double(), errors.square().sum(0, keepdim=True)]).cpu()

    def ranked(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels.to(outputs), outputs], 1)

    def to_user_labels(self, labels: Tensor) -> pa.Array:
        flags = (labels > 0).cpu().numpy()
        offsets = np.concatenate([[0], flags.sum(1).cumsum()]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, self._class_names.take(flags.nonzero()[1]))

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        probabilities = self._calibrate(outputs).sigmoid().cpu().numpy()
        return {"prediction": self.to_user_labels(self._decide(outputs)), "probabilities": to_arrow(probabilities)}
