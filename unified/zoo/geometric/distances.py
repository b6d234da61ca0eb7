"""Models whose messages read only the lengths of edges."""

from unified.zoo.entry import of
from unified.zoo.geometric.common import SMOOTH, geometric

ARCHITECTURES = [
    geometric(
        "schnet",
        "Schuett et al., 2017",
        oracle="torch-geometric SchNet",
        domain="points",
        channels="one",
        propagation="cutoff",
        message="continuous_filter",
        mix="sum",
        ego="identity",
        update=of("mlp", function="shifted_softplus", join="residual"),
        defaults=SMOOTH,
        departure="The filters fade to a cutoff, as in the authors' later code.",
    ),
    geometric(
        "cgcnn",
        "Xie and Grossman, 2018",
        oracle="torch-geometric CGConv",
        source="txie-93/cgcnn",
        domain="points",
        channels="one",
        propagation="adjacency",
        message="crystal",
        mix="sum",
        ego="identity",
        update=of("activation", function="softplus"),
        defaults=SMOOTH | {"norm": "batch"},  # Messages and states are all positive, and only grow without it.
        departure="It has the closing softplus of the authors' code, and one batch norm after each layer in place of "
        "two within it. A crystal's periodic images must be given as nodes.",
    ),
    geometric(
        "megnet",
        "Chen et al., 2019",
        source="matgl MEGNetBlock",
        domain=of("nodes_with_memory", rows=3, read_out=True),
        channels="one",
        propagation="mean",
        message=of("edge_update", function="shifted_softplus", global_state=True, residual=True, gaussians=20),
        mix="sum",
        ego="with_memory",
        update=of("global_state", function="shifted_softplus", residual=True),
        defaults=SMOOTH | {"hidden": 32},
        training={"lr": 0.003},
        departure="Each update has two dense layers, not three, and the global state starts at zero. The readout pools "
        "the atoms, each with the global state, where the paper runs set2set over atoms and bonds. A crystal's "
        "periodic images must be given as nodes.",
    ),
]
