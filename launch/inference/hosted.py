"""One hop of a pass, for a chunk of nodes: its block, whole or in pieces, and its sources' rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch

from partition.store.manifest import relation_column
from sampling.cache import cache_remote_rows
from sampling.data.column import Column
from sampling.data.coverage import Coverage
from sampling.data.shards import ShardedGraph
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.filters import EdgeFilter
from sampling.neighbors.needs import Needs
from unified import Graph
from unified.execution.chunked import reduce_over_edge_chunks

Sources = dict[str, np.ndarray]
_Result = TypeVar("_Result")


class Hosted:
    """Before a pass, each remote row that the host will read is copied once. Its ranks then work on their own."""

    def __init__(self, graph: ShardedGraph, coverage: Coverage, needs: Needs, depth: int, budget: int) -> None:
        """`depth` is how many hops the whole model reads. Collective."""
        self._coverage, self._budget, self._graph, read = coverage, budget, graph, []
        for index, relation in enumerate(graph.manifest.relations):
            if needs.out_degrees or (needs.source_degrees and relation.src_type == relation.dst_type):
                read += [(relation.dst_type, relation_column("in_degree", index))]
                read += [(relation.dst_type, relation_column("looped", index))] * (relation.self_loops > 0)
        read += [(graph.ntypes[0], "pos")] * needs.positions
        columns = {(graph.nodes(k), n): self.copied(graph.node_column(k, n), k, depth - 1) for k, n in read if depth}
        self.graph = graph.with_columns(columns, graph.spans)
        self.alone = self.graph.local_view()

    def copied(self, column: Column, kind: str, level: int) -> Column:
        """With the remote rows that the nodes of this level read. Collective."""
        if not self._graph.is_multi_host:
            return column
        return cache_remote_rows(self._graph, column, self._coverage.halo(level, kind), self._budget)

    def blocks(
        self,
        kind: str,
        nodes: np.ndarray,
        fanouts: Sequence[Fanout],
        needs: Needs,
        device: torch.device,
        limits: EdgeFilter | None = None,
    ) -> tuple[list[Graph], Sources]:
        """The last has destinations of this type alone. Collective only for several hops."""
        graph = self.graph if len(fanouts) > 1 else self.alone
        sampler = BlockSampler(EdgeSampler(graph, graph.ranks.main, limits or EdgeFilter(), needs.edge_data), needs)
        blocks, sources = sampler.expand({kind: nodes}, fanouts or [0])
        blocks[-1] = replace(blocks[-1], num_dst={kind: len(nodes)})
        return [block.to(device) for block in blocks], sources

    def streamed(self, kind: str, node: np.ndarray, size: int, compute: Callable[[EdgeFilter], _Result]) -> _Result:
        """`compute` for a hub, about `size` edges at a time. All the edges from one source stay together."""
        graph, cuts = self.graph, [np.array([0, 2**31 - 1])]
        relations = [i for i, relation in enumerate(graph.manifest.relations) if relation.dst_type == kind]
        spans = {i: span for i in relations if np.ptp(span := graph.spans[i].take(node)[0])}
        step = max(1, size // max(1, len(spans)))
        cuts += [
            graph.edge_column(i, "src").take(np.arange(span[0] + step, span[1], step)) for i, span in spans.items()
        ]
        windows = list(pairwise(np.unique(np.concatenate(cuts)).tolist()))
        return reduce_over_edge_chunks(len(windows), lambda piece: compute(EdgeFilter(window=windows[piece])))
