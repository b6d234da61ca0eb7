"""Each architecture's formula on dense matrices, sharing no code with the fillings. A[i, j] weighs j -> i."""

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.nn.functional import elu, layer_norm, leaky_relu

NAMES = ["gcn", "sage", "gat", "gin", "sgformer"]


def matrix(src, dst, count, weight=None, dtype=torch.float32):
    weight = torch.ones(len(src)) if weight is None else weight
    return torch.zeros(count, count, dtype=dtype).index_put((dst, src), weight.to(dtype), accumulate=True)


def from_tables(folder, directed):
    """Ids, features, weights and edge counts. An undirected table must list each edge once."""
    nodes, edges = (pq.read_table(folder / f"{name}.parquet").to_pydict() for name in ("nodes", "edges"))
    row = {node: i for i, node in enumerate(nodes["id"])}
    src, dst = (torch.tensor([row[node] for node in edges[end]]) for end in ("src", "dst"))
    weight = torch.tensor(edges["weight"]) if "weight" in edges else None
    both = [matrix(src, dst, len(row), w) for w in (weight, None)]
    both = both if directed else [a + a.T - torch.diag(a.diag()) for a in both]
    return nodes, torch.tensor(np.array(nodes["feat"], np.float32)), *both


def _with_loops(a, counts):
    return a + torch.diag((counts.diag() == 0).to(a.dtype))


def _normalized(a, counts):
    a = _with_loops(a, counts)
    scale = a.sum(1) ** -0.5
    return scale[:, None] * a * scale


def attention_matrix(q, k):
    q, k = q / q.norm(dim=1, keepdim=True), k / k.norm(dim=1, keepdim=True)
    weights = torch.eye(len(q)) + q @ k.T / len(q)
    return weights / weights.sum(1, keepdim=True)


def layer(name, p, x, a, counts=None, last=False):
    """`p` maps parameter names to tensors."""
    counts = a if counts is None else counts
    closing = (lambda h: h) if last else elu if name == "gat" else torch.relu
    if name == "gin":
        hidden = ((1 + p["ego.eps"]) * x + a @ x) @ p["update.first.weight"].T + p["update.inner.bias"]
        hidden = layer_norm(hidden, hidden.shape[1:], p["update.inner.norm.weight"], p["update.inner.norm.bias"])
        return closing(hidden.relu() @ p["update.second.weight"].T + p["update.outer.bias"])
    sent, bias = x @ p["message.0.map.weight"].T, p["update.outer.bias"]
    if name == "gcn":
        return closing(_normalized(a, counts) @ sent + bias)
    if name == "sage":
        return closing(a / a.sum(1, keepdim=True).clamp(min=1e-30) @ sent + x @ p["ego.map.weight"].T + bias)
    if name == "gat":
        heads = []
        for values, src, dst in zip(
            sent.chunk(len(p["propagation.0.src"]), 1), p["propagation.0.src"], p["propagation.0.dst"], strict=True
        ):
            powers = leaky_relu((values @ dst)[:, None] + values @ src, 0.2).exp() * _with_loops(counts, counts)
            heads.append(powers / powers.sum(1, keepdim=True) @ values)
        return closing(torch.cat(heads, 1) + bias)
    assert name == "sgformer"
    queries, keys = (x @ p[f"propagation.0.{role}.weight"].T for role in ("query", "key"))
    heads = [
        attention_matrix(q, k) @ v
        for q, k, v in zip(*(t.split(len(bias), 1) for t in (queries, keys, sent)), strict=True)
    ]
    total = (sum(heads) / len(heads) + x) / 2 + bias
    return closing(layer_norm(total, bias.shape, p["update.outer.norm.weight"], p["update.outer.norm.bias"]))


def model(name, p, x, a, counts=None):
    """Embeddings and logits."""
    if "encoders.0.map.weight" in p:
        x = (x @ p["encoders.0.map.weight"].T + p["encoders.0.activation.bias"]).relu()
    depth = len({key.split(".")[1] for key in p if key.startswith("stack.")})
    layers = [{key.removeprefix(f"stack.{i}."): value for key, value in p.items()} for i in range(depth)]
    if name == "sgformer":  # One layer of attention, beside a GCN.
        x = 0.2 * layer(name, layers[0], x, a, counts, last=True) + 0.8 * _stack("gcn", layers[1:], x, a, counts)
    else:
        x = _stack(name, layers, x, a, counts)
    return x, x @ p["readout.weight"].T + p["readout.bias"]


def _stack(name, layers, x, a, counts):
    for own in layers:
        x = layer(name, own, x, a, counts, last=own is layers[-1])
    return x
