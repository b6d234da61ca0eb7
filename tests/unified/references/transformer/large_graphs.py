"""The references of the transformers that train on sampled blocks."""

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
    gat_weights,
    heads,
    normalized,
    renormalized,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import HEADS

LOCAL_GAIN = 8
"""The papers' GCN weights, in a GPS layer, are this many times ours."""


def projections(p, group=0):
    return p.renamed(q=f"propagation.{group}.query", k=f"propagation.{group}.key", v=f"message.{group}.map")


def after_attention(p, x, attended):
    x = p.norm("update.norms.0", x + attended)
    return p.norm("update.norms.1", x + p.mlp("update.feed", x))


def encode(p, x):
    return (p.linear("encoders.0.map", x) + p["encoders.0.activation.bias"]).relu()


def convolve(p, s, x):
    return call(pyg.GCNConv(x.shape[1], p.width), {"lin.weight": p[SENT], "bias": p[BIAS]}, x, s.index)


def after_gcn(p, s):
    """Returns the result of a model's two GCN layers, and the weights of the layer that follows them."""
    x = convolve(p.under("stack.0"), s, s.x).relu()
    return convolve(p.under("stack.1"), s, x).relu(), p.under("stack.2")


@oracle(of="model")
def performer(p, s):
    """The oracle applies a kernel to the projections alone, so the kernel recovers the input's length from them."""
    x, p = after_gcn(p, s)
    matrix = p["propagation.0.projection"] * p.share**-0.25

    class Positive(nn.Module):
        def forward(self, projected):
            squares = (projected @ torch.linalg.pinv(matrix).T).square().sum(-1, keepdim=True)
            return (projected - squares / 2 / p.share**0.5).exp() - 0.001  # The oracle adds this much.

    weights = projections(p) | p.renamed(attn_out="update.out") | {"fast_attn.projection_matrix": matrix}
    return after_attention(p, x, call(PerformerAttention(p.width, p.heads, p.share, Positive()), weights, x[None])[0])


@oracle(of="model")
def sgformer(p, s):
    x, tower = encode(p, s.x), p.under("stack.0")
    floats = {name: value.float() for name, value in projections(tower).items()}  # It computes in nothing else.
    attended = functional_call(SGFormerAttention(p.width, p.heads, p.width), floats, x[None].float(), strict=True)[0]
    local = convolve(p.under("stack.2"), s, convolve(p.under("stack.1"), s, x).relu())
    return 0.2 * tower.norm("update.outer.norm", (attended + x) / 2 + tower[BIAS]) + 0.8 * local


@oracle(of="model", settings={"encoder": "linear"})
def polynormer(p, s):
    """The oracle interleaves its heads."""
    x, total = p.linear("encoders.0.map", s.x) + p["encoders.0.activation.bias"], 0
    for local in (p.under("stack.0"), p.under("stack.1")):
        conv = pyg.GATConv(p.width, p.share, p.heads, add_self_loops=False, bias=False)
        factor, beta = local.linear("update.factor", x).relu(), local["update.beta_logits"].sigmoid()
        x = (call(conv, gat_weights(local), x, s.index) + local.linear("update.own", x)).relu()
        x = (1 - beta) * local.norm("update.norm", factor * x) + beta * x
        total = total + x
    x, p = p.norm("stack.2.update.outer.norm", total + p[f"stack.2.{BIAS}"]), p.under("stack.3")
    order = torch.arange(p.width).view(p.heads, p.share).T.flatten()
    beta = p["update.beta_logits"].sigmoid()[order]
    attention = PolynormerAttention(p.width, p.heads, p.share, beta=beta, qk_shared=False)
    weights = projections(p) | p.renamed(h_lins="ego.map", lns="update.norm")
    weights = {name: value[order] for name, value in weights.items()}
    weights |= {"lin_out.weight": p["update.out.weight"][:, order], "lin_out.bias": p["update.out.bias"]}
    return call(attention, weights, x[None])[0]


