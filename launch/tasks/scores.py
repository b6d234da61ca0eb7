"""Metrics over all ranks, in which each example counts once."""

import numpy as np
import torch

from launch.tasks.heads import Head, Tally
from sampling.ranks import JobError, Ranks


def metrics_of(tallies: list[Tally], head: Head, metric: str, ranks: Ranks) -> dict[str, float]:
    """From this rank's tallies of a split, of which it has at least one. Collective."""
    loss, sums = (
        ranks.main.sum(torch.stack(own).sum(0)) for own in zip(*((t.loss, t.sums) for t in tallies), strict=True)
    )
    if not loss.isfinite().all():
        raise JobError("the model's outputs are not finite; a lower train.lr may help")
    metrics = head.metrics(sums) | {"loss": float(loss[0] / loss[1].clamp(min=1e-30))}
    if ranked := [tally.ranked.float().cpu().numpy() for tally in tallies if tally.ranked is not None]:
        name = "average_precision" if metric == "average_precision" else "roc_auc"
        area = _area(name, np.concatenate(ranks.main.gather(np.concatenate(ranked))))
        if area is None and name == metric:
            raise JobError(f"task.metric={metric} needs both classes in the validation and test splits")
        metrics |= {} if area is None else {name: area}
    return metrics


def _area(name: str, ranked: np.ndarray) -> float | None:
    """The mean over the columns that have both positives and negatives."""
    from sklearn import metrics  # A second to import.

    score, areas = getattr(metrics, f"{name}_score"), []
    for flags, scores in ranked.transpose(2, 1, 0):
        if (flags == 0).any() and (flags == 1).any():
            areas.append(score(flags[flags >= 0], scores[flags >= 0]))
    return float(np.mean(areas)) if areas else None
