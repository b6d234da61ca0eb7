"""Decides each node's part, and its place in that part."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import kaminpar
import numpy as np
from numba import njit

from partition.balance import rebalance
from partition.config import PartitionConfig
from partition.csc import simple_graph
from partition.graph import Graph

CLUSTER_SIZE = 256


@dataclass
class Placement:
    """For each node type, arrays over its nodes in the order they were read."""

    method: str
    count: int
    parts: dict[str, np.ndarray]
    clusters: dict[str, np.ndarray]


def place(graph: Graph, config: PartitionConfig, seed: int) -> Placement:
    """All node types are partitioned together. The same graph and seed give the same placement."""
    total = sum(map(len, graph.nodes.values()))
    first = {name: numbers[0] for name, numbers in graph.by_type(np.arange(total, dtype=np.int32)).items()}
    none = np.empty(0, np.int32)
    offsets, neighbours = simple_graph(
        np.concatenate([none, *(edges.src + first[edges.src_type] for edges in graph.edges)]),
        np.concatenate([none, *(edges.dst + first[edges.dst_type] for edges in graph.edges)]),
        total,
    )
    method = "multilevel" if config.method == "auto" else config.method
    if method == "multilevel" and 1 < config.parts < total and len(neighbours):
        parts = _multilevel(offsets, neighbours, config.parts, seed)
    else:
        parts = (np.random.default_rng(seed).permutation(total) % config.parts).astype(np.int32)
    if config.balance and config.parts > 1:
        weights = {
            "nodes": np.ones(total),
            "edges": _in_degrees(graph, offsets),
            "train": np.concatenate([nodes.in_training() for nodes in graph.nodes.values()]),
        }
        seen = offsets if method == "multilevel" else np.zeros_like(offsets)  # `hash` looks at no edges.
        rebalance(seen, neighbours, parts, config.parts, [weights[name] for name in config.balance])
    clusters = _cluster(offsets, neighbours, parts)
    return Placement(method, config.parts, graph.by_type(parts), graph.by_type(clusters))


def _in_degrees(graph: Graph, simple_offsets: np.ndarray) -> np.ndarray:
    if any(edges.mirrored for edges in graph.edges):
        return np.diff(simple_offsets)  # Unlike a count of rows, the same whichever way the edges are listed.
    degrees = np.zeros(len(simple_offsets) - 1, np.int64)
    for edges in graph.edges:
        of_type = graph.by_type(degrees)[edges.dst_type]
        of_type += np.bincount(edges.dst, minlength=len(of_type))
    return degrees


def _multilevel(offsets: np.ndarray, neighbours: np.ndarray, parts: int, seed: int) -> np.ndarray:
    # KaMinPar's bindings read graphs only from files. ParHIP's format is a header of three words, each
    # node's position in the file, then the neighbours. The flags: no weights (1, 2), 32-bit node ids (8).
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "graph.parhip"
        with path.open("wb") as file:
            file.write(np.array([1 | 2 | 8, len(offsets) - 1, len(neighbours)], np.int64).data)
            file.write((8 * (3 + len(offsets)) + 4 * offsets).data)
            file.write(neighbours.data)
        loaded = kaminpar.load_graph(str(path), kaminpar.GraphFileFormat.PARHIP)
    kaminpar.reseed(seed % 2**31)
    partitioner = kaminpar.KaMinPar(1, kaminpar.default_context())  # With more threads, each run differs.
    return np.array(partitioner.compute_partition(loaded, parts, 0.03), np.int32)


@njit(cache=True)
def _cluster(offsets: np.ndarray, neighbours: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Size-capped label propagation inside each part."""
    count = len(parts)
    clusters = np.arange(count).astype(np.int32)
    sizes = np.ones(count, np.int32)
    votes = np.zeros(count, np.int32)
    for _ in range(3):
        for node in range(count):
            around = neighbours[offsets[node] : offsets[node + 1]]
            for other in around:
                votes[clusters[other]] += 1
            own = best = clusters[node]
            most = votes[own]
            for other in around:
                cluster = clusters[other]
                if votes[cluster] > most and sizes[cluster] < CLUSTER_SIZE and parts[other] == parts[node]:
                    best, most = cluster, votes[cluster]
                votes[cluster] = 0
            sizes[own] -= 1
            sizes[best] += 1
            clusters[node] = best
    return clusters
