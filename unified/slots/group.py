"""A group of channels: the K, P and Psi that belong together.

A group's contributions travel in *runs*: tensors [destinations, channels, width] of one or more consecutive channels.
Most groups give all their channels in one run. A polynomial filter gives each term as a run of its own, so that a sum
never has to hold them all.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Schema
from unified.graph.paths import ANY_RELATION
from unified.slots.channels import Channels
from unified.slots.filling import Destinations, IncomingEdges
from unified.slots.message import Message
from unified.slots.propagation import Propagation


class Copies(nn.ModuleList):
    """One filling for each relation, or for each node type."""


def pick(filling: nn.Module, index: int) -> Any:
    """Returns the copy at this index, or the filling itself if one serves all."""
    return filling[index] if isinstance(filling, Copies) else filling


@dataclass
class Group:
    """K, P and Psi of one group of channels. P and Psi may be `Copies`, one for each relation that K reads."""

    schema: Schema
    channels: Channels
    propagations: nn.Module
    messages: nn.Module
    keeps_relations_apart: bool
    """The mix takes each relation's contribution by itself. Otherwise they are added."""

    @property
    def propagation(self) -> Propagation:
        """The first copy, for its declarations, which every copy shares."""
        return pick(self.propagations, 0)

    @property
    def message(self) -> Message:
        return pick(self.messages, 0)

    def relations_into(self, destinations: Destinations) -> list[IncomingEdges]:
        """Returns the edges that this group reads, relation by relation."""
        graph = destinations.graph
        if not self.channels.by_relation:
            return [self._incoming(destinations, next(iter(graph.relations)), 0)]
        for key in graph.relations:
            if key not in self.schema.relation_positions:
                raise LayerError(f"the layer was built without the relation {key}; pass the graph's `schema`")
        if self.channels.paths:
            ends = (destinations.ntype, ANY_RELATION[2])
            paths = enumerate(self.channels.paths)
            return [self.along_path(destinations, copy) for copy, path in paths if path[-1][2] in ends]
        return [
            self._incoming(destinations, key, copy)
            for copy, key in enumerate(self.channels.relations(self.schema))
            if key[2] == destinations.ntype and key[0] in graph.num_src
        ]

    def along_path(self, destinations: Destinations, copy: int) -> IncomingEdges:
        """Returns the last edges of one of the channels' paths, with the states at its start for their sources."""
        path = self.channels.paths[copy]
        propagation = pick(self.propagations, copy)
        graph = destinations.graph
        src_type = path[0][0] or destinations.ntype
        if propagation in graph.terms:  # Its steps were taken ahead of the layer.
            src_type = destinations.ntype
            source = destinations.h
        else:
            source = destinations.states[src_type][: destinations.graphs[-propagation.hops].num_src[src_type]]
        edges = graph.edges if path[-1] == ANY_RELATION else graph.relation(path[-1])
        incoming = IncomingEdges(destinations, path[-1], edges, source, pick(self.messages, copy), propagation)
        types = self.schema.node_types
        return replace(
            incoming, path=path, relation=copy, src_type=types.index(src_type), dst_type=types.index(destinations.ntype)
        )

    def propagate(
        self, destinations: Destinations, relations: Sequence[IncomingEdges], messages: Sequence[Tensor]
    ) -> Iterator[Tensor]:
        """Applies P_k to each relation's messages. Yields the contributions C_k, as `collect` does."""
        runs: Iterable[Tensor]
        if relations and self.propagation.relational:
            runs = map(self.propagation.scaled, self.propagation.across(relations, messages))
        else:
            runs = (
                incoming.propagation.scaled(run)
                for incoming, values in zip(relations, messages, strict=True)
                for run in incoming.propagation.runs(incoming, values)
            )
        return self.collect(destinations, relations, runs)

    def collect(
        self, destinations: Destinations, relations: Sequence[IncomingEdges], runs: Iterable[Tensor]
    ) -> Iterator[Tensor]:
        """Yields the propagations' results as the mix takes them: in runs of [destinations, channels, width]."""
        if not relations:
            runs = [destinations.h.new_zeros(len(destinations), 1, self.message.width)]
        if self.channels.by_relation and not self.keeps_relations_apart:
            runs = [reduce(torch.add, runs)]
        for run in runs:
            yield run if self.propagation.separate else run.expand(-1, self.channels.count, -1)

    def _incoming(self, destinations: Destinations, key: tuple[str, str, str], copy: int) -> IncomingEdges:
        graphs = destinations.graphs
        propagation = pick(self.propagations, copy)
        src_type = key[0] if self.channels.by_relation else destinations.ntype
        # A propagation that reads fewer hops than the layer takes only the leading sources. One that reads none, or
        # whose terms were computed ahead of the layer, takes only the destinations.
        num_src = len(destinations)
        if propagation.hops and propagation not in destinations.graph.terms:
            num_src = graphs[-min(propagation.hops, len(graphs))].num_src[src_type]
        states = destinations.states[src_type]
        source = states if len(states) == num_src else states[:num_src]
        edges = destinations.graph.relation(key)
        incoming = IncomingEdges(destinations, key, edges, source, pick(self.messages, copy), propagation)
        if self.channels.by_relation:
            incoming.relation = self.schema.relation_positions[key]
        if self.channels.by_relation or len(self.schema.node_types) > 1:
            incoming.src_type = self.schema.type_positions[src_type]
            incoming.dst_type = self.schema.type_positions[destinations.ntype]
        return replace(incoming, edges=propagation.support(incoming))
