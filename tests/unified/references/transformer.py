"""The references of the transformer family."""

import math

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.func import functional_call
from torch.nn.functional import elu, gelu
from torch_geometric.nn.attention import PerformerAttention, PolynormerAttention, SGFormerAttention

from tests.unified.references.common import (
    BIAS,
    SENT,
    SHARE,
    by_rows,
    call,
    dgl_graph,
    gat_weights,
    heads,
    normalized,
    renormalized,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import HEADS


def projections(p, group=0):
    return p.renamed(q=f"propagation.{group}.query", k=f"propagation.{group}.key", v=f"message.{group}.map")


def after_attention(p, x, attended):
    x = p.norm("update.norms.0", x + attended)
    return p.norm("update.norms.1", x + p.mlp("update.feed", x))


@oracle()
def performer(p, s):
    """The oracle applies a kernel to the projections alone, so the kernel recovers the input's length from them."""
    matrix = p["propagation.0.projection"] * p.share**-0.25

    class Positive(nn.Module):
        def forward(self, projected):
            squares = (projected @ torch.linalg.pinv(matrix).T).square().sum(-1, keepdim=True)
            return (projected - squares / 2 / p.share**0.5).exp() - 0.001  # The oracle adds this much.

    weights = projections(p) | p.renamed(attn_out="update.out") | {"fast_attn.projection_matrix": matrix}
    return after_attention(
        p, s.x, call(PerformerAttention(p.width, p.heads, p.share, Positive()), weights, s.x[None])[0]
    )


@oracle()
def sgformer(p, s):
    local = call(pyg.GCNConv(p.width, p.width, bias=False), {"lin.weight": p["message.1.map.weight"]}, s.x, s.index)
    floats = {name: value.float() for name, value in projections(p).items()}  # It computes in nothing else.
    attended = functional_call(SGFormerAttention(p.width, p.heads, p.width), floats, s.x[None].float(), strict=True)[0]
    return p.norm("update.outer.norm", 0.2 * attended + 0.8 * local + s.x + p[BIAS]).relu()


@oracle()
def polynormer(p, s):
    """The oracle interleaves its heads, and the local channels join before its norm."""
    order = torch.arange(p.width).view(p.heads, p.share).T.flatten()
    local = call(pyg.GATConv(p.width, p.share, p.heads, add_self_loops=False, bias=False), gat_weights(p), s.x, s.index)
    attention = PolynormerAttention(p.width, p.heads, p.share, qk_shared=False)
    attention.lns.register_forward_pre_hook(lambda _, inputs: inputs[0] + local[:, order])
    weights = {
        name: value[order]
        for name, value in (projections(p, 1) | p.renamed(h_lins="ego.map", lns="update.norm")).items()
    }
    weights |= {"lin_out.weight": p["update.out.weight"][:, order], "lin_out.bias": p["update.out.bias"]}
    return call(attention, weights, s.x[None])[0]


@oracle()
def gps(p, s):
    options = {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}, "attn_kwargs": {"head_channels": p.share}}
    conv = pyg.GPSConv(p.width, pyg.GCNConv(p.width, p.width), p.heads, attn_type="performer", **options)
    weights = {f"attn.{name}": value for name, value in projections(p, 1).items()}
    weights |= p.renamed(
        attn__attn_out="before_mix.maps.0", mlp__0="update.feed.0", mlp__3="update.feed.2", conv__lin="message.0.map"
    )
    weights |= p.renamed(norm1="before_mix.norms.0", norm2="before_mix.norms.1", norm3="update.norm")
    return call(
        conv,
        weights
        | {"conv.bias": p["before_mix.bias"], "attn.fast_attn.projection_matrix": p["propagation.1.projection"]},
        s.x,
        s.index,
    )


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


def attended(p, s, kernel):
    """Each head's result under the explicit n-by-n matrix of a kernel."""
    parts = zip(
        *(heads(p, name, s.x) for name in ("propagation.0.query", "propagation.0.key", "message.0.map")), strict=True
    )
    return [by_rows(kernel(q, k)) @ v for q, k, v in parts]


@transcription()
def linear_transformer(p, s):
    return after_attention(
        p, s.x, p.linear("update.out", torch.cat(attended(p, s, lambda q, k: (elu(q) + 1) @ (elu(k) + 1).T), 1))
    )


@transcription()
def nodeformer(p, s):
    def features(x):
        x = x / math.sqrt(0.25) / SHARE**0.25
        return (x @ p["propagation.0.projection"].T - x.square().sum(1, keepdim=True) / 2).exp()

    heard = torch.cat(attended(p, s, lambda q, k: features(q) @ features(k).T), 1)
    heard = heard + p["propagation.1.coefficient"] * normalized(s.matrix()) @ p.linear("message.1.map", s.x)
    return elu(p.norm("update.outer.norm", s.x + p.linear("update.map", heard) + p["update.outer.bias"]))


@transcription()
def difformer(p, s):
    heard = sum(attended(p, s, lambda q, k: 1 + torch.cosine_similarity(q[:, None], k, 2))) / HEADS
    return p.norm(
        "update.outer.norm",
        0.5 * s.x + 0.5 * (heard + normalized(s.matrix()) @ p.linear("message.1.map", s.x)) + p[BIAS],
    )


@transcription()
def exphormer(p, s):
    edges = [(0, j, i) for j, i in s.index.T] + [(1, j, i) for j, i in s.expander.T]
    query, key, value = (
        p.linear(name, s.x).view(-1, HEADS, SHARE)
        for name in ("propagation.0.query", "propagation.0.key", "message.0.map")
    )
    rows = []
    for node in range(len(s)):
        own = [(kind, j) for kind, j, i in edges if i == node]
        scores = [(query[node] * key[j] * p["propagation.0.embedding"][kind]).sum(1) / SHARE**0.5 for kind, j in own]
        shares = torch.stack(scores).softmax(0) if own else []
        rows.append(
            sum((share[:, None] * value[j] for share, (_, j) in zip(shares, own, strict=True)), value[0] * 0).flatten()
        )
    return after_attention(p, s.x, p.linear("update.out", torch.stack(rows)))


@transcription()
def nagphormer(p, s):
    block, rows = p.under("before_mix.blocks.0"), []
    for z in torch.stack([renormalized(s).matrix_power(k) @ s.x @ p[SENT].T for k in range(5)], 1):
        q, k, v = (part.chunk(HEADS, 1) for part in block.linear("project", block.norm("norms.0", z)).chunk(3, 1))
        z = z + block.linear(
            "out", torch.cat([(q[h] @ k[h].T / SHARE**0.5).softmax(1) @ v[h] for h in range(HEADS)], 1)
        )
        z = p.norm("before_mix.norm", z + block.mlp("feed", block.norm("norms.1", z), gelu))
        rows.append(
            z[0] + torch.cat([p.linear("mix.score", torch.cat([z[0], hop])) for hop in z[1:]]).softmax(0) @ z[1:]
        )
    return p.linear("update.map", torch.stack(rows)) + p["update.outer.bias"]
