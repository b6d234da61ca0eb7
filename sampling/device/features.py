"""Feature rows that stay on the device."""

import numpy as np
import torch
from torch import Tensor

from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.device.copies import resident, sent
from sampling.distributed.channel import Channel
from sampling.spans import span_lengths


class HotRows:
    """All of the host's rows of one type or, of those, the `count` with the most edges, which samples reach most."""

    def __init__(self, graph: ShardedGraph, kind: str, column: Column, count: int, device: torch.device) -> None:
        self.graph, self.column, nodes = graph, column, graph.local_nodes(kind)
        if count < len(nodes):
            into = [i for i, relation in enumerate(graph.manifest.relations) if relation.dst_type == kind]
            degrees = sum((span_lengths(graph.spans[i].take(nodes)) for i in into), np.zeros(len(nodes), np.int64))
            nodes = np.sort(nodes[np.argpartition(-degrees, count)[:count]])
        self.rows = resident(column, device, nodes)
        self.numbers = None if len(nodes) == column.bounds[-1] and not graph.is_multi_host else sent(nodes, device)

    def gather(self, nodes: np.ndarray, channel: Channel) -> Tensor:
        """Any nodes' rows, in float32. Collective."""
        wanted = sent(nodes, self.rows.device)
        if self.numbers is None:
            return self.rows.index_select(0, wanted).float()
        if len(self.numbers):
            slots = torch.searchsorted(self.numbers, wanted).clamp(max=len(self.numbers) - 1)
            found, missing = self.rows.index_select(0, slots), (self.numbers[slots] != wanted).nonzero()[:, 0]
        else:
            found, missing = self.rows.new_empty(len(nodes), *self.column.shape), torch.arange(len(nodes)).to(wanted)
        others = self.graph.read(self.column, nodes[missing.cpu().numpy()], channel)
        return found.index_copy_(0, missing, sent(others, found.device)).float()
