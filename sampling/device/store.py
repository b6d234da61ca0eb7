"""What one rank's GPU keeps of the graph, and how a batch is made there while the model works on the one before."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from partition.mixing import random_key
from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.learnable import EmbeddingTable
from sampling.data.pages import find_usable_memory
from sampling.data.row_routes import RowRequest, group_on_device
from sampling.data.row_shards import RowShards
from sampling.data.shards import ShardedGraph
from sampling.device.blocks import DeviceBlockSampler, DeviceFrontier
from sampling.device.features import DIRECTORY_BYTES, SplitFeatures, WholeFeatures
from sampling.device.reads import PaddedNodes, Reader
from sampling.device.topology import DeviceTopology, describe_removals, estimate_topology_bytes
from sampling.distributed.channel import Channel
from sampling.distributed.order import LOADER_THREAD
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.needs import Needs

_MOST_RELATIONS = 64  # A GPU keeps rows for every node in every relation, and launches kernels for each relation.
_PINNED_SHARE = 0.5  # of a host's usable memory


class DeviceStore:
    """Building it, and every method, is collective. All ranks make the same choices, from the least room of any."""

    def __init__(
        self,
        graph: ShardedGraph,
        features: Mapping[str, Column],
        needs: Needs,
        device: torch.device,
        room: int,
        wants_edges: bool,
    ) -> None:
        """Spends `room` bytes of the device: first on the edges, if they are wanted and fit, and then on features."""
        self.graph = graph
        self.device = device
        self.sampler: DeviceBlockSampler | None = None
        self.features: dict[str, WholeFeatures | SplitFeatures] = {}
        self._notes = {"edges": "none of the edges", "features": "none of the features"}
        self._is_split = False
        if wants_edges and len(graph.lists) <= _MOST_RELATIONS and not (needs.positions or needs.out_degrees):
            room -= self._place_edges(needs, room)
        if features:
            self._place_features(features, room)
        LOADER_THREAD.has_device_collectives = self._is_split and graph.ranks.size > 1
        torch.get_device_module(device).synchronize()  # The loader's stream does not wait for the uploads.

    def __str__(self) -> str:
        return "{edges}, and {features}".format(**self._notes)

    def _holds_everywhere(self, condition: bool) -> bool:
        return not self.graph.ranks.main.any(not condition)

    def _place_edges(self, needs: Needs, room: int) -> int:
        """Returns the bytes that it has spent."""
        graph = self.graph
        for is_split in (False, True) if graph.has_all_edges else (True,):
            num_bytes = estimate_topology_bytes(graph, needs.edge_data, is_split)
            if self._holds_everywhere(num_bytes <= room):
                topology = DeviceTopology(graph, needs.edge_data, self.device, is_split)
                self.sampler = DeviceBlockSampler(topology, needs.source_degrees)
                self._notes["edges"] = "its share of its host's edges" if is_split else "all the edges"
                self._is_split |= is_split
                return num_bytes
        return 0

    def _place_features(self, features: Mapping[str, Column], room: int) -> None:
        graph = self.graph
        is_on_host = not graph.is_multi_host or all(column.is_replicated for column in features.values())
        if self._holds_everywhere(is_on_host and sum(column.num_bytes for column in features.values()) <= room):
            self.features = {ntype: WholeFeatures(column, self.device) for ntype, column in features.items()}
            self._notes["features"] = "all the features"
            return

        room -= sum(DIRECTORY_BYTES * int(column.bounds[-1]) for column in features.values())
        if not self._holds_everywhere(room > 0):
            return
        split = {ntype: SplitFeatures(graph, ntype, column) for ntype, column in features.items()}
        num_bytes = max(1, sum(rows.num_bytes for rows in split.values()))
        pinned_room = _PINNED_SHARE * find_usable_memory() / graph.ranks.local_size
        device_share = min(1.0, room / num_bytes)
        pinned_share = pinned_room / num_bytes
        with graph.ranks.fail_together():
            for rows in split.values():
                rows.upload(self.device, device_share, pinned_share)
        self.features = dict(split)
        self._is_split = True
        self._notes["features"] = f"{device_share:.0%} of its share of its host's features"
        if device_share < 1:
            self._notes["features"] += f", with {min(pinned_share, 1 - device_share):.0%} more in pinned memory"

    def can_draw(self, batch: Batch, fanouts: Sequence[Fanout]) -> bool:
        """Returns whether `sample_and_fetch` can take the place of uniform draws on the host."""
        is_plain = batch.times is None and batch.edge_filter.subgraph is None
        return self.sampler is not None and is_plain and len(fanouts) > 1 and self.sampler.can_draw(fanouts)

    def sample_and_fetch(
        self,
        batch: Batch,
        host: BlockSampler,
        fanouts: Sequence[Fanout],
        key: int,
        tables: Mapping[str, EmbeddingTable],
    ) -> None:
        """Sets the batch's blocks and inputs, the features that the device keeps, and its requests to such `tables`.

        The seeds' own hop is drawn by `host`. It is by far the smallest, and sizing it on the device would be a wait.
        """
        assert self.sampler is not None
        channel = host.edge_sampler.channel
        reader = Reader(self.device)
        first_block, reached = host.sample_block(batch.seeds, fanouts[0], random_key(key, 0), distinct=True)
        frontier = {ntype: PaddedNodes.from_host(nodes, self.device) for ntype, nodes in reached.items()}
        assemblers = []
        with self.sampler.topology.without(describe_removals(host.edge_sampler)):
            for hop in range(1, len(fanouts)):
                assemble, frontier = self.sampler.sample_block(
                    frontier, fanouts[hop], random_key(key, hop), channel, reader
                )
                assemblers.append(assemble)
            inputs = {ntype: reader.request(nodes.padded) for ntype, nodes in frontier.items()}
            requests = {
                ntype: _request_rows(table.shards, frontier[ntype], channel, reader)
                for ntype, table in tables.items()
                if table.is_on_gpu
            }
            batch.features |= self._gather(frontier, channel, reader)
            batch.embedding_requests |= {ntype: finish() for ntype, finish in requests.items()}
            batch.blocks = [*(assemble() for assemble in reversed(assemblers)), first_block]
        batch.inputs = {ntype: inputs[ntype]()[: int(nodes.count())] for ntype, nodes in frontier.items()}

    def fetch(self, batch: Batch, channel: Channel) -> None:
        """Sets the features that the device keeps, for a batch that the host has sampled."""
        inputs = {ntype: PaddedNodes.from_host(batch.inputs[ntype], self.device) for ntype in self.features}
        batch.features |= self._gather(inputs, channel, Reader(self.device))

    def _gather(self, inputs: DeviceFrontier, channel: Channel, reader: Reader) -> dict[str, Tensor]:
        requests = {ntype: rows.request(inputs[ntype], channel, reader) for ntype, rows in self.features.items()}
        return {ntype: gather() for ntype, gather in requests.items()}


def _request_rows(shards: RowShards, nodes: PaddedNodes, channel: Channel, reader: Reader) -> Callable[[], RowRequest]:
    """Starts to group nodes by their ranks. The function that it returns reads the counts, in the reader's one wait."""
    if channel.size == 1:
        return lambda: RowRequest(nodes.trim())
    rows, places, starts = group_on_device(shards, nodes.padded)
    read_starts = reader.request(starts)

    def finish() -> RowRequest:
        request = RowRequest(nodes.trim(rows), np.diff(read_starts()), nodes.trim(places))
        request.announce(channel)
        return request

    return finish
