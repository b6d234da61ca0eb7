"""Each architecture that torch-geometric or DGL has, computed by that library from our layer's own parameters.

A function takes the `Weights` and a `Sample`. Where ours does more around the library's layer, the rest is written out.
"""

import math
from functools import cache

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.func import functional_call
from torch.nn.functional import elu, pad, silu, softplus
from torch_geometric.nn.attention import PerformerAttention, PolynormerAttention, SGFormerAttention
from torch_geometric.nn.models import dimenet, schnet

from tests.unified.samples import RELATIONS

SENT, OWN, BIAS = "message.0.map.weight", "ego.map.weight", "update.outer.bias"
METADATA = (["a", "b"], RELATIONS)
ORACLES = {}


def oracle(function):
    ORACLES[function.__name__.strip("_")] = function
    return function


def call(module, weights, *inputs, unused=(), **more):
    """Every parameter of the module is one of ours, or is named as unused."""
    missing = {name for name, _ in module.named_parameters()} - weights.keys()
    assert missing == set(unused) and weights.keys() <= module.state_dict().keys(), (missing, weights.keys())
    return functional_call(module.to(next(iter(weights.values())).dtype).eval(), weights, inputs, more)


def two_layers(before, width):
    return nn.Sequential(nn.Linear(before, width), nn.ReLU(), nn.Linear(width, width))


def update_mlp(p, prefix, norm=None, second=2):
    weights = {"0.weight": p["update.first.weight"], "0.bias": p["update.inner.bias"]}
    weights |= {f"{second}.weight": p["update.second.weight"], f"{second}.bias": p["update.outer.bias"]}
    return {
        f"{prefix}.{name}": value
        for name, value in (weights | (p.renamed(**{norm: "update.inner.norm"}) if norm else {})).items()
    }


def by_term(p, count):
    return {f"lins.{k}.weight": weight for k, weight in enumerate(p[SENT].chunk(count))} | {"bias": p[BIAS]}


def dgl_graph(s):
    import dgl

    return dgl, dgl.graph((s.src, s.dst), num_nodes=len(s))


@oracle
def gcn(p, s):
    return call(pyg.GCNConv(p.width, p.width), {"lin.weight": p[SENT], "bias": p[BIAS]}, s.x, s.index).relu()


@oracle
def sage(p, s):
    return call(
        pyg.SAGEConv(p.width, p.width),
        {"lin_l.weight": p[SENT], "lin_l.bias": p[BIAS], "lin_r.weight": p[OWN]},
        s.x,
        s.index,
    ).relu()


@oracle
def sage_pool(p, s):
    weights = p.renamed(lin="message.0.map", lin_l="update.map") | {
        "lin_l.bias": p["update.outer.bias"],
        "lin_r.weight": p[OWN],
    }
    return call(pyg.SAGEConv(p.width, p.width, "max", project=True), weights, s.x, s.index).relu()


def gin_parts(p):
    mlp = nn.Sequential(nn.Linear(p.width, p.width), nn.LayerNorm(p.width), nn.ReLU(), nn.Linear(p.width, p.width))
    return mlp, update_mlp(p, "nn", "1", 3) | {"eps": p["ego.eps"][None]}


@oracle
def gin(p, s):
    mlp, weights = gin_parts(p)
    return call(pyg.GINConv(mlp, train_eps=True), weights, s.x, s.index).relu()


@oracle
def gine(p, s):
    mlp, weights = gin_parts(p)
    weights |= p.renamed(lin="message.0.edge")
    return call(pyg.GINEConv(mlp, train_eps=True, edge_dim=3), weights, s.x, s.index, s.feat).relu()


@oracle
def graphconv(p, s):
    weights = {"lin_rel.weight": p[SENT], "lin_rel.bias": p[BIAS], "lin_root.weight": p[OWN]}
    return call(pyg.GraphConv(p.width, p.width), weights, s.x, s.index).relu()


@oracle
def mpnn(p, s):
    network = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, p.width * p.width))
    matrices = p[SENT].view(17, p.width, p.width).permute(2, 1, 0).flatten(0, 1)
    weights = p.renamed(nn="message.0.units") | {"nn.2.weight": matrices[:, :16], "nn.2.bias": matrices[:, 16]}
    return call(
        pyg.NNConv(p.width, p.width, network), weights | {"lin.weight": p[OWN], "bias": p[BIAS]}, s.x, s.index, s.feat
    ).relu()


