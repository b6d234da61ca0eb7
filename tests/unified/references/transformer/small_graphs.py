"""The references of the transformers for sets of small graphs. Each is of a whole model of two layers."""

from functools import partial

import torch
from torch import nn
from torch.nn.functional import gelu, layer_norm, leaky_relu, one_hot, pad

from tests.unified.references.common import BIAS, SENT, SHARE, by_rows, call, eye, renormalized
from tests.unified.references.registry import oracle, transcription
from tests.unified.references.transformer import structure
from tests.unified.references.transformer.large_graphs import after_branches
from tests.unified.samples import HEADS

MODEL = {"of": "model", "prepare": lambda model: _with_running_statistics(model)}


def _with_running_statistics(model):
    for name, buffer in model.named_buffers():
        if name.endswith((".mean", ".variance")):
            buffer.uniform_(0.5, 1.5)


def encode(p, *parts):
    return p.linear("encoders.0.map", torch.cat(parts, 1)) + p["encoders.0.activation.bias"]


def stack(p, first=0):
    return p.under(f"stack.{first}"), p.under(f"stack.{first + 1}")


def standardize(x):
    """The paper's layer norm ahead of attention, with a scale of 1 and no shift."""
    return layer_norm(x, x.shape[-1:])


def batch_norm(p, name, x):
    own = p.under(name)
    return (x - own["mean"]) / (own["variance"] + 1e-5).sqrt() * own["weight"] + own["bias"]


def by_head(p, name, x):
    return p.linear(name, x).unflatten(-1, (HEADS, SHARE))


def score(p, x, query="query", key="key", group=0):
    """Returns [i, j, heads]."""
    own = p.under(f"propagation.{group}")
    return torch.einsum("ihd,jhd->ijh", by_head(own, query, x), by_head(own, key, x)) / SHARE**0.5


def attend(p, attention, x, group=0):
    return torch.einsum("ijh,jhd->ihd", attention, by_head(p, f"message.{group}.map", x)).flatten(1)


def post_norm(p, x, attended, name="update", norm=lambda p, name, x: p.norm(name, x)):
    x = norm(p, f"{name}.norms.0", x + p.linear(f"{name}.out", attended))
    return norm(p, f"{name}.norms.1", x + p.mlp(f"{name}.feed", x))


def pre_norm(p, x, attended, function=gelu):
    x = x + p.linear("update.out", attended)
    return x + p.mlp("update.feed", p.norm("update.norms.0", x), function)


def final_norm(layer, x):
    return layer.norm("update.norms.1", x)


def graphormer_bias(layer, s):
    terms = layer.under("propagation.0.bias")
    return structure.spatial_encoding(terms.under("0"), s) + structure.edge_encoding(terms.under("1"), s)


def graphormer_input(s):
    return structure.with_token(torch.cat([s.x, structure.degree_encodings(s)], 1))


def plain_norm(name, x):
    """The weights of an oracle's layer norm that neither scales nor shifts."""
    return {f"{name}.weight": x.new_ones(x.shape[-1]), f"{name}.bias": x.new_zeros(x.shape[-1])}


@oracle(package="dgl", **MODEL)
def graphormer(p, s):
    import dgl

    x = encode(p, graphormer_input(s))
    for layer in stack(p):
        weights = layer.renamed(
            attn__q_proj="propagation.0.query", attn__k_proj="propagation.0.key", attn__v_proj="message.0.map"
        )
        weights |= layer.renamed(attn__out_proj="update.out", ffn__0="update.feed.0", ffn__3="update.feed.2")
        weights |= layer.renamed(ffn_layer_norm="update.norms.0") | plain_norm("attn_layer_norm", x)
        theirs = dgl.nn.GraphormerLayer(p.width, p.width, p.heads, norm_first=True, activation=nn.GELU())
        x = call(theirs, weights, x[None], graphormer_bias(layer, s)[None], unused=["attn.k_proj.bias"])[0]
    return structure.read_out_with_token(final_norm(layer, x), len(s))


