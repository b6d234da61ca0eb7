"""Verdicts on a run's measurements, each with the slot that governs it. The thresholds are rules of thumb."""

from typing import Any

Rows = list[dict[str, Any]]

_COLLAPSED_ENERGY = 0.5  # a share of the input's Dirichlet energy
_COLLAPSED_RANK = 0.2  # a share of the first layer's effective rank
_MIN_DEPTH = 3
_MIN_RANK = 3
_FAINT_SENSITIVITY = 0.01  # a share of all the sensitivity
_ACCURACY_GAP = 0.1
_MIN_GROUP_NODES = 20
_LOW_HOMOPHILY = 0.4
_SCORE_RATIO = 1.5  # between the errors, or the reciprocal ranks, at low and at high degree
_FEW_NEIGHBOURS = (
    "Nodes with few neighbours hear too little. Read further (channels: hops, with propagation: polynomial)."
)


def judge_oversmoothing(layers: Rows) -> dict[str, Any]:
    """Finds oversmoothing if the states have lost both their energy and their rank before the last layer.

    Well-parted classes are smooth too, so energy alone would not do. The layers after a collapse often learn to blow
    up what is left, so the least values count, and not the last.
    """
    hidden = layers[1:-1] or layers[1:]
    energy = min(row["dirichlet_energy"] for row in hidden)
    rank = min(row["effective_rank"] for row in hidden)
    input_energy = layers[0]["dirichlet_energy"]
    first_rank = layers[1]["effective_rank"]
    has_collapsed = energy <= _COLLAPSED_ENERGY * input_energy and rank <= max(_COLLAPSED_RANK * first_rank, _MIN_RANK)
    evidence = (
        f"The energy goes from {input_energy:.3g} at the input to {energy:.3g}, "
        f"and the effective rank from {first_rank:.1f} after the first layer to {rank:.1f}."
    )
    remedy = "Keep each node's first state (ego: initial, as gcnii does) or its own (ego: linear), or use fewer layers."
    return _build_finding("oversmoothing", has_collapsed and len(layers) > _MIN_DEPTH, "ego", evidence, remedy)


def judge_oversquashing(distances: Rows) -> dict[str, Any]:
    """Finds oversquashing if the farther half of what the model reads has next to no influence."""
    farthest = len(distances) - 1
    near = int(farthest / 2)
    share = sum(row["share"] for row in distances[near + 1 :])
    evidence = f"Features up to {farthest} hops away are read. Those beyond {near} have {share:.2%} of the sensitivity."
    if not distances:
        evidence = "No feature has a say."
    remedy = "If distant nodes matter, add a path to them: a group with propagation: kernelized, or a virtual node."
    is_squashed = farthest >= _MIN_DEPTH and share < _FAINT_SENSITIVITY
    return _build_finding("oversquashing", is_squashed, "propagation", evidence, remedy)


def judge_low_degree(groups: Rows) -> Rows:
    """Compares the accuracy on nodes of low and of high degree, which are halved as evenly as the groups allow."""
    return _compare_accuracy("low degree", *_halve(groups, "nodes"), "channels", _FEW_NEIGHBOURS)


def judge_mistakes(mistakes: dict[str, Any]) -> Rows:
    """Does the same for the error of a regression, or the reciprocal rank of links."""
    is_error = "error_by_degree" in mistakes
    key, name = ("mae", "The mean absolute error") if is_error else ("mrr", "The mean reciprocal rank")
    halves = _halve(mistakes.get("error_by_degree" if is_error else "mrr_by_degree", []), "examples")
    counts = [sum(row["examples"] for row in half) for half in halves]
    if min(counts) < _MIN_GROUP_NODES:
        return []

    low, high = (sum(row["examples"] * row[key] for row in half) / n for half, n in zip(halves, counts, strict=True))
    is_worse = low > _SCORE_RATIO * high if is_error else high > _SCORE_RATIO * low
    evidence = f"{name} is {low:.3g} at degrees under {halves[1][0]['from']:,}, and {high:.3g} at the others."
    return [_build_finding("low degree", is_worse, "channels", evidence, _FEW_NEIGHBOURS)]


def _halve(groups: Rows, unit: str) -> tuple[Rows, Rows]:
    counts = [row[unit] for row in groups]
    cut = min(range(len(groups) + 1), key=lambda cut: abs(sum(counts[:cut]) - sum(counts[cut:])))
    return groups[:cut], groups[cut:]


def judge_heterophily(groups: Rows) -> Rows:
    """Compares the accuracy on nodes of low and of high local homophily."""
    cut = sum(row["from"] < _LOW_HOMOPHILY for row in groups)
    remedy = "Unlike neighbours mislead. Let weights be negative (propagation: signed_attention), with ego: linear."
    return _compare_accuracy("heterophily", groups[:cut], groups[cut:], "propagation", remedy)


def _compare_accuracy(name: str, low_groups: Rows, high_groups: Rows, slot: str, remedy: str) -> Rows:
    """Returns one finding, or none if either side has too few nodes to judge by."""
    num_low = sum(row["nodes"] for row in low_groups)
    num_high = sum(row["nodes"] for row in high_groups)
    if min(num_low, num_high) < _MIN_GROUP_NODES:
        return []
    low = sum(row["nodes"] * row["accuracy"] for row in low_groups) / num_low
    high = sum(row["nodes"] * row["accuracy"] for row in high_groups) / num_high
    threshold = high_groups[0]["from"]
    evidence = f"Accuracy is {low:.1%} on {num_low:,} nodes under {threshold:g}, and {high:.1%} on the rest."
    return [_build_finding(name, high - low > _ACCURACY_GAP, slot, evidence, remedy)]


def _build_finding(name: str, applies: bool, slot: str, evidence: str, remedy: str) -> dict[str, Any]:
    return {
        "name": name,
        "found": bool(applies),
        "slot": slot,
        "evidence": evidence,
        "remedy": remedy if applies else None,
    }
