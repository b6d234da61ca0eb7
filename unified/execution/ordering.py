"""Chooses whether to send or to sum first. Where P and Psi commute, P Psi(H) = Psi(P H), and one costs less."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from unified.graph import Graph
from unified.graph.pieces import current_piece
from unified.ops.affine import Product, affine
from unified.ops.rows import Rows
from unified.ops.switches import planning
from unified.slots.filling import Destinations, IncomingEdges
from unified.slots.group import Group
from unified.slots.message import Message
from unified.slots.propagation import Propagation

_SPARSE_COST = 16  # a multiply-add along an edge, in multiply-adds of a matrix product on a CPU


def commutes(propagation: Propagation, message: Message) -> bool:
    """Whether P Psi(H) = Psi(P H), for a P that takes all its channels' input at once."""
    return propagation.fixed and message.linear and not message.per_edge


def summing_first_is_cheaper(incoming: IncomingEdges, heads: int = 1) -> bool:
    """Compares the two orders, where the states would be summed under `heads` sets of weights."""
    if isinstance(incoming.source, Rows) or current_piece():  # All the pieces of a hub must choose alike.
        return True
    num_src, state_width = incoming.source.shape
    message_width = incoming.message.channels * incoming.message.width
    num_edges = len(incoming.edges.sources)
    reached = min(len(incoming.destinations), 2 * num_edges)
    summing_first = _SPARSE_COST * num_edges * heads * state_width + reached * state_width * message_width
    sending_first = _SPARSE_COST * num_edges * message_width + num_src * state_width * message_width
    return summing_first <= sending_first


def compute_contributions(group: Group, destinations: Destinations) -> Iterator[Tensor]:
    """Yields what `Group.propagate` does for the group's messages, in the cheaper order and only as it is asked."""
    relations = group.relations_into(destinations)
    if _may_map_channels_last(group, relations):
        yield from group.collect(destinations, relations, _map_channels_last(group, relations))
    elif group.propagation.relational:
        yield from group.propagate(destinations, relations, [incoming.message(incoming) for incoming in relations])
    else:
        yield from group.collect(destinations, relations, (run for incoming in relations for run in _runs(incoming)))


def _may_map_channels_last(group: Group, relations: Sequence[IncomingEdges]) -> bool:
    """Whether the relations' maps can follow the sums, and then have no more rows to multiply."""
    if not (relations and group.propagation.ignores_messages and group.message.has_channel_maps and planning()):
        return False
    num_sums = len(relations) * len(relations[0].destinations)
    # All the pieces of a hub must choose alike.
    return bool(current_piece()) or num_sums <= sum(len(incoming.source) for incoming in relations)


def _map_channels_last(group: Group, relations: Sequence[IncomingEdges]) -> Iterator[Tensor]:
    """Yields the relations' contributions. Unless the mix takes them apart, they are one grouped product."""
    unmapped = [incoming.message.before_channel_maps(incoming.src, incoming) for incoming in relations]
    sums = group.propagation.across(relations, unmapped)
    products = [
        Product(summed, incoming.message.channel_maps(incoming).flatten(0, 1))
        for incoming, summed in zip(relations, sums, strict=True)
    ]
    for together in [[product] for product in products] if group.keeps_relations_apart else [products]:
        yield group.propagation.scaled(affine(together).view_as(sums[0]))


def first_filter_term(group: Group, graph: Graph, h: Tensor) -> Tensor:
    """Returns what a polynomial filter is applied to, for the rows of a graph that has no other sources."""
    (incoming,) = group.relations_into(Destinations([graph], graph.ntype, {graph.ntype: h}, None))
    return h[:, None] if _may_sum_first(incoming) else incoming.message(incoming)


def states_as_messages(incoming: IncomingEdges) -> Any:
    """Returns the sources' states as the messages of one channel. Stored rows stay where they lie."""
    return incoming.source if isinstance(incoming.source, Rows) else incoming.src[:, None]


def _may_sum_first(incoming: IncomingEdges) -> bool:
    if not commutes(incoming.propagation, incoming.message):
        return False
    one_message_for_all_terms = incoming.propagation.separate and incoming.message.channels == 1
    return incoming.graph.hop_features or (planning() and not one_message_for_all_terms)


def _runs(incoming: IncomingEdges) -> Iterator[Tensor]:
    propagation = incoming.propagation
    message = incoming.message
    if not (_may_sum_first(incoming) and (propagation.separate or summing_first_is_cheaper(incoming))):
        yield from map(propagation.scaled, propagation.runs(incoming, message(incoming)))
        return
    states = states_as_messages(incoming) if propagation.edgewise else incoming.src[:, None]
    for k, run in enumerate(propagation.runs(incoming, states)):
        if propagation.separate and message.channels > 1:
            yield propagation.scaled(message.channel(run.squeeze(1), incoming, k))
        else:
            yield propagation.scaled(message.transform(run.squeeze(1), incoming))
