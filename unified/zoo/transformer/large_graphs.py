"""Transformers whose cost is linear in the nodes and edges, and which train on sampled blocks."""

from functools import partial
from typing import Any

from unified.zoo.entry import entry, of

transformer = partial(entry, "transformer")

_GCN = {"propagation": "symmetric"}
# A GPS layer has two residuals to one local branch. The factor, which the branch's weights can undo, keeps a model from
# fitting the nodes' own features before it has learned to use the edges.
_LOCAL_BRANCH = of("symmetric", share=8.0)
_AFTER_GCN = (
    "The paper's layer reads a sequence or a set, and no edges. So, as in GraphTrans, it follows a GCN, whose depth is "
    "model.layers. As the `name` of a stage, it is the paper's layer alone."
)


def _after_gcn(attention: Any) -> list[dict[str, Any]]:
    """Returns the stages of a GCN, and of one Transformer layer with this attention."""
    layer = {
        "channels": "heads",
        "propagation": attention,
        "mix": "concat",
        "ego": "identity",
        "update": "feed_forward",
    }
    return [{"layer": _GCN, "layers": None}, {"layer": layer, "main": True}]


ARCHITECTURES = [
    transformer(
        "linear_transformer",
        "Katharopoulos et al., 2020",
        source="idiap/fast-transformers",
        stages=_after_gcn(of("kernelized", features="elu")),
        departure=_AFTER_GCN,
    ),
    transformer(
        "performer",
        "Choromanski et al., 2021",
        oracle="torch-geometric PerformerAttention",
        stages=_after_gcn(of("kernelized", features="positive")),
        departure=_AFTER_GCN,
    ),
    transformer(
        "sgformer",
        "Wu et al., 2023",
        oracle="torch-geometric SGFormerAttention",
        source="qitianwu/SGFormer",
        stages=[
            {
                "towers": [
                    {
                        "layer": {
                            "channels": "heads",
                            "propagation": of("kernelized", features="sgformer", share=0.5),
                            "ego": of("scaled", eps=-0.5, learn=False),
                            "update": of("activation", norm="layer"),
                        },
                        "weight": 0.2,
                        "main": True,
                    },
                    {"layer": _GCN, "layers": None, "weight": 0.8},
                ]
            }
        ],
        departure="model.layers is the depth of the GCN tower. The towers share the input layer. Queries and keys are "
        "normalised by row, as in torch-geometric, and not as whole matrices.",
    ),
    transformer(
        "polynormer",
        "Deng, Yue and Zhang, 2024",
        oracle="torch-geometric PolynormerAttention",
        source="cornell-zhang/Polynormer",
        stages=[
            {
                "layer": {
                    "channels": "heads",
                    "propagation": of("attention", self_loops=False),
                    "mix": "concat",
                    "ego": "identity",
                    "update": "gated_product",
                },
                "layers": None,
                "jumping": "sum",
            },
            {
                "layer": {
                    "propagation": "identity",
                    "message": "identity",
                    "update": of("activation", function="none", norm="layer"),
                },
                "dropout": 0.0,
                "norm": "none",
                "skip": False,
            },
            {
                "layer": {
                    "channels": "heads",
                    "propagation": of("kernelized", features="sigmoid"),
                    "mix": "concat",
                    "ego": of("linear", bias=True),
                    "update": of("product", beta=None),
                },
                "main": True,
            },
        ],
        departure="model.layers local layers, and one global layer. They are trained together from the first step, "
        "with no warm-up of the local ones alone.",
    ),
    transformer(
        "nodeformer",
        "Wu et al., 2022",
        source="qitianwu/NodeFormer",
        domain="nodes",
        channels="heads",
        # At a weight of 1, the Gumbel noise of the attention drowns what the neighbours send.
        propagation=of(
            "kernelized_with_edges", features="gumbel", count=32, weight=8.0, learn_weight=True, edge_loss=0.01
        ),
        message="linear",
        mix="concat",
        ego="identity",
        update=of("linear", function="elu", norm="layer"),
        departure="The form for large graphs, whose relational bias is unbounded and of the first order. The "
        "heads share the layer's width. The layers' edge losses are added, and not averaged.",
    ),
    transformer(
        "difformer",
        "Wu et al., 2023",
        source="qitianwu/DIFFormer",
        domain="nodes",
        channels="heads",
        propagation=of("kernelized_with_edges", features="difformer", share=0.5),
        message="linear",
        mix="sum",
        ego=of("scaled", eps=-0.5, learn=False),
        update=of("activation", function="none", norm="layer"),
        departure="The simple form, DIFFormer-s. Queries and keys are normalised by row, and not as whole matrices.",
        defaults={"input_dropout": 0.7},
        training={"weight_decay": 0.005},
    ),
    transformer(
        "gps",
        "Rampasek et al., 2022",
        oracle="torch-geometric GPSConv",
        source="rampasek/GraphGPS",
        domain="nodes",
        channels=["one", "heads"],
        propagation=[_LOCAL_BRANCH, of("kernelized", features="relu")],
        message="linear",
        mix=of("concat", groups="add"),
        ego="identity",
        update=of("residual_mlp", before_mix="residual_norm"),
        departure="The form with GCN, Performer and layer norm. Like the authors' model for ogbg-ppa it has no "
        "encodings, and so runs on blocks. On whole graphs, model.encodings adds them.",
    ),
    transformer(
        "exphormer",
        "Shirzad et al., 2023",
        domain="nodes",
        channels=["one", of("relations", heads=True)],
        propagation=[_LOCAL_BRANCH, of("expander_attention", edges=True)],
        message=["linear", of("linear", one_for_all_relations=True)],
        mix=of("concat", groups="add"),
        ego="identity",
        update=of("residual_mlp", before_mix="residual_norm"),
        lacks="It has no virtual nodes inside its attention.",
        departure="A GPS layer of GCN and sparse attention. It has layer norm for batch norm, and its scores are not "
        "clamped.",
    ),
    transformer(
        "nagphormer",
        "Chen et al., 2023",
        source="JHL-HUST/NAGphormer",
        domain="nodes",
        channels=of("hops", degree=4),
        propagation="polynomial",
        message=of("linear", tied=True),
        mix="channel_attention",
        ego="none",
        update=of("linear", function="none", before_mix="transformer"),
        defaults={"layers": 1},
        training={"weight_decay": 0.005},
        lacks="The Laplacian eigenvectors beside the features, which need the whole graph. On a small one, "
        "model.encodings=[laplacian] adds them.",
        departure="The readout is linear.",
    ),
    transformer(
        "set_transformer",
        "Lee et al., 2019",
        oracle="DGL InducedSetAttentionBlock",
        stages=_after_gcn("induced_attention"),
        departure=f"The induced set attention block. {_AFTER_GCN}",
    ),
    transformer(
        "goat",
        "Kong et al., 2023",
        source="devnkong/GOAT",
        domain="nodes",
        channels="heads",
        propagation=[of("dot_attention", self_loops=True, edges=False), "codebook_attention"],
        message="linear",
        mix=of("concat", groups="stack"),
        ego="none",
        update=of("mlp", norm="layer"),
        lacks="The node2vec encodings in the queries and the codebook, and local attention over several hops at once "
        "with a bias for the distance. Each layer attends over one hop.",
        departure="A cluster's size is its moving average, and not a count over all the nodes.",
    ),
    transformer(
        "polyformer",
        "Ma, He and Wei, 2024",
        source="air029/PolyFormer",
        domain="nodes",
        channels=of("hops", degree=6),
        propagation="polynomial",
        message=of("linear", tied=True),
        mix="sum",
        ego="none",
        update=of("linear", before_mix=of("transformer", attention="tanh")),
        defaults={"layers": 1, "hidden": 32},
        training={"weight_decay": 0.02},
        departure="The form with monomials; the propagation's `basis` gives others. The readout is linear.",
    ),
    transformer(
        "stagnn",
        "Huang et al., 2023",
        source="LUMIA-Group/SubTree-Attention",
        domain="nodes",
        channels=of("hops", degree=3),
        propagation=of("polynomial", operator="spreading"),
        message="keyed_values",
        mix="sum",
        ego="identity",
        update=of("linear", before_mix="query"),
        defaults={"layers": 1, "hidden": 32, "encoder": "dense"},
        departure="The form with several heads and no global attention. A head's values are as wide as its keys.",
    ),
]
