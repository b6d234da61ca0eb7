"""Local operators that depend on the state."""

from unified.spec import LayerSpec
from unified.zoo.architecture import Architecture

ARCHITECTURES = [
    Architecture(
        "gat",
        "attention",
        "Velickovic et al., 2018",
        LayerSpec.of(
            domain="nodes",
            channels="heads",
            propagation="attention",
            message="linear",
            mix="concat",
            ego="none",
            update={"name": "activation", "function": "elu"},
        ),
        departure="The last layer concatenates its heads too, and the readout combines them.",
    ),
]
