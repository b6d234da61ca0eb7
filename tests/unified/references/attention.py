"""The references of the attention family."""

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu, leaky_relu

from tests.unified.references.common import BIAS, OWN, SENT, by_rows, call, dgl_graph, gat_weights, heads
from tests.unified.references.registry import oracle, transcription


def share_edge_map(layer):
    """The oracle has one map of the edge features."""
    layer.propagation[0].edge = layer.message[0].edge


@oracle()
def gat(p, s):
    return elu(call(pyg.GATConv(p.width, p.share, p.heads), gat_weights(p) | {"bias": p[BIAS]}, s.x, s.index))


@oracle()
def gatv2(p, s):
    weights = p.renamed(lin_l="message.0.map", lin_r="propagation.0.dst") | {"att": p["propagation.0.vectors"][None]}
    return elu(call(pyg.GATv2Conv(p.width, p.share, p.heads, bias=False), weights, s.x, s.index) + p[BIAS])


@oracle()
def agnn(p, s):
    return call(pyg.AGNNConv(), {"beta": p["propagation.0.beta"]}, s.x, s.index)


@oracle(prepare=share_edge_map)
def unimp(p, s):
    weights = p.renamed(lin_key="propagation.0.key", lin_query="propagation.0.query", lin_value="message.0.map")
    weights |= p.renamed(lin_edge="message.0.edge", lin_skip="ego.map", lin_beta="update.gate")
    conv = pyg.TransformerConv(p.width, p.share, p.heads, beta=True, edge_dim=3)
    out = call(conv, weights, s.x, s.index, s.feat, unused=["lin_key.bias"])  # A softmax cancels it.
    return p.norm("update.outer.norm", out + p["update.outer.bias"]).relu()


@oracle()
def fagcn(p, s):
    weights = p.renamed(att_l="propagation.0.src", att_r="propagation.0.dst")
    return call(pyg.FAConv(p.width, 0.3, add_self_loops=False), weights, s.x, s.x.flip(1), s.index)


@oracle()
def feast(p, s):
    weights = {"lin.weight": p[SENT], "u.weight": p["propagation.0.map.weight"], "c": p["propagation.0.map.bias"]}
    return call(pyg.FeaStConv(p.width, p.width, p.heads), weights | {"bias": p[BIAS]}, s.x, s.index).relu()


@oracle(package="dgl")
def egat(p, s):
    dgl, graph = dgl_graph(s)
    weights = p.renamed(fc_node_src="message.0.map", fc_ni="propagation.0.src", fc_nj="propagation.0.dst")
    weights |= {"fc_fij.weight": p["propagation.0.edge.weight"], "bias": p["propagation.0.edge.bias"]}
    graph.in_degrees = lambda: torch.ones(1)  # DGL refuses nodes without in-edges, to which it would give 0 as we do.
    conv = dgl.nn.EGATConv(p.width, 3, p.share, p.share, p.heads)
    return elu(
        call(conv, weights | {"attn": p["propagation.0.vectors"][None]}, graph, s.x, s.feat)[0].flatten(1) + p[BIAS]
    )


def softmax_on(counts, scores):
    """Rows without edges are zero."""
    return by_rows(counts * (scores - scores.max().detach()).exp())


@transcription()
def gaan(p, s):
    a, pooled = s.matrix(), p.linear("propagation.0.pool", s.x)
    greatest = torch.stack([pooled[row > 0].amax(0) if row.any() else pooled[0] * 0 for row in a])
    gates = p.linear("propagation.0.gate", torch.cat([s.x, greatest, by_rows(a) @ s.x], 1)).sigmoid()
    parts = zip(
        gates.T,
        *(heads(p, name, s.x) for name in ("propagation.0.query", "propagation.0.key", "message.0.map")),
        strict=True,
    )
    heard = torch.cat([gate[:, None] * (softmax_on(a, q @ k.T) @ leaky_relu(v, 0.1)) for gate, q, k, v in parts], 1)
    return leaky_relu(s.x @ p[OWN].T + p.linear("update.map", heard) + p["update.outer.bias"], 0.1)
