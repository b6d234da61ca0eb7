"""Computes a layer on a `Bundle`, for all its relations and node types at once.

Fillings that declare `takes_bundles` are called once. `visiting` calls others for each relation with edges.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unified.execution.visiting import can_visit, visit_relations
from unified.graph.pieces import current_piece, seeing_only
from unified.ops.affine import Product, linear
from unified.slots.bundled import BundledEdges, BundledNodes
from unified.slots.domain import Domain
from unified.slots.ego import Ego
from unified.slots.filling import Destinations
from unified.slots.group import Copies, Group, pick
from unified.slots.mix import Mix
from unified.slots.update import Update


def can_sum_bundle(domain: Domain, group: Group) -> bool:
    """Whether a group can be computed without a row for every destination in every relation."""
    channels = group.channels
    reads_all_relations = channels.by_relation and channels.relation is None and not channels.paths
    if not reads_all_relations or group.keeps_relations_apart or domain.lifts or domain.has_memory:
        return False
    return _takes_bundles(group) or can_visit(group)


def _takes_bundles(group: Group) -> bool:
    is_one_for_all = not isinstance(group.propagations, Copies)
    return is_one_for_all and group.message.takes_bundles and group.propagation.takes_bundles_with(group.message)


def sum_bundle(group: Group, nodes: BundledNodes, first: Destinations) -> Tensor:
    """Returns the sum over the relations of P Psi(H), as [the destinations of all types, channels, width]."""
    total = _sum_at_once(group, nodes) if _takes_bundles(group) else visit_relations(group, nodes, first)
    return total.expand(-1, group.channels.count, -1)


def _sum_at_once(group: Group, nodes: BundledNodes) -> Tensor:
    copies = list(group.messages) if isinstance(group.messages, Copies) else []
    incoming = BundledEdges(nodes, group.message, copies)
    weights = group.propagation.weigh_bundle(incoming)

    def compute() -> Tensor:
        with seeing_only(None):  # Its sums are nested, and only the outermost is a part of a hub's total.
            return group.message.sum_bundle(incoming, weights)

    piece = current_piece()
    return group.propagation.scaled(piece.sum(compute).to(nodes.source.dtype) if piece else compute())


def can_update_together(mix: Mix, updates: nn.Module) -> bool:
    """Whether the mix and the update treat each row by itself, whatever its node type."""
    return mix.additive is not None and type(pick(updates, 0)).apply_at is Update.apply_at


def update_together(
    nodes: BundledNodes, all_destinations: Sequence[Destinations], egos: nn.Module, updates: nn.Module, mixed: Tensor
) -> Tensor:
    """Returns the next states of all the types' destinations. `egos` and `updates` may be `Copies`, by type."""
    term = _keep_own(nodes, all_destinations, egos)
    by_type = nodes.by_destination_type(updates) if isinstance(updates, Copies) else None
    update = by_type.copies[0] if by_type else updates
    assert isinstance(update, Update)
    is_one_update = by_type is None or len(by_type.copies) == 1
    if is_one_update and update.closing is not None and isinstance(term, Product):
        return update.closing.of_terms([term], [mixed])
    ego = linear(*term) if isinstance(term, Product) else term
    if by_type is None or is_one_update:
        return update(ego, mixed)
    if update.takes_bundles:
        return update.forward_by_type(by_type, ego, mixed)
    sizes = by_type.runs.lengths.tolist()
    ego_terms = [None] * len(sizes) if ego is None else ego.split(sizes)
    by_copy = zip(by_type.copies, ego_terms, mixed.split(sizes), strict=True)
    return torch.cat([copy(own, rows) for copy, own, rows in by_copy])


def _keep_own(
    nodes: BundledNodes, all_destinations: Sequence[Destinations], egos: nn.Module
) -> Tensor | Product | None:
    """Returns the ego term of all the types' destinations, or the product that gives it."""
    ego: Ego = pick(egos, 0)
    if not ego.width:
        return None
    if "whole_state" in ego.offers and ego.takes_bundles:
        return nodes.dst
    if ego.matrix is None:
        positions = nodes.schema.type_positions
        return torch.cat([pick(egos, positions[own.ntype])(own) for own in all_destinations])
    if not isinstance(egos, Copies):
        return Product(nodes.dst, ego.matrix)
    by_type = nodes.by_destination_type(egos)
    return by_type.multiply(nodes.dst, by_type.stack("matrix"))
