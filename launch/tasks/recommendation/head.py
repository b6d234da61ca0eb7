"""The head of recommendation: a loss against unseen items, and NDCG and recall from each held-out edge's rank."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from launch.tasks.heads import Head, Tally, join_pairs
from launch.tasks.link_losses import compute_link_losses
from sampling.batch import Batch, Pairs


def parse_cutoff(metric: str | None) -> int | None:
    """Returns K if the metric is `ndcg@K` or `recall@K`."""
    match = re.fullmatch(r"(?:ndcg|recall)@([1-9][0-9]{0,8})", (metric or "").lower())
    return int(match[1]) if match else None


class RecommendationHead(Head):
    """It takes the batches of `Interactions`.

    For a user with n held-out items, of which those in the list have the ranks r,

        recall@K = (the number of r <= K) / n
        NDCG@K = (the sum over r <= K of 1 / log2(1 + r)) / (the same sum for the ranks 1 to min(n, K))

    Both are means over the users that have any. Each is a sum over edges, so a user's edges may be in any batches.
    """

    values_at_once = 1 << 22
    """The most values that the decoder holds in scoring. The task sets it from the memory budget."""

    def __init__(self, decoder: Any, loss: str, hard_negatives: int | None, metric: str) -> None:
        super().__init__()
        self.decoder = decoder
        self.loss_name = loss
        self.hard_negatives = hard_negatives
        self.cutoffs = sorted({10, parse_cutoff(metric) or 10})

    def _compute_losses(self, outputs: Tensor, pairs: Pairs, rows: slice = slice(None)) -> Tensor:
        relations = pairs.relations[rows, None]
        users, items = nn.functional.embedding(pairs.ends[:, rows, None], outputs)
        positive = self.decoder(users, items, relations)[..., 0]
        negative = self.decoder(users, nn.functional.embedding(pairs.negatives[1], outputs), relations)[..., 0]
        is_valid = ~pairs.excluded[1][rows]
        if self.hard_negatives is not None and self.hard_negatives < negative.shape[1]:
            hardest = negative.detach().masked_fill(~is_valid, -torch.inf).topk(self.hard_negatives).indices
            negative = negative.gather(1, hardest)
            is_valid = is_valid.gather(1, hardest)
        return compute_link_losses(self.loss_name, positive, negative, is_valid)

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._weigh_losses(
            [outputs[:0, 0], *(self._compute_losses(outputs, pairs) for pairs in batch.pairs)], batch
        )

    def _compute_scored_loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns what `loss` does, a few edges at a time."""
        losses = [outputs[:0, 0]]
        for pairs in batch.pairs:
            step = 1 + self.values_at_once // (self.decoder.cost * pairs.negatives[1].shape[1])
            for start in range(0, len(pairs.relations), step):
                losses.append(self._compute_losses(outputs, pairs, slice(start, start + step)))
        return self._weigh_losses(losses, batch)

    def _weigh_losses(self, losses: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.labels is not None
        weights = batch.labels[:, 0]
        return (torch.cat(losses) * weights).sum(), weights.sum()

    def tally(self, outputs: Tensor, batch: Batch) -> Tally:
        assert batch.labels is not None
        _, ranks, num_held_out = batch.labels.cpu().numpy().astype(np.int64).T
        gains = 1 / np.log2(1 + np.maximum(ranks, 1))
        best_gains = np.cumsum(1 / np.log2(2 + np.arange(num_held_out.max(initial=0))))
        sums = [(1 / num_held_out).sum()]  # the number of users
        for cutoff in self.cutoffs:
            is_hit = (ranks > 0) & (ranks <= cutoff)
            sums.append((is_hit * gains / best_gains[np.minimum(num_held_out, cutoff) - 1]).sum())
            sums.append((is_hit / num_held_out).sum())
        columns = {"prediction": self.predictions(outputs, batch)["score"], "rank": pa.array(ranks, mask=ranks == 0)}
        loss = torch.stack(self._compute_scored_loss(outputs, batch)).cpu().double()
        return Tally(loss, torch.tensor(sums, dtype=torch.float64), columns=columns)

    def metrics(self, sums: Tensor) -> dict[str, float]:
        names = [f"{name}@{cutoff}" for cutoff in self.cutoffs for name in ("ndcg", "recall")]
        return dict(zip(names, (sums[1:] / sums[0]).tolist(), strict=True))

    def predictions(self, outputs: Tensor, batch: Batch) -> dict[str, pa.Array]:
        ends, relations = join_pairs(batch, outputs.device)
        return {"score": pa.array(self.decoder(*outputs[ends], relations)[:, 0].cpu().numpy())}

    def labels(self, batch: Batch) -> dict[str, pa.Array]:
        return {"label": pa.array(np.ones(len(batch.examples), np.int64))}
