"""Assigns nodes to parts by one of three methods: multilevel, streaming or hash.

The same graph and seed give the same placement, on any number of threads.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from partition.assign.clusters import find_clusters, order_by_community
from partition.assign.growing import grow_parts
from partition.assign.levels import Level, SimpleGraph, build_simple_graph, write_adjacency
from partition.assign.library import has_kaminpar, keep_heaviest_edges, partition_with_kaminpar, require_library_memory
from partition.assign.refine import Refinement
from partition.config import PartitionConfig
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Graph

CLUSTER_SIZE = 256
TOLERANCE = 0.03
JOINT_TOLERANCE = 0.08  # either way, for one load and for each of several

_COARSE_SIZE = 0.03  # the most that a cluster holds, in parts
_COARSE_NODES = 1 << 16
_COARSE_NODES_PER_PART = 64
_COARSE_EDGES = 1 << 22
_TRIES = 8
_TRY_EDGES = 1 << 19  # A small graph is worth several tries, and more cycles of refinement.
_CYCLES = 8
_CYCLE_EDGES = 1 << 23
_GROWTH = 8  # how many times its mean node a cluster may hold, at each of our own levels
_GROWN_EDGES = 1 << 17  # The coarsest of those is worth several tries.
_ANY_PART = np.empty(0, np.int16)


class Placement(BaseModel):
    """Each node's part and cluster. The arrays run over all nodes, type after type, in the order they were read."""

    method: str
    num_parts: int
    parts: Spill
    clusters: Spill
    graphs: Spill | None = None
    """For a set of small graphs, each one's part."""
    train: list[int]
    """How many training examples each part has."""


def place_nodes(work: Workspace, graph: Graph, config: PartitionConfig, seed: int, inputs: Any) -> Placement:
    """Partitions all node types together. In a set of small graphs, each graph stays whole.

    `inputs` identifies the graph, so that the adjacency of a killed build can be used again.
    """
    adjacency = work.stage("adjacency", inputs, SimpleGraph, lambda: build_simple_graph(work, graph))
    loads = _measure_loads(graph, adjacency)
    scaled_loads, limits = _scale_loads(loads, config)
    level = Level(work, adjacency, scaled_loads)
    partitioner = _Partitioner(config.parts, limits, seed % 2**61)
    if graph.graphs is None:
        method, parts = partitioner.run(level, config.method)
        clusters = find_clusters(level, np.ones(len(level), np.float32), CLUSTER_SIZE, 3, partitioner.seed, parts)
        if partitioner.communities is not None:
            clusters = order_by_community(clusters, partitioner.communities)
        arrays = {"parts": parts, "clusters": clusters}
    else:
        method = "hash"
        parts = partitioner.assign_at_random(level)
        graph_of_node = _list_graph_of_nodes(graph)
        arrays = {"parts": parts[graph_of_node], "clusters": graph_of_node, "graphs": parts}
    trains = loads["train"] > 0
    num_train = np.bincount(parts[trains], loads["train"][trains], config.parts).astype(int).tolist()
    spills: dict[str, Any] = {name: work.spill().append(values) for name, values in arrays.items()}
    return Placement(method=method, num_parts=config.parts, train=num_train, **spills)


def _list_graph_of_nodes(graph: Graph) -> np.ndarray:
    return np.concatenate([nodes.columns["graph"].mapped() for nodes in graph.nodes.values()])


def _measure_loads(graph: Graph, adjacency: SimpleGraph) -> dict[str, np.ndarray]:
    """Returns the nodes, edges and training examples that each node, or each graph of a set, brings to its part."""
    in_degrees = adjacency.in_degrees.mapped()
    loads = {
        "nodes": np.ones(len(in_degrees), bool),
        "edges": in_degrees,
        "train": np.concatenate([nodes.find_training_rows() for nodes in graph.nodes.values()]),
    }
    if graph.graphs is not None:
        graph_of_node = _list_graph_of_nodes(graph)
        loads = {name: np.bincount(graph_of_node, load, graph.graphs.count) for name, load in loads.items()}
        if graph.graphs.description.splits:
            loads["train"] = graph.graphs.find_training_rows()
    return loads


def _scale_loads(loads: dict[str, np.ndarray], config: PartitionConfig) -> tuple[np.ndarray, np.ndarray]:
    """Returns the loads to balance, [nodes, kinds], and the least and most that a part may hold, [2, kinds].

    Both are in units of a part's even share.
    """
    balanced = [loads[name] for name in dict.fromkeys(config.balance) if loads[name].any()] or [loads["nodes"]]
    even_share = np.array([load.sum() / config.parts for load in balanced])
    tolerance = TOLERANCE if len(balanced) == 1 else JOINT_TOLERANCE
    # Loads are whole numbers. The quarter keeps rounding from deciding on which side of a limit one lies.
    least = np.minimum(np.ceil(even_share * (1 - tolerance + 1e-6)), np.floor(even_share)) - 0.25
    most = np.maximum(np.floor(even_share * (1 + tolerance - 1e-6)), np.ceil(even_share)) + 0.25
    scaled = np.empty((len(loads["nodes"]), len(balanced)), np.float32)
    for column, load in enumerate(balanced):
        np.divide(load, even_share[column], out=scaled[:, column], casting="unsafe")
    return scaled, np.stack([least, most]) / even_share


