"""Channels that range over relations."""

from functools import partial

from unified.zoo.entry import entry, of

heterogeneous = partial(entry, "heterogeneous")

ARCHITECTURES = [
    heterogeneous(
        "rgcn",
        "Schlichtkrull et al., 2018",
        domain=of("typed_nodes", shared=True),
        channels="relations",
        propagation="mean",
        message="relation_linear",
        mix="sum",
        ego="linear",
        update="activation",
    ),
    heterogeneous(
        "rgat",
        "Busbridge et al., 2019",
        domain=of("typed_nodes", shared=True),
        channels=of("relations", heads=True),
        propagation="typed_attention",
        message="relation_linear",
        mix="concat",
        ego="none",
        update="activation",
        departure="Additive attention across relations, with query and key vectors that the relations share.",
    ),
    heterogeneous(
        "han",
        "Wang et al., 2019",
        domain=of("typed_nodes", shared=True),
        channels=of("relations", heads=True),
        propagation=of("typed_attention", joint=False),
        message="type_linear",
        mix="semantic_attention",
        ego="none",
        update="sum",
        departure="Its meta-paths are the graph's relations; `meta_paths` makes longer ones.",
    ),
    heterogeneous(
        "hgt",
        "Hu et al., 2020",
        domain="typed_nodes",
        channels=of("relations", heads=True),
        propagation="typed_dot_attention",
        message=of("type_linear", by_relation=True),
        mix="concat",
        ego="identity",
        update="skip_gate",
        departure="There is no temporal encoding.",
    ),
    heterogeneous(
        "hetero_sage",
        "Hamilton, Ying and Leskovec, 2017",
        domain="typed_nodes",
        channels="relations",
        propagation="mean",
        message="linear",
        mix="sum",
        ego="linear",
        update="activation",
        departure="One SAGE for each relation, added up; their maps of a node's own state are one for each type.",
    ),
    heterogeneous(
        "compgcn",
        "Vashishth et al., 2020",
        domain=of("typed_nodes", shared=True),
        channels="relations",
        propagation="mean",
        message="composition",
        mix="sum",
        ego="linear",
        update=of("activation", function="tanh"),
        departure="Each layer has its own relation embeddings, and each relation's messages are averaged.",
    ),
    heterogeneous(
        "simple_hgn",
        "Lv et al., 2021",
        domain=of("typed_nodes", shared=True),
        channels=of("relations", heads=True),
        propagation=of("typed_attention", relation_width=16, slope=0.05),
        message=of("linear", one_for_all_relations=True),
        mix="concat",
        ego="identity",
        update=of("activation", function="elu"),
        departure="Attention is not carried from layer to layer, no self-loops are added, and outputs keep their "
        "length.",
    ),
]
