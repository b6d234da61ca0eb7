"""The one number that an explanation divides among its causes, as a function of an example's embeddings."""

from typing import Any

import torch
from torch import Tensor

from launch.errors import ConfigError
from launch.inference.trained import TrainedModel
from launch.tasks.decoders import Cosine
from launch.tasks.heads import LabelHead
from launch.tasks.link_head import LinkHead
from launch.tasks.recommendation.head import RecommendationHead
from sampling.batch import Batch

_LABEL_KINDS = ("class", "multi", "number")


def check_task(trained: TrainedModel, has_pairs: bool) -> None:
    """Refuses a request that the run's task makes no prediction for."""
    task, head = trained.task, trained.head
    if has_pairs and task.level == "graph":
        raise ConfigError(f"{task.name} predicts graphs, so give their explain.ids, and not explain.pairs")
    if not has_pairs and task.level == "edge":
        raise ConfigError(f"{task.name} predicts pairs, so give explain.pairs, and not explain.ids")
    if has_pairs and task.level == "node":  # `ugnn infer` gives the dot product of their embeddings.
        return
    has_labels = isinstance(head, LabelHead) and trained.meta.target.kind in _LABEL_KINDS
    if not (has_labels or isinstance(head, LinkHead | RecommendationHead)):
        advice = "; explain.pairs explains the dot product of two embeddings" if task.level == "node" else ""
        raise ConfigError(f"{task.name} cannot be explained: its head predicts no class, number or link{advice}")


class Score:
    """A class's calibrated log-odds, a predicted number in the labels' units, or a pair's score.

    Args:
        embeddings: [seeds, width], as `ugnn infer` computes them. They settle which class is predicted.
        label: The user's choice of another class, or of one of several numbers.
    """

    def __init__(self, trained: TrainedModel, embeddings: Tensor, batch: Batch, label: str | None) -> None:
        self._trained = trained
        self._kind = "dot" if batch.pairs and trained.task.level != "edge" else trained.meta.target.kind
        self._lengths = embeddings.norm(dim=1).prod()
        self._column = 0
        self.summary: dict[str, Any] = {}
        """The `prediction` as `ugnn infer` gives it; any `label` and its `probability`; and what the `score` is."""

        if self._kind not in _LABEL_KINDS:
            if label is not None:
                raise ConfigError("explain.label is set, and a pair's score has no classes")
            self.summary = {"prediction": float(self(embeddings, batch)), "explains": "the pair's score"}
            return

        columns = trained.head.predictions(self._read_out(embeddings), batch)
        self.summary = {"prediction": columns["prediction"][0].as_py()}
        target = trained.meta.target
        if self._kind == "number":
            self._column = 0 if label is None else _find_label(list(range(target.width)), label)
            position = f" at position {self._column}" if target.width > 1 else ""
            self.summary["explains"] = f"the predicted number{position}"
            return

        probabilities = columns["probabilities"][0].as_py()
        if label is not None:
            self._column = _find_label(target.classes, label)
        elif self._kind == "class":  # Under class weights, it need not be the likeliest.
            self._column = target.classes.index(self.summary["prediction"])
        else:
            self._column = probabilities.index(max(probabilities))
        name = target.classes[self._column]
        self.summary |= {
            "label": name,
            "probability": probabilities[self._column],
            "explains": f"the log-odds of {name}",
        }

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        head: Any = self._trained.head
        if self._kind == "dot":
            return embeddings.prod(0).sum()
        if self._kind not in _LABEL_KINDS:
            return self._score_link(head.decoder, embeddings, batch)

        outputs = head.decode(self._read_out(embeddings), batch)[0]
        objective = head.objective
        if self._kind == "number":
            fitted = 0 if head.baseline is None else head.baseline(batch.feature_sums)[0]
            return (outputs * objective.deviation + objective.mean + fitted)[self._column]
        logits = outputs if objective.calibration is None else objective.calibration(outputs)
        if self._kind == "multi" or len(logits) == 1:
            return logits[self._column]
        others = torch.cat([logits[: self._column], logits[self._column + 1 :]])
        return logits[self._column] - others.logsumexp(0)

    def _read_out(self, embeddings: Tensor) -> Tensor:
        return embeddings if self._trained.task.level == "edge" else self._trained.readout(embeddings)

    def _score_link(self, decoder: Any, embeddings: Tensor, batch: Batch) -> Tensor:
        (pairs,) = batch.pairs
        score = decoder(embeddings[:1], embeddings[1:], pairs.relations, pairs.history)[0, 0]
        if not isinstance(decoder, Cosine) or not self._lengths:
            return score
        # A cosine stays the same as all the inputs fade together, so its divisor is held still, as degrees are.
        return score * embeddings.norm(dim=1).prod() / self._lengths


def _find_label(names: list[Any], label: str) -> int:
    spelled = [str(name).lower() if isinstance(name, bool) else str(name) for name in names]
    if label not in spelled:
        raise ConfigError(f"explain.label is {label!r:.80}, and the choices are {', '.join(spelled):.500}")
    return spelled.index(label)
