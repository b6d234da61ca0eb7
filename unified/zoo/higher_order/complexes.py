"""Networks on simplicial and cell complexes."""

from functools import partial

from unified.zoo.entry import entry, of

higher_order = partial(entry, "higher_order", suits="graphs")

_ORIENTED = (
    "Every rank runs the layer, edges start from differences of the encoded nodes, and the readout takes absolute "
    "values."
)
_SCALED = f"{_ORIENTED} The activation is tanh, and each operator is divided by 4, and not by its largest eigenvalue."


def _along(*relations: str) -> list[dict[str, object]]:
    return [of("relations", only=relation) for relation in relations]


ARCHITECTURES = [
    higher_order(
        "sin",
        "Bodnar et al., 2021a",
        source="twitter-research/cwn",
        domain="simplices",
        channels=_along("boundary", "upper"),
        propagation="adjacency",
        message=["identity", "coface"],
        mix=of("concat", groups="stack"),
        ego="identity",
        update=of("linear", before_mix=of("mlp", eps=True)),
        defaults={"dropout": 0.0},
        departure="There is no batch norm.",
    ),
    higher_order(
        "cin",
        "Bodnar et al., 2021b",
        source="twitter-research/cwn",
        domain="cells",
        channels=_along("boundary", "upper"),
        propagation="adjacency",
        message=["identity", "coface"],
        mix=of("concat", groups="stack"),
        ego="identity",
        update=of("linear", before_mix=of("mlp", eps=True)),
        defaults={"dropout": 0.0},
        training={"lr": 0.003},
        departure="There is no batch norm.",
    ),
    higher_order(
        "cin_pp",
        "Giusti et al., 2023b",
        source="a copy of CINppConv from twitter-research/cwn",
        domain=of("cells", lower=True),
        channels=_along("boundary", "upper", "lower"),
        propagation="adjacency",
        message=["identity", "coface", "coface"],
        mix=of("concat", groups="stack"),
        ego="identity",
        update=of("linear", before_mix=of("mlp", eps=True)),
        defaults={"dropout": 0.0, "hidden": 32},
        training={"lr": 0.003},
        departure="There is no batch norm.",
    ),
    higher_order(
        "can",
        "Giusti et al., 2023a",
        source="topomodelx CANLayer",
        domain=of("cells", lower=True),
        channels=[of("relations", only=relation, heads=True) for relation in ("lower", "upper")],
        propagation=of("typed_attention", joint=False),
        message="linear",
        mix=of("concat", groups="add"),
        ego="linear",
        update="activation",
        defaults={"dropout": 0.0},
        lacks="The lifting of nodes to edges by attention, and the pooling of edges after each layer.",
        departure="Nodes and rings run the layer too, and not only edges.",
    ),
    higher_order(
        "snn",
        "Ebli et al., 2020",
        source="stefaniaebli/simplicial_neural_networks",
        domain="oriented_simplices",
        channels=of("relations", only="hodge"),
        propagation=[of("hodge_power", power=power) for power in (1, 2)],
        message="linear",
        mix="sum",
        ego="linear",
        update="odd_activation",
        defaults={"dropout": 0.0},
        departure=f"Of degree 2, without a bias. {_SCALED}",
    ),
    higher_order(
        "scnn",
        "Yang, Isufi and Leus, 2022",
        oracle="topomodelx SCNNLayer",
        domain="oriented_simplices",
        channels=_along("lower", "lower", "upper", "upper"),
        propagation=[of("hodge_power", power=power) for power in (1, 2, 1, 2)],
        message="linear",
        mix="sum",
        ego="linear",
        update="odd_activation",
        defaults={"dropout": 0.0},
        departure=f"Of degree 2. {_SCALED}",
    ),
    higher_order(
        "sccnn",
        "Yang and Isufi, 2023",
        oracle="topomodelx SCCNNLayer",
        domain="oriented_simplices",
        channels=_along("boundary", "boundary", "lower", "upper", "coboundary", "coboundary"),
        propagation=[of("hodge_power", power=power) for power in (1, 2, 1, 1, 1, 2)],
        message="linear",
        mix="sum",
        ego="linear",
        update="odd_activation",
        defaults={"dropout": 0.0},
        departure=f"Of degree 1. {_SCALED}",
    ),
    higher_order(
        "scone",
        "Roddenberry et al., 2021",
        oracle="topomodelx SCoNeLayer",
        domain="oriented_simplices",
        channels=_along("lower", "upper"),
        propagation="adjacency",
        message="linear",
        mix="sum",
        ego="linear",
        update="odd_activation",
        defaults={"dropout": 0.0},
        departure=f"{_ORIENTED} The paper reads out the flow's divergence, whose sum over a graph is zero.",
    ),
    higher_order(
        "simplicial_attention",
        "Giusti et al., 2022",
        source="lrnzgiusti/Simplicial-Attention-Networks, and topomodelx SANLayer",
        domain="oriented_simplices",
        channels=[
            of("relations", only="lower", heads=True),
            of("relations", only="upper", heads=True),
            *_along("hodge"),
        ],
        propagation=["attention_powers", "attention_powers", of("hodge_power", power=5, scale=-0.1, shift=1.0)],
        message="linear",
        mix="sum",
        ego="none",
        update="odd_activation",
        defaults={"dropout": 0.0, "heads": 2},
        departure=f"With one head; `model.heads` is the filters' degree. {_ORIENTED} Its attention has no signs, so "
        "the result depends on the numbering of the nodes.",
    ),
]
