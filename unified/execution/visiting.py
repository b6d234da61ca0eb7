"""Runs fillings that know nothing of bundles on one: for each relation that has edges, and on its own rows alone.

Memory then follows the edges. Time has a part that follows the relations, since each is a call.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from unified import ops
from unified.execution.chunked import compute_side_by_side
from unified.graph.indexing import gather_rows
from unified.graph.pieces import current_piece
from unified.graph.runs import Runs
from unified.slots.bundled import BundledNodes
from unified.slots.filling import Destinations, IncomingEdges
from unified.slots.group import Group, pick


class ReadsBeyondEdges(Exception):
    """A filling has asked for more than its edges and their ends, so each relation must have all the destinations."""


@dataclass(eq=False)
class _ListedDestinations:
    """Stands in for `Destinations`, with only those that have in-edges in one relation."""

    ntype: str
    h: Tensor
    compute_once: Any

    def __len__(self) -> int:
        return len(self.h)

    def __getattr__(self, name: str) -> Any:
        raise ReadsBeyondEdges


def can_visit(group: Group) -> bool:
    propagation = group.propagation
    if propagation.relational or propagation.separate or not propagation.zero_without_edges:
        return False
    return all(
        filling.needs <= {"edge_features", "types"} and not (filling.global_support or filling.edge_state_width)
        for filling in (propagation, group.message)
    )


def visit_relations(group: Group, nodes: BundledNodes, first: Destinations) -> tuple[Tensor, Tensor]:
    """Returns P Psi(H) for the lists of those relations, [lists, channels or 1, width], and the lists' destinations.

    `first` holds what the fillings share in this call of the layer.
    """
    bundle = nodes.bundle
    runs = Runs(bundle.first_lists, nodes.device)
    edge_runs = Runs(bundle.first_edges, nodes.device)
    present = (runs if current_piece() else edge_runs).filled.tolist()  # A hub's pieces must make the same calls.
    keys = [bundle.table.keys[relation] for relation in present]
    targets = [bundle.targets[bundle.lists_of(relation)] for relation in present]
    all_targets = torch.cat(targets)
    all_dst = gather_rows(nodes.dst, all_targets).split([len(rows) for rows in targets])

    # A relation is given all the sources of its type, or one for each of its edges, whichever makes fewer in all.
    copies_sources = edge_runs.num_rows <= sum(bundle.num_src.get(key[0], 0) for key in keys)
    if copies_sources:
        all_src = ops.at_sources(bundle.edges, nodes.src).split(edge_runs.lengths[present].tolist())
    else:
        by_type = dict(zip(bundle.num_src, nodes.src.split(list(bundle.num_src.values())), strict=True))
        all_src = tuple(by_type[key[0]] for key in keys)
    numbers = torch.arange(int(np.max(edge_runs.lengths)) * copies_sources, device=nodes.device)

    relations = []
    type_positions = nodes.schema.type_positions
    for relation, key, src, dst in zip(present, keys, all_src, all_dst, strict=True):
        edges = bundle.select_lists(relation)
        if copies_sources:
            edges = replace(edges, sources=numbers[: len(src)], num_src=len(src))
        destinations = cast(Destinations, _ListedDestinations(key[2], dst, first.compute_once))
        message = pick(group.messages, relation)
        propagation = pick(group.propagations, relation)
        positions = relation, type_positions[key[0]], type_positions[key[2]]
        incoming = IncomingEdges(destinations, key, edges, src, message, propagation, *positions)
        incoming.edges = propagation.support(incoming)
        relations.append(incoming)
    return torch.cat(compute_side_by_side([partial(_propagate, incoming) for incoming in relations])), all_targets


def _propagate(incoming: IncomingEdges) -> Tensor:
    return incoming.propagation.scaled(incoming.propagation.propagate(incoming, incoming.message(incoming)))
