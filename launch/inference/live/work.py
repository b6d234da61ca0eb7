"""The limit on what one request may read."""

from dataclasses import dataclass, field

from partition.errors import DataError
from sampling.neighbors.draws import ALL, EdgeRequest, EdgeSampler, SampledEdges
from sampling.spans import span_lengths


class TooMuchWork(DataError):
    """A request is past one of the server's limits."""


@dataclass
class WorkMeter:
    """Counts the nodes and edges that one request reads, each time before it reads them."""

    limit: int
    spent: int = 0

    def count(self, amount: int) -> None:
        self.spent += amount
        if self.spent > self.limit:
            raise TooMuchWork(
                f"the answer would read over {self.limit:,} nodes and edges (serve.max_work); "
                "ask for fewer ids, or send fewer edges"
            )


@dataclass(frozen=True)
class MeteredEdgeSampler(EdgeSampler):
    """Takes in-edges as `EdgeSampler` does, unless they are too many. It counts those that are too late, too."""

    meter: WorkMeter = field(kw_only=True)

    def _draw_local(self, request: EdgeRequest) -> SampledEdges:
        lengths = span_lengths(self.graph.spans[request.relation].take(request.nodes))
        if request.fanout != ALL:
            lengths = lengths.clip(max=request.fanout)
        self.meter.count(int(lengths.sum()))
        return super()._draw_local(request)
