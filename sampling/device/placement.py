"""Decides what a device keeps, and brings it each batch while the model works on the one before."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.device.copies import to_device
from sampling.device.features import DeviceFeatures
from sampling.device.topology import DeviceTopology, can_draw_on_device, list_topology_columns
from sampling.neighbors.blocks import Fanout
from sampling.neighbors.needs import Needs

_NUMBER_BYTES = 8  # A row that the device keeps also costs its node's number.


class Placement:
    """What one rank's device keeps of the graph: its edges in `topology`, and features in `rows`."""

    def __init__(
        self,
        graph: ShardedGraph,
        device: torch.device,
        room: int,
        features: Mapping[str, Column],
        needs: Needs,
        fanouts: Sequence[Fanout],
    ) -> None:
        """Spends `room` bytes: first on the edges, if they fit and `fanouts` are given, and then on features."""
        self.device = device
        self.topology = None
        if can_draw_on_device(graph, needs, fanouts):
            columns = [column for table in list_topology_columns(graph, needs) for column in table.values()]
            topology_bytes = sum(int(column.bounds[-1]) * column.row_bytes for column in columns)
            if topology_bytes <= room:
                self.topology = DeviceTopology(graph, needs, device)
                room -= topology_bytes
        feature_bytes = sum(column.num_local_rows * (_NUMBER_BYTES + column.row_bytes) for column in features.values())
        self.share = min(1.0, room / max(feature_bytes, 1))
        """The share of the host's feature rows that the device keeps."""
        self.rows = {
            ntype: DeviceFeatures(graph, ntype, column, int(self.share * column.num_local_rows), device)
            for ntype, column in features.items()
        }
        self.streams = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self.streams = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def __str__(self) -> str:
        features = f"{self.share:.0%} of its host's feature rows"
        return features if self.topology is None else f"{features}, and the edges"

    def deliver(self, make: Callable[[], Batch]) -> Batch:
        """Makes and copies a batch on a stream of its own. The calling thread waits for that, and not the model."""
        if self.streams is None:
            return make().moved(lambda tensor: to_device(tensor, self.device), self.device)
        copy_stream, model_stream = self.streams

        def move(tensor: Tensor) -> Tensor:
            tensor = to_device(tensor, self.device)
            tensor.record_stream(model_stream)  # Or its memory could be reused while the model still reads it.
            return tensor

        with torch.cuda.stream(copy_stream):
            batch = make().moved(move, self.device)
        copy_stream.synchronize()
        return batch