@oracle()
def gps(p, s):
    options = {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}, "attn_kwargs": {"head_channels": p.share}}
    conv = pyg.GPSConv(p.width, pyg.GCNConv(p.width, p.width), p.heads, attn_type="performer", **options)
    weights = {f"attn.{name}": value for name, value in projections(p, 1).items()}
    weights |= p.renamed(
        attn__attn_out="before_mix.maps.0", mlp__0="update.feed.0", mlp__3="update.feed.2", conv__lin="message.0.map"
    )
    weights["conv.lin.weight"] = LOCAL_GAIN * p[SENT]
    weights |= p.renamed(norm1="before_mix.norms.0", norm2="before_mix.norms.1", norm3="update.norm")
    return call(
        conv,
        weights
        | {"conv.bias": p["before_mix.bias"], "attn.fast_attn.projection_matrix": p["propagation.1.projection"]},
        s.x,
        s.index,
    )


def attention_matrices(p, x, kernel):
    """Each head's explicit n-by-n matrix of a kernel."""
    ends = zip(heads(p, "propagation.0.query", x), heads(p, "propagation.0.key", x), strict=True)
    return [by_rows(kernel(q, k)) for q, k in ends]


def send(p, x, matrices):
    """Each head's values under its matrix."""
    return [matrix @ v for matrix, v in zip(matrices, heads(p, "message.0.map", x), strict=True)]


@transcription(of="model")
def linear_transformer(p, s):
    x, p = after_gcn(p, s)
    matrices = attention_matrices(p, x, lambda q, k: (elu(q) + 1) @ (elu(k) + 1).T)
    return after_attention(p, x, p.linear("update.out", torch.cat(send(p, x, matrices), 1)))


def nodeformer_attention(p, x):
    def features(x):
        x = x / math.sqrt(0.25) / SHARE**0.25
        return (x @ p["propagation.0.projection"].T - x.square().sum(1, keepdim=True) / 2).exp()

    return attention_matrices(p, x, lambda q, k: features(q) @ features(k).T)


@transcription()
def nodeformer(p, s):
    biases = p["propagation.0.weight"][..., None] * normalized(s.matrix())
    attended = torch.cat(send(p, s.x, torch.stack(nodeformer_attention(p, s.x)) + biases), 1)
    return elu(p.norm("update.outer.norm", s.x + p.linear("update.map", attended) + p[BIAS]))


@transcription()
def difformer(p, s):
    matrices = attention_matrices(p, s.x, lambda q, k: 1 + torch.cosine_similarity(q[:, None], k, 2))
    diffused = sum(send(p, s.x, torch.stack(matrices) + normalized(s.matrix()))) / HEADS
    return p.norm("update.outer.norm", 0.5 * s.x + 0.5 * diffused + p[BIAS])


def after_branches(p, x, local, attended):
    """The rest of a GPS layer."""
    x = p.norm("before_mix.norms.0", x + local + p["before_mix.bias"]) + p.norm(
        "before_mix.norms.1", x + p.linear("before_mix.maps.0", attended)
    )
    return p.norm("update.norm", x + p.mlp("update.feed", x))


@transcription()
def exphormer(p, s):
    of_edge, of_expander = p["propagation.1.embedding"]
    features = p.linear("propagation.1.edge", s.feat).view(-1, HEADS, SHARE)
    edges = [(j, i, of_edge + e) for j, i, e in zip(s.src, s.dst, features, strict=True)]
    edges += [(j, i, of_expander) for j, i in s.expander.T]
    query, key, value = (
        p.linear(name, s.x).view(-1, HEADS, SHARE)
        for name in ("propagation.1.query", "propagation.1.key", "message.1.map")
    )
    rows = []
    for node in range(len(s)):
        own = [(j, e) for j, i, e in edges if i == node]
        scores = [(query[node] * key[j] * e).sum(1) / SHARE**0.5 for j, e in own]
        shares = torch.stack(scores).softmax(0) if own else []
        weighted = (share[:, None] * value[j] for share, (j, _) in zip(shares, own, strict=True))
        rows.append(sum(weighted, value[0] * 0).flatten())
    return after_branches(p, s.x, renormalized(s) @ s.x @ (LOCAL_GAIN * p[SENT]).T, torch.stack(rows))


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


