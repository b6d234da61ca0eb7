"""Which fillings go together, and what they need of a graph. A refusal names the two slots and the reason."""

from collections.abc import Mapping
from typing import Any

from unified.errors import LayerError
from unified.graph import EXPANDER, Schema

Chosen = Mapping[str, tuple[str, Any]]
"""For each slot, a filling's name and the filling."""


def _refusal(chosen: Chosen, one: str, other: str, reason: str) -> LayerError:
    return LayerError(f"the {one} `{chosen[one][0]}` does not go with the {other} `{chosen[other][0]}`: {reason}")


def check_names(names: Mapping[str, str], classes: Mapping[str, Any]) -> None:
    """What can be told before anything is built, for one group of channels."""
    chosen = {slot: (name, classes[slot]) for slot, name in names.items()}
    for slot, cls in classes.items():
        for other, allowed in cls.only_with.items():
            if names[other] not in allowed:
                raise _refusal(chosen, slot, other, f"it needs {' or '.join(f'`{name}`' for name in allowed)} there")


def check_layout(chosen: Chosen, classes: Mapping[str, Any]) -> None:
    layout = chosen["domain"][1].layout
    for slot, cls in classes.items():
        if layout not in cls.layouts:
            wanted = " or ".join(sorted(cls.layouts))
            raise _refusal(chosen, slot, "domain", f"it is for states of {wanted}, and these hold {layout}")


def check_group(chosen: Chosen) -> None:
    """Once the domain, channels, propagation and message of a group are built."""
    domain, channels, propagation, message = (
        chosen[slot][1] for slot in ("domain", "channels", "propagation", "message")
    )
    if message.per_edge and not propagation.edgewise:
        raise _refusal(
            chosen, "message", "propagation", "it gives a value for each edge, and that takes one for each node"
        )
    if channels.by_relation and not (propagation.bipartite and propagation.hops == 1):
        raise _refusal(chosen, "propagation", "channels", "it does not work on one relation between two sets of rows")
    if propagation.hops and not (domain.joined or "domain" in propagation.only_with):
        raise _refusal(chosen, "propagation", "domain", "it follows edges, and these rows have none")
    if domain.typed and propagation.hops and not channels.by_relation:
        raise _refusal(chosen, "channels", "domain", "edges between types are read through the channels `relations`")
    for slot, filling in (("propagation", propagation), ("message", message)):
        needs = sorted(filling.needs & {"positions", "expander"})
        if needs and domain.lifts and "domain" not in filling.only_with:
            raise _refusal(chosen, slot, "domain", f"it needs {needs[0]}, which lifted rows do not have")
    if channels.relation is not None and channels.relation not in (
        names := [key[1] for key in domain.schema.relations]
    ):
        raise _refusal(
            chosen, "channels", "domain", f"it has no relation {channels.relation!r}, only {', '.join(names)}"
        )


def check_needs(slot: str, name: str, needs: frozenset[str], schema: Schema) -> None:
    lacking = {
        "edge_features": (not schema.edge_width, "edge features or weights"),
        "positions": (not schema.dimensions, "the nodes' positions"),
        "expander": (
            all(key[1] != EXPANDER for key in schema.relations),
            f"a relation {EXPANDER!r} (see data.expander and with_expander)",
        ),
    }
    for need in sorted(needs & lacking.keys()):
        if lacking[need][0]:
            raise LayerError(
                f"the {slot} `{name}` needs {lacking[need][1]}, and the graph that it is built for has none"
            )
