"""The planner. It reads the fillings' declarations and the sizes at hand, and nothing else, and chooses how to compute.

A layer that is a sum of matrix products goes to `fused`. Any other goes a slot at a time, in the order that `ordering`
chooses. Either way the numbers are those of `UnifiedLayer.forward`, up to rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, Protocol

from torch import Tensor

from unified.execution.fused import compute_sum_of_products, is_sum_of_products
from unified.execution.ordering import compute_contributions
from unified.graph.convert import as_graphs
from unified.ops.switches import planning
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
        results = [
            layer.domain.finish(destinations, _compute(layer, destinations)) for destinations in all_destinations
        ]
        return layer.next_states(h, all_destinations, results)

    return forward


def _compute(layer: Layer, destinations: Destinations) -> Tensor:
    groups = list(layer.groups())
    ego, before_mix, update = layer.fillings_for(destinations.ntype)
    if before_mix is None and is_sum_of_products(groups, layer.mix):
        return compute_sum_of_products(destinations, groups, layer.mix, ego, update)
    # Contributions are made as the mix asks for them, so a sum holds only one of a filter's terms at a time.
    contributions = [compute_contributions(group, destinations) for group in groups]
    if before_mix is None:
        mixed = layer.mix(contributions, destinations)
        return update.apply_at(destinations, ego(destinations), mixed)
    made = [list(runs) for runs in contributions]
    ego_term = ego(destinations)
    mixed = layer.mix(before_mix(ego_term, made), destinations)
    return update.apply_at(destinations, None if before_mix.takes_ego else ego_term, mixed)
