"""Where a search starts: architectures and settings that a graph's profile and schema suggest, with the reasons."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from launch.models.build import build_schema
from partition.store.manifest import EXPANDER, Manifest

_HOMOPHILOUS = 0.3  # adjusted homophily
_UNINFORMATIVE = 0.05  # label informativeness
_NARROW_GAP = 0.01  # spectral gap
_LEAST_EDGES = 10  # labelled at both ends, from which to judge homophily
_LABELS_FOR_A_FEATURE = 10  # With fewer, a model can learn its training set by heart.
_DEEP = {"layers": 8, "hidden": 32, "norm": "batch", "skip": True, "dropout": 0.2, "lr": 0.02}


@dataclass
class Suggestion:
    """An architecture to start from, with the reason that the user is shown."""

    name: str
    reason: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Values of some of the search's parameters."""


def suggest_starts(profile: dict[str, Any], manifest: Manifest, is_small: bool) -> list[Suggestion]:
    """Returns the models to try first. Deep ones are suggested only for a graph that can be trained on whole."""
    width = max(nodes.features.width if nodes.features else 0 for nodes in manifest.node_types)
    num_labels = profile["labelled_nodes"]
    starts = list(_suggest_architectures(profile, manifest, is_small))
    if not num_labels or num_labels >= _LABELS_FOR_A_FEATURE * width:
        return starts
    regularization = {"dropout": 0.6, "input_dropout": 0.6 if num_labels < width else 0.3, "weight_decay": 0.005}
    reason = f"; and {num_labels:,} labels for {width:,} features call for dropout and weight decay"
    regularized = [
        Suggestion(start.name, start.reason + reason, start.settings | regularization)
        for start in starts
        if "skip" not in start.settings
    ]
    return regularized + starts


def _suggest_architectures(profile: dict[str, Any], manifest: Manifest, is_small: bool) -> Iterator[Suggestion]:
    schema = build_schema(manifest)
    relations = [relation for relation in manifest.relations if relation.name != EXPANDER and not relation.reverse_of]
    if len(schema.node_types) > 1 or len(relations) > 1:
        yield Suggestion("rgcn", "each relation needs a channel and a message of its own")
        yield Suggestion("hetero_sage", "each node type may need an ego term of its own")
        yield Suggestion("hgt", "attention can weigh the relations against each other")
        return
    if schema.dimensions:
        yield Suggestion("schnet", "the nodes have positions, so messages can read distances", {"layers": 3})
    if any(relation.features for relation in relations):
        yield Suggestion("gine", "the edges have features, which a message can add", {"layers": 3, "dropout": 0.1})
    if manifest.graphs:
        yield Suggestion("gin", "a sum tells more small graphs apart than a mean", {"layers": 3, "dropout": 0.1})
    homophily = profile["adjusted_homophily"]
    gap = profile["spectral_gap"]
    knows_homophily = homophily is not None and profile["labelled_edges"] >= _LEAST_EDGES
    evidence = f"adjusted homophily is {homophily:.2f}" if knows_homophily else "homophily is unknown"
    if not knows_homophily or homophily >= _HOMOPHILOUS:
        yield Suggestion("gcn", f"{evidence}, so a low-pass propagation may suit")
        yield Suggestion("appnp", f"{evidence}, so smoothing over many hops may help", {"alpha": 0.1})
        if is_small:
            yield Suggestion("gcnii", f"{evidence}; an initial ego term lets many layers smooth", {"layers": 16})
        yield Suggestion("gat", f"{evidence}; attention can leave out the unlike neighbours")
    yield Suggestion("sage", f"{evidence}; an ego term keeps a node apart from neighbours unlike it")
    if knows_homophily and homophily < _HOMOPHILOUS:
        informativeness = profile["label_informativeness"]
        start = {"alpha": 0.9 if informativeness < _UNINFORMATIVE else 0.5}
        yield Suggestion(
            "gprgnn", f"label informativeness is {informativeness:.3f}; a learned filter can turn hops off", start
        )
        yield Suggestion("gcn", f"{evidence}, but a node's neighbourhood may still tell its class")
        if manifest.directed and (is_small or manifest.has_reverses):
            yield Suggestion("dirgnn", f"{evidence} on a directed graph, where in-edges and out-edges may differ")
    if is_small:
        deep_evidence = (
            f"the spectral gap is {gap:.2g}, so signals spread slowly" if gap and gap < _NARROW_GAP else evidence
        )
        yield Suggestion("sage", f"{deep_evidence}; skips and a norm let a deep model train", _DEEP)
