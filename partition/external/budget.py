"""Divides `partition.memory`, and refuses a build that memory or disk cannot hold.

Only arrays over the nodes are held whole. All else passes through in chunks, whose size changes no result.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from partition.errors import DataError

MAX_NODES = 2**31 - 1

_PROGRAM_BYTES = 380 * 10**6  # Python and its libraries, while Numba compiles
_NODE_BYTES = 56
_COPIES = 6  # A chunk in flight takes this many times its size: its input, its order, its output.
_CHUNK_BYTES = (1 << 21, 1 << 26)  # least and most
_THREAD_BYTES = 1 << 26
_MAX_RUNS = 1024  # Merging reads from every sorted run for every chunk.
_LIBRARY_NODE_BYTES, _LIBRARY_EDGE_BYTES = 200, 64  # KaMinPar's peak, with a margin for graphs that coarsen badly


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


@dataclass(frozen=True)
class Size:
    """A graph's size, known or estimated."""

    nodes: int = 0
    node_bytes: int = 0
    """Of all the nodes' columns."""
    edges: int = 0
    """Rows, before any is mirrored."""
    edge_bytes: int = 0
    """Of all the rows' data, without their ends."""
    relation_nodes: int = 0
    """The sum, over relations, of their destination types' nodes."""

    @property
    def sorted_bytes(self) -> int:
        """What the largest sort writes."""
        return max(2 * (8 * self.edges + self.edge_bytes), self.node_bytes + 8 * self.nodes)

    def store_bytes(self, both_ways: bool) -> int:
        return self.node_bytes + (1 + both_ways) * (4 * self.edges + self.edge_bytes) + 17 * self.relation_nodes

    def scratch_bytes(self, both_ways: bool) -> int:
        """The rows as read, a sort's runs, and its result."""
        read = self.node_bytes + 8 * self.edges + self.edge_bytes
        return read + self.sorted_bytes + max(8 * self.edges, self.store_bytes(both_ways) - self.node_bytes)


class Budget:
    def __init__(self, memory: int, threads: int | None = None) -> None:
        machine = psutil.virtual_memory().total
        self.limit: int = min(memory, machine)
        self._named = "partition.memory is" if memory <= machine else "the machine has"
        self._most_threads = threads or usable_cores()
        self.size, self.threads, self.chunk_bytes = Size(), 1, _CHUNK_BYTES[0]

    @property
    def spare(self) -> int:
        return self.limit - _PROGRAM_BYTES - _NODE_BYTES * self.size.nodes

    def plan(self, size: Size) -> None:
        """Sets the threads and the size of a chunk for this graph, or refuses it."""
        if size.nodes > MAX_NODES:
            raise DataError(f"the graph has {size.nodes:,} nodes; the limit is {MAX_NODES:,}")
        self.size = size
        least = max(_CHUNK_BYTES[0], size.sorted_bytes // _MAX_RUNS)
        self.require(3 * _COPIES * least, f"a graph of {size.nodes:,} nodes and {size.edges:,} edges")
        fitting = self.spare // max(_THREAD_BYTES, _COPIES * least) - 2
        self.threads = max(1, min(self._most_threads, fitting))
        self.chunk_bytes = max(least, min(self.spare // (_COPIES * (self.threads + 2)), _CHUNK_BYTES[1]))

    def require(self, size: int, what: str, advice: str = "") -> None:
        if size > self.spare:
            need = self.limit - self.spare + size
            raise DataError(f"{what} takes about {amount(need)} of memory; {self._named} {amount(self.limit)}{advice}")

    def library_bytes(self, nodes: int, edges: int) -> int:
        """`edges` counts each direction."""
        return _LIBRARY_NODE_BYTES * nodes + _LIBRARY_EDGE_BYTES * edges


def require_disk(needs: dict[str, tuple[Path, int]]) -> None:
    """`needs` holds, for each purpose, a folder and the bytes that will be written there."""
    disks: dict[int, dict[str, tuple[Path, int]]] = {}
    for purpose, (folder, size) in needs.items():
        folder = next(path for path in (folder, *folder.parents) if path.exists())
        disks.setdefault(folder.stat().st_dev, {})[purpose] = folder, size
    for uses in disks.values():
        folder = next(iter(uses.values()))[0]
        if sum(size for _, size in uses.values()) > (free := shutil.disk_usage(folder).free):
            parts = " and ".join(f"{amount(size)} for {purpose}" for purpose, (_, size) in uses.items())
            raise DataError(
                f"the build takes about {parts}, but the disk of {folder} has {amount(free)} free; "
                "partition.scratch puts the scratch files on another"
            )
