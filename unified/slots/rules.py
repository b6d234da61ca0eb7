"""Which fillings go together, and what they need of a graph. A refusal names the two slots and the reason."""

from collections.abc import Mapping
from typing import Any

from unified.errors import LayerError
from unified.graph import EXPANDER, Schema
from unified.slots.registry import FILLINGS

Chosen = Mapping[str, tuple[str, Any]]
"""For each slot, a filling's name, and the filling or its class."""


def _refusal(chosen: Chosen, slot: str, other: str, reason: str) -> LayerError:
    return LayerError(f"the {slot} `{chosen[slot][0]}` does not go with the {other} `{chosen[other][0]}`: {reason}")


def check_requirements(chosen: Chosen) -> None:
    """Checks that each filling of one group of channels is offered what it requires of the others."""
    for slot, (_, cls) in chosen.items():
        for other, wanted in cls.requires.items():
            if wanted not in chosen[other][1].offers:
                offering = " or ".join(f"`{name}`" for name, cls in FILLINGS[other].items() if wanted in cls.offers)
                raise _refusal(chosen, slot, other, f"it needs {offering or 'a filling'} there, for {wanted!r}")


def check_layout(chosen: Chosen, layout: str) -> None:
    """Checks that each filling understands states of the domain's `layout`."""
    for slot, (_, cls) in chosen.items():
        if layout not in cls.layouts:
            wanted = " or ".join(sorted(cls.layouts))
            raise _refusal(chosen, slot, "domain", f"it is for states of {wanted}, and these hold {layout}")


def check_group(chosen: Chosen) -> None:
    """Checks what is known only once the domain, channels, propagation and message of a group are built."""
    domain = chosen["domain"][1]
    channels = chosen["channels"][1]
    propagation = chosen["propagation"][1]
    message = chosen["message"][1]
    if message.per_edge and not propagation.edgewise:
        reason = "it gives a value for each edge, and that takes one for each node"
        raise _refusal(chosen, "message", "propagation", reason)
    walks_lifted_rows = domain.lifts and "domain" in propagation.requires
    if channels.paths:
        _check_paths(chosen)
    elif channels.by_relation and not (propagation.bipartite and (propagation.hops == 1 or walks_lifted_rows)):
        raise _refusal(chosen, "propagation", "channels", "it does not work on one relation between two sets of rows")
    if propagation.hops and not (domain.has_edges or "domain" in propagation.requires):
        raise _refusal(chosen, "propagation", "domain", "it follows edges, and these rows have none")
    if domain.typed and propagation.hops and not channels.by_relation:
        raise _refusal(chosen, "channels", "domain", "edges between types are read through the channels `relations`")
    for slot, filling in (("propagation", propagation), ("message", message)):
        needs = sorted(filling.needs & {"positions", "expander"} - domain.offers)
        if needs and domain.lifts and "domain" not in filling.requires:
            raise _refusal(chosen, slot, "domain", f"it needs {needs[0]}, which lifted rows do not have")
        if filling.edge_state_width and channels.relation is not None:
            raise _refusal(chosen, slot, "channels", "it updates edge states, and so must read every relation")
    names = [name for _, name, _ in domain.schema.relations]
    if channels.relation is not None and channels.relation not in names:
        reason = f"it has no relation {channels.relation!r}, only {', '.join(names)}"
        raise _refusal(chosen, "channels", "domain", reason)


def _check_paths(chosen: Chosen) -> None:
    """Checks the fillings beside channels that range over paths."""
    domain = chosen["domain"][1]
    propagation = chosen["propagation"][1]
    if not propagation.follows_paths:
        raise _refusal(chosen, "propagation", "channels", "it does not follow a chain of relations")
    if domain.lifts or domain.has_memory or domain.self_loops:
        raise _refusal(chosen, "channels", "domain", "paths run over the graph's own nodes and edges, with no memory")
    if chosen["message"][1].reads_position and not propagation.reads_positions:
        raise _refusal(chosen, "message", "propagation", "it is for every node of a walk, and that takes the first's")


def check_needs(slot: str, name: str, needs: frozenset[str], schema: Schema) -> None:
    """Checks that graphs of this schema have what a filling reads."""
    if "edge_features" in needs and not schema.edge_width:
        lacking = "edge features or weights"
    elif EXPANDER in needs and all(relation != EXPANDER for _, relation, _ in schema.relations):
        lacking = f"a relation {EXPANDER!r} (see data.expander and with_expander)"
    elif "positions" in needs and not schema.dimensions:
        lacking = "the nodes' positions"
    else:
        return
    raise LayerError(f"the {slot} `{name}` needs {lacking}, and the graph that it is built for has none")
