"""The head of link prediction: losses against negatives, and each held-out edge's rank among candidates."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.tasks.heads import Head, Tally, join_pairs
from launch.tasks.link_losses import compute_link_losses
from launch.tasks.negative_groups import NegativeGroup, group_by_negatives
from sampling.batch import Batch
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


class _Edges(NamedTuple):
    """Some edges, of which one end is to be replaced. Each has a row, and then a dimension of 1 for the negatives."""

    relations: Tensor
    replaced: Tensor
    kept: Tensor
    """This and `replaced` are the two ends' rows among the outputs."""
    kept_embeddings: Tensor
    positive: Tensor

    def split(self, sizes: int | list[int]) -> list["_Edges"]:
        return [_Edges(*pieces) for pieces in zip(*(tensor.split(sizes) for tensor in self), strict=True)]


def hits_at(metric: str) -> int | None:
    """Returns K if the metric is `hits@K`."""
    name, _, k = metric.lower().partition("@")
    return int(k) if name == "hits" and k.isascii() and k.isdigit() and k[0] != "0" and len(k) < 10 else None


def _split_by_group(edges: _Edges, groups: list[NegativeGroup]) -> list[_Edges]:
    if len(groups) == 1:
        return [edges]
    order = to_device(np.concatenate([group.examples for group in groups]), edges.positive.device)
    return _Edges(*(tensor[order] for tensor in edges)).split([len(group.examples) for group in groups])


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

    def _score_edges(self, outputs: Tensor, batch: Batch) -> list[_Edges]:
        """Returns all the batch's edges, as they are with the source replaced, and with the destination."""
        ends, relations = (tensor[..., None] for tensor in join_pairs(batch, outputs.device))
        src, dst = outputs[ends]
        histories = [pairs.history[:, None] for pairs in batch.pairs if pairs.history is not None]
        positive = self.decoder(src, dst, relations, torch.cat(histories) if histories else None)[..., 0]
        return [_Edges(relations, ends[0], ends[1], dst, positive), _Edges(relations, ends[1], ends[0], src, positive)]

    def _score_negatives(self, edges: _Edges, end: int, group: NegativeGroup, embeddings: Tensor) -> _Scores:
        """Sets the edges of a group against its negatives, given the embeddings of those."""
        is_valid = group.negatives != edges.replaced
        if not self.allows_loops:
            is_valid &= group.negatives != edges.kept
        if group.excluded is not None and len(is_valid):
            is_valid &= ~to_device(group.excluded.toarray(), is_valid.device)
        src, dst = (edges.kept_embeddings, embeddings) if end else (embeddings, edges.kept_embeddings)
        return _Scores(edges.positive, self.decoder(src, dst, edges.relations, group.history)[..., 0], is_valid)

    def _add_loops(self, scores: _Scores, edges: _Edges) -> _Scores:
        """Adds, for each edge that is not itself a loop, the negative that has the end that it keeps at both ends."""
        loops = self.decoder(edges.kept_embeddings, edges.kept_embeddings, edges.relations)[..., 0]
        negative = torch.cat([scores.negative, loops], 1)
        return _Scores(scores.positive, negative, torch.cat([scores.is_valid, edges.kept != edges.replaced], 1))

    def _losses(self, scores: _Scores) -> Tensor:
        return compute_link_losses(self.loss_name, *scores)

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        terms = [outputs[:0, 0]]
        for end, all_edges in enumerate(self._score_edges(outputs, batch) if batch.pairs else []):
            groups = group_by_negatives(batch.pairs, end)
            # The gradient of a look-up is as large as the outputs, so all the groups share one.
            negatives = torch.cat([group.negatives.flatten() for group in groups])
            pieces = nn.functional.embedding(negatives, outputs).split([group.negatives.numel() for group in groups])
            for group, edges, embeddings in zip(groups, _split_by_group(all_edges, groups), pieces, strict=True):
                scores = self._score_negatives(edges, end, group, embeddings.unflatten(0, group.negatives.shape))
                terms.append(self._losses(self._add_loops(scores, edges) if self.loop_negatives else scores))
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
        if not len(batch.examples):
            return outputs.new_empty(2, 0, 5)
        by_end = []
        for end, all_edges in enumerate(self._score_edges(outputs, batch)):
            groups = group_by_negatives(batch.pairs, end)
            outcomes = [
                outcome
                for group, edges in zip(groups, _split_by_group(all_edges, groups), strict=True)
                for outcome in self._rank_group(outputs, edges, end, group, 2 * batch.examples[group.examples] + end)
            ]
            places = np.concatenate([group.examples for group in groups]).argsort()
            by_end.append(torch.cat(outcomes)[to_device(places, outputs.device)])
        return torch.stack(by_end)

    def _rank_group(
        self, outputs: Tensor, edges: _Edges, end: int, group: NegativeGroup, counters: np.ndarray
    ) -> Iterator[Tensor]:
        """Yields what `_rank` gives, for as many of the edges at a time as the budget allows."""
        shared = nn.functional.embedding(group.negatives, outputs) if len(group.negatives) == 1 else None
        size = 1 + self.values_at_once // (self.decoder.cost * group.negatives.shape[1])
        for start, its_edges in zip(range(0, len(counters), size), edges.split(size), strict=False):
            rows = slice(start, start + size)
            piece = group if len(counters) <= size else group.take(rows)
            embeddings = nn.functional.embedding(piece.negatives, outputs) if shared is None else shared
            yield self._rank(self._score_negatives(its_edges, end, piece, embeddings), counters[rows])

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