@oracle
def ggnn(p, s):
    return call(
        pyg.GatedGraphConv(p.width, 1), {"weight": p[SENT].T[None]} | p.renamed(rnn="update.cell"), s.x, s.index
    )


@oracle
def gatedgcn(p, s):
    dst, src, edge = p["message.0.gate.map.weight"].split([p.width, p.width, 3], 1)
    weights = {"lin_key.weight": torch.cat([dst, edge], 1), "lin_key.bias": p["message.0.gate.map.bias"]}
    weights |= {"lin_query.weight": pad(src, (0, 3)), "lin_query.bias": torch.zeros(p.width).to(s.x)}
    weights |= {"lin_value.weight": pad(p[SENT], (0, 3)), "lin_value.bias": p["message.0.map.bias"]}
    weights |= {"lin_skip.weight": p[OWN], "bias": p[BIAS]}
    return call(pyg.ResGatedGraphConv(p.width, p.width, edge_dim=3), weights, s.x, s.index, s.feat).relu()


@oracle
def edgeconv(p, s):
    weights = p.renamed(nn__0="message.0.ends.map", nn__2="message.0.rest.1.0")
    return (call(pyg.EdgeConv(two_layers(2 * p.width, p.width)), weights, s.x, s.index) + p[BIAS]).relu()


@oracle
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


@oracle
def gcnii(p, s):
    return call(
        pyg.GCN2Conv(p.width, 0.1, 0.5, 1), {"weight1": p["update.map.weight"].T}, s.x, s.x.flip(1), s.index
    ).relu()


@oracle
def deepergcn(p, s):
    conv = pyg.GENConv(p.width, p.width, learn_t=True, norm="layer", bias=True, edge_dim=3)
    weights = update_mlp(p, "mlp", "1", 4) | p.renamed(lin_edge="message.0.edge")
    return call(conv, weights | {"aggr_module.t": p["propagation.0.sharpness"][None]}, s.x, s.index, s.feat).relu()


@oracle
def monet(p, s):
    degree = s.dst.bincount(minlength=len(s)).to(s.x)
    pseudo = torch.where(degree > 0, degree**-0.5, 0)[s.index.flip(0).T]
    weights = {"g": p[SENT].T, "mu": p["propagation.0.mu"], "sigma": p["propagation.0.sigma"], "root.weight": p[OWN]}
    return call(pyg.GMMConv(p.width, p.width, 2, 3), weights | {"bias": p[BIAS]}, s.x, s.index, pseudo).relu()


@oracle
def film(p, s):
    weights = p.renamed(lins__0="message.0.map", films__0="message.0.film", lin_skip="ego.map", film_skip="ego.film")
    return call(pyg.FiLMConv(p.width, p.width), weights, s.x, s.index) + p[BIAS]


@oracle
def egc(p, s):
    weights = p.renamed(bases_lin="message.0.map", comb_lin="mix.map") | {"bias": p[BIAS]}
    return call(pyg.EGConv(p.width, p.width, num_heads=p.heads, num_bases=4), weights, s.x, s.index).relu()


@oracle
def dirgnn(p, s):
    weights = p.renamed(conv_in__lin_l="message.0.map", conv_out__lin_l="message.1.map", lin="ego.map") | {
        "lin.bias": p[BIAS]
    }
    return call(
        pyg.DirGNNConv(pyg.SAGEConv(p.width, p.width, root_weight=False, bias=False)), weights, s.x, s.index
    ).relu()


@oracle
def mixhop(p, s):
    weights = by_term(p, 3) | {"bias": pad(p[BIAS], (0, -p.width % 3))}
    return call(pyg.MixHopConv(p.width, math.ceil(p.width / 3)), weights, s.x, s.index)[:, : p.width].relu()


@oracle
def lightgcn(p, s):
    return pyg.LGConv()(s.x, s.index)


def gat_weights(p):
    return {"lin.weight": p[SENT], "att_src": p["propagation.0.src"][None], "att_dst": p["propagation.0.dst"][None]}


