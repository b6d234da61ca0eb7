"""The store that is assumed where none is given."""

from collections.abc import Collection
from typing import Any

from partition.store.manifest import EXPANDER, Encoding, Features, Manifest, NodeType, Relation

_NODES, _DEGREE, _FEATURES, _CLASSES = 1_000_000, 20, 100, 10


def assumed(data: Collection[str]) -> Manifest:
    """Undirected, with classes on its nodes, and with any of `edge_features`, `positions`, `types` and `expander`."""

    def features(width: int) -> Features:
        return Features(encodings=[Encoding(column="feat", width=width)])

    own: dict[str, Any] = {"bounds": [0, _NODES], "id_type": "int64", "features": features(_FEATURES)}
    labels: dict[str, Any] = {"label": "class", "classes": list(range(_CLASSES)), "splits": ["split"]}
    types = [NodeType(name="node", dimensions=3 * ("positions" in data), **own, **labels)]
    keys = [("node", "edge", "node"), *[("node", EXPANDER, "node")] * ("expander" in data)]
    if "types" in data:
        types, keys = [*types, NodeType(name="other", **own)], [*keys, ("other", "to", "node"), ("node", "to", "other")]
    edges: dict[str, Any] = {"bounds": [0, _NODES * _DEGREE], "reverse_of": None, "self_loops": 0, "cut": 0}
    edges["features"] = features(1) if "edge_features" in data else None
    relations = [Relation(src_type=src, name=name, dst_type=dst, **edges) for src, name, dst in keys]
    bare: dict[str, Any] = {"parts": 1, "method": "multilevel", "graphs": None, "train_nodes": [], "files": {}}
    return Manifest(directed=False, node_types=types, relations=relations, **bare)
