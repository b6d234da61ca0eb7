"""Transformers for sets of small graphs, most of which attend over all pairs of nodes."""

from functools import partial
from typing import Any

from unified.zoo.entry import entry, of

transformer = partial(entry, "transformer", suits="graphs")

_DEFAULTS = {"hidden": 32, "dropout": 0.0, "encoder": "linear"}
_TRAINING = {"lr": 0.003}
_WITH_TOKEN = "nodes_and_graph_token"
_TOKEN_READOUT = "The readout sees the sum of the nodes beside the graph token."
_EIGENVECTOR_SIGNS = "The eigenvectors' signs are fixed by a rule, and not flipped at random."
# From a flat start, a node's few neighbours are lost among all the others of a large graph.
_PATH_LENGTH = of("path_length", slope=3.0)


def _post_norm(domain: Any, attention: Any, **update: Any) -> dict[str, Any]:
    """Returns the slots of a Transformer layer with this attention, and these options of its update."""
    return {
        "domain": domain,
        "channels": "heads",
        "propagation": attention,
        "message": "linear",
        "mix": "concat",
        "ego": "identity",
        "update": of("feed_forward", **update),
    }


def _pre_norm(domain: Any, attention: Any, function: str = "gelu", expansion: int = 1) -> dict[str, Any]:
    """As `_post_norm`, but the values and the perceptron read a layer norm, as the attention must too."""
    slots = _post_norm(domain, attention, function=function, expansion=expansion, norm_first=True)
    return slots | {"message": of("dense", function="none", norm_first=True)}


def _encoding_stage(domain: str, ego: str | dict[str, Any]) -> dict[str, Any]:
    """Returns a stage that adds a learned encoding to a linear map of the features."""
    return {"layer": {"domain": domain, "propagation": "identity", "ego": ego, "update": "sum"}}