@oracle
def gat(p, s):
    return elu(call(pyg.GATConv(p.width, p.share, p.heads), gat_weights(p) | {"bias": p[BIAS]}, s.x, s.index))


@oracle
def gatv2(p, s):
    weights = p.renamed(lin_l="message.0.map", lin_r="propagation.0.dst") | {"att": p["propagation.0.vectors"][None]}
    return elu(call(pyg.GATv2Conv(p.width, p.share, p.heads, bias=False), weights, s.x, s.index) + p[BIAS])


@oracle
def agnn(p, s):
    return call(pyg.AGNNConv(), {"beta": p["propagation.0.beta"]}, s.x, s.index)


@oracle
def unimp(p, s):
    weights = p.renamed(lin_key="propagation.0.key", lin_query="propagation.0.query", lin_value="message.0.map")
    weights |= p.renamed(lin_edge="message.0.edge", lin_skip="ego.map", lin_beta="update.gate")
    conv = pyg.TransformerConv(p.width, p.share, p.heads, beta=True, edge_dim=3)
    out = call(conv, weights, s.x, s.index, s.feat, unused=["lin_key.bias"])  # A softmax cancels it.
    return p.norm("update.outer.norm", out + p["update.outer.bias"]).relu()


@oracle
def fagcn(p, s):
    weights = p.renamed(att_l="propagation.0.src", att_r="propagation.0.dst")
    return call(pyg.FAConv(p.width, 0.3, add_self_loops=False), weights, s.x, s.x.flip(1), s.index)


@oracle
def feast(p, s):
    weights = {"lin.weight": p[SENT], "u.weight": p["propagation.0.map.weight"], "c": p["propagation.0.map.bias"]}
    return call(pyg.FeaStConv(p.width, p.width, p.heads), weights | {"bias": p[BIAS]}, s.x, s.index).relu()


@oracle
def egat(p, s):
    dgl, graph = dgl_graph(s)
    weights = p.renamed(fc_node_src="message.0.map", fc_ni="propagation.0.src", fc_nj="propagation.0.dst")
    weights |= {"fc_fij.weight": p["propagation.0.edge.weight"], "bias": p["propagation.0.edge.bias"]}
    graph.in_degrees = lambda: torch.ones(1)  # DGL refuses nodes without in-edges, to which it would give 0 as we do.
    conv = dgl.nn.EGATConv(p.width, 3, p.share, p.share, p.heads)
    return elu(
        call(conv, weights | {"attn": p["propagation.0.vectors"][None]}, graph, s.x, s.feat)[0].flatten(1) + p[BIAS]
    )


@oracle
def chebnet(p, s):
    """On the symmetrised graph, which has each edge both ways at half its weight."""
    both, halves = torch.cat([s.index, s.index.flip(0)], 1), torch.full((2 * len(s.src),), 0.5).to(s.x)
    return call(pyg.ChebConv(p.width, p.width, 3), by_term(p, 3), s.x, both, halves, lambda_max=2.0).relu()


@oracle
def sgc(p, s):
    return call(pyg.SGConv(p.width, p.width, 2), {"lin.weight": p[SENT], "lin.bias": p[BIAS]}, s.x, s.index).relu()


@oracle
def ssgc(p, s):
    return call(
        pyg.SSGConv(p.width, p.width, 0.05, 16), {"lin.weight": p[SENT], "lin.bias": p[BIAS]}, s.x, s.index
    ).relu()


@oracle
def appnp(p, s):
    return pyg.APPNP(10, 0.1)(s.x, s.index)


@oracle
def tagcn(p, s):
    return call(pyg.TAGConv(p.width, p.width, 2), by_term(p, 3), s.x, s.index).relu()


def projections(p, group=0):
    return p.renamed(q=f"propagation.{group}.query", k=f"propagation.{group}.key", v=f"message.{group}.map")


def after_attention(p, x, attended):
    x = p.norm("update.norms.0", x + attended)
    return p.norm("update.norms.1", x + p.mlp("update.feed", x))


