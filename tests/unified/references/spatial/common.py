"""What several of these references are written with."""

from torch import nn


def update_mlp(p, prefix, norm=None, second=2):
    weights = {"0.weight": p["update.first.weight"], "0.bias": p["update.inner.bias"]}
    weights |= {f"{second}.weight": p["update.second.weight"], f"{second}.bias": p["update.outer.bias"]}
    return {
        f"{prefix}.{name}": value
        for name, value in (weights | (p.renamed(**{norm: "update.inner.norm"}) if norm else {})).items()
    }


def gin_parts(p):
    mlp = nn.Sequential(nn.Linear(p.width, p.width), nn.LayerNorm(p.width), nn.ReLU(), nn.Linear(p.width, p.width))
    return mlp, update_mlp(p, "nn", "1", 3) | {"eps": p["ego.eps"][None]}


def encoded(p, s):
    return p.linear("encoders.0.map", s.x) + p["encoders.0.activation.bias"]


def each_layer(p):
    return [p.under(f"stack.{index}") for index in range(len(p.module.stack))]
