"""Operators over all pairs of nodes."""

from unified.spec import LayerSpec
from unified.zoo.architecture import Architecture

ARCHITECTURES = [
    Architecture(
        "sgformer",
        "transformer",
        "Wu et al., 2023",
        LayerSpec.of(
            domain="nodes",
            channels=["heads", "one"],
            propagation=[{"name": "simple_attention", "share": 0.2}, {"name": "symmetric", "share": 0.8}],
            message="linear",
            mix="sum",
            ego="identity",
            update={"name": "activation", "norm": "layer"},
        ),
        departure="Global attention and GCN are channels of every layer, not two towers joined at the end. "
        "Queries and keys are normalised by row, as in torch-geometric, not as whole matrices.",
    ),
]
