"""The references of `unified.zoo.spatial.aggregators`."""

import math

import torch
import torch_geometric.nn as pyg
from scipy.sparse.csgraph import connected_components
from torch.nn.functional import elu, normalize, pad

from tests.unified.references.common import (
    BIAS,
    OWN,
    call,
    dgl_graph,
    eye,
    two_layers,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.references.spatial.common import update_mlp


@oracle()
def sage_pool(p, s):
    weights = p.renamed(lin="message.0.map", lin_l="update.map") | {
        "lin_l.bias": p["update.outer.bias"],
        "lin_r.weight": p[OWN],
    }
    return call(pyg.SAGEConv(p.width, p.width, "max", project=True), weights, s.x, s.index).relu()


@oracle()
def sage_lstm(p, s):
    """One node at a time, since the oracle would go on to read the padding of a short sequence."""
    lstm = {f"lstm.{name}_l0": weight for name, weight in p.under("propagation.0.cells.0").tensors.items()}
    aggregation = pyg.aggr.LSTMAggregation(p.width, p.width)
    sent = p.linear("message.0.map", s.x)
    keys = sent @ torch.arange(1, p.width + 1).to(sent).square().sin()  # The paper allows any order.
    rows = []
    for node in range(len(s)):
        sources = s.src[s.dst == node]
        sequence = sent[sources[keys[sources].argsort()]]
        rows.append(call(aggregation, lstm, sequence, torch.zeros_like(sources)) if len(sources) else 0 * sent[:1])
    return (p.linear("update.map", torch.cat(rows)) + p.linear("ego.map", s.x) + p[BIAS]).relu()


@oracle()
def edgeconv(p, s):
    weights = p.renamed(nn__0="message.0.ends.map", nn__2="message.0.rest.1.0")
    of_own, of_other = weights["nn.0.weight"].chunk(2, 1)
    weights["nn.0.weight"] = torch.cat([of_own + of_other, of_other], 1)  # The oracle's reads [h_i, h_j - h_i].
    return (call(pyg.EdgeConv(two_layers(2 * p.width, p.width)), weights, s.x, s.index) + p[BIAS]).relu()


@oracle()
def pna(p, s):
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    conv = pyg.PNAConv(p.width, p.width, aggregators, scalers, torch.ones(3), edge_dim=3, post_layers=2)
    weights = update_mlp(p, "post_nns.0") | {"aggr_module.avg_deg_log": torch.tensor([2.0]).to(s.x)}
    weights |= {
        "pre_nns.0.0.weight": pad(p["message.0.ends.map.weight"], (0, p.width - 3)),
        "pre_nns.0.0.bias": p["message.0.ends.map.bias"],
    }
    for name, columns in (("edge_encoder", 3), ("lin", p.width)):
        weights |= {f"{name}.weight": torch.eye(p.width, columns).to(s.x), f"{name}.bias": torch.zeros(p.width).to(s.x)}
    return call(conv, weights, s.x, s.index, s.feat).relu()


@oracle(package="dgl")
def dgn(p, s):
    """The oracle's tower, set to send a source's state as it is, and with a batch norm that undoes its scaling."""
    dgl, graph = dgl_graph(s)
    matrix = s.matrix() + s.matrix().T
    labels = torch.from_numpy(connected_components(matrix.numpy())[1])
    graph.ndata["eig"] = s.x.new_zeros(len(s), 1)
    for nodes in (labels == label for label in labels.unique() if (labels == label).sum() > 1):
        laplacian = (matrix.sum(1).diag() - matrix)[nodes][:, nodes]
        graph.ndata["eig"][nodes, 0] = torch.linalg.eigh(laplacian).eigenvectors[:, 1].to(s.x)
    tower = dgl.nn.DGNConv(p.width, p.width, ["mean", "dir1-av", "dir1-dx"], ["identity"], 1.0).towers[0]
    zeros = s.x.new_zeros(p.width)
    weights = {"M.weight": torch.eye(p.width, 2 * p.width).to(s.x), "M.bias": zeros, "batchnorm.bias": zeros}
    weights |= {"batchnorm.weight": zeros + math.sqrt(len(s) * (1 + tower.batchnorm.eps))}
    weights |= {"U.weight": p["update.first.weight"], "U.bias": p["update.inner.bias"]}
    return (p.linear("update.second", call(tower, weights, graph, s.x).relu()) + p[BIAS]).relu()


@transcription()
def disengcn(p, s):
    z = normalize(p.linear("message.0.map", s.x).relu().unflatten(1, (p.heads, -1)), dim=2)
    rows = []
    for node in range(len(s)):
        neighbours, centres = z[s.src[s.dst == node]], z[node]
        for _ in range(3):
            shares = (neighbours * centres).sum(2, keepdim=True).softmax(1)
            centres = normalize(z[node] + (shares * neighbours).sum(0), dim=1)
        rows.append(centres.flatten())
    return (torch.stack(rows) + p[BIAS]).relu()


@transcription()
def gtv(p, s):
    z = p.linear("message.0.map", s.x)
    gamma = s.matrix() / (z[:, None] - z[None]).abs().sum(2).clamp(min=1e-3)
    return elu((eye(s) - 4 * (gamma.sum(1).diag() - gamma)) @ z + p[BIAS])
