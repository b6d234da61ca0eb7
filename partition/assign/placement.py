"""Assigns nodes to parts by one of three methods: multilevel, streaming or hash.

The same graph and seed give the same placement, on any number of threads and ranks.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from partition.assign.adjacency import SimpleGraph, build_simple_graph
from partition.assign.clusters import find_clusters, order_by_community
from partition.assign.growing import grow_parts
from partition.assign.levels import Level, write_adjacency
from partition.assign.library import has_kaminpar, keep_heaviest_edges, partition_with_kaminpar, require_library_memory
from partition.assign.refine import Refinement
from partition.config import PartitionConfig
from partition.external.team import Team
from partition.external.workspace import Workspace
from partition.graph import Graph, Nodes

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


@dataclass
class Placement:
    """Each node's part and cluster. The arrays run over all nodes, type after type, in the order they were read."""

    method: str
    num_parts: int
    train: list[int]
    """How many training examples each part has."""
    parts: np.ndarray
    clusters: np.ndarray
    graphs: np.ndarray
    """For a set of small graphs, each one's part. Otherwise it is empty."""


def place_nodes(work: Workspace, graph: Graph, config: PartitionConfig, seed: int, inputs: Any) -> Placement:
    """Partitions all node types together. In a set of small graphs, each graph stays whole. Collective.

    `inputs` identifies the graph, so that the adjacency of a killed build can be used again.
    """
    team = work.team
    adjacency = work.stage("adjacency", inputs, SimpleGraph, lambda: build_simple_graph(work, graph))
    graph_of_node = None
    if graph.graphs is not None:
        graph_of_node = _gather_column(team, graph.nodes.values(), lambda nodes: nodes.columns["graph"].mapped())
    loads = _measure_loads(team, graph, adjacency, graph_of_node)
    scaled_loads, limits = _scale_loads(loads, config)
    partitioner = _Partitioner(work, team.min(work.budget.spare), config.parts, limits, seed % 2**61)
    if graph_of_node is None:
        level = Level(work, adjacency, scaled_loads)
        method, parts = partitioner.run(level, config.method)
        clusters = find_clusters(level, np.ones(len(level), np.float32), CLUSTER_SIZE, 3, partitioner.seed, parts)
        if partitioner.communities is not None:
            clusters = order_by_community(clusters, partitioner.communities)
        arrays = [parts, clusters, parts[:0]]
    else:
        method = "hash"
        parts = partitioner.assign_at_random(scaled_loads)
        arrays = [parts[graph_of_node], graph_of_node.astype(np.int32), parts]
    trains = loads["train"] > 0
    num_train = np.bincount(parts[trains], loads["train"][trains], config.parts).astype(int).tolist()
    for values in arrays:  # Hosts with other versions of a library might each have come to a result of their own.
        team.broadcast(values)
    return Placement(method, config.parts, num_train, *arrays)


def _gather_column(team: Team, tables: Iterable[Nodes], read: Callable[[Nodes], np.ndarray]) -> np.ndarray:
    """Returns a value for each row of all the ranks, table after table. `read` gives those of this rank."""
    return np.concatenate([team.concatenate(read(nodes)) for nodes in tables])


