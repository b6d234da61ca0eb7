"""The edges that a GPU keeps: all of them if they fit, and otherwise its share of its host's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from partition.errors import DataError
from sampling.data.column import Column
from sampling.data.placement import replicate_lists
from sampling.data.shards import ShardedGraph
from sampling.device.copies import allocate_rows, to_device
from sampling.device.route import assign_servers
from sampling.neighbors.draws import EdgeRequest, EdgeSampler
from sampling.spans import expand_ranges, offsets_of, span_lengths

_ROWS_AT_ONCE = 1 << 22
_NODE_BYTES = 8 + 4 + 4 + 1 + 2 + 4  # a start, a count, a degree, a loop, a server, and a slot for relabelling


@dataclass
class DeviceRelation:
    """One relation on one GPU. Every GPU has a row for every destination, so any of them can size a draw."""

    starts: Tensor
    """Where each node's edges begin in `columns`, if this GPU serves the node."""
    counts: Tensor
    degrees: Tensor
    loops: Tensor
    """These three are each node's number of visible in-edges, its weighted in-degree, and whether it has a loop."""
    columns: dict[str, Tensor]
    """`src` and the edges' data, for the nodes that this GPU serves."""
    servers: Tensor | None
    """The rank that serves each node, or None if this GPU has all the edges."""
    removed: Tensor | None = None
    """The sorted rows of `columns` that the current step must pass over."""


@dataclass
class Removal:
    """The edges of a relation that one step must not see, as link prediction hides its targets."""

    dst: np.ndarray
    positions: np.ndarray
    """For each of those edges, in order, its destination, and its position among that node's edges."""
    nodes: np.ndarray
    counts: np.ndarray
    degrees: np.ndarray
    loops: np.ndarray
    """The distinct destinations, and what `DeviceRelation` must say of them without those edges."""


class DeviceTopology:
    """Building it is collective."""

    def __init__(self, graph: ShardedGraph, edge_data: Sequence[str], device: torch.device, is_split: bool) -> None:
        """If `is_split`, the GPUs of a host each keep the edges of some of its nodes, and ask one another."""
        self.graph = graph
        self.device = device
        self._servers = {ntype: assign_servers(graph, ntype, graph.has_all_edges) for ntype in graph.ntypes if is_split}
        on_device = {ntype: to_device(servers, device) for ntype, servers in self._servers.items()}
        self.relations = [
            self._upload_relation(index, edge_data, on_device.get(relation.dst_type))
            for index, relation in enumerate(graph.manifest.relations)
        ]

    def _upload_relation(self, index: int, edge_data: Sequence[str], servers: Tensor | None) -> DeviceRelation:
        graph = self.graph
        relation = graph.manifest.relations[index]
        (lists,) = replicate_lists(graph, [graph.lists[index]])
        nodes = np.arange(lists.node_bounds[-1])
        first_edges, stops = lists.by_node(lists.spans).take(nodes).T
        counts = stops - first_edges
        num_served = counts if servers is None else counts * (self._servers[relation.dst_type] == graph.ranks.rank)
        starts = offsets_of(num_served)

        stored = _list_edge_columns(graph, index, edge_data)
        columns = {name: allocate_rows(column, int(starts[-1]), self.device) for name, column in stored.items()}
        num_sources = graph.manifest.node_type(relation.src_type).count
        with graph.ranks.fail_together():
            for rows, edges in _list_edges_in_chunks(first_edges, starts):
                for name, column in stored.items():
                    values = column.take(edges)
                    if name == "src" and not 0 <= values.min() <= values.max() < num_sources:
                        raise DataError("the store is damaged: it refers to a node that it does not have")
                    columns[name][rows] = torch.from_numpy(values)

        return DeviceRelation(
            starts=torch.from_numpy(starts).to(self.device),
            counts=torch.from_numpy(counts.astype(np.int32)).to(self.device),
            degrees=torch.from_numpy(lists.by_node(lists.in_degree).take(nodes)).to(self.device),
            loops=torch.from_numpy(lists.by_node(lists.looped).take(nodes)).to(self.device),
            columns=columns,
            servers=servers,
        )

    @contextmanager
    def without(self, removals: dict[int, Removal]) -> Iterator[None]:
        """Inside the block, these edges of each relation are not drawn, and count in no degree."""
        originals = []
        try:
            for index, removal in removals.items():
                relation = self.relations[index]
                nodes = to_device(removal.nodes, self.device)
                for name in ("counts", "degrees", "loops"):
                    table = getattr(relation, name)
                    originals.append((table, nodes, table.index_select(0, nodes)))
                    table.index_copy_(0, nodes, to_device(getattr(removal, name), self.device))
                relation.removed = self._find_removed_rows(index, removal)
            yield
        finally:
            for table, nodes, values in originals:
                table.index_copy_(0, nodes, values)
            for relation in self.relations:
                relation.removed = None

    def _find_removed_rows(self, index: int, removal: Removal) -> Tensor | None:
        edges = np.stack([removal.dst, removal.positions])
        if self._servers:
            servers = self._servers[self.graph.manifest.relations[index].dst_type]
            edges = np.ascontiguousarray(edges[:, servers[removal.dst] == self.graph.ranks.rank])
        if not edges.size:
            return None
        dst, positions = to_device(edges, self.device)
        return self.relations[index].starts.index_select(0, dst) + positions


