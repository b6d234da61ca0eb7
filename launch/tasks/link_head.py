"""The head of link prediction: losses against negatives, and each held-out edge's rank among candidates."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.tasks.heads import Head, Tally, join_pairs
from launch.tasks.link_losses import compute_link_losses
from sampling.batch import Batch, Pairs
from sampling.device.copies import to_device
from sampling.kernels import random_integers

_TIE = 1e-6  # A positive is scored by another kernel than its negatives, which may round otherwise.
_SCORE_BITS = 16


class _Scores(NamedTuple):
    """Some edges' scores, and those of the negatives that take the place of one of their ends."""

    positive: Tensor
    """[edges, 1]"""
    negative: Tensor
    """[edges, negatives]"""
    is_valid: Tensor
    """[edges, negatives]. A negative does not count if it is in fact an edge, or one of the edge's own ends."""


def hits_at(metric: str) -> int | None:
    """Returns K if the metric is `hits@K`."""
    name, _, k = metric.lower().partition("@")
    return int(k) if name == "hits" and k.isascii() and k.isdigit() and k[0] != "0" and len(k) < 10 else None


class LinkHead(Head):
    """Each end of an edge is set against negatives in its place."""

    values_at_once = 1 << 22
    """The most values that the decoder holds in scoring. The task sets it from the memory budget."""

    def __init__(self, decoder: Any, loss: str, metric: str, allows_loops: bool, loop_negatives: bool = False) -> None:
        super().__init__()
        self.decoder = decoder
        self.loss_name = loss
        self.allows_loops = allows_loops
        self.loop_negatives = loop_negatives
        self.cutoffs = sorted({1, 3, 10, hits_at(metric) or 1})

    def _score_both_ends(self, outputs: Tensor, pairs: Pairs, rows: slice) -> list[_Scores]:
        ends = pairs.ends[:, rows, None]
        relations = pairs.relations[rows, None]
        src, dst = outputs[ends]
        history = None if pairs.history is None else pairs.history[rows, None]
        positive = self.decoder(src, dst, relations, history)[..., 0]
        scores = []
        for end, negatives in enumerate(pairs.negatives):
            if len(negatives) > 1:  # Each edge has its own.
                negatives = negatives[rows]
            is_valid = negatives != ends[end]
            if not self.allows_loops:
                is_valid &= negatives != ends[1 - end]
            if pairs.excluded and len(is_valid):
                is_valid &= ~to_device(pairs.excluded[end][rows].toarray(), is_valid.device)
            others = nn.functional.embedding(negatives, outputs)
            history = pairs.negative_history[end][rows] if pairs.negative_history else None
            negative = self.decoder(*((src, others) if end else (others, dst)), relations, history)
            scores.append(_Scores(positive, negative[..., 0], is_valid))
        return scores

    def _add_loops(self, scores: _Scores, outputs: Tensor, pairs: Pairs, end: int) -> _Scores:
        """Adds, for each edge that is not itself a loop, the negative that has its other end in the place of `end`."""
        other_end = nn.functional.embedding(pairs.ends[1 - end, :, None], outputs)
        loops = self.decoder(other_end, other_end, pairs.relations[:, None])[..., 0]
        is_valid = (pairs.ends[0] != pairs.ends[1])[:, None]
        negative = torch.cat([scores.negative, loops], 1)
        return _Scores(scores.positive, negative, torch.cat([scores.is_valid, is_valid], 1))

    def _losses(self, scores: _Scores) -> Tensor:
        return compute_link_losses(self.loss_name, *scores)

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        terms = [outputs[:0, 0]]
        for pairs in batch.pairs:
            both_ends = self._score_both_ends(outputs, pairs, slice(None))
            if self.loop_negatives:
                both_ends = [self._add_loops(scores, outputs, pairs, end) for end, scores in enumerate(both_ends)]
            terms += map(self._losses, both_ends)
        losses = torch.cat(terms)
        return losses.sum(), torch.tensor(len(losses))

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        by_end = self._rank_batch(outputs, batch)
        losses, ranks, positive, negative, is_valid = by_end.flatten(0, 1).unbind(1)
        per_edge = [torch.ones_like(ranks), 1 / ranks, *(ranks <= cutoff for cutoff in self.cutoffs)]
        sums = torch.stack(per_edge).double().sum(1)
        flags = torch.cat([torch.ones_like(is_valid), is_valid - 1])
        # Equal scores of different edges differ in their last bits, by where their rows fell in a product.
        digits, exponents = torch.cat([positive, negative]).frexp()
        rounded = (digits * 2**_SCORE_BITS).round().ldexp(exponents - _SCORE_BITS)
        columns = {"prediction": pa.array(by_end[0, :, 2].cpu().numpy())}
        for name, outcomes in zip(("src", "dst"), by_end.cpu().numpy(), strict=True):
            columns[f"{name}_rank"] = pa.array(outcomes[:, 1])
            columns[f"{name}_negative"] = pa.array(outcomes[:, 3], mask=outcomes[:, 4] == 0)
        ranked = torch.stack([flags, rounded], 1)[..., None]
        return Tally(torch.stack([losses.double().sum(), sums[0]]), sums, ranked, columns)

    def _rank_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Returns [2 ends, examples, 5], with the columns of `_rank`."""
        outcomes = [outputs.new_empty(2, 0, 5)]
        first = 0
        for pairs in batch.pairs:
            count = len(pairs.relations)
            examples = batch.examples[first : first + count]
            first += count
            most_negatives = max(negatives.shape[1] for negatives in pairs.negatives)
            step = 1 + self.values_at_once // (self.decoder.cost * most_negatives)
            for start in range(0, count, step):
                rows = slice(start, start + step)
                both_ends = enumerate(self._score_both_ends(outputs, pairs, rows))
                outcomes.append(
                    torch.stack([self._rank(scores, 2 * examples[rows] + end) for end, scores in both_ends])
                )
        return torch.cat(outcomes, 1)

    def _rank(self, scores: _Scores, counters: np.ndarray) -> Tensor:
        """Returns the loss, the rank, the score, one random negative's score, and whether that negative counts."""
        positive, negative, is_valid = scores
        margin = _TIE * positive.abs()
        num_ahead = ((negative > positive + margin) & is_valid).sum(1)
        num_ahead_or_tied = ((negative >= positive - margin) & is_valid).sum(1)
        ranks = 1 + (num_ahead + num_ahead_or_tied) / 2
        drawn = torch.from_numpy(random_integers(negative.shape[1], 0, counters)).to(is_valid.device)[:, None]
        one_negative = negative.gather(1, drawn)
        one_negative = torch.where((one_negative - positive).abs() <= margin, positive, one_negative)
        losses_and_ranks = torch.stack([self._losses(scores), ranks], 1)
        return torch.cat([losses_and_ranks, positive, one_negative, is_valid.gather(1, drawn)], 1)

    def metrics(self, sums: Tensor) -> dict[str, float]:
        names = ["mrr", *(f"hits@{cutoff}" for cutoff in self.cutoffs)]
        return dict(zip(names, (sums[1:] / sums[0]).tolist(), strict=True))

    def predictions(self, outputs: Tensor, batch: Batch) -> dict[str, pa.Array]:
        ends, relations = join_pairs(batch, outputs.device)
        histories = [pairs.history for pairs in batch.pairs if pairs.history is not None]
        scores = self.decoder(*outputs[ends], relations, torch.cat(histories) if histories else None)
        return {"score": pa.array(scores[:, 0].cpu().numpy())}

    def labels(self, batch: Batch) -> dict[str, pa.Array]:
        return {"label": pa.array(np.ones(len(batch.examples), np.int64))}
