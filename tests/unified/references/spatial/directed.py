"""The references of `unified.zoo.spatial.directed`."""

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import pad

from tests.unified.references.common import (
    BIAS,
    by_rows,
    call,
    eye,
    normalized,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.references.spatial.common import each_layer


@oracle()
def dirgnn(p, s):
    weights = p.renamed(conv_in__lin_l="message.0.map", conv_out__lin_l="message.1.map", lin="ego.map") | {
        "lin.bias": p[BIAS]
    }
    return call(
        pyg.DirGNNConv(pyg.SAGEConv(p.width, p.width, root_weight=False, bias=False)), weights, s.x, s.index
    ).relu()


@transcription()
def diffusion_conv(p, s):
    total = p[BIAS]
    for group, walk in enumerate((by_rows(s.matrix()), by_rows(s.matrix().T))):
        for k, theta in enumerate(p[f"message.{group}.map.weight"].chunk(3)):
            total = total + walk.matrix_power(k) @ s.x @ theta.T
    return total.relu()


@transcription()
def dgcn(p, s):
    a = s.matrix().T  # The paper's A[i, j] is the edge from i to j.
    first = (a + a.T) / 2 + torch.diag(a.diag() == 0)
    by_source = sum(torch.outer(row, row) / row.sum() for row in a if row.any()) + eye(s)
    by_target = sum(torch.outer(column, column) / column.sum() for column in a.T if column.any()) + eye(s)
    z_first, z_in, z_out = (normalized(m) @ p.linear("message.0.map", s.x) for m in (first, by_source, by_target))
    alpha, beta = p["propagation.0.factors"]
    return (torch.cat([z_first, alpha * z_in, beta * z_out], 1)[:, : p.width] + p[BIAS]).relu()


@transcription()
def digcn(p, s):
    """PageRank is the stationary distribution of the walk with an auxiliary node to teleport through."""
    walk = by_rows(s.matrix().T + torch.diag(s.matrix().diag() == 0))
    with_teleport = pad(pad(0.9 * walk, (0, 1), value=0.1), (0, 0, 0, 1), value=1 / len(s))
    with_teleport[-1, -1] = 0
    root = with_teleport.matrix_power(1024)[0, :-1].sqrt()
    first = (root.diag() @ walk @ (1 / root).diag() + (1 / root).diag() @ walk.T @ root.diag()) / 2
    meeting, diffusing = walk @ walk.T, walk.T @ walk
    second = torch.where((meeting > 0) & (diffusing > 0), meeting + diffusing, 0) / 2
    orders = [normalized(m) @ p.linear(f"message.{k}.map", s.x) for k, m in enumerate((first, second))]
    return (p.linear("ego.map", s.x) + sum(orders) + p[BIAS]).relu()


@oracle(of="model", finish=torch.tanh)
def signed_gcn(p, s):
    x, half, is_negative = s.x, p.width // 2, s.feat[:, 0] < 0
    for index, own in enumerate(each_layer(p)):
        positive, negative = own["message.0.weight"], own["message.1.weight"]
        sent = torch.cat([positive, negative], 2) if index else torch.cat([positive, negative])
        weights = {}
        for place, part in enumerate(("pos", "neg")):
            weights[f"lin_{part}_l.weight"] = sent[place]
            weights[f"lin_{part}_r.weight"] = own["ego.weight"][place]
            weights[f"lin_{part}_r.bias"] = own[BIAS].chunk(2)[place]
        conv = pyg.SignedConv(half if index else p.width, half, first_aggr=not index)
        x = call(conv, weights, x, s.index[:, ~is_negative], s.index[:, is_negative]).tanh()
    return x
