"""Filters as layers to be stacked, and banks of filters whose channels each have their own weights."""

from functools import partial

from unified.zoo.entry import entry, of

spectral = partial(entry, "spectral")

_RECURSION_START = of("identity", share=0.1, learn_share=True)
_RECURSION_DEPARTURE = (
    "The shares of H0 all start at 0.1, and not as the identity filter. Every layer ends in relu and dropout."
)

ARCHITECTURES = [
    spectral(
        "chebnet",
        "Defferrard, Bresson and Vandergheynst, 2016",
        oracle="torch-geometric ChebConv",
        domain="nodes",
        channels=of("hops", degree=2),
        propagation=of("polynomial", operator="laplacian", basis="chebyshev"),
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
        departure="The convolution alone, with the largest eigenvalue taken to be 2. Pooling is a stage's `pool`.",
    ),
    spectral(
        "tagcn",
        "Du et al., 2017",
        oracle="torch-geometric TAGConv",
        domain="nodes",
        channels=of("hops", degree=2),
        propagation=of("polynomial", operator="normalized"),
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
    ),
    spectral(
        "arma",
        "Bianchi et al., 2021",
        oracle="torch-geometric ARMAConv",
        domain="nodes",
        channels=of("heads", count=2),
        propagation=of("symmetric", self_loops=False),
        message="stacked",
        mix="concat",
        ego=of("initial", transform=True),
        update="activation",
        defaults={"input_dropout": 0.6},  # Every step reads the features again, which the paper also guards by dropout.
        training={"weight_decay": 5e-4},
        departure="A layer is one step of the recursion, with its own weights, for all the stacks side by side. The "
        "readout combines the stacks, in place of their mean.",
    ),
    spectral(
        "cayleynet",
        "Levie et al., 2019",
        source="amoliu/CayleyNet",
        domain="nodes",
        channels=of("heads", count=3),
        propagation=of("cayley", iterations=2),
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
        # The encoder makes the iterations cheap. Every channel passes a node's own features, so it soon overfits.
        defaults={"encoder": "linear", "hidden": 32, "dropout": 0.8, "input_dropout": 0.6},
        training={"weight_decay": 5e-3},
        departure="The form with Jacobi's iterations, of order 1, on L_sym. H0 is a linear map of the features.",
    ),
    spectral(
        "pan",
        "Ma et al., 2020",
        source="torch-geometric PANConv",
        domain="nodes",
        channels=of("hops", degree=2),
        propagation="path_integral",
        message=of("linear", tied=True),
        mix="sum",
        ego="none",
        update="activation",
        lacks="PANPool, which ranks nodes by the diagonal of P.",
        departure="Z sums the weights of a node's paths, as in the paper's formula. The authors' code counts their "
        "ends.",
    ),
    spectral(
        "sign",
        "Frasca et al., 2020",
        source="twitter-research/sign",
        domain="nodes",
        channels=of("hops", degree=3),
        propagation="polynomial",
        message="linear",
        mix="concat",
        ego="none",
        update=of("activation", always=True),
        defaults={"layers": 1},
        training={"weight_decay": 5e-4},
        departure="The form whose operators are all powers of A_hat, with none from PageRank or triangles.",
    ),
    spectral(
        "fsgnn",
        "Maurya, Liu and Murata, 2021",
        source="sunilkmaurya/FSGNN",
        domain="nodes",
        channels=[of("hops", degree=3), of("hops", degree=2)],
        propagation=[of("polynomial", operator="normalized"), "higher_terms"],
        message="linear",
        mix="concat",
        ego="none",
        update=of("activation", always=True, before_mix="soft_selection"),
        defaults={"layers": 1, "hidden": 112},
        departure="The channels share the layer's width, and the bias follows their concatenation.",
    ),
    spectral(
        "bwgnn",
        "Tang et al., 2022",
        source="squareRoot3/Rethinking-Anomaly-Detection",
        domain="nodes",
        channels=of("hops", degree=2),
        propagation="beta_wavelets",
        message=of("shared_mlp", function="relu"),
        mix="concat",
        ego="none",
        update=of("linear", always=True),
        defaults={"layers": 1, "input_dropout": 0.5},
        training={"weight_decay": 5e-4},
        departure="The form for one relation. As in the authors' code, the wavelets are twice the paper's.",
    ),
    spectral(
        "acm_gcn",
        "Luan et al., 2022",
        source="SitaoLuan/ACM-GNN",
        domain="nodes",
        channels="one",
        propagation=[
            of("higher_terms", operator="random_walk"),
            of("higher_terms", operator="random_walk", basis="high_pass"),
            "identity",
        ],
        message="linear",
        mix=of("channel_gate", gate="coupled", tied=False, bias=False),
        ego="none",
        update=of("activation", function="none", before_mix="activation"),
        defaults={"hidden": 32, "dropout": 0.8},  # Two of the three channels can learn a few labels by heart.
        training={"weight_decay": 5e-4},
        departure="The form that filters before the activation, with three channels. Each layer has a bias.",
    ),
    spectral(
        "adagnn",
        "Dong et al., 2021",
        source="yushundong/AdaGNN",
        stages=[
            {
                "layers": layers,
                "layer": {
                    "channels": "one",
                    "propagation": of("higher_terms", basis="high_pass", share=-1),
                    "message": "diagonal",
                    "ego": "identity",
                    "update": update,
                },
            }
            for layers, update in [(1, of("linear", of_sum=True)), (None, "sum")]
        ],
        departure="The form on the symmetric Laplacian. Every strength starts at 1, and only the first layer has "
        "dropout.",
    ),
    spectral(
        "spectral_cf",
        "Zheng et al., 2018",
        source="recbole SpectralCF",
        domain="nodes",
        channels="one",
        propagation=of("higher_terms", operator="random_walk", self_loop=0, basis="high_pass"),
        message="identity",
        mix="sum",
        ego="identity",
        update=of("linear", function="sigmoid", of_sum=True, always=True),
        defaults={"encoder": "linear", "jumping": "concat", "dropout": 0.0},
        typed_slots={
            "domain": of("typed_nodes", shared=True),
            "channels": "relations",
            "propagation": of("mean", share=-1),
            "ego": of("scaled", eps=1, learn=False),
        },
        departure="U U^T + U Lambda U^T is taken to be I + L. H0 is a linear map of the features, and layers have a "
        "bias.",
    ),
    spectral(
        "horner_gcn",
        "Guo and Wei, 2023",
        source="yuziGuo/ClenshawGNN",
        stages=[
            {"layer": {"propagation": _RECURSION_START, "message": "identity", "update": "identity_mapping"}},
            {
                "layers": None,
                "layer": {
                    "propagation": "higher_terms",
                    "message": "identity",
                    "ego": of("initial", weight=0.1, learn=True),
                    "update": "identity_mapping",
                },
            },
        ],
        defaults={"layers": 4, "encoder": "dense"},
        departure=_RECURSION_DEPARTURE,
    ),
    spectral(
        "clenshaw_gcn",
        "Guo and Wei, 2023",
        source="yuziGuo/ClenshawGNN",
        stages=[
            {
                "layer": {
                    "domain": of("nodes_with_memory", rows=1),
                    "propagation": _RECURSION_START,
                    "message": "identity",
                    "update": "identity_mapping",
                }
            },
            {
                "layers": None,
                "layer": {
                    "domain": of("nodes_with_memory", rows=1),
                    "propagation": of("higher_terms", share=2),
                    "message": "identity",
                    "ego": "initial_minus_previous",
                    "update": "identity_mapping",
                },
            },
        ],
        defaults={"layers": 4, "encoder": "dense"},
        departure=_RECURSION_DEPARTURE,
    ),
]
