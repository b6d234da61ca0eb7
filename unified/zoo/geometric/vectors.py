"""Models whose states carry coordinates or vectors."""

from typing import Any

from unified.zoo.entry import of
from unified.zoo.geometric.common import SMOOTH, geometric

_VECTORS = of("points", carry="vectors")
_NEIGHBOUR_EMBEDDING: dict[str, Any] = {
    "domain": _VECTORS,
    "propagation": "cutoff",
    "message": of("filtered_scalars", norm=False, function="none"),
    "ego": "identity",
    "update": "join_scalars",
}

ARCHITECTURES = [
    geometric(
        "egnn",
        "Satorras, Hoogeboom and Welling, 2021",
        oracle="DGL EGNNConv",
        domain=of("points", carry="coordinates"),
        channels="one",
        propagation="adjacency",
        message="coordinate",
        mix="sum",
        ego="identity",
        update="coordinate",
        defaults=SMOOTH,
        departure="The form without velocities or inferred edges. Steps are along unit vectors, as in DGL.",
    ),
    geometric(
        "painn",
        "Schuett, Unke and Gastegger, 2021",
        source="schnetpack PaiNN",
        domain=_VECTORS,
        channels="one",
        propagation="cutoff",
        message="scalar_vector",
        mix="sum",
        ego="identity",
        update="scalar_vector",
        defaults=SMOOTH,
    ),
    geometric(
        "gvp",
        "Jing et al., 2021",
        source="drorlab/gvp-pytorch",
        domain=_VECTORS,
        channels="one",
        propagation="mean",
        message="vector_perceptrons",
        mix="sum",
        ego="identity",
        update="vector_feed_forward",
        defaults=SMOOTH | {"hidden": 32},
        training={"lr": 0.002},
        departure="Vectors are gated by their lengths, as in the first paper, and are as many as the scalars.",
    ),
    geometric(
        "torchmd_et",
        "Thoelke and De Fabritiis, 2022",
        source="torchmd-net TorchMD_ET",
        stages=[
            {"layer": _NEIGHBOUR_EMBEDDING},
            {
                "layer": {
                    "domain": _VECTORS,
                    "channels": ["heads", "one"],
                    "propagation": ["filtered_attention", of("cutoff", self_loops=True)],
                    "message": ["filtered_scalars", "filtered_vectors"],
                    "mix": of("concat", groups="stack"),
                    "ego": "identity",
                    "update": "gated_vectors",
                },
                "layers": None,
            },
        ],
        defaults=SMOOTH | {"hidden": 32},
        departure="The cutoff also fades the vectors' messages, as in the authors' later code. The basis is fixed.",
    ),
    geometric(
        "visnet",
        "Wang et al., 2024",
        oracle="torch-geometric ViSNet",
        stages=[
            {"layer": _NEIGHBOUR_EMBEDDING},
            {
                "layer": {
                    "domain": _VECTORS,
                    "propagation": "adjacency",
                    "message": "vector_scalar_attention",
                    "ego": "identity",
                    "update": "gated_vectors",
                },
                "layers": None,
            },
        ],
        # The first layer makes the vectors, the second their dihedral angles, and only a third reads those.
        defaults=SMOOTH | {"hidden": 32, "layers": 3},
        departure="The form with vectors of degree 1. No self-loops are added.",
    ),
]
