"""Samplers that draw nothing: the whole graph at every step, or a batch of a set's small graphs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sampling.batch import Batch
from sampling.data.shards import GRAPHS, ShardedGraph
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples, NodeExamples
from sampling.examples.schedules import Schedule
from sampling.examples.split_index import SplitIndex
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.filters import Subgraph
from sampling.samplers.base import Batching, Sampler, register_sampler
from sampling.spans import expand_spans


@register_sampler("full")
class FullSampler(Sampler):
    """Every step takes every example, with all its neighbours."""

    feeds_whole_graphs = True

    def priority(self) -> int:
        return 4 if self.demands.needs_whole_graphs else 0

    @property
    def whole_graphs(self) -> bool:
        return self.demands.needs_whole_graphs

    @property
    def seeds_every_node(self) -> bool:
        return self.demands.needs.global_support and not self.whole_graphs

    @property
    def constant(self) -> bool:
        return not self.demands.removes_examples

    def build_schedule(self, examples: Examples, graph: ShardedGraph, batching: Batching) -> Schedule:
        return Schedule(examples, max(1, math.ceil(batching.share * len(examples))), batching.seed)

    def draw_blocks(self, batch: Batch, blocks: BlockSampler, fanouts: Sequence[Fanout], key: int) -> None:
        if self.whole_graphs:
            _take_whole_graphs(batch, blocks)
        else:
            super().draw_blocks(batch, blocks, fanouts, key)

    def estimate_seeds(self, batch_size: int) -> float:
        return self.manifest.node_count


@register_sampler("graphs")
class GraphSampler(Sampler):
    """A step takes `batch_size` whole graphs of a set."""

    feeds_whole_graphs = True
    needs_graph_set = True

    def priority(self) -> int:
        return 5 if self.demands.needs_whole_graphs and self.manifest.graphs is not None else 0

    @property
    def whole_graphs(self) -> bool:
        return True

    def build_schedule(self, examples: Examples, graph: ShardedGraph, batching: Batching) -> Schedule:
        if isinstance(examples, NodeExamples):
            return NodesByGraph(examples, batching.batch_size, batching.seed)
        return super().build_schedule(examples, graph, batching)

    def draw_blocks(self, batch: Batch, blocks: BlockSampler, fanouts: Sequence[Fanout], key: int) -> None:
        _take_whole_graphs(batch, blocks)

    def estimate_seeds(self, batch_size: int) -> float:
        assert self.manifest.graphs is not None
        return batch_size * self.manifest.node_count / self.manifest.graphs.count


def _take_whole_graphs(batch: Batch, blocks: BlockSampler) -> None:
    """Gives the batch one block, of the graphs that are its examples or that hold its seeds."""
    store = blocks.edge_sampler.graph
    if store.manifest.graphs is None:
        has_seeds = any(len(seeds) for seeds in batch.seeds.values())
        graphs = np.array([0] if has_seeds else [], np.int64)  # The whole store is the graph 0.
    elif batch.seeds:
        graphs_of_seeds = [store.node_column(ntype, "graph").take(seeds) for ntype, seeds in batch.seeds.items()]
        graphs = np.unique(np.concatenate(graphs_of_seeds))
    else:
        graphs = batch.examples
    block, batch.inputs = blocks.build_graph_batch(store.graph_spans_by_type(graphs))
    batch.blocks = [block]
    batch.seed_rows = {
        ntype: torch.from_numpy(np.searchsorted(batch.inputs[ntype], seeds)) for ntype, seeds in batch.seeds.items()
    }


@dataclass
class NodesByGraph(Schedule):
    """For a node task on a set of graphs, takes all the examples of `size` graphs at a time."""

    examples: NodeExamples

    def __post_init__(self) -> None:
        self._graphs = SplitIndex(self.examples.graph, [GRAPHS], lambda _, graphs: self._count_examples(graphs) > 0)

    def _example_spans(self, graphs: np.ndarray) -> np.ndarray:
        """Returns each graph's span of this host's list of examples."""
        node_spans = self.examples.graph.graph_node_spans(self.examples.ntype, graphs)
        return np.searchsorted(self.examples.index.local_ids, node_spans)

    def _count_examples(self, graphs: np.ndarray) -> np.ndarray:
        return np.diff(self._example_spans(graphs))[:, 0]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self._graphs) / self.size)

    def choose(self, step: int, channel: Channel) -> tuple[np.ndarray, Subgraph | None]:
        graphs = self._take_step(self._graphs, step)
        return self.examples.index.local_ids[expand_spans(self._example_spans(graphs))], None
