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
from sampling.data.column import Column, part_of
from sampling.data.scratch import HostRows, Scratch, counters
from sampling.data.shards import NONE, ShardedGraph, Table
from sampling.distributed.ranks import Channel
from sampling.examples.base import Examples
from sampling.examples.schedules import DRAWS, ORDER, Schedule
from sampling.kernels import below, shuffled
from sampling.neighbors.draws import Ask, Drawer, Scope, induced
from sampling.runs import lengths_of, members_of, offsets_of, sums_of
from sampling.samplers.base import Batching, register_sampler
from sampling.samplers.subgraph import SubgraphConfig, SubgraphSampler, SubgraphSchedule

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

    def scope(self, step: int, channel: Channel) -> Scope:
        turn, index = divmod(step, self.pool)
        drawn = int(shuffled(index, index + 1, self.pool, random_key(self.seed, ORDER, turn))[0])
        return Scope(self._nodes(drawn, channel), self._norm)

    def weights(self, examples: np.ndarray) -> Tensor | None:
        if self.share < 1:  # The negatives come from the subgraph too, so there is no whole graph's loss to estimate.
            return None
        members = self.examples.members
        rows = zip(members.tables, members.by_table(examples), strict=True)
        counts = np.concatenate([self._counts[table].take(own) for table, own in rows])
        return torch.from_numpy(self.pool / len(members) / counts).float()

    def prepare(self) -> None:
        graph, ranks, relations = self.messages, self.messages.ranks, self.messages.manifest.relations
        tables = [*map(graph.nodes, graph.kinds), *map(graph.edges, range(len(relations)))]
        rows = {table: HostRows(graph, graph.about(table).bounds) for table in tables}
        counts = {table: counters(ranks, own.count) for table, own in rows.items()}
        for drawn in range(self.pool):
            scope = Scope(self._nodes(drawn, ranks.main))
            for kind, nodes in scope.members.items():
                # A node always goes to the same rank, so no two ever add to one counter.
                own = graph.here(graph.nodes(kind), nodes[nodes % ranks.local_size == ranks.local_rank])
                found = {graph.nodes(kind): own}
                for index in (i for i, relation in enumerate(relations) if relation.dst_type == kind):
                    found[graph.edges(index)] = induced(graph, index, graph.spans[index].take(own), scope)[1]
                for table, numbers in found.items():
                    counts[table][rows[table].places(numbers)] += 1
        ranks.main.barrier()
        self._counts = {table: rows[table].column(own) for table, own in counts.items()}
        self._norm = {i: (self._factors(i), self._counts[graph.edges(i)]) for i in range(len(relations))}

    def _factors(self, index: int) -> Column:
        """C_v, scaled up for those of v's edges that no subgraph of the pool holds."""
        graph, kind = self.messages, self.messages.manifest.relations[index].dst_type
        factors = Scratch(graph, graph.manifest.node_type(kind).bounds)
        for chunk in Chunker(graph, self.memory).cut(kind, 64, 64):
            spans = graph.spans[index].take(nodes := chunk.among(None))
            covered = sums_of(self._counts[graph.edges(index)].take(members_of(spans)) > 0, lengths_of(spans))
            factors.write(
                chunk.first, self._counts[graph.nodes(kind)].take(nodes) * lengths_of(spans) / covered.clip(1)
            )
        return factors.finish()

    def _nodes(self, drawn: int, channel: Channel) -> dict[str, np.ndarray]:
        key, graph = random_key(self.seed, DRAWS, drawn), self.messages
        nodes = channel.union(self._by_degree(key) if self.method == "node" else self._walks(key, channel))
        runs = np.split(nodes, np.searchsorted(nodes, list(graph.first_of.values())[1:]))
        return {kind: run - first for (kind, first), run in zip(graph.first_of.items(), runs, strict=True)}

    def _by_degree(self, key: int) -> np.ndarray:
        """The destinations of random edges, numbered through the types. Hidden edges give none."""
        graph, found = self.messages, [NONE]
        firsts = offsets_of(np.array([relation.count for relation in graph.manifest.relations]))
        drawn = np.unique(below(firsts[-1], key, np.arange(self.size if firsts[-1] else 0)))
        for index, edges in enumerate(np.split(drawn, np.searchsorted(drawn, firsts[1:-1]))):
            own = graph.ranks.share(graph.here(graph.edges(index), edges - firsts[index]))
            nodes = graph.ends(index, own)[1]
            first = graph.first_of[graph.manifest.relations[index].dst_type]
            found.append(first + nodes[own < graph.spans[index].take(nodes)[:, 1]])
        return np.concatenate(found)

    def _walks(self, key: int, channel: Channel) -> np.ndarray:
        """The nodes that this rank's walkers pass, against the edges of any relation. One that has none stays."""
        graph, drawer, length = (
            self.messages,
            Drawer(self.messages, channel),
            self.length if self.method == "walk" else 1,
        )
        walkers = np.arange(channel.rank, math.ceil(self.size / (length + 1)), channel.size)
        passed, relations = [below(graph.count, key, walkers)], graph.manifest.relations
        for step in range(length):
            at, seen = passed[-1], np.zeros(len(walkers), np.int64)
            kinds, following = part_of(list(graph.first_of.values()), at), at.copy()
            standing = [np.flatnonzero(kinds == graph.kinds.index(relation.dst_type)) for relation in relations]
            asks = [
                Ask(i, at[own] - graph.first_of[relations[i].dst_type], 1, random_key(key, step, i), walkers[own])
                for i, own in enumerate(standing)
            ]
            for index, (relation, own, draw) in enumerate(zip(relations, standing, drawer.draw(asks), strict=True)):
                counts = draw.nodes["count"].astype(np.int64)
                own, counts = own[counts > 0], counts[counts > 0]
                seen[own] += counts
                # A relation replaces the choice so far with its share of the edges seen.
                turns = below(seen[own], random_key(key, step, index, 1), walkers[own]) < counts
                following[own[turns]] = graph.first_of[relation.src_type] + draw.edges["src"][turns]
            passed.append(following)
        return np.concatenate(passed)
