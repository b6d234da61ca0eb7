"""How alike the ends of edges are, over the stored edges from one node type to itself, loops included."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.special import entr

from launch.analysis.edges import edge_runs, given_relations
from sampling.data.shards import ShardedGraph

_VALUES_AT_ONCE = 1 << 23


@dataclass
class Agreement:
    pairs: Any
    """A sparse count of the edges from each class to each."""
    local: np.ndarray
    """For each node, the share of its labelled in-neighbours that have its label. NaN where that is unknown."""

    @classmethod
    def of(cls, graph: ShardedGraph, kind: str, labels: np.ndarray) -> "Agreement":
        """Negative labels are unknown, and their nodes' edges do not count."""
        shape = (len(graph.manifest.node_type(kind).classes),) * 2
        pairs, (alike, heard) = coo_array(shape).tocsr(), np.zeros((2, len(labels)))
        for src, dst in edge_runs(graph, given_relations(graph, kind), through=False):
            far, near, run = labels[src], labels[dst], slice(dst[0], dst[-1] + 1)
            known = (far >= 0) & (near >= 0)
            pairs += coo_array((np.ones(known.sum()), (far[known], near[known])), shape).tocsr()
            alike[run] += np.bincount(dst - dst[0], known & (far == near))
            heard[run] += np.bincount(dst - dst[0], known)
        return cls(pairs, alike / np.where(heard > 0, heard, np.nan))

    def figures(self) -> dict[str, Any]:
        """Adjusted homophily and label informativeness are those of Platonov et al. (2023)."""
        if not (count := int(self.pairs.sum())):
            return {"labelled_edges": 0}
        joint, local = (self.pairs + self.pairs.T) / (2 * count), self.local[~np.isnan(self.local)]
        shares, alike = joint.sum(0), float(joint.diagonal().sum())
        chance, entropy = float(shares @ shares), float(entr(shares).sum())
        varied = np.count_nonzero(shares) > 1
        return {
            "labelled_edges": count,
            "edge_homophily": alike,
            "node_homophily": float(local.mean()),
            "adjusted_homophily": (alike - chance) / (1 - chance) if varied else None,
            "label_informativeness": 2 - float(entr(joint.data).sum()) / entropy if varied else None,
            "local_homophily": {
                "std": float(local.std()),
                "quartiles": np.quantile(local, [0.25, 0.5, 0.75]).tolist(),
                "histogram": np.histogram(local, 10, (0, 1))[0].tolist(),
            },
        }


def feature_homophily(graph: ShardedGraph, kind: str) -> dict[str, float]:
    """The mean cosine of an edge's ends, and of any two nodes. A row of zeros has the cosine 0."""
    column, count = graph.node_column(kind, "feat"), graph.manifest.node_type(kind).count
    size = max(1, _VALUES_AT_ONCE // column.shape[0])
    inverses, mean, total, edges = np.empty(count), np.zeros(column.shape), 0.0, 0
    for first in range(0, count, size):
        rows = column.take(np.arange(first, min(first + size, count))).astype(np.float64)
        lengths = np.linalg.norm(rows, axis=1)
        inverses[first : first + size] = 1 / np.where(lengths > 0, lengths, np.inf)
        mean += inverses[first : first + size] @ rows / count
    for src, dst in edge_runs(graph, given_relations(graph, kind), size, through=False):
        dots = np.einsum("ec,ec->e", *(column.take(end).astype(np.float32, copy=False) for end in (src, dst)))
        total, edges = total + float(dots @ (inverses[src] * inverses[dst])), edges + len(src)
    return {"feature_homophily": total / edges, "feature_similarity_at_random": float(mean @ mean)} if edges else {}
