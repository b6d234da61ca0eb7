"""The references of the models that read only lengths."""

import math

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import softplus
from torch_geometric.nn.models import schnet

from tests.unified.references.common import BIAS, by_rows, call
from tests.unified.references.geometric.common import distances
from tests.unified.references.registry import oracle, transcription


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


@transcription(of="model", settings={"layers": 3})
def megnet(p, s):
    """Each block has dense layers, then updates of bonds, atoms and the state, then residuals around all that."""

    def activate(x):
        return softplus(x) - math.log(2)

    def dense(own, name, x, places):
        for place in places:
            x = activate(own.linear(f"{name}.{place}", x))
        return x

    blocks = [p.under(f"stack.{index}") for index in range(3)]
    atoms = p.linear("encoders.0.map", s.x) + p["encoders.0.activation.bias"]
    bonds = dense(blocks[0], "message.0.block", smeared(s, 5.0, 20), (0, 2))
    state = s.x.new_zeros(p.width)
    at_atom = by_rows((torch.arange(len(s))[:, None] == s.dst).to(s.x))
    for index, own in enumerate(blocks):
        e, v, u = bonds, atoms, state
        if index:  # The encoders stand for the first block's dense layers.
            e = dense(own, "message.0.block", e, (0, 2))
            v = dense(blocks[index - 1], "update.node_block", v, (0, 2))
            u = dense(blocks[index - 1], "update.graph_block", u, (0, 2))
        e = own.linear("message.0.ends.map", torch.cat([v[s.dst], v[s.src], e], 1))
        e = dense(own, "message.0.rest", activate(e + own.linear("message.0.of_graph", u)), (1,))
        v = dense(own, "update.of_node", torch.cat([v, at_atom @ e, u.expand_as(v)], 1), (0, 2))
        u = dense(own, "update.of_graph", torch.cat([u, v.mean(0), e.mean(0)]), (0, 2))
        bonds, atoms, state = bonds + e, atoms + v, state + u
    return torch.cat([atoms, state.expand_as(atoms)], 1)
