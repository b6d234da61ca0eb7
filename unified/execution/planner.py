"""The planner. It reads the fillings' declarations and the sizes at hand, and nothing else, and chooses how to compute.

A layer that is a sum of matrix products goes to `fused`. Any other goes a slot at a time, in the order that `ordering`
chooses. On a bundle, `bundled` takes all the relations at once. The numbers are always those of
`UnifiedLayer.forward`, up to rounding.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, Protocol

from torch import Tensor, nn

from unified.execution.bundled import can_update_together, mix_views, sum_bundle, update_together
from unified.execution.fused import compute_sum_of_products, is_sum_of_products
from unified.execution.ordering import compute_contributions
from unified.execution.visiting import ReadsBeyondEdges
from unified.graph.bundle import Bundle
from unified.graph.convert import as_graphs
from unified.ops.switches import planning
from unified.slots.bundled import BundledNodes
from unified.slots.domain import Domain
from unified.slots.ego import Ego
from unified.slots.filling import Destinations
from unified.slots.group import Group
from unified.slots.mix import Mix
from unified.slots.update import Update
from unified.slots.update.before_mix import BeforeMix


class Layer(Protocol):
    """What the planner uses of a `UnifiedLayer`."""

    domain: Domain
    mix: Mix
    ego: nn.Module
    update: nn.Module

    @property
    def runs_on_bundles(self) -> bool: ...

    def destinations(self, graph: Any, h: Any, h0: Any) -> list[Destinations]: ...

    def groups(self) -> Iterator[Group]: ...

    def fillings_for(self, ntype: str) -> tuple[Ego, BeforeMix | None, Update]: ...

    def next_states(self, h: Any, all_destinations: Sequence[Destinations], results: Sequence[Tensor]) -> Any: ...


def planned(equation: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a layer's `forward`, and runs in its place except under `unplanned()`."""

    @wraps(equation)
    def forward(layer: Layer, graph: Any, h: Any, h0: Any = None) -> Any:
        graphs = as_graphs(graph, h)
        # Hop features were summed before any message was sent, so the equation's own order is closed to them.
        if not (planning() or graphs[-1].hop_features):
            return equation(layer, graphs, h, h0)
        all_destinations = layer.destinations(graphs, h, h0)
        results = list(map(layer.domain.finish, all_destinations, _compute_all(layer, all_destinations)))
        return layer.next_states(h, all_destinations, results)

    return forward


def _compute_all(layer: Layer, all_destinations: Sequence[Destinations]) -> Iterable[Tensor]:
    if (nodes := _find_bundled_nodes(layer, all_destinations)) is not None:
        with suppress(ReadsBeyondEdges):
            return _compute_on_bundle(layer, nodes, all_destinations)
    return (_compute(layer, destinations) for destinations in all_destinations)


def _compute(layer: Layer, destinations: Destinations) -> Tensor:
    groups = list(layer.groups())
    ego, before_mix, update = layer.fillings_for(destinations.ntype)
    if before_mix is None and is_sum_of_products(groups, layer.mix):
        return compute_sum_of_products(destinations, groups, layer.mix, ego, update)
    # Contributions are made as the mix asks for them, so a sum holds only one of a filter's terms at a time.
    return _mix_and_update(layer, destinations, [compute_contributions(group, destinations) for group in groups])


def _mix_and_update(layer: Layer, destinations: Destinations, contributions: Sequence[Iterable[Tensor]]) -> Tensor:
    ego, before_mix, update = layer.fillings_for(destinations.ntype)
    if before_mix is None:
        mixed = layer.mix(contributions, destinations)
        return update.apply_at(destinations, ego(destinations), mixed)
    made = [list(runs) for runs in contributions]
    ego_term = ego(destinations)
    mixed = layer.mix(before_mix(ego_term, made), destinations)
    return update.apply_at(destinations, None if before_mix.takes_ego else ego_term, mixed)


def _find_bundled_nodes(layer: Layer, all_destinations: Sequence[Destinations]) -> BundledNodes | None:
    """Returns the rows of the layer's bundle, if it has one whose relations are numbered as its weights are."""
    if not all_destinations:
        return None
    first = all_destinations[0]
    bundle = first.graph.relations
    schema = layer.domain.schema
    if isinstance(bundle, Bundle) and layer.runs_on_bundles and bundle.table.keys == schema.relations:
        return BundledNodes(bundle, schema, first.states)
    return None


def _compute_on_bundle(layer: Layer, nodes: BundledNodes, all_destinations: Sequence[Destinations]) -> Sequence[Tensor]:
    """Returns the next states of each node type."""
    first = all_destinations[0]
    groups = list(layer.groups())
    sizes = list(nodes.bundle.num_dst.values())
    together = can_update_together(*layer.fillings_for(first.ntype)[1:])
    if layer.mix.by_relation:
        mixed = mix_views(groups, layer.mix, nodes, all_destinations)
    elif together and layer.mix.additive and all(group.propagation.hops for group in groups):
        mixed = layer.mix([[sum_bundle(group, nodes, first)] for group in groups], first)
    else:
        sums = [_split(sum_bundle(group, nodes, first), sizes) if group.propagation.hops else () for group in groups]
        results = []
        for position, destinations in enumerate(all_destinations):
            contributions: list[Iterable[Tensor]] = [
                [by_type[position]] if by_type else compute_contributions(group, destinations)
                for group, by_type in zip(groups, sums, strict=True)
            ]
            results.append(_mix_and_update(layer, destinations, contributions))
        return results
    return _split(update_together(nodes, all_destinations, layer.ego, layer.update, mixed), sizes)


def _split(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return rows.split(sizes) if len(sizes) > 1 else [rows]  # The gradient of a split is a copy.
