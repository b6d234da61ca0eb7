"""Exact outputs from each node's whole receptive field, a chunk of nodes at a time.

It serves a module that declares nothing about its layers, and any model whose nodes each see the graph as of a time of
their own. Neither can be run a layer at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from launch.console import ReportProgress
from launch.inference.budget import PassBudget
from launch.inference.layerwise import Runs
from launch.models.build import ModelTraits, call_model
from sampling.data.chunks import Chunk, estimate_edges_within, estimate_rows_reached
from sampling.data.column import Column
from sampling.data.coverage import Nodes
from sampling.data.shards import ShardedGraph, Table
from sampling.data.times import latest_visible
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.draws import EdgeSampler
from sampling.samplers.base import fanouts_by_block
from unified import Graph

_ROW_BYTES = 4096  # a guess at what the module holds for each row, beside its features
_OUTPUT_BYTES = 16  # for each value, with its copies
_WIDTH = 256  # a guess at the width of its outputs


class _ReceptiveField(NamedTuple):
    """All that some nodes' outputs are computed from, on the device."""

    nodes: np.ndarray
    blocks: list[Graph]
    features: dict[str, Tensor]


@dataclass
class BlockwisePass:
    """Runs a model on full blocks. Every rank must call the same methods."""

    module: nn.Module
    traits: ModelTraits
    graph: ShardedGraph
    features: Mapping[str, Column]
    memory: int
    device: torch.device
    only: Nodes | None
    fanouts: Sequence[Fanout]
    """For each hop, -1 for all of a relation's edges, 0 for none, or a number of the most recent."""
    output_width: int = 0
    """The width of an undeclared module's outputs, which may have a column for each of many classes."""

    def run(
        self,
        report_progress: ReportProgress,
        runs: Runs | None = None,
        own_times: bool = False,
        as_of: int | None = None,
    ) -> Iterator[tuple[Table, np.ndarray, Tensor]]:
        """Yields what `LayerwisePass.run` does. Each node sees nothing later than its own time, or than `as_of`."""
        graph = self.graph

        def load(ntype: str, chunk: Chunk) -> _ReceptiveField:
            nodes = chunk.nodes(self.only[ntype] if self.only else None)
            times = None if as_of is None else np.full(len(nodes), as_of)
            if own_times:
                times = latest_visible(graph, graph.node_column(ntype, "time").take(nodes), strictly=False)
            return self._load(ntype, nodes, times)

        for ntype in self.only or graph.ntypes:
            chunks = self._cut_chunks(ntype, runs[ntype] if runs else None)
            for num_done, (nodes, outputs) in enumerate(self._compute_all(ntype, partial(load, ntype), chunks), 1):
                if outputs is not None:
                    yield graph.nodes(ntype), nodes, outputs
                report_progress(num_done / len(chunks))

    def compute_as_of(self, ntype: str, nodes: np.ndarray, times: np.ndarray, width: int) -> Tensor:
        """Returns [nodes, width] for any nodes of any host, each of which sees nothing later than its ordered time."""
        distinct, inverse = np.unique(np.stack([times, nodes], 1), axis=0, return_inverse=True)
        chunk_size = self._budget.count_nodes(*self._weigh_field(ntype))
        chunks = [distinct[start : start + chunk_size] for start in range(0, len(distinct), chunk_size)]
        chunks = self.graph.ranks.main.pad_to_longest(chunks, distinct[:0])

        def load(chunk: np.ndarray) -> _ReceptiveField:
            chunk_times, chunk_nodes = np.ascontiguousarray(chunk.T)
            return self._load(ntype, chunk_nodes, chunk_times)

        results = [outputs.float() for _, outputs in self._compute_all(ntype, load, chunks) if outputs is not None]
        rows = torch.cat([torch.empty(0, width, device=self.device), *results])
        return rows.index_select(0, self._budget.pipeline.move(inverse.ravel()))

    @cached_property
    def _budget(self) -> PassBudget:
        return PassBudget(self.graph, self.memory, self.device, _WIDTH, has_halo=False)

    def _cut_chunks(self, ntype: str, runs: list[range] | None) -> list[Chunk]:
        if self.traits.needs.most_recent:  # The fanouts then bound what a node reaches, whatever its degree.
            return self._budget.cut_evenly(ntype, *self._weigh_field(ntype), runs)
        reach = estimate_edges_within(self.graph, max(0, sum(self.traits.hops) - 1))
        return self._budget.cut(
            ntype, self._row_bytes + _OUTPUT_BYTES * self.output_width, self._row_bytes, reach, runs
        )

    def _weigh_field(self, ntype: str) -> tuple[int, int]:
        """Returns what a row of a node's receptive field costs, with its share of the outputs, and how many it has."""
        reach = self._estimate_reach(ntype)
        return self._row_bytes + _OUTPUT_BYTES * self.output_width // reach, reach

    def _estimate_reach(self, ntype: str) -> int:
        """Guesses how many rows the whole receptive field of one node has."""
        if self.traits.needs.most_recent:
            return estimate_rows_reached(self.graph, ntype, self.fanouts)
        return estimate_edges_within(self.graph, sum(self.traits.hops))

    @property
    def _row_bytes(self) -> int:
        return _ROW_BYTES + 8 * max(column.shape[0] for column in self.features.values())

    def _compute_all(
        self, ntype: str, load: Callable[[Any], _ReceptiveField], chunks: Sequence[Any]
    ) -> Iterator[tuple[np.ndarray, Tensor | None]]:
        """Yields each chunk's nodes and outputs. A rank that has no nodes only keeps the others company."""
        fields = self._budget.pipeline.load_ahead(load, chunks, is_collective=self.graph.is_multi_host)
        return map(partial(self._compute, ntype), fields)

    def _load(self, ntype: str, nodes: np.ndarray, times: np.ndarray | None) -> _ReceptiveField:
        """Collective, on several hosts."""
        graph = self.graph
        channel = graph.ranks.main
        pipeline = self._budget.pipeline
        needs = self.traits.needs
        sampler = BlockSampler(EdgeSampler(graph, channel, data=needs.edge_data), needs.copied(), may_bundle=True)
        fanouts = fanouts_by_block(self.fanouts, self.traits.hops)
        if times is None:
            blocks, inputs = sampler.expand({ntype: nodes}, fanouts)
        else:
            blocks, inputs = sampler.sample_temporal_blocks({ntype: nodes}, {ntype: times}, fanouts, key=0)
        features = {name: pipeline.read_rows(graph, self.features[name], inputs[name]) for name in graph.ntypes}
        return _ReceptiveField(nodes, pipeline.move_blocks(blocks), features)

    @torch.no_grad()
    def _compute(self, ntype: str, field: _ReceptiveField) -> tuple[np.ndarray, Tensor | None]:
        if not len(field.nodes):
            return field.nodes, None
        features = {name: rows.float() for name, rows in field.features.items()}
        outputs = call_model(self.module.eval(), field.blocks, features, embed=self.traits.is_declared)
        return field.nodes, outputs[ntype] if isinstance(outputs, Mapping) else outputs
