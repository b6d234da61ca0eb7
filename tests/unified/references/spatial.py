"""The references of the spatial family."""

import math
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.functional import leaky_relu, pad
from torch_geometric.utils import scatter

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
    two_layers,
)
from tests.unified.references.registry import oracle, transcription


def update_mlp(p, prefix, norm=None, second=2):
    weights = {"0.weight": p["update.first.weight"], "0.bias": p["update.inner.bias"]}
    weights |= {f"{second}.weight": p["update.second.weight"], f"{second}.bias": p["update.outer.bias"]}
    return {
        f"{prefix}.{name}": value
        for name, value in (weights | (p.renamed(**{norm: "update.inner.norm"}) if norm else {})).items()
    }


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
def sage_pool(p, s):
    weights = p.renamed(lin="message.0.map", lin_l="update.map") | {
        "lin_l.bias": p["update.outer.bias"],
        "lin_r.weight": p[OWN],
    }
    return call(pyg.SAGEConv(p.width, p.width, "max", project=True), weights, s.x, s.index).relu()


def gin_parts(p):
    mlp = nn.Sequential(nn.Linear(p.width, p.width), nn.LayerNorm(p.width), nn.ReLU(), nn.Linear(p.width, p.width))
    return mlp, update_mlp(p, "nn", "1", 3) | {"eps": p["ego.eps"][None]}


@oracle()
def gin(p, s):
    mlp, weights = gin_parts(p)
    return call(pyg.GINConv(mlp, train_eps=True), weights, s.x, s.index).relu()


@oracle()
def gine(p, s):
    mlp, weights = gin_parts(p)
    weights |= p.renamed(lin="message.0.edge")
    return call(pyg.GINEConv(mlp, train_eps=True, edge_dim=3), weights, s.x, s.index, s.feat).relu()


@oracle()
def graphconv(p, s):
    weights = {"lin_rel.weight": p[SENT], "lin_rel.bias": p[BIAS], "lin_root.weight": p[OWN]}
    return call(pyg.GraphConv(p.width, p.width), weights, s.x, s.index).relu()


@oracle()
def mpnn(p, s):
    network = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, p.width * p.width))
    matrices = p[SENT].view(17, p.width, p.width).permute(2, 1, 0).flatten(0, 1)
    weights = p.renamed(nn="message.0.units") | {"nn.2.weight": matrices[:, :16], "nn.2.bias": matrices[:, 16]}
    return call(
        pyg.NNConv(p.width, p.width, network), weights | {"lin.weight": p[OWN], "bias": p[BIAS]}, s.x, s.index, s.feat
    ).relu()


@oracle()
def ggnn(p, s):
    return call(
        pyg.GatedGraphConv(p.width, 1), {"weight": p[SENT].T[None]} | p.renamed(rnn="update.cell"), s.x, s.index
    )


@oracle()
def gatedgcn(p, s):
    dst, src, edge = p["message.0.gate.map.weight"].split([p.width, p.width, 3], 1)
    weights = {"lin_key.weight": torch.cat([dst, edge], 1), "lin_key.bias": p["message.0.gate.map.bias"]}
    weights |= {"lin_query.weight": pad(src, (0, 3)), "lin_query.bias": torch.zeros(p.width).to(s.x)}
    weights |= {"lin_value.weight": pad(p[SENT], (0, 3)), "lin_value.bias": p["message.0.map.bias"]}
    weights |= {"lin_skip.weight": p[OWN], "bias": p[BIAS]}
    return call(pyg.ResGatedGraphConv(p.width, p.width, edge_dim=3), weights, s.x, s.index, s.feat).relu()


@oracle()
def edgeconv(p, s):
    weights = p.renamed(nn__0="message.0.ends.map", nn__2="message.0.rest.1.0")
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


@oracle()
def gcnii(p, s):
    return call(
        pyg.GCN2Conv(p.width, 0.1, 0.5, 1), {"weight1": p["update.map.weight"].T}, s.x, s.x.flip(1), s.index
    ).relu()


