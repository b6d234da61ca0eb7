"""A head follows the model. It turns the outputs for a batch's seeds into a loss, metrics and predictions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.tasks.budget import slice_rows
from launch.tasks.calibration import gather_sample
from launch.tasks.cross_entropy import MANY_CLASSES
from launch.tasks.least_squares import LeastSquares
from launch.tasks.target import Target
from sampling.batch import Batch
from sampling.distributed.channel import Channel
from unified.slots.maps import glorot


@dataclass
class Tally:
    """What some scored examples add to the metrics. The tallies of all batches and ranks are added up."""

    loss: Tensor
    """[2]: the sum of their losses, and the sum of their weights."""
    sums: Tensor
    """Any other sums, from whose totals `Head.metrics` computes the metrics."""
    ranked: Tensor | None = None
    """[examples, 2, columns], for an area under a curve: 1 for a positive, 0 or -1 for unknown; and the score."""
    columns: dict[str, pa.Array] = field(default_factory=dict)
    """Further columns for the run's `predictions/`, with a row for each example."""


class Head(nn.Module):
    """`outputs` has a row for each seed or graph of the batch. In an edge task it has the seeds of all the ranks."""

    def select_examples(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Returns the rows of the batch's examples, in a node or graph task. Some samplers have further seeds."""
        return select_examples(outputs, batch)

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the sum of this rank's weighted losses, and the sum of their weights.

        The step's loss is the first summed over all ranks, divided by the second summed over all ranks. If the first
        is already a share of that loss, the second is None.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `loss` or a `tally` to score held-out examples")

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        """Returns what the batch adds to the metrics. By default the loss is the only one."""
        total, weight = self.loss(outputs, batch)
        assert weight is not None
        return Tally(torch.tensor([float(total), float(weight)], dtype=torch.float64), torch.zeros(0))

    def metrics(self, sums: Tensor) -> dict[str, float]:
        """Returns the metrics other than the loss, from the total of all tallies' `sums`."""
        return {}

    def calibrate(self, scored: Iterable[tuple[Tensor, Batch]], count: int, channel: Channel) -> None:
        """May fit its probabilities to the outputs for all `count` validation examples. Collective.

        The outputs are computed only if `scored` is read.
        """

    def predictions(self, outputs: Tensor, batch: Batch) -> dict[str, pa.Array]:
        """Returns the output columns, with a row for each example. At inference the batch has no labels."""
        return {}

    def labels(self, batch: Batch) -> dict[str, pa.Array]:
        """Returns the right answers in the user's terms, which `predictions/` gives beside the predictions."""
        return {}


class LabelHead(Head):
    """For classification and regression. The model's readout gives the logits of nodes and graphs, and a `decoder`
    those of edges. An edge's or a graph's own features go through the decoder, or are mapped and added.
    """

    def __init__(self, target: Target, objective: Any, decoder: nn.Module | None = None) -> None:
        super().__init__()
        self.objective = objective
        self.decoder = decoder
        self.pair_width = target.pair_width
        self.own = None
        if target.own_width and not getattr(decoder, "reads_features", False):
            self.own = glorot(target.own_width, target.width)
            nn.init.zeros_(self.own.weight)
        self.baseline = LeastSquares(target.summed, target.width) if target.summed else None

    def fit(self, total: Callable[[Callable[[Batch], Tensor]], Tensor], count: int) -> None:
        """`total` adds up a summary over all the `count` training examples."""
        if least_squares := self.baseline:  # Until it is fitted it gives 0, so the residuals are the labels.
            least_squares.fit(total(lambda batch: least_squares.summarize(batch.feature_sums, self._residuals(batch))))
        self.objective.fit(total(lambda batch: self.objective.summarize(self._residuals(batch))), count)

    def _residuals(self, batch: Batch) -> Tensor:
        """Returns what the model is to learn: the labels, less any least-squares fit."""
        assert batch.labels is not None
        if self.baseline is None:
            return batch.labels
        return self.objective.numbers(batch.labels) - self.baseline(batch.feature_sums)

    def decode(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Returns [examples, target width]."""
        features = None if batch.example_features is None else batch.example_features.to(outputs)
        if self.pair_width:
            histories = [pairs.history.to(outputs) for pairs in batch.pairs if pairs.history is not None]
            history = torch.cat([outputs.new_empty(0, self.pair_width), *histories])
            features = history if features is None else torch.cat([features, history], 1)
        if self.decoder is None:
            rows = self.select_examples(outputs, batch)
        else:
            ends, relations = join_pairs(batch, outputs.device)
            rows = self.decoder(*outputs[ends], relations, features)
        return rows if self.own is None else rows + self.own(features)

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        losses, weights = self.objective.terms(self.decode(outputs, batch), self._residuals(batch))
        if batch.weights is None:
            return losses.sum(), weights.sum()
        return losses @ batch.weights / self.objective.mean_weight, None

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        return self.objective.tally(self.decode(outputs, batch), self._residuals(batch))

    def metrics(self, sums: Tensor) -> dict[str, float]:
        return self.objective.metrics(sums)

    def calibrate(self, scored: Iterable[tuple[Tensor, Batch]], count: int, channel: Channel) -> None:
        if self.objective.calibration is None:
            return
        rows = ((batch.examples, self.decode(outputs, batch), self._residuals(batch)) for outputs, batch in scored)
        logits, labels = gather_sample(rows, count, self.objective.target.width, channel)
        # If they are not finite, scoring says what is wrong.
        if all(logits[piece].isfinite().all() for piece in slice_rows(*logits.shape)):
            self.objective.fit_calibration(logits, labels)

    def predictions(self, outputs: Tensor, batch: Batch) -> dict[str, pa.Array]:
        rows = self.decode(outputs, batch)
        if self.baseline is not None:
            rows = rows + self.baseline(batch.feature_sums) / self.objective.deviation
        return self.objective.predictions(rows)

    def labels(self, batch: Batch) -> dict[str, pa.Array]:
        return {"label": self.objective.to_user_labels(batch.labels)}


def select_examples(outputs: Tensor, batch: Batch) -> Tensor:
    """Returns the rows of the batch's examples, given a row for each seed or graph."""
    targets = batch.targets
    if targets is None:
        return outputs[: len(batch.examples)]
    # Usually the examples are the seeds. To find that out on a GPU, the host would have to wait for it.
    is_wide = outputs.shape[1:].numel() > MANY_CLASSES
    if is_wide and targets.device.type == "cpu" and targets.equal(torch.arange(len(outputs))):
        return outputs
    return outputs[targets]


def join_pairs(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the ends [2, examples] and the relations [examples] of all this rank's edge examples."""
    no_ends = torch.empty(2, 0, dtype=torch.long, device=device)
    ends = torch.cat([no_ends, *(pairs.ends for pairs in batch.pairs)], 1)
    relations = torch.cat([no_ends[0], *(pairs.relations for pairs in batch.pairs)])
    return ends, relations
