"""Models that update the bonds from the angles between them, and the atoms from the bonds, in turn."""

from functools import partial
from typing import Any

from unified.zoo.entry import of
from unified.zoo.geometric.common import SMOOTH, geometric

Stack = dict[str, Any]

_NARROW = SMOOTH | {"hidden": 32}


def _stack(angles: str, rows: str, **slots: Any) -> Stack:
    """Returns one layer that computes these rows. By default it sums their edges' messages, and keeps their state."""
    domain = of("line_graph", rows=rows, angles=angles)
    return {"layer": {"domain": domain, "propagation": "bond_sum", "ego": "identity"} | slots}


def _embedding(angles: str, rows: str, message: Any) -> Stack:
    return _stack(angles, rows, propagation="identity", message=message, ego="none", update="sum")


def _repeat(*stacks: Stack) -> Stack:
    return {"cycle": list(stacks), "layers": None}


_along_walks = partial(_stack, "walks")
_around_atoms = partial(_stack, "shared_target")


def _dimenet_stages(**interaction: Any) -> list[Stack]:
    """The atoms' states are the sum of the output blocks, of which one follows the embedding and each interaction."""
    output = {"message": "filtered_bonds", "update": of("mlp", function="silu", join="residual")}
    return [
        _embedding("walks", "bonds", "bond_embedding"),
        _along_walks("atoms", ego="none", **output),
        _repeat(_along_walks("bonds", **interaction), _along_walks("atoms", **output)),
    ]


_DIMENET_DEPARTURE = "The frequencies are fixed, and each output block has one hidden layer."
_GEMNET_ATOMS = _around_atoms(
    "atoms", message=of("filtered_bonds", basis="unit_bessel"), update=of("scaled_blocks", blocks=2)
)
_ALIGNN_SLOTS: dict[str, Any] = {
    "propagation": "bond_gates",
    "message": of("dense", function="none"),
    "update": "normed_step",
}
_CHGNET_ATOMS = _around_atoms("atoms", message="gated_bonds", update=of("linear", function="none"))
_CHGNET_BONDS = _around_atoms("bonds", message="gated_angles", update=of("linear", function="none"))

ARCHITECTURES = [
    geometric(
        "dimenet",
        "Gasteiger, Gross and Guennemann, 2020",
        oracle="torch-geometric DimeNet",
        stages=_dimenet_stages(message="directional", update="residual_stack"),
        defaults=SMOOTH,
        departure=_DIMENET_DEPARTURE,
    ),
    geometric(
        "dimenet_pp",
        "Gasteiger et al., 2020",
        oracle="torch-geometric DimeNetPlusPlus",
        stages=_dimenet_stages(message="directional_product", update=of("residual_stack", widen=True)),
        defaults=_NARROW,
        departure=_DIMENET_DEPARTURE,
    ),
    geometric(
        "spherenet",
        "Liu et al., 2022",
        source="dive-into-graphs SphereNet",
        stages=_dimenet_stages(
            message=of("directional_product", torsion=True), update=of("residual_stack", widen=True)
        ),
        defaults=_NARROW,
        training={"lr": 0.004},
        departure=_DIMENET_DEPARTURE,
    ),
    geometric(
        "gemnet",
        "Gasteiger, Becker and Guennemann, 2021",
        source="TUM-DAML/gemnet_pytorch",
        stages=[
            _embedding("shared_target", "bonds", of("bond_embedding", basis="unit_bessel")),
            _repeat(
                _around_atoms(
                    "bonds",
                    channels=of("heads", count=2),
                    propagation="with_reverse_bond",
                    message=["spherical_bilinear", of("spherical_bilinear", dihedrals=True)],
                    mix=of("concat", groups="stack"),
                    update="symmetric_blocks",
                ),
                _GEMNET_ATOMS,
                _around_atoms("bonds", propagation="identity", message="bond_and_atoms", update="scaled_blocks"),
            ),
            _GEMNET_ATOMS,
        ],
        defaults=_NARROW,
        departure="GemNet-Q with one cutoff. Its scaling factors, which are fitted before training, are 1, and each "
        "block has its own maps of the bases. One output block adds to the atoms' states, which hold the earlier "
        "blocks' sums.",
    ),
    geometric(
        "m3gnet",
        "Chen and Ong, 2022",
        source="matgl M3GNet",
        stages=[
            _embedding("shared_target", "bonds", of("bond_embedding", ends=False, basis="smooth_bessel", count=3)),
            _repeat(
                _around_atoms("bonds", message="three_body", update="gated_layer"),
                _around_atoms(
                    "atoms", message=of("gated_bonds", update_bonds=True, basis="smooth_bessel", count=3), update="sum"
                ),
            ),
        ],
        defaults=_NARROW,
        departure="The form without a global state. A crystal's periodic images must be given as nodes.",
    ),
    geometric(
        "alignn",
        "Choudhary and DeCost, 2021",
        source="alignn ALIGNN",
        stages=[
            _embedding(
                "walks", "bonds", of("bond_embedding", ends=False, layers=2, basis="gaussians", count=40, cutoff=8.0)
            ),
            _embedding("walks", "angles", of("angle_embedding", layers=2)),
            _repeat(_along_walks("atoms", **_ALIGNN_SLOTS), _along_walks("bonds", **_ALIGNN_SLOTS) | {"main": True}),
            _along_walks("atoms", **_ALIGNN_SLOTS) | {"layers": None},
        ],
        defaults=_NARROW,
        departure="Layer norms stand for batch norms, and the embeddings have none. A bond makes no angle with its "
        "reverse. A crystal's periodic images must be given as nodes.",
    ),
    geometric(
        "chgnet",
        "Deng et al., 2023",
        source="matgl CHGNet",
        stages=[
            _embedding(
                "shared_target",
                "bonds",
                of("bond_embedding", ends=False, function="none", basis="unit_bessel", count=9),
            ),
            _embedding("shared_target", "angles", of("angle_embedding", function="none", basis="fourier", count=4)),
            _CHGNET_ATOMS,
            _CHGNET_BONDS,
            _repeat(
                _around_atoms("angles", propagation="identity", message="angle_update", update="sum"),
                _CHGNET_ATOMS,
                _CHGNET_BONDS | {"main": True},
            ),
            _CHGNET_ATOMS,
        ],
        defaults=_NARROW | {"layers": 1},
        lacks="The loss on magnetic moments, which makes the atoms' states tell their charges.",
        departure="The frequencies are fixed, and each layer has its own filters. A crystal's periodic images must be "
        "given as nodes.",
    ),
]