@oracle()
def deepergcn(p, s):
    conv = pyg.GENConv(p.width, p.width, learn_t=True, norm="layer", bias=True, edge_dim=3)
    weights = update_mlp(p, "mlp", "1", 4) | p.renamed(lin_edge="message.0.edge")
    return call(conv, weights | {"aggr_module.t": p["propagation.0.sharpness"][None]}, s.x, s.index, s.feat).relu()


@oracle()
def monet(p, s):
    degree = s.dst.bincount(minlength=len(s)).to(s.x)
    pseudo = torch.where(degree > 0, degree**-0.5, 0)[s.index.flip(0).T]
    weights = {"g": p[SENT].T, "mu": p["propagation.0.mu"], "sigma": p["propagation.0.sigma"], "root.weight": p[OWN]}
    return call(pyg.GMMConv(p.width, p.width, 2, 3), weights | {"bias": p[BIAS]}, s.x, s.index, pseudo).relu()


@oracle()
def film(p, s):
    weights = p.renamed(lins__0="message.0.map", films__0="message.0.film", lin_skip="ego.map", film_skip="ego.film")
    return call(pyg.FiLMConv(p.width, p.width), weights, s.x, s.index) + p[BIAS]


@oracle()
def egc(p, s):
    weights = p.renamed(bases_lin="message.0.map", comb_lin="mix.map") | {"bias": p[BIAS]}
    return call(pyg.EGConv(p.width, p.width, num_heads=p.heads, num_bases=4), weights, s.x, s.index).relu()


@oracle()
def dirgnn(p, s):
    weights = p.renamed(conv_in__lin_l="message.0.map", conv_out__lin_l="message.1.map", lin="ego.map") | {
        "lin.bias": p[BIAS]
    }
    return call(
        pyg.DirGNNConv(pyg.SAGEConv(p.width, p.width, root_weight=False, bias=False)), weights, s.x, s.index
    ).relu()


@oracle()
def mixhop(p, s):
    weights = by_term(p, 3) | {"bias": pad(p[BIAS], (0, -p.width % 3))}
    return call(pyg.MixHopConv(p.width, math.ceil(p.width / 3)), weights, s.x, s.index)[:, : p.width].relu()


@oracle()
def lightgcn(p, s):
    return pyg.LGConv()(s.x, s.index)


@transcription()
def h2gcn(p, s):
    first = (s.matrix() > 0) & (eye(s) == 0)
    second = (s.matrix() @ s.matrix() > 0) & ~first & (eye(s) == 0)
    return torch.cat([by_rows(ring.double()) @ s.x for ring in (first, second)], 1)


@transcription()
def ngcf(p, s):
    """A message for each edge, as the paper writes it, where ours sums the neighbours first."""
    pairs = p.linear("update.of_sum", s.x)[None] + p.linear("update.of_product", s.x[:, None] * s.x[None])
    return leaky_relu(p.linear("update.of_sum", s.x) + (normalized(s.matrix())[..., None] * pairs).sum(1), 0.2)


@transcription()
def lr_gccf(p, s):
    return p.linear("update.map", renormalized(s) @ s.x) + p[BIAS]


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


def encoded(p, s):
    return p.linear("encoders.0.map", s.x) + p["encoders.0.activation.bias"]


@oracle(of="model")
def graph_network(p, s):
    def update_edges(own, src, dst, edge, u, batch):
        first = own.linear("message.0.ends.map", torch.cat([dst, src, edge], 1)) + own.linear("message.0.of_graph", u)
        return own.linear("message.0.rest.1", first.relu()).relu()

    def update_nodes(own, x, index, edge, u, batch):
        received = scatter(edge, index[1], dim_size=len(x), reduce="mean")
        return own.mlp("update.of_node", torch.cat([x, received, u[batch]], 1)).relu()

    def update_graph(own, x, index, edge, u, batch):
        return own.mlp("update.of_graph", torch.cat([u[0], x.mean(0), edge.mean(0)])).relu()[None]

    x, edge, u = encoded(p, s), s.feat, s.x.new_zeros(1, p.width)
    for own in (p.under("stack.0"), p.under("stack.1")):
        block = pyg.MetaLayer(*(partial(update, own) for update in (update_edges, update_nodes, update_graph)))
        x, edge, u = block(x, s.index, edge, u, torch.zeros(len(s), dtype=torch.long))
    return torch.cat([x, u.expand_as(x)], 1)