def _measure_loads(
    team: Team, graph: Graph, adjacency: SimpleGraph, graph_of_node: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Returns the nodes, edges and training examples that each node, or each graph of a set, brings to its part."""
    in_degrees = adjacency.in_degrees.mapped()
    loads = {
        "nodes": np.ones(len(in_degrees), bool),
        "edges": in_degrees,
        "train": _gather_column(team, graph.nodes.values(), Nodes.find_training_rows),
    }
    if graph.graphs is not None and graph_of_node is not None:
        loads = {name: np.bincount(graph_of_node, load, graph.graphs.count) for name, load in loads.items()}
        if graph.graphs.description.splits:
            loads["train"] = _gather_column(team, [graph.graphs], Nodes.find_training_rows)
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
    """All the ranks make the same calls, and get the same results."""

    work: Workspace
    spare: int
    """The memory that every rank has for KaMinPar."""
    num_parts: int
    limits: np.ndarray
    seed: int
    communities: np.ndarray | None = None
    """After streaming, the cluster into which each of the graph's own nodes was contracted."""

    def run(self, level: Level, method: str) -> tuple[str, np.ndarray]:
        """Returns the method that `method` comes to on this graph, and each node's part."""
        budget = level.work.budget
        if method == "auto":
            method = "multilevel" if budget.library_bytes(len(level), level.num_edges) <= self.spare else "streaming"
        if method == "hash" or self.num_parts == 1 or len(level) <= self.num_parts or not level.num_edges:
            return method, self.assign_at_random(level.loads)
        if method == "streaming":
            return method, self.assign_by_streaming(level)
        require_library_memory(budget, len(level), level.num_edges)
        return method, self.assign_in_memory(level)

    def assign_at_random(self, loads: np.ndarray) -> np.ndarray:
        """Deals the nodes out at random, and evens the loads without looking at an edge."""
        parts = np.resize(np.arange(self.num_parts, dtype=np.int16), len(loads))
        np.random.default_rng(self.seed).shuffle(parts)
        edgeless = Level(self.work.alone(), write_adjacency(self.work, len(loads), []), loads)
        Refinement(edgeless, parts, self.num_parts, self.limits, self.seed).run(0)
        edgeless.remove()
        return parts

    def assign_in_memory(self, level: Level, thinned: Level | None = None) -> np.ndarray:
        """Returns the best of a few refined tries, whose first partitions see only the edges of `thinned` if given."""
        num_tries = min(_TRIES, 1 + _TRY_EDGES // level.num_edges)
        tries = []
        for attempt, parts in enumerate(self._make_first_partitions(thinned or level, num_tries)):
            refinement = self._refine(level, parts)
            tries.append((refinement.score(), attempt, refinement.parts))
        return min(tries)[2]

    def _make_first_partitions(self, level: Level, count: int) -> Iterator[np.ndarray]:
        """Yields several partitions. The hosts share them out, and the first rank of each needs the whole level."""
        team = self.work.team
        makers = [team.hosts[attempt % len(team.hosts)][0] for attempt in range(count)]
        whole = level
        if level.work.team.size > 1:
            whole = Level(self.work.alone(), level.gather_adjacency(is_wanted=team.rank in makers), level.loads)
        made = {}
        for attempt in np.flatnonzero(np.equal(makers, team.rank)).tolist():
            seed = self.seed + attempt
            with self.work.watch("partitioning"):
                if has_kaminpar():
                    parts = partition_with_kaminpar(whole, whole.loads.mean(1), self.num_parts, TOLERANCE, seed)
                else:
                    parts = self._partition_by_levels(whole, seed)
            made[attempt] = parts.astype(np.int16)
        if whole is not level:
            whole.remove()
        for attempt, maker in enumerate(makers):
            parts = made.pop(attempt) if attempt in made else np.empty(len(level), np.int16)
            team.broadcast(parts, maker)
            yield parts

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
            parts = self.assign_at_random(coarse.loads)
        coarse.remove()
        return parts[clusters]

    def assign_by_streaming(self, level: Level, cap: float = _COARSE_SIZE) -> np.ndarray:
        """Contracts clusters until KaMinPar can take the graph, and refines on the way back."""
        budget = level.work.budget
        clusters = find_clusters(level, level.loads.mean(1), cap, 5, self.seed, _ANY_PART)
        coarse = level.contract(clusters)
        max_nodes = max(_COARSE_NODES, _COARSE_NODES_PER_PART * self.num_parts)
        if not coarse.num_edges or len(coarse) <= self.num_parts:
            parts = self.assign_at_random(coarse.loads)
        elif len(coarse) > max_nodes or budget.library_bytes(2 * len(coarse), 0) > self.spare:
            has_shrunk = len(coarse) < 0.8 * len(level)
            parts = self.assign_by_streaming(coarse, cap if has_shrunk else 2 * cap)
        else:
            max_edges = min(_COARSE_EDGES, self.spare // max(budget.library_bytes(0, 2), 1))
            thinned = keep_heaviest_edges(coarse, max_edges, self.seed) if coarse.num_edges > max_edges else None
            parts = self.assign_in_memory(coarse, thinned)
            if thinned:
                thinned.remove()
        coarse.remove()
        self.communities = clusters  # The call for the graph itself is the last to get here.
        return self._refine(level, parts[clusters]).parts

    def _refine(self, level: Level, parts: np.ndarray) -> Refinement:
        refinement = Refinement(level, parts, self.num_parts, self.limits, self.seed)
        refinement.run(min(_CYCLES, _CYCLE_EDGES // (level.num_edges + 8 * len(level))))
        return refinement
