"""What the references of several families are written with."""

import torch
from torch import nn
from torch.func import functional_call

from tests.unified.samples import HEADS, RELATIONS, WIDTH

SENT, OWN, BIAS = "message.0.map.weight", "ego.map.weight", "update.outer.bias"
METADATA = (["a", "b"], RELATIONS)
W, SHARE = WIDTH, WIDTH // HEADS


def call(module, weights, *inputs, unused=(), **more):
    """Calls an oracle with our weights. Every parameter of the module is one of ours, or is named as unused."""
    missing = {name for name, _ in module.named_parameters()} - weights.keys()
    assert missing == set(unused) and weights.keys() <= module.state_dict().keys(), (missing, weights.keys())
    return functional_call(module.to(next(iter(weights.values())).dtype).eval(), weights, inputs, more)


def two_layers(before, width):
    return nn.Sequential(nn.Linear(before, width), nn.ReLU(), nn.Linear(width, width))


def by_term(p, count):
    return {f"lins.{k}.weight": weight for k, weight in enumerate(p[SENT].chunk(count))} | {"bias": p[BIAS]}


def dgl_graph(s):
    import dgl

    return dgl, dgl.graph((s.src, s.dst), num_nodes=len(s))


def gat_weights(p):
    return {"lin.weight": p[SENT], "att_src": p["propagation.0.src"][None], "att_dst": p["propagation.0.dst"][None]}


def eye(s):
    return torch.eye(len(s)).double()


def by_rows(a):
    return a / a.sum(1, keepdim=True).clamp(min=1e-300)


def normalized(a):
    scale = torch.where(a.real.sum(1) > 0, a.real.sum(1) ** -0.5, 0)
    return scale[:, None] * a * scale


def renormalized(s):
    return normalized(s.matrix() + torch.diag(s.matrix().diag() == 0))


def heads(p, name, x):
    return p.linear(name, x).chunk(HEADS, 1)
