"""Filters for graphs whose edges have a direction, or a sign."""

from functools import partial
from typing import Any

from unified.zoo.entry import entry, of

spectral = partial(entry, "spectral")

_ONE_WAY = "In a sampled block, an edge whose opposite was not drawn has the phase of a one-way edge."


def _side_by_side(*propagations: Any) -> list[dict[str, Any]]:
    """Returns a stage with a tower for each filter, which has an MLP of its own."""
    slots = {"channels": of("hops", degree=2), "message": "shared_mlp", "update": "sum"}
    towers = [{"layer": slots | {"propagation": propagation}} for propagation in propagations]
    return [{"towers": towers, "join": "concat", "layers": None}]


ARCHITECTURES = [
    spectral(
        "magnet",
        "Zhang et al., 2021",
        source="torch-geometric-signed-directed MagNetConv",
        domain="nodes",
        channels=of("hops", degree=1),
        propagation="magnetic",
        message="complex_linear",
        mix="sum",
        ego="none",
        update="complex_relu",
        departure=_ONE_WAY,
    ),
    spectral(
        "msgnn",
        "He et al., 2022",
        oracle="torch-geometric-signed-directed MSConv",
        domain="nodes",
        channels=of("hops", degree=1),
        propagation=of("magnetic", signed=True),
        message="complex_linear",
        mix="sum",
        ego="none",
        update="complex_relu",
        departure=f"The charge q is fixed. {_ONE_WAY}",
    ),
    spectral(
        "dimpa",
        "He, Reinert and Cucuringu, 2022",
        oracle="torch-geometric-signed-directed DIMPA",
        stages=_side_by_side(
            *(
                of("polynomial", operator="random_walk", self_loop=0.5, direction=direction, coefficients="free")
                for direction in ("out", "in")
            )
        ),
        defaults={"layers": 1},
        departure="The encoder of DIGRAC. It is trained on the task's loss, and not on that paper's flow imbalance.",
    ),
    spectral(
        "simpa",
        "He et al., 2022",
        oracle="torch-geometric-signed-directed SIMPA",
        stages=_side_by_side("signed_paths", of("signed_paths", to="enemies")),
        defaults={"layers": 1},
        departure="The encoder of SSSNET, in its form for undirected graphs, which here reads in-edges. It is trained "
        "on the task's loss, and not on that paper's balanced cut.",
    ),
]
