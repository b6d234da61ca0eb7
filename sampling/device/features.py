"""Feature rows that stay on the device."""

import numpy as np
import torch
from torch import Tensor

from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.device.copies import to_device, upload_column
from sampling.distributed.channel import Channel
from sampling.spans import span_lengths


class DeviceFeatures:
    """Keeps `count` of one type's local feature rows on a device.

    If that is not all of them, it keeps the nodes with the most edges, which samples reach most often.
    """

    def __init__(self, graph: ShardedGraph, ntype: str, column: Column, count: int, device: torch.device) -> None:
        self.graph = graph
        self.column = column
        nodes = graph.local_nodes(ntype)
        if count < len(nodes):
            degrees = np.zeros(len(nodes), np.int64)
            for relation in graph.relations_into(ntype):
                degrees += span_lengths(graph.spans[relation].take(nodes))
            nodes = np.sort(nodes[np.argpartition(-degrees, count)[:count]])
        self.rows = upload_column(column, device, nodes)
        has_all_rows = len(nodes) == column.bounds[-1] and not graph.is_multi_host
        self.nodes = None if has_all_rows else to_device(nodes, device)
        """The sorted nodes that `rows` holds, or None if it holds them all."""

    def gather(self, nodes: np.ndarray, channel: Channel) -> Tensor:
        """Returns any nodes' rows in float32, and reads those that the device lacks from the store. Collective."""
        wanted = to_device(nodes, self.rows.device)
        if self.nodes is None:
            return self.rows.index_select(0, wanted).float()
        if len(self.nodes):
            slots = torch.searchsorted(self.nodes, wanted).clamp(max=len(self.nodes) - 1)
            rows = self.rows.index_select(0, slots)
            missing = (self.nodes[slots] != wanted).nonzero()[:, 0]
        else:
            rows = self.rows.new_empty(len(nodes), *self.column.shape)
            missing = torch.arange(len(nodes)).to(wanted)
        missing_rows = self.graph.read(self.column, nodes[missing.cpu().numpy()], channel)
        return rows.index_copy_(0, missing, to_device(missing_rows, rows.device)).float()
