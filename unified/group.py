"""A group of channels, and its contributions: P before Psi where the declarations allow it and it costs less."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph import Graph, Schema
from unified.ops.rows import Rows
from unified.ops.switches import planning
from unified.pieces import current_piece
from unified.slots.channels import Channels
from unified.slots.filling import Link, Site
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

    def links(self, site: Site) -> list[tuple[Link, Propagation]]:
        graph, schema, found = site.graph, self.schema, []
        if self.channels.by_relation and (unknown := [key for key in graph.relations if key not in schema.relations]):
            raise LayerError(f"the layer was built without the relation {unknown[0]}; pass the graph's `schema`")
        for copy, key in enumerate(self.channels.relations(schema)):
            if not self.channels.by_relation:
                edges, kind, places = graph.edges, site.kind, (0, 0, 0)
            elif key[2] == site.kind and key[0] in graph.num_src:
                edges, kind = graph.relation(key), key[0]
                places = schema.relations.index(key), schema.node_types.index(kind), schema.node_types.index(site.kind)
            else:
                continue
            operator, states = pick(self.propagations, copy), site.states[kind]
            reads = operator.hops and operator not in graph.terms
            count = site.graphs[-min(operator.hops, len(site.graphs))].num_src[kind] if reads else len(site)
            link = Link(
                site, edges, states if len(states) == count else states[:count], pick(self.messages, copy), *places
            )
            found.append((replace(link, edges=operator.support(link)), operator))
        return found

    def first_term(self, graph: Graph, h: Tensor) -> Tensor:
        """What a polynomial filter is applied to, for the rows of a graph without other sources."""
        ((link, operator),) = self.links(Site([graph], graph.kind, {graph.kind: h}, None))
        return h[:, None] if _may_swap(graph, operator, link.message) else link.message(link)

    def contributions(self, site: Site, apart: bool) -> Iterator[Tensor]:
        """C_k = P_k Psi_k(H), in runs of [destinations, channels, width]. Unless kept `apart`, relations are added."""
        found, first = self.links(site), self.propagation
        if not found:
            runs = iter([site.h.new_zeros(len(site), 1, self.message.width)])
        elif first.relational:
            links = [link for link, _ in found]
            runs = map(first.scaled, first.across(links, [link.message(link) for link in links]))
        else:
            runs = (run for link, operator in found for run in _runs(link, operator))
        for run in [reduce(torch.add, runs)] if self.channels.by_relation and not apart else runs:
            yield run if first.separate else run.expand(-1, self.channels.count, -1)


def _runs(link: Link, propagation: Propagation) -> Iterator[Tensor]:
    message, swaps = link.message, _may_swap(link.graph, propagation, link.message)
    if not (swaps and (propagation.separate or aggregates_first(link))):
        yield from map(propagation.scaled, propagation.runs(link, message(link)))
        return
    in_place = isinstance(link.source, Rows) and propagation.edgewise
    for k, run in enumerate(propagation.runs(link, link.source if in_place else link.src[:, None])):  # type: ignore[arg-type]
        states = run.squeeze(1)
        own = propagation.separate and message.channels > 1
        yield propagation.scaled(message.channel(states, link, k) if own else message.transform(states, link))


def aggregates_first(link: Link, heads: int = 1) -> bool:
    """Whether that costs less, if the states are summed under so many sets of weights."""
    if isinstance(link.source, Rows) or current_piece():  # All the pieces must choose alike.
        return True
    edges, (rows, before), after = link.edges, link.source.shape, link.message.channels * link.message.width
    sparse = _SPARSE_COST * len(edges.sources)
    reached = min(len(link.site), 2 * len(edges.sources))
    return sparse * heads * before + reached * before * after <= sparse * after + rows * before * after
