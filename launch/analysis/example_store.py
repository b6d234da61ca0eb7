"""The store that is assumed where none is given."""

from collections.abc import Collection
from typing import Any

from partition.store.manifest import EXPANDER, Encoding, Features, Manifest, NodeType, Relation

_NUM_NODES = 1_000_000
_DEGREE = 20
_FEATURE_WIDTH = 100
_NUM_CLASSES = 10


def build_example_manifest(data: Collection[str]) -> Manifest:
    """Describes an undirected graph with classes on its nodes.

    `data` says what else it has: any of `edge_features`, `positions`, `types` and `expander`.
    """
    nodes: dict[str, Any] = {
        "bounds": [0, _NUM_NODES],
        "id_type": "int64",
        "features": _describe_features(_FEATURE_WIDTH),
    }
    labels: dict[str, Any] = {"label": "class", "classes": list(range(_NUM_CLASSES)), "splits": ["split"]}
    node_types = [NodeType(name="node", dimensions=3 if "positions" in data else 0, **nodes, **labels)]
    keys = [("node", "edge", "node")]
    if "expander" in data:
        keys.append(("node", EXPANDER, "node"))
    if "types" in data:
        node_types.append(NodeType(name="other", **nodes))
        keys += [("other", "to", "node"), ("node", "to", "other")]
    edges: dict[str, Any] = {"bounds": [0, _NUM_NODES * _DEGREE], "reverse_of": None, "self_loops": 0, "cut": 0}
    edges["features"] = _describe_features(1) if "edge_features" in data else None
    relations = [Relation(src_type=src, name=name, dst_type=dst, **edges) for src, name, dst in keys]
    layout: dict[str, Any] = {"parts": 1, "method": "multilevel", "graphs": None, "train_nodes": [], "files": {}}
    return Manifest(directed=False, node_types=node_types, relations=relations, **layout)


def _describe_features(width: int) -> Features:
    return Features(encodings=[Encoding(column="feat", width=width)])
