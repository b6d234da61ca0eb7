"""Layers for graphs whose edges have a direction or a sign."""

from functools import partial

from unified.zoo.entry import entry, of

spatial = partial(entry, "spatial")

ARCHITECTURES = [
    spatial(
        "dirgnn",
        "Rossi et al., 2023",
        oracle="torch-geometric DirGNNConv",
        domain="nodes",
        channels="one",
        propagation=[of("mean", share=0.5), of("mean", direction="out", share=0.5)],
        message="linear",
        mix="sum",
        ego="linear",
        update="activation",
        departure="The form on GraphSAGE.",
    ),
    spatial(
        "diffusion_conv",
        "Li et al., 2018",
        source="torch-spatiotemporal DiffConv",
        domain="nodes",
        channels=of("hops", degree=2),
        propagation=["directed_walk", of("directed_walk", direction="out")],
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
        defaults={"layers": 1},
        departure="This is DCRNN's convolution, and not its recurrence over time.",
    ),
    spatial(
        "dgcn",
        "Tong et al., 2020",
        source="torch-geometric-signed-directed DGCN_node_classification",
        domain="nodes",
        channels="proximities",
        propagation="proximity",
        message=of("linear", tied=True),
        mix="concat",
        ego="none",
        update="activation",
        defaults={"layers": 1},
        departure="The first-order graph is (A + A^T) / 2, and the three channels share the layer's width.",
    ),
    spatial(
        "digcn",
        "Tong et al., 2020",
        source="torch-geometric-signed-directed DiGCN_InceptionBlock",
        domain="nodes",
        channels="one",
        propagation=["pagerank_proximity", of("pagerank_proximity", order=2)],
        message="linear",
        mix="sum",
        ego="linear",
        update="activation",
        departure="Inception blocks up to order 2, which are fused by a sum.",
    ),
    spatial(
        "signed_gcn",
        "Derr, Ma and Tang, 2018",
        oracle="torch-geometric SignedConv",
        domain="nodes",
        channels="one",
        propagation=["mean_by_sign", of("mean_by_sign", negative=True)],
        message=["balance", of("balance", negative=True)],
        mix="sum",
        ego="balance",
        update=of("activation", function="tanh"),
        # A scaling would move the zero of the edge feature that gives the sign.
        defaults={"scaling": "none"},
        departure="It is trained by the task's loss, and not by the paper's loss for the signs of links.",
    ),
]
