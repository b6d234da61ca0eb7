"""How large a pass's chunks may be, and how much of its states a GPU may keep."""

import math

import torch

from sampling.data.chunks import Chunk, Chunker
from sampling.data.shards import ShardedGraph
from sampling.device.copies import measure_free_memory
from sampling.device.pipeline import PIECE_BYTES, ChunkPipeline

_MAX_DEVICE_CHUNK_BYTES = 1 << 34  # No tensor of such a chunk has 2**31 elements, which some kernels could not index.
_MAX_IN_PLACE_GROWTH = 4
_HOST_NODE_BYTES = 256
_HOST_EDGE_BYTES = 64
_HOST_COPIES = 4  # Two chunks are on their way at once, and torch rounds a pinned buffer up to a power of two.


class PassBudget:
    """On a CPU a chunk is computed inside the host's budget.

    On a GPU it is computed inside a quarter of the free memory, and states may take half. The host's budget then
    bounds only what passes through the host: a chunk's edges and its results.
    """

    def __init__(
        self, graph: ShardedGraph, memory: int, device: torch.device, result_width: int, has_halo: bool
    ) -> None:
        """`memory` is the budget of each host, and `result_width` that of the widest row which a chunk may give.

        A pass that `has_halo` holds copies of the other hosts' rows that one hop reads.
        """
        self._has_halo = has_halo
        self._graph = graph
        self._chunker = Chunker(graph, memory)
        self.host_bytes = self._chunker.budget
        """What this rank may hold on the host for one piece of work."""
        self.pipeline = ChunkPipeline(device, min(PIECE_BYTES, self.host_bytes // _HOST_COPIES))
        self.state_room = 0
        """The bytes of states that this rank's GPU may keep."""
        num_fitting = memory // (4 * graph.ranks.local_size * max(self.host_bytes, 1))
        self.in_place_growth = 1 if self.pipeline.is_gpu else min(max(num_fitting, 1), _MAX_IN_PLACE_GROWTH)
        """How many chunks the budget has room to join, for a layer so fast that setting each one up would show."""
        self._weight_of_host_byte = 0.0
        if self.pipeline.is_gpu:
            free = measure_free_memory(device)
            self.state_room = free // 2
            self._chunker.budget = min(free // 4, _MAX_DEVICE_CHUNK_BYTES)
            self._weight_of_host_byte = self._chunker.budget * 4 * graph.ranks.local_size / memory
        edge_width = max([0, *(relation.features.width for relation in graph.manifest.relations if relation.features)])
        self._host_node_bytes = _HOST_NODE_BYTES + 4 * _HOST_COPIES * result_width
        self._host_edge_bytes = _HOST_EDGE_BYTES + 4 * _HOST_COPIES * edge_width

    def cut(
        self,
        ntype: str,
        node_bytes: int,
        edge_bytes: int = 0,
        reach: int = 1,
        runs: list[range] | None = None,
        list_bytes: int = 0,
    ) -> list[Chunk]:
        """Works like `Chunker.cut`. `reach` is how many edges lie behind each in-edge, over all the hops."""
        node_cost = self._weigh(node_bytes, self._host_node_bytes)
        edge_cost = self._weigh_edge(edge_bytes, reach) if edge_bytes else 0
        return self._chunker.cut(ntype, node_cost, edge_cost, runs, reach * self._weigh(list_bytes, _HOST_NODE_BYTES))

    def cut_evenly(self, ntype: str, edge_bytes: int, reach: int, runs: list[range] | None) -> list[Chunk]:
        """Works like `cut`, where `reach` edges lie behind each node, whatever its degree."""
        return self._chunker.cut(ntype, self._weigh_field(edge_bytes, reach), 0, runs)

    def count_nodes(self, edge_bytes: int, reach: int) -> int:
        """Returns how many such nodes fit in a chunk."""
        return max(1, self._chunker.budget // self._weigh_field(edge_bytes, reach))

    def _weigh_field(self, edge_bytes: int, reach: int) -> int:
        return self._weigh_edge(edge_bytes, reach) + self._weigh(0, self._host_node_bytes)

    def _weigh_edge(self, edge_bytes: int, reach: int) -> int:
        # Other hosts' rows arrive all at once, in this host's memory.
        fetches_remote_rows = self._graph.is_multi_host and (reach > 1 or not self._has_halo)
        return reach * self._weigh(edge_bytes, edge_bytes if fetches_remote_rows else self._host_edge_bytes)

    def _weigh(self, computing_bytes: int, host_bytes: int) -> int:
        """Returns one cost that keeps a chunk inside both budgets."""
        return max(computing_bytes, math.ceil(host_bytes * self._weight_of_host_byte))
