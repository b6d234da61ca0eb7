"""Decides what a device keeps, and brings it each batch while the model works on the one before."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.shards import ShardedGraph
from sampling.device.copies import sent
from sampling.device.features import HotRows
from sampling.device.topology import Topology, can_draw, columns_of
from sampling.neighbors.blocks import Fanout
from sampling.neighbors.needs import Needs

_NUMBER_BYTES = 8


class Placement:
    def __init__(
        self,
        graph: ShardedGraph,
        device: torch.device,
        room: int,
        features: Mapping[str, Column],
        needs: Needs,
        fanouts: Sequence[Fanout],
    ) -> None:
        """Of `room` bytes the edges come first, if they fit and there are `fanouts` of uniform draws."""
        self.device, self.topology = device, None
        if can_draw(graph, needs, fanouts):
            size = sum(int(c.bounds[-1]) * c.row_bytes for own in columns_of(graph, needs) for c in own.values())
            if size <= room:
                self.topology, room = Topology(graph, needs, device), room - size
        counts = {kind: sum(map(len, column.pieces.values())) for kind, column in features.items()}
        wanted = sum(counts[kind] * (_NUMBER_BYTES + column.row_bytes) for kind, column in features.items())
        self.share = min(1.0, room / max(wanted, 1))
        self.rows = {
            kind: HotRows(graph, kind, column, int(self.share * counts[kind]), device)
            for kind, column in features.items()
        }
        self.streams = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self.streams = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def __str__(self) -> str:
        return f"{self.share:.0%} of its host's feature rows" + ", and the edges" * (self.topology is not None)

    def deliver(self, make: Callable[[], Batch]) -> Batch:
        """Makes and copies a batch on a stream of its own. The calling thread waits for that, and not the model."""
        if self.streams is None:
            return make().moved(lambda tensor: sent(tensor, self.device), self.device)
        side, main = self.streams

        def move(tensor: Tensor) -> Tensor:
            tensor = sent(tensor, self.device)
            tensor.record_stream(main)  # Or its memory could be reused while the model still reads it.
            return tensor

        with torch.cuda.stream(side):
            batch = make().moved(move, self.device)
        side.synchronize()
        return batch