@oracle
def performer(p, s):
    """The oracle applies a kernel to the projections alone, so the kernel recovers the input's length from them."""
    matrix = p["propagation.0.projection"] * p.share**-0.25

    class Positive(nn.Module):
        def forward(self, projected):
            squares = (projected @ torch.linalg.pinv(matrix).T).square().sum(-1, keepdim=True)
            return (projected - squares / 2 / p.share**0.5).exp() - 0.001  # The oracle adds this much.

    weights = projections(p) | p.renamed(attn_out="update.out") | {"fast_attn.projection_matrix": matrix}
    return after_attention(
        p, s.x, call(PerformerAttention(p.width, p.heads, p.share, Positive()), weights, s.x[None])[0]
    )


@oracle
def sgformer(p, s):
    local = call(pyg.GCNConv(p.width, p.width, bias=False), {"lin.weight": p["message.1.map.weight"]}, s.x, s.index)
    floats = {name: value.float() for name, value in projections(p).items()}  # It computes in nothing else.
    attended = functional_call(SGFormerAttention(p.width, p.heads, p.width), floats, s.x[None].float(), strict=True)[0]
    return p.norm("update.outer.norm", 0.2 * attended + 0.8 * local + s.x + p[BIAS]).relu()


@oracle
def polynormer(p, s):
    """The oracle interleaves its heads, and the local channels join before its norm."""
    order = torch.arange(p.width).view(p.heads, p.share).T.flatten()
    local = call(pyg.GATConv(p.width, p.share, p.heads, add_self_loops=False, bias=False), gat_weights(p), s.x, s.index)
    attention = PolynormerAttention(p.width, p.heads, p.share, qk_shared=False)
    attention.lns.register_forward_pre_hook(lambda _, inputs: inputs[0] + local[:, order])
    weights = {
        name: value[order]
        for name, value in (projections(p, 1) | p.renamed(h_lins="ego.map", lns="update.norm")).items()
    }
    weights |= {"lin_out.weight": p["update.out.weight"][:, order], "lin_out.bias": p["update.out.bias"]}
    return call(attention, weights, s.x[None])[0]


@oracle
def gps(p, s):
    options = {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}, "attn_kwargs": {"head_channels": p.share}}
    conv = pyg.GPSConv(p.width, pyg.GCNConv(p.width, p.width), p.heads, attn_type="performer", **options)
    weights = {f"attn.{name}": value for name, value in projections(p, 1).items()}
    weights |= p.renamed(
        attn__attn_out="before_mix.maps.0", mlp__0="update.feed.0", mlp__3="update.feed.2", conv__lin="message.0.map"
    )
    weights |= p.renamed(norm1="before_mix.norms.0", norm2="before_mix.norms.1", norm3="update.norm")
    return call(
        conv,
        weights
        | {"conv.bias": p["before_mix.bias"], "attn.fast_attn.projection_matrix": p["propagation.1.projection"]},
        s.x,
        s.index,
    )


@oracle
def graphormer(p, s):
    dgl, graph = dgl_graph(s)
    bias = p["propagation.0.bias"][dgl.shortest_dist(graph).T.clamp(max=16)]
    weights = p.renamed(
        attn__q_proj="propagation.0.query", attn__k_proj="propagation.0.key", attn__v_proj="message.0.map"
    )
    weights |= p.renamed(attn__out_proj="update.out", ffn__0="update.feed.0", ffn__3="update.feed.2")
    weights |= p.renamed(attn_layer_norm="update.norms.0", ffn_layer_norm="update.norms.1")
    layer = dgl.nn.GraphormerLayer(p.width, 2 * p.width, p.heads, activation=nn.GELU())
    return call(layer, weights, s.x[None], bias[None], unused=["attn.k_proj.bias"])[0]


@oracle
def rgcn(p, s):
    weight, options = p["message.0.weight"], {}
    weights = {"weight": weight.squeeze(1), "root": p[OWN].T, "bias": p[BIAS]}
    if "message.0.combination" in p.tensors:
        options, weights["comp"] = {"num_bases": len(weight)}, p["message.0.combination"]
    elif weight.shape[1] > 1:
        options = {"num_blocks": weight.shape[1]}
    return call(pyg.RGCNConv(p.width, p.width, len(RELATIONS), **options), weights, s.x, s.index, s.relation).relu()