def estimate_topology_bytes(graph: ShardedGraph, edge_data: Sequence[str], is_split: bool) -> int:
    """Returns what a `DeviceTopology` would take of this rank's GPU."""
    ranks = graph.ranks
    total = 0
    for index, relation in enumerate(graph.manifest.relations):
        lists = graph.lists[index]
        num_edges = 0
        for part, spans in lists.spans.pieces.items():
            lengths = span_lengths(spans)
            if is_split:
                nodes = lists.find_nodes(np.arange(*lists.bounds[part : part + 2]))
                lengths = lengths[nodes % ranks.local_size == ranks.local_rank]
            num_edges += int(lengths.sum())
        total += num_edges * sum(column.row_bytes for column in _list_edge_columns(graph, index, edge_data).values())
        total += _NODE_BYTES * graph.manifest.node_type(relation.dst_type).count
    return total


def describe_removals(sampler: EdgeSampler) -> dict[int, Removal]:
    """Describes the edges that the sampler's filter removes, on all the hosts. Collective."""
    graph = sampler.graph
    removals = {}
    for index, edges in sorted(sampler.edge_filter.removed.items()):
        edges = graph.local_rows(graph.edges(index), edges)
        _, dst = graph.edge_endpoints(index, edges)
        positions = edges - graph.spans[index].take(dst)[:, 0]
        (draw,) = sampler.draw([EdgeRequest(index, dst, fanout=0)], are_local=True)
        # Float64 holds each of these exactly, so they can travel as one table.
        table = np.stack([dst, positions, *(draw.nodes[name] for name in ("count", "degree", "looped"))], 1)
        if graph.is_multi_host:
            table = np.unique(np.concatenate(sampler.channel.gather(graph.ranks.local_slice(table))), axis=0)
        if len(table):
            dst, positions = table[:, :2].astype(np.int64).T
            nodes, rows = np.unique(dst, return_index=True)
            counts, degrees, loops = table[rows, 2:].T
            removals[index] = Removal(
                dst, positions, nodes, counts.astype(np.int32), degrees.astype(np.float32), loops.astype(np.uint8)
            )
    return removals


def _list_edge_columns(graph: ShardedGraph, index: int, edge_data: Sequence[str]) -> dict[str, Column]:
    names = ["src", *(name for name in edge_data if name in graph.manifest.relations[index].columns)]
    return {name: graph.edge_column(index, name) for name in names}


def _list_edges_in_chunks(first_edges: np.ndarray, starts: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields ranges of the device's rows, and the stored edges that go there. A hub may span several ranges."""
    for first in range(0, int(starts[-1]), _ROWS_AT_ONCE):
        last = min(first + _ROWS_AT_ONCE, int(starts[-1]))
        nodes = slice(np.searchsorted(starts, first, "right") - 1, np.searchsorted(starts, last))
        bounds = starts[nodes.start : nodes.stop + 1].clip(first, last)
        yield slice(first, last), expand_ranges(first_edges[nodes] + bounds[:-1] - starts[nodes], np.diff(bounds))
