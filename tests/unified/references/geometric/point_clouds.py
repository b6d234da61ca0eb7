"""The references of the models for point clouds."""

from itertools import product

import torch
import torch_geometric.nn as pyg
from scipy.interpolate import BSpline
from torch import nn

from tests.unified.references.common import BIAS, OWN, SENT, call, two_layers
from tests.unified.references.geometric.common import gaps, received, units
from tests.unified.references.registry import oracle, transcription


@oracle()
def pointnet(p, s):
    weights = p.renamed(local_nn="message.0.map", global_nn="update.map") | {"global_nn.bias": p["update.outer.bias"]}
    return call(
        pyg.PointNetConv(two_layers(p.width + 3, p.width), nn.Linear(p.width, p.width)), weights, s.x, s.pos, s.index
    ).relu()


@oracle()
def ppfnet(p, s):
    spread = received(s, gaps(s)[:, :, None] * gaps(s)[:, None])
    shifted = spread / torch.einsum("nii->n", spread).clamp(min=1e-30)[:, None, None] + 0.01 * torch.eye(3).to(s.x)
    normals = units(torch.linalg.solve(shifted @ shifted, s.pos - s.pos.mean(0)))
    weights = p.renamed(local_nn="message.0.map", global_nn="update.map") | {"global_nn.bias": p[BIAS]}
    layer = pyg.PPFConv(two_layers(p.width + 4, p.width), nn.Linear(p.width, p.width))
    return call(layer, weights, s.x, s.pos, normals, s.index).relu()


@oracle()
def point_gnn(p, s):
    weights = p.renamed(
        mlp_h="message.0.offset", mlp_f="message.0.map", mlp_g__0="update.first", mlp_g__2="update.second"
    )
    weights |= {"mlp_g.0.bias": p["update.inner.bias"], "mlp_g.2.bias": p[BIAS]}
    weights["mlp_f.0.weight"] = weights["mlp_f.0.weight"].roll(3, 1)
    offset = nn.Sequential(nn.Linear(p.width, p.width), nn.ReLU(), nn.Linear(p.width, 3))
    layer = pyg.PointGNNConv(offset, two_layers(p.width + 3, p.width), two_layers(p.width, p.width))
    return call(layer, weights, s.x, s.pos, s.index)


@oracle()
def point_transformer(p, s):
    weights = p.renamed(lin="message.0.value", lin_src="message.0.key", lin_dst="message.0.query")
    weights |= p.renamed(pos_nn="message.0.position", attn_nn="propagation.0.map")
    layer = pyg.PointTransformerConv(p.width, p.width, two_layers(3, p.width), two_layers(p.width, p.width))
    return (s.x + p.linear("update.map", call(layer, weights, s.x, s.pos, s.index)) + p[BIAS]).relu()


@transcription()
def splinecnn(p, s):
    kernel = p[SENT].view(3, 3, 3, p.width, p.width)
    rows = list(s.x @ p[OWN].T + p[BIAS])
    for (j, i), gap in zip(s.index.T, gaps(s), strict=True):
        bases = BSpline.design_matrix((gap / 10 + 0.5).clamp(0, 1), [0, 0, 0.5, 1, 1], 1).toarray()
        matrix = sum(
            bases[0, a] * bases[1, b] * bases[2, c] * kernel[a, b, c] for a, b, c in product(range(3), repeat=3)
        )
        rows[i] = rows[i] + matrix @ s.x[j] / (s.dst == i).sum()
    return nn.functional.elu(torch.stack(rows))