@oracle
def rgat(p, s):
    weights = {
        theirs: torch.block_diag(*p[f"propagation.0.{ours}"][0]).T for theirs, ours in (("q", "dst"), ("k", "src"))
    }
    weights |= {"weight": p["message.0.weight"][:, 0], "bias": p[BIAS]}
    conv = pyg.RGATConv(p.width, p.share, len(RELATIONS), heads=p.heads)
    return call(conv, weights, s.x, s.index, s.relation, unused=["w", "l1", "b1", "l2", "b2"]).relu()


@oracle
def han(p, s):
    weights = p.renamed(proj__a="message.0.maps.0", proj__b="message.0.maps.1", k_lin="mix.key") | {"q": p["mix.query"]}
    for r, key in enumerate(RELATIONS):
        weights |= {f"lin_{end}.{'__'.join(key)}": p[f"propagation.0.{end}"][r : r + 1] for end in ("src", "dst")}
    return s.joined(call(pyg.HANConv(p.width, p.width, METADATA, p.heads), weights, s.by_type(s.x), s.typed_edges))


@oracle
def hgt(p, s):
    weights = {f"p_rel.{'__'.join(key)}": p["propagation.0.prior"][r : r + 1] for r, key in enumerate(RELATIONS)}
    for theirs, ours in (("k_rel", "propagation.0.relation"), ("v_rel", "message.0.relation")):
        weights[f"{theirs}.weight"] = p[ours].transpose(0, 1).flatten(0, 1)
    for t, kind in enumerate("ab"):
        for part in ("weight", "bias"):
            maps = (f"propagation.0.key.{t}", f"propagation.0.query.{t}", f"message.0.maps.{t}")
            weights[f"kqv_lin.lins.{kind}.{part}"] = torch.cat([p[f"{name}.{part}"] for name in maps])
        weights |= p.renamed(**{f"out_lin.lins.{kind}": f"update.{t}.out"}) | {f"skip.{kind}": p[f"update.{t}.skip"]}
    return s.joined(call(pyg.HGTConv(p.width, p.width, METADATA, p.heads), weights, s.by_type(s.x), s.typed_edges))


@oracle
def hetero_sage(p, s):
    weights = {}
    for r, key in enumerate(RELATIONS):  # A type's own map and bias are shared out among its relations.
        t, count, name = (
            "ab".index(key[2]),
            sum(other[2] == key[2] for other in RELATIONS),
            f"convs.<{'___'.join(key)}>",
        )
        weights |= {
            f"{name}.lin_l.weight": p[f"message.0.{r}.map.weight"],
            f"{name}.lin_l.bias": p[f"update.{t}.outer.bias"] / count,
        }
        weights[f"{name}.lin_r.weight"] = p[f"ego.{t}.map.weight"] / count
    conv = pyg.HeteroConv({key: pyg.SAGEConv(p.width, p.width) for key in RELATIONS})
    return s.joined(call(conv, weights, s.by_type(s.x), s.typed_edges)).relu()


def distances(s):
    return (s.pos[s.src] - s.pos[s.dst]).norm(dim=1)


def smeared(s, cutoff, count):
    smearing = schnet.GaussianSmearing(0, cutoff, count)
    smearing.offset, smearing.coeff = (
        torch.linspace(0, cutoff, count, dtype=s.x.dtype),
        -0.5 * ((count - 1) / cutoff) ** 2,
    )
    return smearing(distances(s))


@oracle
def schnet_(p, s):
    block = schnet.InteractionBlock(p.width, 50, p.width, 5.0)
    block.act.shift = block.mlp[1].shift = math.log(2)
    weights = p.renamed(
        mlp="message.0.filter", conv__lin1="message.0.map", conv__lin2="update.first", lin="update.second"
    )
    weights |= {"conv.lin2.bias": p["update.inner.bias"], "lin.bias": p["update.outer.bias"]}
    return s.x + call(block, weights, s.x, s.index, distances(s).clamp(max=5), smeared(s, 5.0, 50))


@oracle
def cgcnn(p, s):
    weights = {
        f"lin_{half}.{part}": value
        for part in ("weight", "bias")
        for half, value in zip("fs", p[f"message.0.ends.map.{part}"].chunk(2), strict=True)
    }
    return softplus(call(pyg.CGConv(p.width, 41), weights, s.x, s.index, smeared(s, 8.0, 41)) + p[BIAS])


