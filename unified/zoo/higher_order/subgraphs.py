"""Networks that read a subgraph around each node, or count substructures."""

from functools import partial
from typing import Any

from unified.zoo.entry import entry, of

higher_order = partial(entry, "higher_order", suits="graphs")

_SUN_TERMS: list[dict[str, Any]] = [
    {"take": "itself"},
    {"take": "itself", "neighbours": True},
    {"take": "rooted"},
    {"take": "root"},
    {"take": "subgraph"},
    {"take": "copies"},
    {"take": "copies", "neighbours": True},
]

ARCHITECTURES = [
    higher_order(
        "esan",
        "Bevilacqua et al., 2022",
        source="beabevi/ESAN",
        domain="rooted_subgraphs",
        channels="one",
        propagation=["adjacency", "across_subgraphs", of("across_subgraphs", neighbours=True)],
        message="linear",
        mix="sum",
        ego="linear",
        update="activation",
        defaults={"dropout": 0.0},
        departure="DSS-GNN with GraphConv, on ego networks with a marked root, which hold only the nodes within their "
        "radius. As in the authors' code, a node's copies are averaged, and share over the graph's own edges.",
    ),
    higher_order(
        "sun",
        "Frasca et al., 2022",
        source="beabevi/SUN",
        domain="rooted_subgraphs",
        channels=of("heads", count=2),
        propagation=[of("across_subgraphs", roots_apart=True, **term) for term in _SUN_TERMS],
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
        defaults={"dropout": 0.0, "hidden": 32},
        departure="The form with linear maps, on the ego networks of `esan`. Subgraphs and a node's copies are "
        "averaged, and not summed.",
    ),
    higher_order(
        "nested_gnn",
        "Zhang and Li, 2021",
        source="muhanzhang/NestedGNN",
        domain=of("rooted_subgraphs", radius=3, mark="distance"),
        channels="one",
        propagation="adjacency",
        message="identity",
        mix="sum",
        ego="scaled",
        update="mlp",
        defaults={"dropout": 0.0, "jumping": "concat"},
        departure="Nested GIN, with each node's distance from the root as a feature. There is no batch norm.",
    ),
    higher_order(
        "id_gnn",
        "You et al., 2021",
        source="snap-stanford/GraphGym",
        domain=of("rooted_subgraphs", radius=3, mark="none", readout="root"),
        channels="one",
        propagation="adjacency",
        message="root_linear",
        mix="sum",
        ego="linear",
        update="activation",
        defaults={"dropout": 0.0, "layers": 3},
        departure="The full form, with linear messages and a sum. The ego networks' `radius` does not follow "
        "`model.layers`.",
    ),
    higher_order(
        "gsn",
        "Bouritsas et al., 2022",
        source="gbouritsas/GSN",
        domain="counted_rings",
        channels="one",
        propagation="adjacency",
        message="pairwise",
        mix="sum",
        ego="identity",
        update=of("mlp", join="concat"),
        defaults={"dropout": 0.0},
        departure="GSN-e, with the rings without a chord as its substructures. Their counts enter as numbers, and not "
        "as one-hot vectors.",
    ),
]
