"""GraphSAINT (Zeng et al., 2020): subgraphs induced by random nodes, edges or walks, and their normalisation.

As in the paper, a fixed pool of subgraphs is counted first and then trained on. It is redrawn from its keys, and never
stored. An edge into v is weighted by C_v / C_e, and an example's loss by 1 / C, where C counts subgraphs of the pool.
"""

import math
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
    """Degrees are those of the whole graph."""

    Config = SaintConfig

    def build_schedule(self, examples: Examples, graph: ShardedGraph, batching: Batching) -> Schedule:
        return SaintSchedule(
            examples,
            self.subgraph_size(examples, batching.batch_size),
            batching.seed,
            batching.share,
            messages=graph,
            method=self.config.method,
            length=self.config.walk_length,
            coverage=self.config.coverage,
            memory=batching.memory,
        )


@dataclass
class SaintSchedule(SubgraphSchedule):
    messages: ShardedGraph
    method: Method
    length: int
    """Of a walk. An edge is drawn as a walk of one step, which gives it a chance in proportion to 1 / d_u + 1 / d_v."""
    coverage: int
    """The pool has this many epochs of subgraphs."""
    memory: int
    _counts: dict[Table, Column] = field(default_factory=dict)
    _norm: dict[int, tuple[Column, Column]] = field(default_factory=dict)

    @property
    def pool(self) -> int:
        return self.coverage * self.steps_per_epoch

    def draw_subgraph(self, step: int, channel: Channel) -> Subgraph:
        turn, index = divmod(step, self.pool)
        drawn = int(permutation_slice(index, index + 1, self.pool, random_key(self.seed, ORDER, turn))[0])
        return Subgraph(self._nodes(drawn, channel), self._norm)

    def weights(self, examples: np.ndarray) -> Tensor | None:
        if self.share < 1:  # The negatives come from the subgraph too, so there is no whole graph's loss to estimate.
            return None
        members = self.examples.index
        rows = zip(members.tables, members.by_table(examples), strict=True)
        counts = np.concatenate([self._counts[table].take(own) for table, own in rows])
        return torch.from_numpy(self.pool / len(members) / counts).float()

    def prepare(self) -> None:
        graph, ranks, relations = self.messages, self.messages.ranks, self.messages.manifest.relations
        tables = [*map(graph.nodes, graph.ntypes), *map(graph.edges, range(len(relations)))]
        rows = {table: HostRows(graph, graph.schema(table).bounds) for table in tables}
        counts = {table: shared_counters(ranks, own.count) for table, own in rows.items()}
        for drawn in range(self.pool):
            subgraph = Subgraph(self._nodes(drawn, ranks.main))
            for kind, nodes in subgraph.nodes.items():
                # A node always goes to the same rank, so no two ever add to one counter.
                own = graph.local_rows(graph.nodes(kind), nodes[nodes % ranks.local_size == ranks.local_rank])
                found = {graph.nodes(kind): own}
                for index in (i for i, relation in enumerate(relations) if relation.dst_type == kind):
                    found[graph.edges(index)] = find_induced_edges(
                        graph, index, graph.spans[index].take(own), subgraph
                    )[1]
                for table, numbers in found.items():
                    counts[table][rows[table].places(numbers)] += 1
        ranks.main.barrier()
        self._counts = {table: rows[table].column(own) for table, own in counts.items()}
        self._norm = {i: (self._factors(i), self._counts[graph.edges(i)]) for i in range(len(relations))}

    def _factors(self, index: int) -> Column:
        """C_v, scaled up for those of v's edges that no subgraph of the pool holds."""
        graph, kind = self.messages, self.messages.manifest.relations[index].dst_type
        factors = ScratchColumn(graph, graph.manifest.node_type(kind).bounds)
        for chunk in Chunker(graph, self.memory).cut(kind, 64, 64):
            spans = graph.spans[index].take(nodes := chunk.nodes(None))
            covered = segment_sums(self._counts[graph.edges(index)].take(expand_spans(spans)) > 0, span_lengths(spans))
            factors.write(
                chunk.first, self._counts[graph.nodes(kind)].take(nodes) * span_lengths(spans) / covered.clip(1)
            )
        return factors.finish()

    def _nodes(self, drawn: int, channel: Channel) -> dict[str, np.ndarray]:
        key, graph = random_key(self.seed, DRAWS, drawn), self.messages
        nodes = channel.union(self._by_degree(key) if self.method == "node" else self._walks(key, channel))
        runs = np.split(nodes, np.searchsorted(nodes, list(graph.type_offsets.values())[1:]))
        return {kind: run - first for (kind, first), run in zip(graph.type_offsets.items(), runs, strict=True)}

    def _by_degree(self, key: int) -> np.ndarray:
        """The destinations of random edges, numbered through the types. Hidden edges give none."""
        graph, found = self.messages, [EMPTY]
        firsts = offsets_of(np.array([relation.count for relation in graph.manifest.relations]))
        drawn = np.unique(random_integers(firsts[-1], key, np.arange(self.size if firsts[-1] else 0)))
        for index, edges in enumerate(np.split(drawn, np.searchsorted(drawn, firsts[1:-1]))):
            own = graph.ranks.local_slice(graph.local_rows(graph.edges(index), edges - firsts[index]))
            nodes = graph.edge_endpoints(index, own)[1]
            first = graph.type_offsets[graph.manifest.relations[index].dst_type]
            found.append(first + nodes[own < graph.spans[index].take(nodes)[:, 1]])
        return np.concatenate(found)

    def _walks(self, key: int, channel: Channel) -> np.ndarray:
        """The nodes that this rank's walkers pass, against the edges of any relation. One that has none stays."""
        graph, drawer, length = (
            self.messages,
            EdgeSampler(self.messages, channel),
            self.length if self.method == "walk" else 1,
        )
        walkers = np.arange(channel.rank, math.ceil(self.size / (length + 1)), channel.size)
        passed, relations = [random_integers(graph.num_nodes, key, walkers)], graph.manifest.relations
        for step in range(length):
            at, seen = passed[-1], np.zeros(len(walkers), np.int64)
            kinds, following = find_segment(list(graph.type_offsets.values()), at), at.copy()
            standing = [np.flatnonzero(kinds == graph.ntypes.index(relation.dst_type)) for relation in relations]
            asks = [
                EdgeRequest(
                    i, at[own] - graph.type_offsets[relations[i].dst_type], 1, random_key(key, step, i), walkers[own]
                )
                for i, own in enumerate(standing)
            ]
            for index, (relation, own, draw) in enumerate(zip(relations, standing, drawer.draw(asks), strict=True)):
                counts = draw.nodes["count"].astype(np.int64)
                own, counts = own[counts > 0], counts[counts > 0]
                seen[own] += counts
                # A relation replaces the choice so far with its share of the edges seen.
                turns = random_integers(seen[own], random_key(key, step, index, 1), walkers[own]) < counts
                following[own[turns]] = graph.type_offsets[relation.src_type] + draw.edges["src"][turns]
            passed.append(following)
        return np.concatenate(passed)