@oracle
def pointnet(p, s):
    weights = p.renamed(local_nn="message.0.map", global_nn="update.map") | {"global_nn.bias": p["update.outer.bias"]}
    return call(
        pyg.PointNetConv(two_layers(p.width + 3, p.width), nn.Linear(p.width, p.width)), weights, s.x, s.pos, s.index
    ).relu()


@oracle
def egnn(p, s):
    dgl, graph = dgl_graph(s)
    dst, src, rest = p["message.0.ends.map.weight"].split([p.width, p.width, 4], 1)
    weights = p.renamed(
        edge_mlp__0="message.0.ends.map",
        edge_mlp__2="message.0.rest.1",
        coord_mlp="message.0.step",
        node_mlp="update.map",
    )
    weights["edge_mlp.0.weight"] = torch.cat([src, dst, rest], 1)
    return torch.cat(
        call(
            dgl.nn.EGNNConv(p.width, p.width, p.width, 3), weights, graph, s.x[:, : p.width], s.x[:, p.width :], s.feat
        ),
        1,
    )


MODEL_ORACLES = {}
"""These take a whole model of two layers, and give its embeddings."""


def model_oracle(function):
    MODEL_ORACLES[function.__name__.strip("_")] = function
    return function


@model_oracle
def arma(p, s):
    """The oracle averages the stacks, and activates its last step too."""
    roots = torch.stack([p[f"stack.{t}.ego.map.weight"].view(2, p.width // 2, p.width).mT for t in range(2)])
    biases = torch.stack([p[f"stack.{t}.update.outer.bias"].view(2, 1, -1) for t in range(2)])
    weights = {"init_weight": p["stack.0.message.0.weight"], "weight": p["stack.1.message.0.weight"][None]}
    return call(
        pyg.ARMAConv(p.width, p.width // 2, 2, 2), weights | {"root_weight": roots, "bias": biases}, s.x, s.index
    )


@model_oracle
def hgnn(p, s):
    members, x = s.neighbourhoods, s.x
    for depth in range(2):
        own = p.under(f"stack.{depth}")
        x = call(
            pyg.HypergraphConv(p.width, p.width),
            {"lin.weight": own[SENT], "bias": own[BIAS]},
            x.relu() if depth else x,
            members,
        )
    return x


@cache
def spherical_basis():
    return dimenet.SphericalBasisLayer(3, 6)


@model_oracle
def dimenet_(p, s):
    """The oracle's bases and interaction blocks. Its triplets need torch-sparse, so the sample lists them."""
    j, i, length = s.src, s.dst, distances(s)
    kj, ji = s.triplets
    angle = nn.functional.cosine_similarity((s.pos[i] - s.pos[j])[kj], (s.pos[i] - s.pos[j])[ji]).acos()
    bessel = dimenet.BesselBasisLayer(6).to(s.x)
    bessel.freq.data = math.pi * torch.arange(1, 7).to(s.x)
    rbf, sbf = bessel(length).detach(), spherical_basis().to(s.x)(length, angle, kj)
    total = x = p.linear("encoders.0.map", torch.cat([s.x[i], s.x[j], rbf], 1)) + p["encoders.0.activation.bias"]
    for own in (p.under("stack.0"), p.under("stack.1")):
        weights = own.renamed(lin_rbf="message.0.by_length", lin_sbf="message.0.by_angle", lin_kj="message.0.map")
        weights |= own.renamed(lin_ji="update.own.0", lin="update.map.0") | {"W": own["message.0.weight"]}
        for b, block in enumerate(["layers_before_skip.0", "layers_after_skip.0", "layers_after_skip.1"]):
            weights |= own.renamed(**{f"{block}.lin1": f"update.blocks.{b}.0", f"{block}.lin2": f"update.blocks.{b}.2"})
        x = call(dimenet.InteractionBlock(p.width, 8, 3, 6, 1, 2, silu), weights, x, rbf, sbf, kj, ji)
        total = total + x
    fade = dimenet.Envelope(5)(length / 5) * length / 5
    return torch.zeros(len(s), p.width).to(s.x).index_add(0, i, fade[:, None] * total)