ARCHITECTURES = [
    transformer(
        "graphormer",
        "Ying et al., 2021",
        oracle="DGL GraphormerLayer",
        source="microsoft/Graphormer",
        **_pre_norm(_WITH_TOKEN, of("full_attention", bias=[_PATH_LENGTH, "path_edges"], norm_first=True)),
        defaults={"dropout": 0.1, "encodings": ["degree"], "encoder": "linear"},
        training=_TRAINING,
        departure="Each layer has its own biases. The edges' encoding is for paths of up to 5 edges, and is averaged "
        f"over all of a pair's shortest paths. {_TOKEN_READOUT}",
    ),
    transformer(
        "graphormer_gd",
        "Zhang et al., 2023",
        source="lsj2408/Graphormer-GD",
        **_pre_norm(
            _WITH_TOKEN,
            of(
                "full_attention",
                bias=[_PATH_LENGTH, "path_edges", "resistance"],
                gate=["path_length", "resistance"],
                norm_first=True,
            ),
        ),
        defaults=_DEFAULTS | {"encodings": ["degree"]},
        training=_TRAINING,
        departure="As `graphormer`. The Gaussians' scale and shift are linear in the ends' states, and not looked up "
        "by element.",
    ),
    transformer(
        "transformer_m",
        "Luo et al., 2023",
        source="lsj2408/Transformer-M",
        stages=[
            _encoding_stage(_WITH_TOKEN, "distance_centrality"),
            {
                "layer": _pre_norm(
                    _WITH_TOKEN, of("full_attention", bias=[_PATH_LENGTH, "path_edges", "distance"], norm_first=True)
                ),
                "layers": None,
            },
        ],
        defaults=_DEFAULTS | {"encodings": ["degree"], "encoder": "auto"},
        training=_TRAINING,
        departure="The mode with both the 2D and the 3D channel; the paper's pretraining also switches each off at "
        "random. Otherwise it departs as `graphormer_gd` does.",
    ),
    transformer(
        "mat",
        "Maziarka et al., 2020",
        source="ardigen/MAT",
        **_pre_norm(_WITH_TOKEN, of("molecule_attention", norm_first=True), function="leaky_relu"),
        defaults=_DEFAULTS,
        training=_TRAINING,
        departure="The form with a softmax of the distances. The graph token is the paper's dummy node. The perceptron "
        "has no closing activation, and the readout is a sum and not a mean.",
    ),
    transformer(
        "graph_transformer",
        "Dwivedi and Bresson, 2021",
        source="graphdeeplearning/graphtransformer",
        **_post_norm("nodes", "edge_product_attention", norm="batch"),
        defaults=_DEFAULTS | {"encodings": ["laplacian"]},
        training=_TRAINING,
        departure="On a graph without edge features, it is the paper's form without them. Scores are not clamped. "
        f"{_EIGENVECTOR_SIGNS}",
    ),
    transformer(
        "san",
        "Kreuzer et al., 2021",
        source="DevinKreuzer/SAN",
        stages=[
            _encoding_stage("nodes", of("eigenpairs", count=8)),
            {"layer": _post_norm("nodes", "split_attention", norm="batch"), "layers": None},
        ],
        defaults=_DEFAULTS | {"encoder": "auto"},
        training=_TRAINING,
        departure="The form with learned encodings of nodes, from one pre-norm block. Scores are not clamped, and a "
        f"node attends to itself as to any that is no neighbour. {_EIGENVECTOR_SIGNS}",
    ),
    transformer(
        "egt",
        "Hussain, Zaki and Subramanian, 2022",
        oracle="DGL EGTLayer",
        **_pre_norm(of("joined_nodes", encoding="path_length"), "edge_gated_attention", function="elu"),
        defaults=_DEFAULTS,
        training=_TRAINING,
        departure="The plain form, without the optional SVD encodings, distance objective and virtual nodes.",
    ),
    transformer(
        "grit",
        "Ma et al., 2023",
        source="LiamMa/GRIT",
        **_post_norm(
            of("joined_nodes", encoding="random_walk"), "relative_attention", norm="batch", degree_scaler=True
        ),
        defaults=_DEFAULTS | {"encodings": ["random_walk"]},
        training=_TRAINING,
        departure="Scores are not clamped.",
    ),
    transformer(
        "tokengt",
        "Kim et al., 2022",
        source="jw9730/tokengt",
        **_pre_norm("node_and_edge_tokens", of("full_attention", norm_first=True)),
        defaults=_DEFAULTS,
        training=_TRAINING,
        departure=f"The form with Laplacian eigenvectors as identifiers. {_EIGENVECTOR_SIGNS} {_TOKEN_READOUT}",
    ),
    transformer(
        "graphtrans",
        "Wu et al., 2021",
        source="ucbrise/graphtrans",
        stages=[
            {"layer": {"domain": _WITH_TOKEN, "propagation": "symmetric"}, "layers": None},
            {
                "layer": {
                    "domain": _WITH_TOKEN,
                    "propagation": "identity",
                    "update": of("activation", function="none", norm="layer"),
                }
            },
            {"layer": _post_norm(_WITH_TOKEN, "full_attention"), "layers": None, "main": True},
        ],
        defaults=_DEFAULTS | {"encoder": "auto"},
        training=_TRAINING,
        departure=f"The form with a plain GCN. Both it and the Transformer have model.layers layers. {_TOKEN_READOUT}",
    ),
    transformer(
        "sat",
        "Chen, O'Bray and Borgwardt, 2022",
        source="BorgwardtLab/SAT",
        **_post_norm("nodes", of("full_attention", structure_layers=2, degree_scaled=True), norm="batch"),
        defaults=_DEFAULTS | {"encodings": ["random_walk"]},
        training=_TRAINING,
        departure="The k-subtree form, with a GCN of two layers and no norm as its extractor.",
    ),
    transformer(
        "graphit",
        "Mialon et al., 2021",
        source="inria-thoth/GraphiT",
        **_post_norm("nodes", of("full_attention", bias=["diffusion"], symmetric=True, degree_scaled=True)),
        defaults=_DEFAULTS,
        training=_TRAINING,
        lacks="The features of paths from a graph convolutional kernel network, which is fitted beforehand.",
        departure="The form with the diffusion kernel.",
    ),
    transformer(
        "gradformer",
        "Liu et al., 2024",
        source="LiuChuang0059/Gradformer",
        domain="nodes",
        channels=["one", "heads"],
        propagation=["adjacency", of("full_attention", scale=["decay"])],
        message=[of("dense", edges=True), "linear"],
        mix=of("concat", groups="add"),
        ego="identity",
        update=of("residual_mlp", before_mix="residual_norm"),
        defaults=_DEFAULTS | {"encodings": ["random_walk"]},
        training=_TRAINING,
        departure="The local branch sums relu(W h_j + U e + b). Each layer has its own starts of the decay, and layer "
        "norm for batch norm.",
    ),
    transformer(
        "edge_transformer",
        "Mueller et al., 2024",
        source="luis-mueller/towards-principled-gts",
        **_post_norm(of("ordered_pairs", features="both", average=True), of("triangular_attention", norm_first=True))
        | {"message": of("dense", function="none", norm_first=True)},
        defaults=_DEFAULTS | {"hidden": 16},
        training=_TRAINING,
        departure="The form without positional encodings. A node reads its pairs out with no perceptron.",
    ),
]
