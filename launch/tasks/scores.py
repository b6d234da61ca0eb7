"""Metrics over all ranks, in which each example counts once."""

from torch import Tensor

from launch.tasks.curves import RankedScores
from launch.tasks.heads import Head, Tally
from launch.tasks.objectives import is_ranking_metric
from sampling.distributed.ranks import JobError, Ranks


class TallyTotal:
    """Adds up one split's tallies as they come, within `memory` bytes. Each rank must add at least one."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._loss: Tensor | None = None
        self._sums: Tensor | None = None
        self._ranked: RankedScores | None = None

    def add(self, tally: Tally) -> None:
        self._loss = tally.loss if self._loss is None else self._loss + tally.loss
        self._sums = tally.sums if self._sums is None else self._sums + tally.sums
        if tally.ranked is not None:
            self._ranked = self._ranked or RankedScores(self._memory)
            self._ranked.add(tally.ranked.float().cpu().numpy())

    def compute_metrics(self, head: Head, metric: str, ranks: Ranks) -> dict[str, float]:
        """Returns the metrics of all ranks' tallies. Collective.

        An area under a curve is left out if the split lacks positives or negatives.
        """
        assert self._loss is not None and self._sums is not None
        loss = ranks.main.sum(self._loss.clone())
        sums = ranks.main.sum(self._sums.clone())
        if not loss.isfinite().all():
            raise JobError("the model's outputs are not finite; a lower train.lr may help")
        metrics = head.metrics(sums) | {"loss": float(loss[0] / loss[1].clamp(min=1e-30))}
        if self._ranked is not None:
            name = metric if is_ranking_metric(metric) else "roc_auc"
            area = self._ranked.compute_mean_area(name, ranks.main)
            if area is not None:
                metrics[name] = area
        return metrics
