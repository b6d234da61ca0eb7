"""The three methods. The same graph and seed give the same placement, on any number of threads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from partition.assign.clusters import cluster
from partition.assign.levels import Level, SimpleGraph, collect, simple_graph
from partition.assign.library import by_library, require_library_memory, thinned
from partition.assign.refine import Refinement
from partition.config import PartitionConfig
from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.graph import Graph

CLUSTER_SIZE = 256
TOLERANCE, JOINT_TOLERANCE = 0.03, 0.08  # either way, for one load and for each of several

_COARSE_SIZE = 0.03  # the most that a cluster holds, in parts
_COARSE_NODES, _COARSE_NODES_PER_PART, _COARSE_EDGES = 1 << 16, 64, 1 << 22
_TRIES, _TRY_EDGES = 8, 1 << 19  # A small graph is worth several tries, and more cycles of refinement.
_CYCLES, _CYCLE_EDGES = 8, 1 << 23
_ANY_PART = np.empty(0, np.int16)


class Placement(BaseModel):
    """Arrays over all nodes, type after type, in the order they were read."""

    method: str
    count: int
    parts: Spill
    clusters: Spill
    graphs: Spill | None = None
    """For a set of small graphs, each one's part."""
    train: list[int]
    """How many training examples each part has."""


def place(work: Workspace, graph: Graph, config: PartitionConfig, seed: int, inputs: Any) -> Placement:
    """All node types are partitioned together. `inputs` identifies the graph."""
    simple = work.stage("adjacency", inputs, SimpleGraph, lambda: simple_graph(work, graph))
    degrees = simple.in_degrees.mapped()
    nodes, train = np.ones(len(degrees), bool), np.concatenate([n.in_training() for n in graph.nodes.values()])
    if graph.graphs is not None:
        members = np.concatenate([table.columns["graph"].mapped() for table in graph.nodes.values()])
        nodes, degrees, train = (np.bincount(members, load, len(graph.graphs)) for load in (nodes, degrees, train))
        train = graph.graphs.in_training() if graph.graphs.about.splits else train
    given = {"nodes": nodes, "edges": degrees, "train": train}
    loads = [given[name] for name in dict.fromkeys(config.balance) if given[name].any()] or [nodes]
    even = np.array([load.sum() / config.parts for load in loads])
    tolerance = TOLERANCE if len(loads) == 1 else JOINT_TOLERANCE
    # Loads are whole numbers. The quarter keeps rounding from deciding on which side of a limit one lies.
    least = np.minimum(np.ceil(even * (1 - tolerance + 1e-6)), np.floor(even)) - 0.25
    most = np.maximum(np.floor(even * (1 + tolerance - 1e-6)), np.ceil(even)) + 0.25
    limits = np.stack([least, most]) / even
    level = Level(work, simple, np.empty((len(nodes), len(loads)), np.float32))
    for kind, load in enumerate(loads):
        np.divide(load, even[kind], out=level.loads[:, kind], casting="unsafe")
    partitioner = _Partitioner(config.parts, limits, seed % 2**61)
    if graph.graphs is None:
        method, parts = partitioner.run(level, config.method)
        clusters = cluster(level, np.ones(len(level), np.float32), CLUSTER_SIZE, 3, partitioner.seed, parts)
        placed = {"parts": parts, "clusters": clusters}
    else:
        method, parts = "hash", partitioner.hashed(level)
        placed = {"parts": parts[members], "clusters": members, "graphs": parts}
    counts = np.bincount(parts[train > 0], train[train > 0], config.parts).astype(int).tolist()
    spills: dict[str, Any] = {name: work.spill().append(values) for name, values in placed.items()}
    return Placement(method=method, count=config.parts, train=counts, **spills)


@dataclass
class _Partitioner:
    count: int
    limits: np.ndarray
    seed: int

    def run(self, level: Level, method: str) -> tuple[str, np.ndarray]:
        budget = level.work.budget
        if method == "auto":
            method = "multilevel" if budget.library_bytes(len(level), level.edges) <= budget.spare else "streaming"
        if method == "hash" or self.count == 1 or len(level) <= self.count or not level.edges:
            return method, self.hashed(level)
        if method == "streaming":
            return method, self.streamed(level)
        require_library_memory(budget, len(level), level.edges)
        return method, self.in_memory(level)

    def hashed(self, level: Level) -> np.ndarray:
        """Deals the nodes out at random, and evens the loads without looking at an edge."""
        parts = np.resize(np.arange(self.count, dtype=np.int16), len(level))
        np.random.default_rng(self.seed).shuffle(parts)
        bare = replace(level, adjacency=collect(level.work, len(level), []))
        Refinement(bare, parts, self.count, self.limits, self.seed).run(0)
        bare.remove()
        return parts

    def in_memory(self, level: Level, given: Level | None = None) -> np.ndarray:
        """The best of a few tries by the library, which sees only the edges of `given`."""
        tries = []
        for attempt in range(min(_TRIES, 1 + _TRY_EDGES // level.edges)):
            with level.work.watch("partitioning"):
                parts = by_library(given or level, level.loads.mean(1), self.count, TOLERANCE, self.seed + attempt)
            refinement = self.refined(level, parts.astype(np.int16))
            tries.append((refinement.standing(), attempt, refinement.parts))
        return min(tries)[2]

    def streamed(self, level: Level, cap: float = _COARSE_SIZE) -> np.ndarray:
        """Contracts clusters until the library can take the graph, and refines on the way back."""
        budget = level.work.budget
        coarse = level.contracted(clusters := cluster(level, level.loads.mean(1), cap, 5, self.seed, _ANY_PART))
        most = max(_COARSE_NODES, _COARSE_NODES_PER_PART * self.count)
        if not coarse.edges or len(coarse) <= self.count:
            parts = self.hashed(coarse)
        elif len(coarse) > most or budget.library_bytes(2 * len(coarse), 0) > budget.spare:
            parts = self.streamed(coarse, cap if len(coarse) < 0.8 * len(level) else 2 * cap)
        else:
            edges = min(_COARSE_EDGES, budget.spare // budget.library_bytes(0, 2))
            parts = self.in_memory(coarse, thinned(coarse, edges, self.seed) if coarse.edges > edges else None)
        coarse.remove()
        return self.refined(level, parts[clusters]).parts

    def refined(self, level: Level, parts: np.ndarray) -> Refinement:
        refinement = Refinement(level, parts, self.count, self.limits, self.seed)
        refinement.run(min(_CYCLES, _CYCLE_EDGES // (level.edges + 8 * len(level))))
        return refinement
