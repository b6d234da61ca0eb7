"""The references of the networks on hypergraphs. H[v, e] is 1 where the node v is in the hyperedge e."""

import math
from itertools import combinations

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu, leaky_relu

from tests.unified.references.common import BIAS, SENT, by_rows, call, eye, normalized
from tests.unified.references.higher_order.common import encode, layers, softmax_within, update_mlp
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import HEADS

LINEAR_ENCODER = {"encoder": "linear", "norm": "none", "skip": False}


def incidence(s, self_loops=False):
    h = ((s.matrix() + s.matrix().T + eye(s)) > 0).double()
    return torch.cat([h, eye(s)], 1) if self_loops else h


def convolve(p, s, operator):
    x = s.x
    for own, close in layers(p):
        x = close(operator @ x @ own[SENT].T + own[BIAS])
    return x


@transcription(of="model")
def hgnn(p, s):
    h = incidence(s)
    scale = torch.diag(h.sum(1) ** -0.5)
    return convolve(p, s, scale @ h @ torch.diag(1 / h.sum(0)) @ h.T @ scale)


@oracle(of="model")
def hyper_conv(p, s):
    x = s.x
    for own, close in layers(p):
        weights = {"lin.weight": own[SENT], "bias": own[BIAS]}
        x = close(call(pyg.HypergraphConv(p.width, p.width), weights, x, s.neighbourhoods))
    return x


def attention_by_head(own, x, h, of_hyperedges):
    """Yields each head's messages, and its attention from nodes to hyperedges, whose features are `of_hyperedges` x."""
    for k, sent in enumerate((x @ own[SENT].T).chunk(HEADS, 1)):
        scores = (sent @ own["propagation.0.dst"][k])[:, None] + of_hyperedges @ sent @ own["propagation.0.src"][k]
        yield sent, softmax_within(h, leaky_relu(scores, 0.2))


@transcription(of="model")
def hyper_attention(p, s):
    x = s.x
    for own, close in layers(p, elu):
        heads = [
            torch.diag(1 / h.sum(1)) @ h @ torch.diag(1 / h.sum(0)) @ h.T @ sent
            for sent, h in attention_by_head(own, x, incidence(s), eye(s))
        ]
        x = close(torch.cat(heads, 1) + own[BIAS])
    return x


@transcription(of="model")
def hypergcn(p, s):
    x = s.x
    for own, close in layers(p):
        sent, a = x @ own[SENT].T, eye(s)
        for members in (column.nonzero()[:, 0].tolist() for column in incidence(s).T):
            pairs = list(combinations(members, 2))
            farthest = max(pairs, key=lambda pair: (sent[pair[0]] - sent[pair[1]]).norm().item(), default=())
            for u, v in pairs:
                if u in farthest or v in farthest:
                    a[[u, v], [v, u]] += 1 / (2 * len(members) - 3)
        x = close(normalized(a) @ sent + own[BIAS])
    return x


def unigcn_operator(s):
    h = incidence(s, self_loops=True)
    degrees = h.sum(1)
    return torch.diag(degrees**-0.5) @ h @ torch.diag((by_rows(h.T) @ degrees) ** -0.5) @ by_rows(h.T)


@transcription(of="model")
def unigcn(p, s):
    return convolve(p, s, unigcn_operator(s))


@transcription(of="model")
def unigat(p, s):
    h, x = incidence(s, self_loops=True), s.x
    for own, close in layers(p):
        heads = [alpha @ by_rows(h.T) @ sent for sent, alpha in attention_by_head(own, x, h, by_rows(h.T))]
        x = close(torch.cat(heads, 1) + own[BIAS])
    return x


@transcription(of="model")
def unigin(p, s):
    h, x = incidence(s), s.x
    for own, close in layers(p):
        x = close(own.linear("update.map", (1 + own["ego.eps"]) * x + h @ by_rows(h.T) @ x) + own[BIAS])
    return x


@transcription(of="model")
def unisage(p, s):
    h, x = incidence(s), s.x
    for own, close in layers(p):
        x = close(own.linear("update.map", x + by_rows(h) @ by_rows(h.T) @ x) + own[BIAS])
    return x


