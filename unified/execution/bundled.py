"""Computes a layer on a `Bundle`, for all its relations and node types at once.

Fillings that declare `takes_bundles` are called once. `visiting` calls others for each relation with edges.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from unified import ops
from unified.execution.ordering import commutes, compute_contributions
from unified.execution.visiting import can_visit, visit_relations
from unified.graph.pieces import current_piece, seeing_only
from unified.ops.affine import Product, linear
from unified.ops.lists import Lists, group_rows
from unified.slots.bundled import BundledEdges, BundledNodes
from unified.slots.domain import Domain
from unified.slots.ego import Ego
from unified.slots.filling import Destinations
from unified.slots.group import Copies, Group, pick
from unified.slots.mix import Mix
from unified.slots.update import Update


def can_run_on_bundles(domain: Domain, groups: Sequence[Group], mix: Mix, updates_together: bool) -> bool:
    """Whether a layer can be computed without a row for every destination in every relation."""
    reading = [group for group in groups if group.propagation.hops]
    if domain.lifts or domain.has_memory or not reading or not all(map(_can_take_lists, reading)):
        return False
    return not mix.by_relation or (
        mix.takes_bundles and updates_together and len(groups) == 2 and reading == groups[1:]
    )


def _can_take_lists(group: Group) -> bool:
    channels = group.channels
    reads_all_relations = channels.by_relation and channels.relation is None and not channels.paths
    return reads_all_relations and (_takes_bundles(group) or can_visit(group))


def _takes_bundles(group: Group) -> bool:
    propagation = group.propagation
    message = group.message
    if isinstance(group.propagations, Copies) or (group.keeps_relations_apart and not commutes(propagation, message)):
        return False
    return message.takes_bundles and propagation.takes_bundles_with(message)


def sum_bundle(group: Group, nodes: BundledNodes, first: Destinations) -> Tensor:
    """Returns the sum over the relations of P Psi(H), as [the destinations of all types, channels, width]."""
    if _takes_bundles(group):
        total = _sum_at_once(group, _bundle_edges(group, nodes))
    else:
        by_list, targets = visit_relations(group, nodes, first)
        with seeing_only(None):  # Each list's row is already a hub's total.
            total = ops.aggregate(group_rows(targets, len(nodes.dst)), by_list)
    return total.expand(-1, group.channels.count, -1)


def mix_views(
    groups: Sequence[Group], mix: Mix, nodes: BundledNodes, all_destinations: Sequence[Destinations]
) -> Tensor:
    """Returns the result of a mix that takes each row's own contribution, and each of its relations', apart."""
    own_group, group = groups
    own = torch.cat([run for rows in all_destinations for run in compute_contributions(own_group, rows)])
    if _takes_bundles(group):  # Its fillings read no destination, so each list can stand for one.
        targets = nodes.bundle.targets
        numbers = torch.arange(len(targets), device=targets.device)
        incoming = _bundle_edges(group, nodes)
        incoming.lists = replace(Lists.of(nodes.bundle, keeps_empty=True), targets=numbers, num_dst=len(numbers))
        views = _sum_at_once(group, incoming)
    else:
        views, targets = visit_relations(group, nodes, all_destinations[0])
    with seeing_only(None):
        return mix.mix_bundle(nodes, own, views, targets)


def _bundle_edges(group: Group, nodes: BundledNodes) -> BundledEdges:
    return BundledEdges(nodes, group.message, list(group.messages) if isinstance(group.messages, Copies) else [])


def _sum_at_once(group: Group, incoming: BundledEdges) -> Tensor:
    weights = group.propagation.weigh_bundle(incoming)

    def compute() -> Tensor:
        with seeing_only(None):  # Its sums are nested, and only the outermost is a part of a hub's total.
            return group.message.sum_bundle(incoming, weights)

    piece = current_piece()
    return group.propagation.scaled(piece.sum(compute).to(incoming.nodes.source.dtype) if piece else compute())


def can_update_together(before_mix: nn.Module | None, update: Update) -> bool:
    """Whether all that follows the mix treats each row by itself."""
    return before_mix is None and type(update).apply_at is Update.apply_at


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
    ego_terms: Sequence[Tensor | None] = [None] * len(sizes) if ego is None else ego.split(sizes)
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
