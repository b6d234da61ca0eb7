"""Verdicts on a run's measurements, each with the slot that governs it. The thresholds are rules of thumb."""

from typing import Any

Rows = list[dict[str, Any]]

_COLLAPSED_ENERGY, _COLLAPSED_RANK = 0.5, 0.2  # as shares of the input's, and of the first layer's
_LEAST_DEPTH = _LEAST_RANK = 3
_FAINT, _LOST = 0.01, 0.5  # a share of all the sensitivity; a share of the distances that are read
_GAP, _LEAST_GROUP = 0.1, 20  # in accuracy; in nodes


def _finding(name: str, found: bool, slot: str, evidence: str, remedy: str) -> dict[str, Any]:
    return {"name": name, "found": bool(found), "slot": slot, "evidence": evidence, "remedy": remedy if found else None}


def oversmoothing(layers: Rows) -> dict[str, Any]:
    """Well-parted classes are smooth too, so the states must also have lost their rank, and before the last layer.

    The layers after such a collapse often learn to blow up what is left, so the least values count, and not the last.
    """
    hidden = layers[1:-1] or layers[1:]
    energy, rank = (min(row[key] for row in hidden) for key in ("dirichlet_energy", "effective_rank"))
    start, first = layers[0]["dirichlet_energy"], layers[1]["effective_rank"]
    collapsed = energy <= _COLLAPSED_ENERGY * start and rank <= max(_COLLAPSED_RANK * first, _LEAST_RANK)
    evidence = (
        f"The energy goes from {start:.3g} at the input to {energy:.3g}, "
        f"and the effective rank from {first:.1f} after the first layer to {rank:.1f}."
    )
    remedy = "Keep each node's first state (ego: initial, as gcnii does) or its own (ego: linear), or use fewer layers."
    return _finding("oversmoothing", collapsed and len(layers) > _LEAST_DEPTH, "ego", evidence, remedy)


def oversquashing(distances: Rows) -> dict[str, Any]:
    """The farther half of what the model reads has next to no say."""
    farthest = len(distances) - 1
    near = int(_LOST * farthest)
    share = sum(row["share"] for row in distances[near + 1 :])
    evidence = f"Features up to {farthest} hops away are read. Those beyond {near} have {share:.2%} of the sensitivity."
    remedy = "If distant nodes matter, add a path to them: a group with propagation: kernelized, or a virtual node."
    found = farthest >= _LEAST_DEPTH and share < _FAINT
    return _finding("oversquashing", found, "propagation", evidence if distances else "No feature has a say.", remedy)


def _halves(name: str, groups: Rows, cut: int, slot: str, remedy: str) -> list[dict[str, Any]]:
    halves = groups[:cut], groups[cut:]
    counts = [sum(row["nodes"] for row in half) for half in halves]
    if min(counts) < _LEAST_GROUP:
        return []
    low, high = (sum(r["nodes"] * r["accuracy"] for r in half) / n for half, n in zip(halves, counts, strict=True))
    evidence = (
        f"Accuracy is {low:.1%} on {counts[0]:,} nodes under {groups[cut]['from']:g}, and {high:.1%} on the rest."
    )
    return [_finding(name, high - low > _GAP, slot, evidence, remedy)]


def by_degree(groups: Rows) -> list[dict[str, Any]]:
    """The nodes are halved as evenly as the groups allow."""
    counts = [row["nodes"] for row in groups]
    cut = min(range(len(groups) + 1), key=lambda at: abs(sum(counts[:at]) - sum(counts[at:])))
    remedy = "Nodes with few neighbours hear too little. Read further (channels: hops, with propagation: polynomial)."
    return _halves("low degree", groups, cut, "channels", remedy)


def by_homophily(groups: Rows) -> list[dict[str, Any]]:
    remedy = "Unlike neighbours mislead. Let weights be negative (propagation: signed_attention), with ego: linear."
    return _halves("heterophily", groups, sum(row["from"] < 0.4 for row in groups), "propagation", remedy)
