"""The figures that `ugnn inspect` reports."""

from typing import Any

import numpy as np

from partition.store import Store


def summarize(store: Store) -> dict[str, Any]:
    manifest = store.manifest
    store.check(range(manifest.parts))

    def per_part(bounds: list[list[int]]) -> np.ndarray:
        return np.diff(np.array(bounds, np.int64).reshape(-1, manifest.parts + 1)).sum(0)

    loads = {
        "nodes": per_part([node_type.bounds for node_type in manifest.node_types]),
        "edges": per_part([relation.bounds for relation in manifest.relations]),
        "train": np.array(manifest.train_nodes),
    }
    edges = int(loads["edges"].sum())
    part_bytes = [0] * manifest.parts
    for file in manifest.files.values():
        part_bytes[file.part] += file.size
    return {
        "store": str(store.root),
        "version": manifest.version,
        "fingerprint": manifest.fingerprint,
        "nodes": int(loads["nodes"].sum()),
        "edges": edges,
        **({"graphs": manifest.graphs.count} if manifest.graphs else {}),
        "directed": manifest.directed,
        "parts": manifest.parts,
        "method": manifest.method,
        "edge_cut": sum(relation.cut for relation in manifest.relations) / max(edges, 1),
        "balance": {name: float(load.max() / load.mean()) for name, load in loads.items() if load.any()},
        "lightest": {name: float(load.min() / load.mean()) for name, load in loads.items() if load.any()},
        "sizes": {"total_bytes": sum(part_bytes), "largest_part_bytes": max(part_bytes)},
        "node_types": {
            node_type.name: {
                "nodes": node_type.count,
                "id_type": node_type.id_type,
                "features": node_type.features.width if node_type.features else 0,
                "classes": len(node_type.classes),
                "splits": node_type.splits,
                "random_split": node_type.random_split,
            }
            for node_type in manifest.node_types
        },
        "relations": {
            "__".join(relation.key): {"edges": relation.count, "columns": relation.columns}
            for relation in manifest.relations
        },
    }