@transcription(**MODEL)
def graphormer_gd(p, s):
    x, resistances = encode(p, graphormer_input(s)), structure.resistances(s)
    for layer in stack(p):
        own = layer.under("propagation.0")
        bias = graphormer_bias(layer, s) + structure.distance_encoding(own.under("bias.2"), resistances, x)
        gate = 1 + structure.spatial_encoding(own.under("gate.0"), s)
        gate = gate + structure.distance_encoding(own.under("gate.1"), resistances, x)
        attention = gate * (score(layer, standardize(x)) + bias).softmax(1)
        x = pre_norm(layer, x, attend(layer, attention, standardize(x)))
    return structure.read_out_with_token(final_norm(layer, x), len(s))


@transcription(**MODEL)
def transformer_m(p, s):
    x, distances, first = graphormer_input(s), structure.distances(s), p.under("stack.0")
    centrality = structure.gaussians(first.under("ego.kernels"), distances, x).sum(1)
    x = first.linear("message.0.map", x) + first.linear("ego.out", centrality)
    for layer in stack(p, 1):
        of_distances = structure.distance_encoding(layer.under("propagation.0.bias.2"), distances, x)
        attention = (score(layer, standardize(x)) + graphormer_bias(layer, s) + of_distances).softmax(1)
        x = pre_norm(layer, x, attend(layer, attention, standardize(x)))
    return structure.read_out_with_token(final_norm(layer, x), len(s))


@transcription(**MODEL)
def mat(p, s):
    x = encode(p, structure.with_token(s.x))
    adjacency = by_rows(pad(s.matrix() + torch.diag(s.matrix().diag() == 0), (0, 1, 0, 1)))
    closeness = (-pad(structure.distances(s), (0, 1, 0, 1), value=1e6)).softmax(1)
    for layer in stack(p):
        attention = 0.34 * score(layer, standardize(x)).softmax(1) + 0.33 * (closeness + adjacency)[..., None]
        x = pre_norm(layer, x, attend(layer, attention, standardize(x)), partial(leaky_relu, negative_slope=0.1))
    return structure.read_out_with_token(final_norm(layer, x), len(s))


@transcription(**MODEL)
def graph_transformer(p, s):
    x, e = encode(p, s.x, structure.eigenpairs(s)[1][:, 1:9]), p.linear("stack.0.propagation.0.embed", s.feat)
    into = (s.dst == torch.arange(len(s))[:, None]).double()
    for depth, layer in enumerate(stack(p)):
        own = layer.under("propagation.0")
        w = by_head(own, "query", x)[s.dst] * by_head(own, "key", x)[s.src] / SHARE**0.5 * by_head(own, "edge", e)
        attention = by_rows(into[..., None] * w.sum(2).exp())
        x = post_norm(layer, x, attend(layer, attention, x[s.src]), norm=batch_norm)
        e = None if depth else post_norm(own, e, w.flatten(1), "edge_update", batch_norm)
    return x


def learned_encoding(p, s):
    """SAN's Transformer over each node's eigenvalues and eigenvector entries."""
    values, vectors = structure.eigenpairs(s)
    block, rows = p.under("block"), []
    for entries in vectors:
        z = p.linear("embed", torch.stack([values[:8], entries[:8]], 1))
        q, k, v = (part.chunk(4, 1) for part in block.linear("project", block.norm("norms.0", z)).chunk(3, 1))
        z = z + block.linear("out", torch.cat([(q[h] @ k[h].T / 2).softmax(1) @ v[h] for h in range(4)], 1))
        rows.append((z + block.mlp("feed", block.norm("norms.1", z), gelu)).sum(0))
    return p.linear("out", torch.stack(rows)) / 8


