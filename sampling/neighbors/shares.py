"""Lists an equal share of each node's in-edges, for inference that takes two hops a piece at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sampling.neighbors.draws import EdgeRequest, EdgeSampler, SampledEdges, _Choice
from sampling.spans import expand_ranges


@dataclass(frozen=True)
class ShareSampler(EdgeSampler):
    """Takes the share `index` of `count`, unscaled, so that the sums of the shares add up.

    Ranks that answer each other must take the same share.
    """

    index: int = 0
    count: int = 1
    wanted: Mapping[str, np.ndarray] | None = None
    """By type, a flag for each node that is asked about. The others get no edges. None stands for all."""

    def draw(self, requests: Sequence[EdgeRequest], are_local: bool = False) -> list[SampledEdges]:
        if self.wanted is not None:  # The flags travel to the nodes' hosts as tags.
            relations = self.graph.manifest.relations
            flags = [self.wanted[relations[request.relation].dst_type].astype(np.int64) for request in requests]
            requests = [request._replace(tags=tags) for request, tags in zip(requests, flags, strict=True)]
        return super().draw(requests, are_local)

    def _draw_uniformly(
        self, request: EdgeRequest, spans: np.ndarray, removed_spans: np.ndarray | None, num_visible: np.ndarray
    ) -> _Choice:
        assert removed_spans is None
        degrees = num_visible * (request.fanout != 0) * (1 if request.tags is None else request.tags)
        skipped = degrees * self.index // self.count
        num_taken = degrees * (self.index + 1) // self.count - skipped
        ones = np.ones(len(spans), np.float32)
        return _Choice(num_taken, expand_ranges(spans[:, 0] + skipped, num_taken), {}, {"inverse_probability": ones})
