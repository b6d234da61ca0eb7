"""What follows the model: from its outputs for a batch's seeds to a loss, and to tallies for the metrics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.checkpoint import Target
from launch.tasks.baseline import Baseline
from launch.tasks.config import RANKED, TaskConfig, hits_at
from launch.tasks.decoders import DECODERS
from launch.tasks.objectives import OBJECTIVES
from sampling.batch import Batch, Pairs
from sampling.kernels import below
from unified.slots.maps import glorot

_VALUES_AT_ONCE = 1 << 22
_TIE = 1e-6  # A positive is scored by another kernel than its negatives, which may round otherwise.
_SCORE_BITS = 16


@dataclass
class Tally:
    """What some scored examples add to the metrics."""

    loss: Tensor
    """The sum of their losses, and of their weights."""
    sums: Tensor
    ranked: Tensor | None
    """As `Objective.ranked`, where the metrics include an area under a curve."""


class Head(nn.Module):
    """In an edge task, `outputs` has the seeds of all the ranks."""

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """This rank's weighted sum, and its weight; or, if the sum is already a share of the loss, None."""
        raise NotImplementedError

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        raise NotImplementedError

    def metrics(self, sums: Tensor) -> dict[str, float]:
        raise NotImplementedError


class LabelHead(Head):
    """For nodes and graphs, the model's readout has done the decoding."""

    def __init__(self, target: Target, config: TaskConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.objective: Any = OBJECTIVES[target.kind](target, config)
        self.decoder = DECODERS[config.decoder](width, target) if config.decoder else None
        self.own = glorot(target.features.width, target.width) if target.features and config.decoder != "mlp" else None
        if self.own:
            nn.init.zeros_(self.own.weight)
        self.baseline = Baseline(target.summed, target.width) if target.summed else None

    def fit(self, total: Callable[[Callable[[Batch], Tensor]], Tensor], count: int) -> None:
        """`total` adds up a summary over all the `count` training examples."""
        if baseline := self.baseline:  # Until it is fitted it is 0, and the labels are as given.
            baseline.fit(total(lambda batch: baseline.summarize(batch.sums, self._labels(batch))))
        self.objective.fit(total(lambda batch: self.objective.summarize(self._labels(batch))), count)

    def _labels(self, batch: Batch) -> Tensor:
        assert batch.labels is not None
        if self.baseline is None:
            return batch.labels
        return self.objective.numbers(batch.labels) - self.baseline(batch.sums)

    def predictions(self, outputs: Tensor, batch: Batch) -> dict[str, pa.Array]:
        """In the user's labels."""
        rows = self.decode(outputs, batch)
        if self.baseline is not None:
            rows = rows + self.baseline(batch.sums) / self.objective.deviation
        return self.objective.predictions(rows)

    def decode(self, outputs: Tensor, batch: Batch) -> Tensor:
        """A row for each example."""
        own = None if batch.own_features is None else batch.own_features.to(outputs)
        if self.decoder is None:
            rows = outputs[: len(batch.examples)] if batch.targets is None else outputs[batch.targets]
        else:
            ends = torch.cat([torch.empty(2, 0, device=outputs.device).long(), *(p.ends for p in batch.pairs)], 1)
            relations = torch.cat([ends[0, :0], *(pairs.relations for pairs in batch.pairs)])
            rows = self.decoder(*outputs[ends], relations, own)
        return rows if self.own is None else rows + self.own(own)

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        losses, weights = self.objective.terms(self.decode(outputs, batch), self._labels(batch))
        if batch.weights is None:
            return losses.sum(), weights.sum()
        return losses @ batch.weights / self.objective.mean_weight, None

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        rows, labels, objective = self.decode(outputs, batch), self._labels(batch), self.objective
        loss = torch.stack([terms.double().sum() for terms in objective.terms(rows.double(), labels)])
        ranked = objective.ranked(rows, labels) if self.config.metric in RANKED else None
        return Tally(loss, objective.tally(rows, labels), ranked)

    def metrics(self, sums: Tensor) -> dict[str, float]:
        return self.objective.metrics(sums)


class LinkHead(Head):
    """Each end of an edge is set against negatives in its place."""

    def __init__(self, target: Target, config: TaskConfig, width: int) -> None:
        super().__init__()
        self.config, self.loops = config, target.loops
        self.decoder = DECODERS[str(config.decoder)](width, target)
        self.cuts = sorted({1, 3, 10, hits_at(str(config.metric)) or 1})

    def _contests(self, outputs: Tensor, pairs: Pairs, rows: slice) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each end: the edges' scores, their negatives', and which of those count."""
        ends, relations = pairs.ends[:, rows, None], pairs.relations[rows, None]
        src, dst = outputs[ends]
        positive = self.decoder(src, dst, relations)[..., 0]
        for end, rivals in enumerate(pairs.rivals):
            rivals = rivals if len(rivals) == 1 else rivals[rows]
            fair = rivals != ends[end] if self.loops else (rivals != ends[0]) & (rivals != ends[1])
            if pairs.known and len(fair):
                fair &= ~torch.from_numpy(pairs.known[end][rows].toarray()).to(fair.device)
            others = nn.functional.embedding(rivals, outputs)
            yield positive, self.decoder(*((src, others) if end else (others, dst)), relations)[..., 0], fair

    def _losses(self, positive: Tensor, negative: Tensor, fair: Tensor) -> Tensor:
        if self.config.loss == "softmax":
            return torch.cat([positive, negative.masked_fill(~fair, -torch.inf)], 1).logsumexp(1) - positive[:, 0]
        mean = (nn.functional.softplus(negative) * fair).sum(1) / fair.sum(1).clamp(min=1)
        return (nn.functional.softplus(-positive[:, 0]) + mean) / 2

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        contests = (contest for pairs in batch.pairs for contest in self._contests(outputs, pairs, slice(None)))
        losses = torch.cat([outputs[:0, 0], *(self._losses(*contest) for contest in contests)])
        return losses.sum(), torch.tensor(len(losses))

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        found, first = [outputs.new_empty(0, 5)], 0
        for pairs in batch.pairs:
            count = len(pairs.relations)
            examples, first = batch.examples[first : first + count], first + count
            most = 1 + _VALUES_AT_ONCE // (self.decoder.cost * max(rivals.shape[1] for rivals in pairs.rivals))
            for rows in (slice(start, start + most) for start in range(0, count, most)):
                for end, contest in enumerate(self._contests(outputs, pairs, rows)):
                    found.append(self._outcomes(*contest, 2 * examples[rows] + end))
        losses, ranks, positive, negative, fair = torch.cat(found).unbind(1)
        sums = torch.stack([ranks**0, 1 / ranks, *(ranks <= cut for cut in self.cuts)]).double().sum(1)
        flags = torch.cat([fair**0, fair - 1])
        # Equal scores of different edges differ in their last bits, by where their rows fell in a product.
        digits, exponents = torch.cat([positive, negative]).frexp()
        ranked = torch.stack([flags, (digits * 2**_SCORE_BITS).round().ldexp(exponents - _SCORE_BITS)], 1)[..., None]
        return Tally(torch.stack([losses.double().sum(), sums[0]]), sums, ranked)

    def _outcomes(self, positive: Tensor, negative: Tensor, fair: Tensor, counters: np.ndarray) -> Tensor:
        """The loss; the rank, which ties share; the score; and one negative's score, and whether that one counts."""
        margin = _TIE * positive.abs()
        ahead, level = (((negative > positive + margin) & fair).sum(1), ((negative >= positive - margin) & fair).sum(1))
        drawn = torch.from_numpy(below(negative.shape[1], 0, counters)).to(fair.device)[:, None]
        one = negative.gather(1, drawn)
        one = torch.where((one - positive).abs() <= margin, positive, one)
        columns = [self._losses(positive, negative, fair), 1 + (ahead + level) / 2]
        return torch.cat([torch.stack(columns, 1), positive, one, fair.gather(1, drawn)], 1)

    def metrics(self, sums: Tensor) -> dict[str, float]:
        return dict(zip(["mrr", *(f"hits@{cut}" for cut in self.cuts)], (sums[1:] / sums[0]).tolist(), strict=True))


def head_for(target: Target, config: TaskConfig, width: int) -> Head:
    """`width` is that of the model's outputs."""
    return (LinkHead if target.kind == "link" else LabelHead)(target, config, width)
