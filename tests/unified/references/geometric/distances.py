"""The references of the models that read only lengths."""

import math

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import softplus
from torch_geometric.nn.models import schnet

from tests.unified.references.common import BIAS, call
from tests.unified.references.geometric.common import distances
from tests.unified.references.registry import oracle


def smeared(s, cutoff, count):
    smearing = schnet.GaussianSmearing(0, cutoff, count)
    smearing.offset, smearing.coeff = (
        torch.linspace(0, cutoff, count, dtype=s.x.dtype),
        -0.5 * ((count - 1) / cutoff) ** 2,
    )
    return smearing(distances(s))


@oracle()
def schnet_(p, s):
    block = schnet.InteractionBlock(p.width, 50, p.width, 5.0)
    block.act.shift = block.mlp[1].shift = math.log(2)
    weights = p.renamed(
        mlp="message.0.filter", conv__lin1="message.0.map", conv__lin2="update.first", lin="update.second"
    )
    weights |= {"conv.lin2.bias": p["update.inner.bias"], "lin.bias": p["update.outer.bias"]}
    return s.x + call(block, weights, s.x, s.index, distances(s).clamp(max=5), smeared(s, 5.0, 50))


@oracle()
def cgcnn(p, s):
    weights = {
        f"lin_{half}.{part}": value
        for part in ("weight", "bias")
        for half, value in zip("fs", p[f"message.0.ends.map.{part}"].chunk(2), strict=True)
    }
    return softplus(call(pyg.CGConv(p.width, 41), weights, s.x, s.index, smeared(s, 8.0, 41)) + p[BIAS])
