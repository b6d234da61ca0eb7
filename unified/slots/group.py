"""A group of channels, and its contributions: P before Psi where the declarations allow it and it costs less."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph, Schema
from unified.graph.pieces import current_piece
from unified.ops.rows import Rows
from unified.ops.switches import planning
from unified.slots.channels import Channels
from unified.slots.filling import Destinations, IncomingEdges
from unified.slots.message import Message
from unified.slots.propagation import Propagation

_SPARSE_COST = 16  # a multiply-add along an edge, in multiply-adds of a matrix product on a CPU


class Copies(nn.ModuleList):
    """One filling for each relation, or for each node type."""


def pick(filling: nn.Module, index: int) -> Any:
    return filling[index] if isinstance(filling, Copies) else filling


def commutes(propagation: Propagation, message: Message) -> bool:
    """Whether P Psi(H) = Psi(P H), for a P that takes all its channels' input at once."""
    return propagation.fixed and message.linear and not message.per_edge


def _may_swap(graph: Graph, propagation: Propagation, message: Message) -> bool:
    tied_terms = propagation.separate and message.channels == 1  # Sending first serves every term.
    return commutes(propagation, message) and (graph.hop_features or (planning() and not tied_terms))


@dataclass
class Group:
    """K, P and Psi of one group of channels. P and Psi may be `Copies`, one for each relation that K reads."""

    schema: Schema
    channels: Channels
    propagations: nn.Module
    messages: nn.Module

    @property
    def propagation(self) -> Propagation:
        """Every copy declares the same."""
        return pick(self.propagations, 0)

    @property
    def message(self) -> Message:
        return pick(self.messages, 0)

    def links(self, destinations: Destinations) -> list[tuple[IncomingEdges, Propagation]]:
        graph, schema, found = destinations.graph, self.schema, []
        if self.channels.by_relation and (unknown := [key for key in graph.relations if key not in schema.relations]):
            raise LayerError(f"the layer was built without the relation {unknown[0]}; pass the graph's `schema`")
        for copy, key in enumerate(self.channels.relations(schema)):
            if not self.channels.by_relation:
                edges, ntype, places = graph.edges, destinations.ntype, (0, 0, 0)
            elif key[2] == destinations.ntype and key[0] in graph.num_src:
                edges, ntype = graph.relation(key), key[0]
                places = (
                    schema.relations.index(key),
                    schema.node_types.index(ntype),
                    schema.node_types.index(destinations.ntype),
                )
            else:
                continue
            operator, states = pick(self.propagations, copy), destinations.states[ntype]
            reads = operator.hops and operator not in graph.terms
            count = (
                destinations.graphs[-min(operator.hops, len(destinations.graphs))].num_src[ntype]
                if reads
                else len(destinations)
            )
            incoming = IncomingEdges(
                destinations,
                edges,
                states if len(states) == count else states[:count],
                pick(self.messages, copy),
                *places,
            )
            found.append((replace(incoming, edges=operator.support(incoming)), operator))
        return found

    def first_term(self, graph: Graph, h: Tensor) -> Tensor:
        """What a polynomial filter is applied to, for the rows of a graph without other sources."""
        ((incoming, operator),) = self.links(Destinations([graph], graph.kind, {graph.kind: h}, None))
        return h[:, None] if _may_swap(graph, operator, incoming.message) else incoming.message(incoming)

    def contributions(self, destinations: Destinations, apart: bool) -> Iterator[Tensor]:
        """C_k = P_k Psi_k(H), in runs of [destinations, channels, width]. Unless kept `apart`, relations are added."""
        found, first = self.links(destinations), self.propagation
        if not found:
            runs = iter([destinations.h.new_zeros(len(destinations), 1, self.message.width)])
        elif first.relational:
            links = [incoming for incoming, _ in found]
            runs = map(first.scaled, first.across(links, [incoming.message(incoming) for incoming in links]))
        else:
            runs = (run for incoming, operator in found for run in _runs(incoming, operator))
        for run in [reduce(torch.add, runs)] if self.channels.by_relation and not apart else runs:
            yield run if first.separate else run.expand(-1, self.channels.count, -1)


def _runs(incoming: IncomingEdges, propagation: Propagation) -> Iterator[Tensor]:
    message, swaps = incoming.message, _may_swap(incoming.graph, propagation, incoming.message)
    if not (swaps and (propagation.separate or aggregates_first(incoming))):
        yield from map(propagation.scaled, propagation.runs(incoming, message(incoming)))
        return
    in_place = isinstance(incoming.source, Rows) and propagation.edgewise
    for k, run in enumerate(propagation.runs(incoming, incoming.source if in_place else incoming.src[:, None])):  # type: ignore[arg-type]
        states = run.squeeze(1)
        own = propagation.separate and message.channels > 1
        yield propagation.scaled(message.channel(states, incoming, k) if own else message.transform(states, incoming))


def aggregates_first(incoming: IncomingEdges, heads: int = 1) -> bool:
    """Whether that costs less, if the states are summed under so many sets of weights."""
    if isinstance(incoming.source, Rows) or current_piece():  # All the pieces must choose alike.
        return True
    edges, (rows, before), after = (
        incoming.edges,
        incoming.source.shape,
        incoming.message.channels * incoming.message.width,
    )
    sparse = _SPARSE_COST * len(edges.sources)
    reached = min(len(incoming.destinations), 2 * len(edges.sources))
    return sparse * heads * before + reached * before * after <= sparse * after + rows * before * after
