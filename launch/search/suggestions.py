"""Where a search starts: architectures and settings that a graph's profile and schema suggest, with the reasons."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from launch.models.build import schema_of
from partition.store.manifest import EXPANDER, Manifest

_HOMOPHILOUS, _UNINFORMATIVE, _NARROW_GAP = 0.3, 0.05, 0.01
_LEAST_EDGES = 10  # labelled at both ends, from which to judge homophily
_LABELS_FOR_A_FEATURE = 10  # With fewer, a model can learn its training set by heart.
_DEEP = {"layers": 8, "hidden": 32, "norm": "batch", "skip": True, "dropout": 0.2, "lr": 0.02}


@dataclass
class Suggestion:
    name: str
    reason: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Values of some of the search's parameters."""


def suggestions(profile: dict[str, Any], manifest: Manifest, small: bool) -> list[Suggestion]:
    """Deep models are suggested only where the graph is `small` enough to be trained on whole."""
    features = max(nodes.features.width if nodes.features else 0 for nodes in manifest.node_types)
    labels, found = profile["labelled_nodes"], list(_architectures(profile, manifest, small))
    if not labels or labels >= _LABELS_FOR_A_FEATURE * features:
        return found
    strong = {"dropout": 0.6, "input_dropout": 0.6 if labels < features else 0.3, "weight_decay": 0.005}
    why = f"; and {labels:,} labels for {features:,} features call for dropout and weight decay"
    held = [
        Suggestion(own.name, own.reason + why, own.settings | strong) for own in found if "skip" not in own.settings
    ]
    return held + found


def _architectures(profile: dict[str, Any], manifest: Manifest, small: bool) -> Iterator[Suggestion]:
    schema = schema_of(manifest)
    given = [relation for relation in manifest.relations if relation.name != EXPANDER and not relation.reverse_of]
    if len(schema.node_types) > 1 or len(given) > 1:
        yield Suggestion("rgcn", "each relation needs a channel and a message of its own")
        yield Suggestion("hetero_sage", "each node type may need an ego term of its own")
        yield Suggestion("hgt", "attention can weigh the relations against each other")
        return
    if schema.dimensions:
        yield Suggestion("schnet", "the nodes have positions, so messages can read distances", {"layers": 3})
    if any(relation.features for relation in given):
        yield Suggestion("gine", "the edges have features, which a message can add", {"layers": 3, "dropout": 0.1})
    if manifest.graphs:
        yield Suggestion("gin", "a sum tells more small graphs apart than a mean", {"layers": 3, "dropout": 0.1})
    homophily, gap = profile["adjusted_homophily"], profile["spectral_gap"]
    known = homophily is not None and profile["labelled_edges"] >= _LEAST_EDGES
    seen = f"adjusted homophily is {homophily:.2f}" if known else "homophily is unknown"
    if not known or homophily >= _HOMOPHILOUS:
        yield Suggestion("gcn", f"{seen}, so a low-pass propagation may suit")
        yield Suggestion("appnp", f"{seen}, so smoothing over many hops may help", {"alpha": 0.1})
        if small:
            yield Suggestion("gcnii", f"{seen}; an initial ego term lets many layers smooth", {"layers": 16})
        yield Suggestion("gat", f"{seen}; attention can leave out the unlike neighbours")
    yield Suggestion("sage", f"{seen}; an ego term keeps a node apart from neighbours unlike it")
    if known and homophily < _HOMOPHILOUS:
        telling = profile["label_informativeness"]
        start = {"alpha": 0.9 if telling < _UNINFORMATIVE else 0.5}
        yield Suggestion("gprgnn", f"label informativeness is {telling:.3f}; a learned filter can turn hops off", start)
        yield Suggestion("gcn", f"{seen}, but a node's neighbourhood may still tell its class")
        if manifest.directed and (small or manifest.has_reverses):
            yield Suggestion("dirgnn", f"{seen} on a directed graph, where in-edges and out-edges may differ")
    if small:
        far = f"the spectral gap is {gap:.2g}, so signals spread slowly" if gap and gap < _NARROW_GAP else seen
        yield Suggestion("sage", f"{far}; skips and a norm let a deep model train", _DEEP)
