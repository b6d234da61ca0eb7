"""How alike the ends of edges are, over the stored edges from one node type to itself, loops included."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.special import entr

from launch.analysis.edges import list_relations, stream_edges
from sampling.data.shards import ShardedGraph

_VALUES_AT_ONCE = 1 << 23


@dataclass
class LabelHomophily:
    """How often the two ends of an edge have the same label."""

    class_pairs: Any
    """A sparse [classes, classes] count of the edges from each class to each."""
    local: np.ndarray
    """For each node, the share of its labelled in-neighbours that have its label. NaN where that is unknown."""

    @classmethod
    def measure(cls, graph: ShardedGraph, ntype: str, labels: np.ndarray) -> "LabelHomophily":
        """Reads the edges once. Negative labels are unknown, and their nodes' edges do not count."""
        num_classes = len(graph.manifest.node_type(ntype).classes)
        shape = (num_classes, num_classes)
        class_pairs = coo_array(shape).tocsr()
        num_same = np.zeros(len(labels))
        num_labelled = np.zeros(len(labels))
        for src, dst in stream_edges(graph, list_relations(graph, ntype), global_ids=False):
            src_labels = labels[src]
            dst_labels = labels[dst]
            known = (src_labels >= 0) & (dst_labels >= 0)
            class_pairs += coo_array((np.ones(known.sum()), (src_labels[known], dst_labels[known])), shape).tocsr()
            rows = slice(dst[0], dst[-1] + 1)
            num_same[rows] += np.bincount(dst - dst[0], known & (src_labels == dst_labels))
            num_labelled[rows] += np.bincount(dst - dst[0], known)
        return cls(class_pairs, num_same / np.where(num_labelled > 0, num_labelled, np.nan))

    def summarize(self) -> dict[str, Any]:
        """Returns the figures of a profile. Adjusted homophily and informativeness are from Platonov et al. (2023)."""
        num_edges = int(self.class_pairs.sum())
        if not num_edges:
            return {"labelled_edges": 0}
        joint = (self.class_pairs + self.class_pairs.T) / (2 * num_edges)
        class_shares = joint.sum(0)
        homophily = float(joint.diagonal().sum())
        adjusted = None
        informativeness = None
        if np.count_nonzero(class_shares) > 1:
            by_chance = float(class_shares @ class_shares)
            adjusted = (homophily - by_chance) / (1 - by_chance)
            informativeness = 2 - float(entr(joint.data).sum()) / float(entr(class_shares).sum())
        local = self.local[~np.isnan(self.local)]
        return {
            "labelled_edges": num_edges,
            "edge_homophily": homophily,
            "node_homophily": float(local.mean()),
            "adjusted_homophily": adjusted,
            "label_informativeness": informativeness,
            "local_homophily": {
                "std": float(local.std()),
                "quartiles": np.quantile(local, [0.25, 0.5, 0.75]).tolist(),
                "histogram": np.histogram(local, 10, (0, 1))[0].tolist(),
            },
        }


def measure_feature_homophily(graph: ShardedGraph, ntype: str) -> dict[str, float]:
    """Returns the mean cosine of an edge's ends, and of any two nodes. A row of zeros has the cosine 0."""
    features = graph.node_column(ntype, "feat")
    num_nodes = graph.manifest.node_type(ntype).count
    chunk_rows = max(1, _VALUES_AT_ONCE // features.shape[0])
    inverse_norms = np.empty(num_nodes)
    mean_direction = np.zeros(features.shape)
    for start in range(0, num_nodes, chunk_rows):
        stop = min(start + chunk_rows, num_nodes)
        rows = features.take(np.arange(start, stop)).astype(np.float64)
        norms = np.linalg.norm(rows, axis=1)
        inverse_norms[start:stop] = 1 / np.where(norms > 0, norms, np.inf)
        mean_direction += inverse_norms[start:stop] @ rows / num_nodes
    total_cosine = 0.0
    num_edges = 0
    for src, dst in stream_edges(graph, list_relations(graph, ntype), chunk_rows, global_ids=False):
        src_rows = features.take(src).astype(np.float32, copy=False)
        dst_rows = features.take(dst).astype(np.float32, copy=False)
        total_cosine += float(np.einsum("ec,ec->e", src_rows, dst_rows) @ (inverse_norms[src] * inverse_norms[dst]))
        num_edges += len(src)
    if not num_edges:
        return {}
    return {
        "feature_homophily": total_cosine / num_edges,
        "feature_similarity_at_random": float(mean_direction @ mean_direction),
    }
