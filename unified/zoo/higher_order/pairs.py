"""Networks whose rows are pairs of nodes."""

from functools import partial

from unified.zoo.entry import entry, of

higher_order = partial(entry, "higher_order", suits="graphs")

# Every entry averages a node's pairs. A plain sum grows with the square of a graph's size, and trains badly.
ARCHITECTURES = [
    higher_order(
        "kgnn",
        "Morris et al., 2019",
        source="chrsmrrs/k-gnn",
        domain=of("pairs", average=True),
        channels="one",
        propagation="adjacency",
        message="linear",
        mix="sum",
        ego="linear",
        update="activation",
        defaults={"dropout": 0.0},
        departure="The local 2-GNN by itself, and not the hierarchy that starts it from a 1-GNN.",
    ),
    higher_order(
        "ppgn",
        "Maron et al., 2019b",
        source="hadarser/ProvablyPowerfulGraphNetworks_torch",
        domain=of("ordered_pairs", average=True),
        channels="one",
        propagation="pair_product",
        message="mlp",
        mix="sum",
        ego="linear",
        update=of("linear", function="none"),
        # Each block squares the size of the states, so a norm follows it.
        defaults={"dropout": 0.0, "hidden": 24, "layers": 3, "norm": "layer"},
        training={"lr": 0.003},
        departure="The diagonal and the rows' means are summed, and their maxima are not taken.",
    ),
    higher_order(
        "ign",
        "Maron et al., 2019a",
        source="Haggaim/InvariantGraphNetworks",
        domain=of("ordered_pairs", average=True),
        channels="equivariant_maps",
        propagation="equivariant_maps",
        message="linear",
        mix="sum",
        ego="diagonal_bias",
        update="activation",
        defaults={"dropout": 0.0, "hidden": 32},
        departure="Of order 2. The diagonal and the rows' means are summed, and their maxima are not taken.",
    ),
    higher_order(
        "delta_lgnn",
        "Morris et al., 2020",
        source="chrsmrrs/sparsewl",
        domain=of("ordered_pairs", features="both", average=True),
        channels="one",
        propagation=[of("pair_adjacency", along="first"), of("pair_adjacency", along="second")],
        message="identity",
        mix=of("concat", groups="stack"),
        ego="identity",
        update=of("mlp", before_mix=of("mlp", eps=True)),
        defaults={"dropout": 0.0, "hidden": 32},
        departure="For tuples of two. A pair starts from an encoding of its nodes' and its edge's features, and not "
        "from a number for its type. There is no batch norm.",
    ),
    higher_order(
        "sswl",
        "Zhang et al., 2023",
        source="subgraph23/SWL",
        domain=of("ordered_pairs", features="second", average=True),
        channels="one",
        propagation=[of("pair_adjacency", along=along) for along in ("first", "second", "diagonal")],
        message="identity",
        mix=of("concat", groups="add"),
        ego="identity",
        update=of("activation", before_mix=of("mlp", closed=False, eps=True)),
        defaults={"dropout": 0.0, "hidden": 32},
        departure="GNN-SSWL+ with marked roots, and not with distances. The features of edges enter the first states, "
        "and not the messages. There is no batch norm.",
    ),
]
