"""The references of the heterogeneous family."""

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu, leaky_relu

from tests.unified.references.common import BIAS, METADATA, OWN, W, by_rows, call, heads
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import RELATIONS


@oracle()
def rgcn(p, s):
    weight, options = p["message.0.weight"], {}
    weights = {"weight": weight.squeeze(1), "root": p[OWN].T, "bias": p[BIAS]}
    if "message.0.combination" in p.tensors:
        options, weights["comp"] = {"num_bases": len(weight)}, p["message.0.combination"]
    elif weight.shape[1] > 1:
        options = {"num_blocks": weight.shape[1]}
    return call(pyg.RGCNConv(p.width, p.width, len(RELATIONS), **options), weights, s.x, s.index, s.relation).relu()


@oracle()
def rgat(p, s):
    weights = {
        theirs: torch.block_diag(*p[f"propagation.0.{ours}"][0]).T for theirs, ours in (("q", "dst"), ("k", "src"))
    }
    weights |= {"weight": p["message.0.weight"][:, 0], "bias": p[BIAS]}
    conv = pyg.RGATConv(p.width, p.share, len(RELATIONS), heads=p.heads)
    return call(conv, weights, s.x, s.index, s.relation, unused=["w", "l1", "b1", "l2", "b2"]).relu()


@oracle()
def han(p, s):
    weights = p.renamed(proj__a="message.0.maps.0", proj__b="message.0.maps.1", k_lin="mix.key") | {"q": p["mix.query"]}
    for r, key in enumerate(RELATIONS):
        weights |= {f"lin_{end}.{'__'.join(key)}": p[f"propagation.0.{end}"][r : r + 1] for end in ("src", "dst")}
    return s.joined(call(pyg.HANConv(p.width, p.width, METADATA, p.heads), weights, s.by_type(s.x), s.typed_edges))


@oracle()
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


@oracle()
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


@transcription()
def compgcn(p, s):
    def composed(z):
        operation = p.module.spec.message[0]["operation"]
        if operation == "correlate":
            return torch.fft.irfft(torch.fft.rfft(s.x).conj() * torch.fft.rfft(z), W)
        return s.x * z if operation == "multiply" else s.x - z

    total = s.x @ p[OWN].T + p[BIAS]
    for r, (_, name, _) in enumerate(RELATIONS):
        total = total + by_rows(s.matrix(r)) @ p.linear(
            f"message.0.maps.{int(name == 'rev_x')}", composed(p["message.0.embedding"][r])
        )
    return total.tanh()


@transcription()
def simple_hgn(p, s):
    own, results = p.under("propagation.0"), []
    for h, (sent, kinds) in enumerate(
        zip(heads(p, "message.0.map", s.x), heads(own, "edge", own["embedding"]), strict=True)
    ):
        ends = (sent @ own["dst"][0, h])[:, None] + sent @ own["src"][0, h]
        results.append(
            by_rows(
                sum(
                    s.matrix(r) * leaky_relu(ends + kind @ own["vectors"][h], 0.05).exp()
                    for r, kind in enumerate(kinds)
                )
            )
            @ sent
        )
    return elu(torch.cat(results, 1) + s.x + p[BIAS])