@dataclass
class _Partitioner:
    num_parts: int
    limits: np.ndarray
    seed: int
    communities: np.ndarray | None = None
    """After streaming, the cluster into which each of the graph's own nodes was contracted."""

    def run(self, level: Level, method: str) -> tuple[str, np.ndarray]:
        """Returns the method that `method` comes to on this graph, and each node's part."""
        budget = level.work.budget
        if method == "auto":
            method = "multilevel" if budget.library_bytes(len(level), level.num_edges) <= budget.spare else "streaming"
        if method == "hash" or self.num_parts == 1 or len(level) <= self.num_parts or not level.num_edges:
            return method, self.assign_at_random(level)
        if method == "streaming":
            return method, self.assign_by_streaming(level)
        require_library_memory(budget, len(level), level.num_edges)
        return method, self.assign_in_memory(level)

    def assign_at_random(self, level: Level) -> np.ndarray:
        """Deals the nodes out at random, and evens the loads without looking at an edge."""
        parts = np.resize(np.arange(self.num_parts, dtype=np.int16), len(level))
        np.random.default_rng(self.seed).shuffle(parts)
        edgeless = replace(level, adjacency=write_adjacency(level.work, len(level), []))
        Refinement(edgeless, parts, self.num_parts, self.limits, self.seed).run(0)
        edgeless.remove()
        return parts

    def assign_in_memory(self, level: Level, thinned: Level | None = None) -> np.ndarray:
        """Returns the best of a few refined tries, whose first partitions see only the edges of `thinned` if given."""
        tries = []
        for attempt in range(min(_TRIES, 1 + _TRY_EDGES // level.num_edges)):
            with level.work.watch("partitioning"):
                seed = self.seed + attempt
                if has_kaminpar():
                    parts = partition_with_kaminpar(
                        thinned or level, level.loads.mean(1), self.num_parts, TOLERANCE, seed
                    )
                else:
                    parts = self._partition_by_levels(thinned or level, seed)
            refinement = self._refine(level, parts.astype(np.int16))
            tries.append((refinement.score(), attempt, refinement.parts))
        return min(tries)[2]

    def _partition_by_levels(self, level: Level, seed: int) -> np.ndarray:
        """Stands in for KaMinPar: contracts in small steps, grows parts on the coarsest level, and refines the others.

        The caller refines the result on this level.
        """
        sizes = level.loads.mean(1)
        cap = min(_COARSE_SIZE, _GROWTH * float(sizes.mean()))
        clusters = find_clusters(level, sizes, cap, 5, seed, _ANY_PART)
        if clusters.max() + 1 > 0.9 * len(level):  # It shrinks no further.
            attempts = range(min(_TRIES, 1 + _GROWN_EDGES // (level.num_edges + len(level))))
            grown = (grow_parts(level, self.num_parts, _TRIES * seed + attempt) for attempt in attempts)
            return min((self._refine(level, parts.astype(np.int16)) for parts in grown), key=Refinement.score).parts
        coarse = level.contract(clusters)
        if coarse.num_edges:
            parts = self._refine(coarse, self._partition_by_levels(coarse, seed)).parts
        else:
            parts = self.assign_at_random(coarse)
        coarse.remove()
        return parts[clusters]

    def assign_by_streaming(self, level: Level, cap: float = _COARSE_SIZE) -> np.ndarray:
        """Contracts clusters until KaMinPar can take the graph, and refines on the way back."""
        budget = level.work.budget
        clusters = find_clusters(level, level.loads.mean(1), cap, 5, self.seed, _ANY_PART)
        coarse = level.contract(clusters)
        max_nodes = max(_COARSE_NODES, _COARSE_NODES_PER_PART * self.num_parts)
        if not coarse.num_edges or len(coarse) <= self.num_parts:
            parts = self.assign_at_random(coarse)
        elif len(coarse) > max_nodes or budget.library_bytes(2 * len(coarse), 0) > budget.spare:
            has_shrunk = len(coarse) < 0.8 * len(level)
            parts = self.assign_by_streaming(coarse, cap if has_shrunk else 2 * cap)
        else:
            max_edges = min(_COARSE_EDGES, budget.spare // budget.library_bytes(0, 2))
            thinned = keep_heaviest_edges(coarse, max_edges, self.seed) if coarse.num_edges > max_edges else None
            parts = self.assign_in_memory(coarse, thinned)
        coarse.remove()
        self.communities = clusters  # The call for the graph itself is the last to get here.
        return self._refine(level, parts[clusters]).parts

    def _refine(self, level: Level, parts: np.ndarray) -> Refinement:
        refinement = Refinement(level, parts, self.num_parts, self.limits, self.seed)
        refinement.run(min(_CYCLES, _CYCLE_EDGES // (level.num_edges + 8 * len(level))))
        return refinement