@oracle(of="model", package="dgl")
def set_transformer(p, s):
    """The oracle's maps after attention have no bias, so ours is added ahead of its norms."""
    import dgl

    x, p = after_gcn(p, s)
    own = p.under("propagation.0")
    block = dgl.nn.pytorch.glob.InducedSetAttentionBlock(len(own["points"]), p.width, p.heads, p.share, 2 * p.width)
    weights = {"inducing_points": own["points"]}
    maps = [
        ("propagation.0.point_query", "propagation.0.node_key", "message.0.map", "propagation.0.point_update"),
        ("propagation.0.node_query", "propagation.0.point_key", "propagation.0.point_value", "update"),
    ]
    for index, (query, key, value, update) in enumerate(maps):
        update = p.under(update)
        named = p.renamed(proj_q=query, proj_k=key, proj_v=value) | {"proj_o.weight": update["out.weight"]}
        named |= update.renamed(ffn__0="feed.0", ffn__3="feed.2", norm_in="norms.0", norm_inter="norms.1")
        weights |= {f"mha.{index}.{name}": weight for name, weight in named.items()}
        block.mha[index].norm_in.register_forward_pre_hook(lambda _, inputs, bias=update["out.bias"]: inputs[0] + bias)
    return call(block, weights, x, [len(x)])


def _with_uneven_clusters(layer):
    codebook = layer.propagation[1]
    for buffer in (codebook.sizes, codebook.whiten.mean, codebook.whiten.variance):
        buffer.uniform_(0.1, 3)


@transcription(prepare=_with_uneven_clusters)
def goat(p, s):
    codebook, neighbours = p.under("propagation.1"), s.matrix() + torch.diag(s.matrix().diag() == 0)
    local = send(p, s.x, attention_matrices(p, s.x, lambda q, k: (q @ k.T / SHARE**0.5).exp() * neighbours))
    centroids = codebook["centroids"] * (codebook["whiten.variance"] + 1e-5).sqrt() + codebook["whiten.mean"]
    parts = heads(codebook, "query", s.x), heads(codebook, "key", centroids), heads(p, "message.1.map", centroids)
    far = [by_rows((q @ k.T / SHARE**0.5).exp() * codebook["sizes"]) @ v for q, k, v in zip(*parts, strict=True)]
    hidden = p.norm("update.inner.norm", p.linear("update.first", torch.cat(local + far, 1)) + p["update.inner.bias"])
    return (p.linear("update.second", hidden.relu()) + p[BIAS]).relu()


@transcription()
def polyformer(p, s):
    block, rows = p.under("before_mix.blocks.0"), []
    (first, second), (first_bias, second_bias) = block["token_weights"], block["token_biases"]
    for z in torch.stack([renormalized(s).matrix_power(k) @ s.x @ p[SENT].T for k in range(7)], 1):
        values = block.norm("norms.0", z)
        tokens = [(values[k] @ first[k] + first_bias[k]).relu() @ second[k] + second_bias[k] for k in range(7)]
        q, k = (part.chunk(HEADS, 1) for part in block.linear("project", torch.stack(tokens)).chunk(2, 1))
        biases = block["scales"] / torch.arange(1, 8)
        scores = [(q[h] @ k[h].T / SHARE**0.5).tanh() * biases[h] for h in range(HEADS)]
        z = z + torch.cat([score @ v for score, v in zip(scores, values.chunk(HEADS, 1), strict=True)], 1)
        rows.append((z + block.mlp("feed", block.norm("norms.1", z), gelu)).sum(0))
    return (p.linear("update.map", torch.stack(rows)) + p[BIAS]).relu()


@transcription()
def stagnn(p, s):
    """Hop k is attention that the k-th power of the transition matrix masks."""
    degrees = s.matrix().sum(1)
    transitions = s.matrix() * torch.where(degrees > 0, 1 / degrees, 0)
    parts = [heads(p, name, s.x) for name in ("before_mix.query", "message.0.key", "message.0.value")]
    weights, gates, by_head = p["before_mix.channel_weights"], p["before_mix.head_logits"].softmax(1), []
    for h, (q, k, v) in enumerate(zip(*parts, strict=True)):
        similarities = (elu(q) + 1) @ (elu(k) + 1).T
        hops = [by_rows(transitions.matrix_power(hop) * similarities) @ v for hop in (1, 2, 3)]
        by_head.append(weights[0] * v + sum(weights[1 + n] * gates[n, h] * hop for n, hop in enumerate(hops)))
    return (p.linear("update.map", torch.cat(by_head, 1)) + p[BIAS]).relu()
