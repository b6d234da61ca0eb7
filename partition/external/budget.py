"""Divides `partition.memory`, and refuses a build that memory or disk cannot hold.

Only arrays over the nodes are held whole, by every rank. All else passes through in chunks, whose size changes no
result.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from partition.errors import DataError
from partition.external.team import Team

MAX_NODES = 2**31 - 1

_PROGRAM_BYTES = 380 * 10**6  # Python and its libraries, while Numba compiles
_NODE_BYTES = 56
_COPIES = 6  # A chunk in flight takes this many times its size: its input, its order, its output.
_CHUNK_BYTES = (1 << 21, 1 << 26)  # least and most
_THREAD_BYTES = 1 << 26
_MAX_RUNS = 1024  # Merging reads from every sorted run for every chunk.
_LIBRARY_NODE_BYTES = 200
_LIBRARY_EDGE_BYTES = 64  # KaMinPar's peak, with a margin for graphs that coarsen badly


def usable_cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


@dataclass(frozen=True)
class Size:
    """A graph's size, known or estimated."""

    nodes: int = 0
    node_bytes: int = 0
    """The size of all the nodes' columns."""
    edges: int = 0
    """The number of rows, before any is mirrored."""
    edge_bytes: int = 0
    """The size of all the rows' data, without their ends."""
    relation_nodes: int = 0
    """The sum, over relations, of their destination types' nodes."""

    @property
    def sorted_bytes(self) -> int:
        """Returns how many bytes the largest sort writes."""
        return max(2 * (8 * self.edges + self.edge_bytes), self.node_bytes + 8 * self.nodes)

    def store_bytes(self, both_ways: bool) -> int:
        """Returns about how large the store will be. With `both_ways`, every edge is also stored in reverse."""
        directions = 2 if both_ways else 1
        return self.node_bytes + directions * (4 * self.edges + self.edge_bytes) + self._list_bytes(both_ways)

    def _list_bytes(self, both_ways: bool) -> int:
        directions = 2 if both_ways else 1
        return 17 * min(self.relation_nodes, 2 * directions * self.edges)

    def reused_bytes(self, both_ways: bool, num_parts: int, parts_at_once: int) -> int:
        """Returns how much of the scratch space the store takes over, if both are on one disk.

        A part's sorted runs are removed once it is merged, which makes room for its files. That does not hold for the
        `parts_at_once` that are being written, or for the offsets, which are staged first and then copied.
        """
        reusable = min(self.sorted_bytes, self.store_bytes(both_ways)) - self._list_bytes(both_ways)
        return max(reusable, 0) * max(num_parts - parts_at_once, 0) // num_parts

    def scratch_bytes(self, num_parts: int, num_ranks: int) -> int:
        """Returns the most scratch space that a rank uses at once.

        That is its share of the rows as read and of a sort's runs, one part's result, and two counts for every node.
        A sort's runs are removed as fast as its result grows.
        """
        read = self.node_bytes + 8 * self.edges + self.edge_bytes
        runs = self.sorted_bytes // min(num_ranks, num_parts)
        return read // num_ranks + runs + self.sorted_bytes // (2 * num_parts) + 16 * self.nodes


class Budget:
    """The memory that one rank of a build may use, and the threads and the size of a chunk that follow from it."""

    def __init__(self, memory: int, threads: int | None = None, team: Team | None = None) -> None:
        """`memory` is that of a host, which its ranks share. Collective: the smallest host sets the pace for all."""
        team = team or Team()
        self._num_ranks = team.size
        self.ranks_per_host = max(map(len, team.hosts))
        self._host_limit = team.min(min(memory, psutil.virtual_memory().total))
        self.limit = self._host_limit // self.ranks_per_host
        self._limit_source = "partition.memory is" if memory <= self._host_limit else "the machine has"
        self._most_threads = team.min(threads or max(usable_cores() // len(team.local_ranks), 1))
        self.size = Size()
        self._reserved: dict[str, int] = {}
        self.threads = 1
        self.chunk_bytes = _CHUNK_BYTES[0]

    @property
    def spare(self) -> int:
        """Returns the bytes that are left beside the program and its arrays over the nodes."""
        return self.limit - _PROGRAM_BYTES - _NODE_BYTES * self.size.nodes - sum(self._reserved.values())

    def plan(self, size: Size) -> None:
        """Sets the threads and the size of a chunk for this graph, or refuses it."""
        if size.nodes > MAX_NODES:
            raise DataError(f"the graph has {size.nodes:,} nodes; the limit is {MAX_NODES:,}")
        self.size = size
        least_chunk = max(_CHUNK_BYTES[0], size.sorted_bytes // (_MAX_RUNS * self._num_ranks))
        self.require(3 * _COPIES * least_chunk, f"a graph of {size.nodes:,} nodes and {size.edges:,} edges")
        threads_that_fit = self.spare // max(_THREAD_BYTES, _COPIES * least_chunk) - 2
        self.threads = max(1, min(self._most_threads, threads_that_fit))
        self.chunk_bytes = max(least_chunk, min(self.spare // (_COPIES * (self.threads + 2)), _CHUNK_BYTES[1]))

    def reserve(self, purpose: str, size: int) -> None:
        """Sets bytes aside for the rest of the build, once for each purpose, and plans the chunks anew."""
        if purpose not in self._reserved:
            self.require(size + 3 * _COPIES * _CHUNK_BYTES[0], f"a build with {purpose}")
            self._reserved[purpose] = size
            self.plan(self.size)

    def require(self, size: int, what: str, advice: str = "") -> None:
        """Refuses work that needs `size` bytes, if they are not spare. `what` names the work in the message."""
        if size > self.spare:
            need = format_bytes((self.limit - self.spare + size) * self.ranks_per_host)
            ranks = f" for a host's {self.ranks_per_host} ranks" if self.ranks_per_host > 1 else ""
            limit = f"{self._limit_source} {format_bytes(self._host_limit)}"
            raise DataError(f"{what} takes about {need} of memory{ranks}; {limit}{advice}")

    def library_bytes(self, nodes: int, edges: int) -> int:
        """Returns KaMinPar's peak memory on such a graph, for each rank. `edges` counts each direction.

        One rank of a host runs it while the others wait, and so it has what they all can spare.
        """
        return (_LIBRARY_NODE_BYTES * nodes + _LIBRARY_EDGE_BYTES * edges) // self.ranks_per_host


def require_disk(needs: dict[str, tuple[Path, int]], reused: int = 0) -> None:
    """Refuses a build that a disk cannot hold. `needs` has, for each purpose, a folder and the bytes for it.

    Purposes that share a disk use `reused` bytes of it one after the other, so those count once.
    """
    disks: dict[int, dict[str, tuple[Path, int]]] = {}
    for purpose, (folder, size) in needs.items():
        folder = next(path for path in (folder, *folder.parents) if path.exists())
        disks.setdefault(folder.stat().st_dev, {})[purpose] = folder, size
    for uses in disks.values():
        folder = next(iter(uses.values()))[0]
        free = shutil.disk_usage(folder).free
        sizes = [size for _, size in uses.values()]
        if max(sum(sizes) - reused, *sizes) > free:
            parts = " and ".join(f"{format_bytes(size)} for {purpose}" for purpose, (_, size) in uses.items())
            raise DataError(
                f"the build takes about {parts}, but the disk of {folder} has {format_bytes(free)} free; "
                "partition.scratch puts the scratch files on another"
            )
