"""Fixed local operators."""

from unified.spec import LayerSpec
from unified.zoo.architecture import Architecture

ARCHITECTURES = [
    Architecture(
        "gcn",
        "spatial",
        "Kipf and Welling, 2017",
        LayerSpec.of(
            domain="nodes",
            channels="one",
            propagation="symmetric",
            message="linear",
            mix="sum",
            ego="none",
            update="activation",
        ),
    ),
    Architecture(
        "sage",
        "spatial",
        "Hamilton, Ying and Leskovec, 2017",
        LayerSpec.of(
            domain="nodes",
            channels="one",
            propagation="mean",
            message="linear",
            mix="sum",
            ego="linear",
            update="activation",
        ),
        departure="States are not scaled to unit length.",
    ),
    Architecture(
        "gin",
        "spatial",
        "Xu et al., 2019",
        LayerSpec.of(
            domain="nodes",
            channels="one",
            propagation="adjacency",
            message="identity",
            mix="sum",
            ego="scaled",
            update={"name": "mlp", "norm": "layer"},
        ),
        departure="The MLP has layer norm for batch norm, so that a node does not depend on its batch.",
    ),
]
