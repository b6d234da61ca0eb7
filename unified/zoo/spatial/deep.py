"""Updates that let many layers be stacked: gates, residuals, and steps of a differential equation."""

from functools import partial

from unified.zoo.entry import entry, of

spatial = partial(entry, "spatial")

ARCHITECTURES = [
    spatial(
        "ggnn",
        "Li et al., 2016",
        oracle="torch-geometric GatedGraphConv",
        stages=[
            {
                "layers": None,
                "tied": True,
                "layer": {
                    "domain": "nodes",
                    "channels": "one",
                    "propagation": "adjacency",
                    "message": "linear",
                    "mix": "sum",
                    "ego": "identity",
                    "update": "gru",
                },
            }
        ],
        typed_slots={"domain": of("typed_nodes", shared=True), "channels": "relations"},
        departure="Features are encoded to the width, not padded, and the readout is linear. Out-edges get their own "
        "matrix under the channels `relations`.",
    ),
    spatial(
        "gcnii",
        "Chen et al., 2020",
        oracle="torch-geometric GCN2Conv",
        domain="nodes",
        channels="one",
        propagation=of("symmetric", share=0.9),
        message="identity",
        mix="sum",
        ego=of("initial", weight=0.1),
        update="identity_mapping",
    ),
    spatial(
        "deepergcn",
        "Li et al., 2020",
        oracle="torch-geometric GENConv",
        domain=of("nodes_with_memory", rows=1),
        channels="one",
        propagation="soft_max",
        message=of("edge_sum", edges="if_any", eps=1e-7),
        mix="sum",
        ego="with_memory",
        update="pre_activation",
        defaults={"encoder": "dense"},
        training={"weight_decay": 0.001},
        departure="The form with a softmax at a learned temperature, with layer norm and without the optional "
        "message norm.",
    ),
    spatial(
        "revgnn",
        "Li et al., 2021",
        oracle="torch-geometric GroupAddRev",
        domain="nodes",
        channels="one",
        propagation="symmetric",
        message="last_group",
        mix="sum",
        ego="identity",
        update="coupling",
        defaults={"encoder": "dense", "layers": 4},
        training={"weight_decay": 0.001},
        lacks="Training in constant memory: the activations are stored, and not recomputed by inverting the layers.",
        departure="The form on GCN. A layer updates one of the two groups, so two layers make a reversible block.",
    ),
    spatial(
        "adgn",
        "Gravina, Bacciu and Gallicchio, 2023",
        oracle="torch-geometric AntiSymmetricConv",
        stages=[
            {
                "layers": None,
                "tied": True,
                "layer": {
                    "domain": "nodes",
                    "channels": "one",
                    "propagation": "symmetric",
                    "message": "linear",
                    "mix": "sum",
                    "ego": "identity",
                    "update": of("antisymmetric_step", step=1.0),
                },
            }
        ],
        defaults={"encoder": "dense", "layers": 4},
        training={"weight_decay": 0.001},
        departure="The form on GCN's aggregation, with shared weights.",
    ),
    spatial(
        "twirls",
        "Yang et al., 2021",
        oracle="DGL TWIRLSConv",
        stages=[
            {
                "layers": None,
                "layer": {
                    "domain": "nodes",
                    "channels": "one",
                    "propagation": of("symmetric", share=0.8),
                    "message": "identity",
                    "mix": "sum",
                    "ego": of("initial", weight=0.2),
                    "update": "sum",
                },
            },
            {
                "layers": None,
                "main": True,
                "layer": {
                    "domain": "nodes",
                    "channels": "one",
                    "propagation": of("robust_weights", share=0.8),
                    "message": "identity",
                    "mix": "sum",
                    "ego": of("initial", weight=0.2),
                    "update": "sum",
                },
            },
        ],
        defaults={"encoder": "dense"},
        departure="The form with the normalised Laplacian and no preconditioner, at lambda = 4. Plain steps come "
        "first, and then as many that each reweigh the edges.",
    ),
    spatial(
        "ordered_gnn",
        "Song et al., 2023",
        source="LUMIA-Group/OrderedGNN",
        domain=of("nodes_with_memory", rows=1),
        channels="one",
        propagation="mean",
        message="identity",
        mix="sum",
        ego="with_memory",
        update="ordered_gate",
        defaults={"encoder": "dense", "layers": 4},
        departure="The encoder has no layer norm, and a node with a self-loop is its own neighbour.",
    ),
    spatial(
        "graphcon",
        "Rusch et al., 2022",
        source="tk-rusch/GraphCON",
        domain=of("nodes_with_memory", rows=1, start="initial"),
        channels="one",
        propagation="symmetric",
        message="linear",
        mix="sum",
        ego="with_memory",
        update="oscillator",
        defaults={"encoder": "dense"},
        departure="The form on GCN, with each layer's own weights.",
    ),
    spatial(
        "gradient_gating",
        "Rusch et al., 2023",
        source="tk-rusch/gradientgating",
        stages=[
            {
                "layers": None,
                "tied": True,
                "layer": {
                    "domain": "nodes",
                    "channels": "one",
                    "propagation": ["symmetric", "graph_gradient"],
                    "message": "linear",
                    "mix": of("concat", groups="stack"),
                    "ego": "identity",
                    "update": "rate_gate",
                },
            }
        ],
        defaults={"encoder": "dense"},
        departure="The form on GCN. The rates average over neighbours, as in the authors' code, and their "
        "convolution has no bias.",
    ),
    spatial(
        "sheaf",
        "Bodnar et al., 2022",
        source="twitter-research/neural-sheaf-diffusion",
        domain="nodes",
        channels="heads",
        propagation="sheaf_laplacian",
        message="stalk_linear",
        mix="concat",
        ego="identity",
        update="diffusion_step",
        defaults={"hidden": 32, "heads": 2, "encoder": "dense"},
        departure="The form with diagonal restriction maps, whose stalks have `model.heads` dimensions. The encoder "
        "has relu for elu.",
    ),
]
