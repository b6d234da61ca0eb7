"""Cluster-GCN (Chiang et al., 2019): a step's subgraph is a few of the clusters that the store was built with."""

from dataclasses import dataclass

import numpy as np

from partition.mixing import random_key
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples
from sampling.examples.schedules import ORDER, Schedule
from sampling.kernels import permutation_slice
from sampling.neighbors.filters import Subgraph
from sampling.samplers.base import Batching, register_sampler
from sampling.samplers.subgraph import SubgraphSampler, SubgraphSchedule
from sampling.spans import expand_spans

_MAX_HOPS_TO_DRAW = 4  # Beyond these, even the least fanouts reach most of a graph.


@register_sampler("cluster")
class ClusterSampler(SubgraphSampler):
    """Trains on a few clusters at a time. Degrees are those inside the subgraph."""

    def priority(self) -> int:
        is_deep = sum(self.demands.hops) > _MAX_HOPS_TO_DRAW
        has_real_clusters = self.manifest.method != "hash"
        is_suitable = is_deep and has_real_clusters and self.demands.level == "node" and not self.config.fanouts
        return 2 if is_suitable else 0

    def find_obstacle(self) -> str | None:
        if len(self.manifest.node_types) > 1:
            return "a store's clusters each hold one node type"
        return super().find_obstacle()

    def build_schedule(self, examples: Examples, graph: ShardedGraph, batching: Batching) -> Schedule:
        size = self.subgraph_size(examples, batching.batch_size)
        return ClusterSchedule(examples, size, batching.seed, batching.share)


@dataclass
class ClusterSchedule(SubgraphSchedule):
    """An epoch shuffles the store's clusters, and deals them out evenly among its steps."""

    def __post_init__(self) -> None:
        graph = self.examples.graph
        local_starts = [graph.store.table(part, "clusters")["start"].to_numpy() for part in graph.parts]
        starts = graph.ranks.main.union(graph.ranks.local_slice(np.concatenate([EMPTY, *local_starts])))
        self._bounds = np.append(starts, graph.num_nodes)
        self._num_clusters = len(starts)

    @property
    def steps_per_epoch(self) -> int:
        return min(super().steps_per_epoch, self._num_clusters)

    def draw_subgraph(self, step: int, channel: Channel) -> Subgraph:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = self._num_clusters * step_in_epoch // self.steps_per_epoch
        last = self._num_clusters * (step_in_epoch + 1) // self.steps_per_epoch
        clusters = np.sort(permutation_slice(first, last, self._num_clusters, random_key(self.seed, ORDER, epoch)))
        nodes = expand_spans(np.stack([self._bounds[clusters], self._bounds[clusters + 1]], 1))
        return Subgraph({self.examples.graph.ntypes[0]: nodes}, norm="subgraph")
