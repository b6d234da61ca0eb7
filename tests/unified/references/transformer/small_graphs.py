"""The references of the transformers for sets of small graphs."""

from torch import nn

from tests.unified.references.common import call, dgl_graph
from tests.unified.references.registry import oracle


@oracle(package="dgl")
def graphormer(p, s):
    dgl, graph = dgl_graph(s)
    bias = p["propagation.0.bias"][dgl.shortest_dist(graph).T.clamp(max=16)]
    weights = p.renamed(
        attn__q_proj="propagation.0.query", attn__k_proj="propagation.0.key", attn__v_proj="message.0.map"
    )
    weights |= p.renamed(attn__out_proj="update.out", ffn__0="update.feed.0", ffn__3="update.feed.2")
    weights |= p.renamed(attn_layer_norm="update.norms.0", ffn_layer_norm="update.norms.1")
    layer = dgl.nn.GraphormerLayer(p.width, 2 * p.width, p.heads, activation=nn.GELU())
    return call(layer, weights, s.x[None], bias[None], unused=["attn.k_proj.bias"])[0]