@transcription(**MODEL)
def san(p, s):
    x, gamma = p.linear("stack.0.message.0.map", s.x) + learned_encoding(p.under("stack.0.ego"), s), 0.1
    for layer in stack(p, 1):
        own = layer.under("propagation.0")
        edges = structure.features_by_pair(s, own.linear("edge", s.feat)).unflatten(2, (HEADS, SHARE))
        real = torch.einsum("ihd,jhd,ijhd->ijh", by_head(own, "query", x), by_head(own, "key", x), edges) / SHARE**0.5
        added = score(layer, x, "far_query", "far_key")
        weights = torch.where(s.matrix()[..., None] > 0, real.exp() / (1 + gamma), gamma * added.exp() / (1 + gamma))
        x = post_norm(layer, x, attend(layer, by_rows(weights), x), norm=batch_norm)
    return x


def edges_by_pair(s):
    return structure.features_by_pair(s, pad(s.feat, (1, 0), value=1))


@oracle(package="dgl", **MODEL)
def egt(p, s):
    """The oracle interleaves its heads, and leaves the scaling of its scores to the queries' weights."""
    import dgl

    lengths = one_hot(structure.path_lengths(s).clamp(max=9).long(), 10)
    x = encode(p, s.x)[None]
    e = p.linear("stack.0.propagation.0.embed", torch.cat([edges_by_pair(s), lengths.to(s.x)], 2))[None]
    order = torch.arange(p.width).view(p.heads, p.share).T.flatten()
    for depth, layer in enumerate(stack(p)):
        own = layer.under("propagation.0")
        weights = plain_norm("mha_ln_h", x) | plain_norm("mha_ln_e", e) | own.renamed(edge_input="bias", gate="gate")
        for kind in ("weight", "bias"):
            parts = own[f"query.{kind}"] / p.share**0.5, own[f"key.{kind}"], layer[f"message.0.map.{kind}"]
            weights[f"qkv_proj.{kind}"] = torch.cat([part[order] for part in parts])
        for name, update in [("node", layer.under("update")), ("edge", own.under("edge_update"))][: 2 - depth]:
            named = update.renamed(output="out", ffn__0="norms.0", ffn__1="feed.0", ffn__3="feed.2")
            weights |= {f"{name}_{key}": weight for key, weight in named.items()}
        weights["node_output.weight"] = weights["node_output.weight"][:, order]
        result = call(dgl.nn.EGTLayer(p.width, e.shape[3], p.heads, 0, edge_update=not depth), weights, x, e)
        x, e = (result, None) if depth else result
    return final_norm(layer, x[0])


@transcription(**MODEL)
def grit(p, s):
    x = encode(p, s.x, structure.return_probabilities(s))
    e = p.linear("stack.0.propagation.0.embed", torch.cat([edges_by_pair(s), structure.walks(s, range(9))], 2))
    for depth, layer in enumerate(stack(p)):
        own = layer.under("propagation.0")
        products = (by_head(own, "query", x)[:, None] + by_head(own, "key", x)) * by_head(own, "factor", e)
        relative = (products.relu().sqrt() - (-products).relu().sqrt() + by_head(own, "shift", e)).relu()
        attention = (relative * own["vectors"]).sum(3).softmax(1)
        of_pairs = torch.einsum("ijh,hcd,ijhd->ihc", attention, own["edge_value"], relative).flatten(1)
        attended, (first, second) = attend(layer, attention, x) + of_pairs, layer["update.degree_scaler"]
        scaled = attended * first + s.matrix().sum(1, keepdim=True).log1p() * attended * second
        x = post_norm(layer, x, scaled, norm=batch_norm)
        e = None if depth else batch_norm(own, "edge_norm", e + own.linear("edge_out", relative.flatten(2)))
    return x