@transcription(of="model")
def unigcnii(p, s):
    x = x0 = encode(p, s.x).relu()
    for layer in (1, 2):
        beta = math.log(0.5 / layer + 1)
        mixed = 0.9 * unigcn_operator(s) @ x + 0.1 * x0
        x = ((1 - beta) * mixed + beta * p.linear(f"stack.{layer - 1}.update.map", mixed)).relu()
    return x


# On `nodes_and_hyperedges`, update 0 is the nodes' and update 1 the hyperedges'. Relation 0 leads to the hyperedges.


@transcription(of="model", settings=LINEAR_ENCODER)
def hnhn(p, s):
    h, x = incidence(s), encode(p, s.x)
    for own, close in layers(p):
        edges = own.linear("message.0.map", by_rows(h.T * h.sum(1) ** -0.5) @ x) + own["update.1.outer.bias"]
        x = own.linear("message.1.map", by_rows(h * h.sum(0) ** -1.5) @ edges.relu()) + own["update.0.outer.bias"]
        x = close(x)
    return x


@transcription(of="model", settings=LINEAR_ENCODER)
def hypergat(p, s):
    h, x = incidence(s), encode(p, s.x)
    for own, close in layers(p):
        nodes = own.linear("message.0.0.map", x)
        alpha = softmax_within(h.T, leaky_relu(nodes, 0.2) @ own["propagation.0.0.vectors"][0])
        edges = own.linear("message.0.1.map", (alpha @ nodes + own["update.1.outer.bias"]).relu())
        both = torch.cat(torch.broadcast_tensors(edges[None], nodes[:, None]), 2)
        vector = torch.cat([own["propagation.0.1.vectors"][0], torch.randn(p.width)])  # Any second half will do.
        x = close(softmax_within(h, leaky_relu(both, 0.2) @ vector) @ edges + own["update.0.outer.bias"])
    return x


@transcription(of="model", settings=LINEAR_ENCODER, std=0.8)
def alldeepsets(p, s):
    h, x = incidence(s), encode(p, s.x)
    for own, close in layers(p):
        gathered = by_rows(h.T) @ own.mlp("message.0.0.map", x).relu()
        edges = update_mlp(own.under("update.1"), gathered, norm=True).relu()
        gathered = by_rows(h) @ own.mlp("message.0.1.map", edges).relu()
        x = close(update_mlp(own.under("update.0"), gathered, norm=True))
    return x


def pool_by_attention(own, relation, sets, x):
    """The keys' map is one whose product with the seed is our vector."""
    update = own.under(f"update.{1 - relation}")
    heads = []
    values = own.linear(f"message.0.{relation}.map", x).chunk(HEADS, 1)
    for k, seed in enumerate(update["seed"].chunk(HEADS)):
        keys = own.linear(f"propagation.0.{relation}.map", x)[:, k, None] * seed / (seed @ seed)
        heads.append(seed + softmax_within(sets, leaky_relu(keys @ seed, 0.2)) @ values[k])
    y = update.norm("norm", torch.cat(heads, 1))
    return update.norm("outer.norm", y + update.mlp("feed", y) + update["outer.bias"])


@transcription(of="model", settings=LINEAR_ENCODER, std=1.0)
def allset_transformer(p, s):
    h, x = incidence(s, self_loops=True), encode(p, s.x)
    for own, close in layers(p):
        x = close(pool_by_attention(own, 1, h, pool_by_attention(own, 0, h.T, x).relu()))
    return x


@transcription(of="model")
def ed_hnn(p, s):
    """As in the authors' code, the first and the last MLP may have no layers."""
    h, own = incidence(s), p.under("stack.0")
    is_deep = "update.0.first.weight" in own.tensors
    x = x0 = encode(p, s.x).relu()
    for _ in range(2):
        edges = by_rows(h.T) @ (own.mlp("message.0.map", x).relu() if is_deep else x)
        both = torch.cat(torch.broadcast_tensors(x[:, None], edges[None]), 2)
        sent = own.linear("message.1.rest.1.0", own.linear("message.1.ends.map", both).relu())
        x = 0.5 * (by_rows(h)[..., None] * sent).sum(1) + 0.5 * x0
        x = (update_mlp(own.under("update.0"), x) if is_deep else x + own["update.0.outer.bias"]).relu()
    return x
