"""A host's view of the graph during a pass: it holds copies of its halo, and builds blocks without other hosts.

A host's halo is the nodes on other hosts that are sources of edges into its own nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from partition.store.manifest import relation_column
from sampling.cache import cache_remote_rows
from sampling.data.column import Column
from sampling.data.coverage import Coverage
from sampling.data.known_labels import KNOWN_LABEL
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.device.full_blocks import FullBlockSampler, InPlaceEdgeSampler
from sampling.device.pipeline import ChunkPipeline
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.filters import EdgeFilter
from sampling.neighbors.needs import Needs
from sampling.spans import span_lengths
from unified import Graph
from unified.execution.chunked import reduce_over_edge_chunks

Sources = dict[str, np.ndarray]
_Result = TypeVar("_Result")


class HaloCache:
    """Copies each remote row that the host will read once, before a pass. Its ranks then work on their own.

    Every rank must build it, and must call `cache_halo`.
    """

    def __init__(self, graph: ShardedGraph, coverage: Coverage, needs: Needs, model_hops: int, budget: int) -> None:
        self._coverage = coverage
        self._budget = budget
        self._store = graph
        columns = {}
        if model_hops:
            for ntype, name in _list_source_columns(graph, needs):
                column = graph.node_column(ntype, name)
                columns[graph.nodes(ntype), name] = self.cache_halo(column, ntype, model_hops - 1)
        self.graph = graph.with_columns(columns)
        """The graph with the halo's degrees and positions. Its reads are collective."""
        self.local_graph = self.graph.local_view()
        """The same for one rank alone, which can read only this host's nodes and their halo."""

    def cache_halo(self, column: Column, ntype: str, level: int) -> Column:
        """Returns the column with copies of the remote rows that the nodes of this level of the `Coverage` read."""
        if not self._store.is_multi_host:
            return column
        return cache_remote_rows(self._store, column, self._coverage.halo(level, ntype), self._budget)

    def build_blocks(
        self,
        ntype: str,
        nodes: np.ndarray,
        fanouts: Sequence[Fanout],
        needs: Needs,
        pipeline: ChunkPipeline,
        host_reads_sources: bool,
        edge_filter: EdgeFilter | None = None,
        prunes: bool = False,
    ) -> tuple[list[Graph], Sources]:
        """Returns a block for each fanout, outermost first, on the pipeline's device, and the first block's sources.

        With no fanouts there is one block without edges. With several, every rank must call it. Unless the
        `host_reads_sources`, those may be tensors on the device.
        """
        graph = self.graph if len(fanouts) > 1 else self.local_graph
        arguments = (graph, graph.ranks.main, edge_filter or EdgeFilter(), needs.edge_data)
        sampler = BlockSampler(EdgeSampler(*arguments), needs, may_bundle=True)
        if sampler.bundles:
            sampler = replace(sampler, prunes=prunes and len(fanouts) <= 1 and bool(graph.relations_into(ntype)))
        elif pipeline.is_gpu and len(fanouts) <= 1:
            host_reads_sources |= bool(_list_source_columns(graph, needs))
            sampler = FullBlockSampler(
                InPlaceEdgeSampler(*arguments), needs, pipeline=pipeline, host_reads_sources=host_reads_sources
            )
        blocks, sources = sampler.expand({ntype: nodes}, fanouts or [0])
        blocks[-1] = replace(blocks[-1], num_dst={ntype: len(nodes)})
        return pipeline.move_blocks(blocks), sources

    def bundles(self, needs: Needs) -> bool:
        """Tells whether the blocks for these needs have a `Bundle`."""
        edge_sampler = EdgeSampler(self.graph, self.graph.ranks.main, data=needs.edge_data)
        return BlockSampler(edge_sampler, needs, may_bundle=True).bundles

    def compute_hub(
        self, ntype: str, hub: np.ndarray, max_edges: int, compute: Callable[[EdgeFilter], _Result]
    ) -> _Result:
        """Runs `compute` for one node, about `max_edges` in-edges at a time. Edges from one source stay together."""
        stack = self.graph.stack
        relations = np.array(self.graph.relations_into(ntype), np.int64)
        spans = stack.find_spans(relations, hub.repeat(len(relations)))
        spans = spans[span_lengths(spans) > 0]
        # A window has fewer than `len(spans)` of the sampled sources inside it, and one stride more in each list.
        stride = max(1, max_edges // max(1, 2 * len(spans) - 1))
        sampled = np.concatenate([EMPTY, *(np.arange(start + stride, stop, stride) for start, stop in spans)])
        boundaries = np.sort(stack.edge_column("src").take(sampled))[:: max(1, len(spans))]
        windows = list(pairwise(np.union1d(boundaries, [0, 2**31 - 1]).tolist()))
        return reduce_over_edge_chunks(len(windows), lambda piece: compute(EdgeFilter(window=windows[piece])))


def _list_source_columns(graph: ShardedGraph, needs: Needs) -> list[tuple[str, str]]:
    """Returns the node type and the name of each column that a block reads for its sources."""
    columns = []
    for index, relation in enumerate(graph.manifest.relations):
        if needs.out_degrees or (needs.source_degrees and relation.src_type == relation.dst_type):
            columns.append((relation.dst_type, relation_column("in_degree", index)))
            if relation.self_loops > 0:
                columns.append((relation.dst_type, relation_column("looped", index)))
    if needs.positions:
        columns.append((graph.ntypes[0], "pos"))
    if needs.labelled_type is not None:
        columns.append((needs.labelled_type, KNOWN_LABEL))
    return columns