@transcription(**MODEL)
def tokengt(p, s):
    ids, no_edge, no_node = pad(structure.eigenpairs(s)[1], (0, 16 - len(s))), 0 * s.feat[0], 0 * s.x[0]
    is_node, is_edge = torch.eye(2)
    nodes = [torch.cat([s.x[v], no_edge, ids[v], ids[v], is_node]) for v in range(len(s))]
    edges = [torch.cat([no_node, e, ids[u], ids[v], is_edge]) for u, v, e in zip(s.src, s.dst, s.feat, strict=True)]
    x = encode(p, structure.with_token(torch.stack(nodes + edges)))
    for layer in stack(p):
        x = pre_norm(layer, x, attend(layer, score(layer, standardize(x)).softmax(1), standardize(x)))
    return structure.read_out_with_token(final_norm(layer, x), len(s))


@transcription(**MODEL)
def graphtrans(p, s):
    """The class token is whatever the GCN makes of a row with no edges."""
    x = structure.with_token(s.x)
    for layer in stack(p):
        x = (structure.with_token(renormalized(s)) @ x @ layer[SENT].T + layer[BIAS]).relu()
    x = p.norm("stack.2.update.outer.norm", x @ p[f"stack.2.{SENT}"].T + p[f"stack.2.{BIAS}"])
    for layer in stack(p, 3):
        x = post_norm(layer, x, attend(layer, score(layer, x).softmax(1), x))
    return structure.read_out_with_token(x, len(s))


def scale_by_degree(s, x):
    return x / (1 + s.matrix().sum(1, keepdim=True)).sqrt()


@transcription(**MODEL)
def sat(p, s):
    x = encode(p, s.x, structure.return_probabilities(s))
    for layer in stack(p):
        extractor, depths = layer.under("propagation.0.structure"), [x]
        for k in range(2):
            depths.append(extractor.linear(f"layers.{k}", renormalized(s) @ depths[-1]).relu())
        attention = score(layer, extractor.linear("out", torch.cat(depths, 1))).softmax(1)
        x = post_norm(layer, x, scale_by_degree(s, attend(layer, attention, x)), norm=batch_norm)
    return x


@transcription(**MODEL)
def graphit(p, s):
    x, (values, vectors) = encode(p, s.x), structure.eigenpairs(s)
    kernel = vectors * (-values).exp() @ vectors.T
    for layer in stack(p):
        attention = by_rows(score(layer, x, key="query").exp() * kernel[..., None])
        x = post_norm(layer, x, scale_by_degree(s, attend(layer, attention, x)))
    return x


@transcription(**MODEL)
def gradformer(p, s):
    x, lengths = encode(p, s.x, structure.return_probabilities(s)), structure.path_lengths(s)[..., None]
    into = (s.dst == torch.arange(len(s))[:, None]).double()
    for layer in stack(p):
        local = into @ (layer.linear("message.0.map", x)[s.src] + layer.linear("message.0.edge", s.feat)).relu()
        mask = 0.6 ** (lengths.clamp(max=1000) - layer["propagation.1.scale.0.starts"]).relu()
        x = after_branches(layer, x, local, attend(layer, (score(layer, x, group=1) * mask).softmax(1), x, group=1))
    return x


@transcription(**MODEL)
def edge_transformer(p, s):
    ends = torch.broadcast_tensors(s.x[:, None], s.x[None])
    x = encode(p, torch.cat([*ends, eye(s)[..., None], edges_by_pair(s)], 2).flatten(0, 1)).view(len(s), len(s), -1)
    for layer in stack(p):
        names = "propagation.0.query", "propagation.0.key", "message.0.map", "propagation.0.right_value"
        q, k, left, right = (by_head(layer, name, standardize(x)) for name in names)
        rows = []
        for i in range(len(s)):
            for j in range(len(s)):
                attention = ((q[i] * k[:, j]).sum(2, keepdim=True) / SHARE**0.5).softmax(0)
                rows.append((attention * left[i] * right[:, j]).sum(0).flatten())
        x = post_norm(layer, x, torch.stack(rows).view_as(x))
    return torch.cat([x.diagonal().T, (x.sum(1) - x.diagonal().T) / len(s)], 1)
