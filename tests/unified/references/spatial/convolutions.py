"""The references of `unified.zoo.spatial.convolutions`."""

import math

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import leaky_relu, pad

from tests.unified.references.common import (
    BIAS,
    OWN,
    SENT,
    by_rows,
    by_term,
    call,
    eye,
    normalized,
    renormalized,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.references.spatial.common import gin_parts


@oracle()
def gcn(p, s):
    return call(pyg.GCNConv(p.width, p.width), {"lin.weight": p[SENT], "bias": p[BIAS]}, s.x, s.index).relu()


@oracle()
def sage(p, s):
    return call(
        pyg.SAGEConv(p.width, p.width),
        {"lin_l.weight": p[SENT], "lin_l.bias": p[BIAS], "lin_r.weight": p[OWN]},
        s.x,
        s.index,
    ).relu()


@oracle()
def gin(p, s):
    mlp, weights = gin_parts(p)
    return call(pyg.GINConv(mlp, train_eps=True), weights, s.x, s.index).relu()


@oracle()
def graphconv(p, s):
    weights = {"lin_rel.weight": p[SENT], "lin_rel.bias": p[BIAS], "lin_root.weight": p[OWN]}
    return call(pyg.GraphConv(p.width, p.width), weights, s.x, s.index).relu()


@oracle()
def cluster_gcn(p, s):
    """The oracle has a matrix for a node's own state, which the paper's equation does not."""
    weights = {"lin_out.weight": p[SENT], "lin_out.bias": p[BIAS], "lin_root.weight": torch.zeros_like(p[SENT])}
    return call(pyg.ClusterGCNConv(p.width, p.width, diag_lambda=1), weights, s.x, s.index).relu()


@oracle()
def gnn_vpa(p, s):
    mlp, weights = gin_parts(p)
    conv = pyg.GINConv(mlp, train_eps=True, aggr=pyg.aggr.VariancePreservingAggregation())
    return call(conv, weights, s.x, s.index).relu()


@oracle()
def monet(p, s):
    degree = s.dst.bincount(minlength=len(s)).to(s.x)
    pseudo = torch.where(degree > 0, degree**-0.5, 0)[s.index.flip(0).T]
    weights = {"g": p[SENT].T, "mu": p["propagation.0.mu"], "sigma": p["propagation.0.sigma"], "root.weight": p[OWN]}
    return call(pyg.GMMConv(p.width, p.width, 2, 3), weights | {"bias": p[BIAS]}, s.x, s.index, pseudo).relu()


@oracle()
def egc(p, s):
    weights = p.renamed(bases_lin="message.0.map", comb_lin="mix.map") | {"bias": p[BIAS]}
    return call(pyg.EGConv(p.width, p.width, num_heads=p.heads, num_bases=4), weights, s.x, s.index).relu()


@oracle()
def mixhop(p, s):
    weights = by_term(p, 3) | {"bias": pad(p[BIAS], (0, -p.width % 3))}
    return call(pyg.MixHopConv(p.width, math.ceil(p.width / 3)), weights, s.x, s.index)[:, : p.width].relu()


@transcription()
def h2gcn(p, s):
    first = (s.matrix() > 0) & (eye(s) == 0)
    second = (s.matrix() @ s.matrix() > 0) & ~first & (eye(s) == 0)
    return torch.cat([by_rows(ring.double()) @ s.x for ring in (first, second)], 1)


@oracle()
def lightgcn(p, s):
    return pyg.LGConv()(s.x, s.index)


@transcription()
def ngcf(p, s):
    """A message for each edge, as the paper writes it, where ours sums the neighbours first."""
    pairs = p.linear("update.of_sum", s.x)[None] + p.linear("update.of_product", s.x[:, None] * s.x[None])
    return leaky_relu(p.linear("update.of_sum", s.x) + (normalized(s.matrix())[..., None] * pairs).sum(1), 0.2)


@transcription()
def lr_gccf(p, s):
    return p.linear("update.map", renormalized(s) @ s.x) + p[BIAS]
