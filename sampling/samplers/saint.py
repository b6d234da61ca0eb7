"""GraphSAINT (Zeng et al., 2020): subgraphs induced by random nodes, edges or walks, and their normalisation.

As in the paper, a fixed pool of subgraphs is counted first and then trained on. It is redrawn from its keys, and never
stored. An edge into v is weighted by C_v / C_e, and an example's loss by 1 / C, where C counts subgraphs of the pool.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from partition.mixing import random_key
from sampling.data.chunks import Chunker
from sampling.data.column import Column
from sampling.data.scratch import HostRows, ScratchColumn, shared_counters
from sampling.data.shards import EMPTY, ShardedGraph, Table
from sampling.distributed.channel import Channel
from sampling.examples.base import Examples
from sampling.examples.schedules import DRAWS, ORDER, Schedule
from sampling.kernels import permutation_slice, random_integers
from sampling.neighbors.draws import EdgeRequest, EdgeSampler
from sampling.neighbors.filters import Subgraph
from sampling.neighbors.lookup import find_induced_edges
from sampling.samplers.base import Batching, register_sampler
from sampling.samplers.subgraph import SubgraphConfig, SubgraphSampler, SubgraphSchedule
from sampling.spans import expand_spans, find_segment, offsets_of, segment_sums, span_lengths

Method = Literal["node", "edge", "walk"]


class SaintConfig(SubgraphConfig):
    method: Method = "walk"
    """What `saint` draws."""
    walk_length: int = Field(default=2, ge=1, le=1024)
    """The steps of each of its walks."""
    coverage: PositiveInt = 50
    """The epochs of subgraphs in its pool."""


@register_sampler("saint")
class SaintSampler(SubgraphSampler):
    """Trains on random induced subgraphs. Degrees are those of the whole graph."""

    Config = SaintConfig

    def build_schedule(self, examples: Examples, graph: ShardedGraph, batching: Batching) -> Schedule:
        return SaintSchedule(
            examples,
            self.subgraph_size(examples, batching.batch_size),
            batching.seed,
            batching.share,
            messages=graph,
            method=self.config.method,
            walk_length=self.config.walk_length,
            coverage=self.config.coverage,
            memory=batching.memory,
        )


@dataclass
class SaintSchedule(SubgraphSchedule):
    """Takes the subgraphs of the pool in a shuffled order. `prepare` counts them first."""

    messages: ShardedGraph
    """The view whose edges carry messages."""
    method: Method
    walk_length: int
    coverage: int
    """The pool has this many epochs of subgraphs."""
    memory: int
    _counts: dict[Table, Column] = field(default_factory=dict)
    """For each node and each edge, how many subgraphs of the pool hold it."""
    _norm: dict[int, tuple[Column, Column]] = field(default_factory=dict)

    @property
    def pool_size(self) -> int:
        return self.coverage * self.steps_per_epoch

    def draw_subgraph(self, step: int, channel: Channel) -> Subgraph:
        cycle, position = divmod(step, self.pool_size)
        (pool_index,) = permutation_slice(position, position + 1, self.pool_size, random_key(self.seed, ORDER, cycle))
        return Subgraph(self._draw_nodes(int(pool_index), channel), self._norm)

    def weights(self, examples: np.ndarray) -> Tensor | None:
        if self.share < 1:  # The negatives come from the subgraph too, so there is no whole graph's loss to estimate.
            return None
        index = self.examples.index
        rows_by_table = zip(index.tables, index.by_table(examples), strict=True)
        counts = np.concatenate([self._counts[table].take(rows) for table, rows in rows_by_table])
        return torch.from_numpy(self.pool_size / len(index) / counts).float()

    def prepare(self) -> None:
        graph = self.messages
        layouts = {table: HostRows(graph, graph.schema(table).bounds) for table in graph.node_and_edge_tables()}
        counts = {table: shared_counters(graph.ranks, layout.count) for table, layout in layouts.items()}
        for pool_index in range(self.pool_size):
            subgraph = Subgraph(self._draw_nodes(pool_index, graph.ranks.main))
            for table, rows in self._list_rows_to_count(subgraph):
                counts[table][layouts[table].places(rows)] += 1
        graph.ranks.main.barrier()
        self._counts = {table: layouts[table].column(values) for table, values in counts.items()}
        for relation in range(len(graph.manifest.relations)):
            self._norm[relation] = self._compute_node_factors(relation), self._counts[graph.edges(relation)]

    def _list_rows_to_count(self, subgraph: Subgraph) -> Iterator[tuple[Table, np.ndarray]]:
        """Yields this rank's nodes of a subgraph and their in-edges inside it."""
        graph = self.messages
        ranks = graph.ranks
        for ntype, nodes in subgraph.nodes.items():
            # A node always goes to the same rank, so no two ever add to one counter.
            rank_nodes = graph.local_rows(graph.nodes(ntype), nodes[nodes % ranks.local_size == ranks.local_rank])
            yield graph.nodes(ntype), rank_nodes
            for relation in graph.relations_into(ntype):
                _, edges = find_induced_edges(graph, relation, graph.spans[relation].take(rank_nodes), subgraph)
                yield graph.edges(relation), edges

    def _compute_node_factors(self, relation: int) -> Column:
        """Returns C_v for each destination v, scaled up for those of v's edges that no subgraph of the pool holds."""
        graph = self.messages
        dst_type = graph.manifest.relations[relation].dst_type
        node_counts = self._counts[graph.nodes(dst_type)]
        edge_counts = self._counts[graph.edges(relation)]
        factors = ScratchColumn(graph, graph.manifest.node_type(dst_type).bounds)
        for chunk in Chunker(graph, self.memory).cut(dst_type, node_bytes=64, edge_bytes=64):
            nodes = chunk.nodes()
            spans = graph.spans[relation].take(nodes)
            degrees = span_lengths(spans)
            num_covered = segment_sums(edge_counts.take(expand_spans(spans)) > 0, degrees)
            factors.write(chunk.first, node_counts.take(nodes) * degrees / num_covered.clip(min=1))
        return factors.finish()

    def _draw_nodes(self, pool_index: int, channel: Channel) -> dict[str, np.ndarray]:
        """Returns the sorted nodes of one subgraph of the pool, by type. Collective."""
        key = random_key(self.seed, DRAWS, pool_index)
        if self.method == "node":
            rank_nodes = self._draw_by_degree(key)
        elif self.method == "edge":
            # A walk of one step takes an edge with a probability in proportion to 1/d_u + 1/d_v.
            rank_nodes = self._draw_walks(1, key, channel)
        else:
            rank_nodes = self._draw_walks(self.walk_length, key, channel)
        return self.messages.split_by_type(channel.union(rank_nodes))

    def _draw_by_degree(self, key: int) -> np.ndarray:
        """Returns the homogeneous numbers of the destinations of this rank's random edges. Hidden edges give none."""
        graph = self.messages
        relations = graph.manifest.relations
        edge_offsets = offsets_of(np.array([relation.count for relation in relations]))
        num_edges = edge_offsets[-1]
        drawn = np.unique(random_integers(num_edges, key, np.arange(self.size if num_edges else 0)))
        nodes = [EMPTY]
        for index, edges in enumerate(np.split(drawn, np.searchsorted(drawn, edge_offsets[1:-1]))):
            rank_edges = graph.ranks.local_slice(graph.local_rows(graph.edges(index), edges - edge_offsets[index]))
            _, dst = graph.edge_endpoints(index, rank_edges)
            is_visible = rank_edges < graph.spans[index].take(dst)[:, 1]
            nodes.append(graph.type_offsets[relations[index].dst_type] + dst[is_visible])
        return np.concatenate(nodes)

    def _draw_walks(self, length: int, key: int, channel: Channel) -> np.ndarray:
        """Returns the homogeneous numbers of the nodes that this rank's walkers visit. Collective."""
        num_walkers = math.ceil(self.size / (length + 1))
        walkers = np.arange(channel.rank, num_walkers, channel.size)
        visited = [random_integers(self.messages.num_nodes, key, walkers)]
        for step in range(length):
            visited.append(self._advance(walkers, visited[-1], key, step, channel))
        return np.concatenate(visited)

    def _advance(self, walkers: np.ndarray, nodes: np.ndarray, key: int, step: int, channel: Channel) -> np.ndarray:
        """Moves each walker from its node to the source of a uniform in-edge of any relation. With none, it stays."""
        graph = self.messages
        relations = graph.manifest.relations
        type_of_node = find_segment(list(graph.type_offsets.values()), nodes)
        rows_by_relation = []
        requests = []
        for index, relation in enumerate(relations):
            rows = np.flatnonzero(type_of_node == graph.ntypes.index(relation.dst_type))
            dst = nodes[rows] - graph.type_offsets[relation.dst_type]
            rows_by_relation.append(rows)
            requests.append(EdgeRequest(index, dst, fanout=1, key=random_key(key, step, index), tags=walkers[rows]))

        # Reservoir sampling: a relation's edge replaces the choice so far with its share of the edges seen.
        next_nodes = nodes.copy()
        num_seen = np.zeros(len(walkers), np.int64)
        for index, draw in enumerate(EdgeSampler(graph, channel).draw(requests)):
            degrees = draw.nodes["count"].astype(np.int64)
            rows = rows_by_relation[index][degrees > 0]
            degrees = degrees[degrees > 0]
            num_seen[rows] += degrees
            replaces = random_integers(num_seen[rows], random_key(key, step, index, 1), walkers[rows]) < degrees
            next_nodes[rows[replaces]] = graph.type_offsets[relations[index].src_type] + draw.edges["src"][replaces]
        return next_nodes
