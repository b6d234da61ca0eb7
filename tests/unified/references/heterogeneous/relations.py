"""The references of the architectures whose channels are relations."""

from dataclasses import replace

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu, leaky_relu, pad

from tests.unified.references.common import BIAS, METADATA, OWN, SENT, W, by_rows, call, eye, heads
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


def by_own_type(s, rows_of):
    """Each node's row of what `rows_of` gives for the number of its type."""
    return torch.where(s.is_b[:, None], rows_of(1), rows_of(0))


def encoded(p, s):
    return by_own_type(s, lambda t: p.linear(f"encoders.{t}.map", s.x) + p[f"encoders.{t}.activation.bias"])


def with_loops(s):
    """The relations' matrices, and then those of each type's self-loops."""
    return [*map(s.matrix, range(len(RELATIONS))), torch.diag(~s.is_b).double(), torch.diag(s.is_b).double()]


@transcription(of="model", settings={"layers": 3})
def compgcn(p, s):
    def compose(h, z):
        operation = p.module.layers[0].spec.message[0]["operation"]
        if operation == "correlate":
            return torch.fft.irfft(torch.fft.rfft(h).conj() * torch.fft.rfft(z), W)
        return h * z if operation == "multiply" else h - z

    h, relations = encoded(p, s).relu(), p["stack.0.message.0.embedding"]
    for depth in range(3):
        own = p.under(f"stack.{depth}")
        if depth:
            h, relations = h.tanh(), relations @ own["message.0.relation_map"].T
        total = h @ own[OWN].T + own[BIAS]
        for r, (_, name, _) in enumerate(RELATIONS):
            sent = own.linear(f"message.0.maps.{int(name == 'rev_x')}", compose(h, relations[r]))
            total = total + by_rows(s.matrix(r)) @ sent
        h = total
    return h


@transcription(of="model", settings={"layers": 3})
def simple_hgn(p, s):
    h, carried = encoded(p, s).relu(), {}
    for depth in range(3):
        layer, results = p.under(f"stack.{depth}"), []
        own = layer.under("propagation.0")
        h = elu(h) if depth else h
        by_head = zip(heads(layer, "message.0.map", h), heads(own, "edge", own["embedding"]), strict=True)
        for k, (sent, kinds) in enumerate(by_head):
            ends = (sent @ own["dst"][0, k])[:, None] + sent @ own["src"][0, k]
            pairs = zip(with_loops(s), kinds, strict=True)
            shares = by_rows(sum(a * leaky_relu(ends + kind @ own["vectors"][k], 0.05).exp() for a, kind in pairs))
            carried[k] = 0.95 * shares + 0.05 * carried[k] if depth else shares
            results.append(carried[k] @ sent)
        h = torch.cat(results, 1) + h + layer[BIAS]
    return h / h.norm(dim=1, keepdim=True)


@transcription(of="model")
def hetsann(p, s):
    ends = [*((src, dst) for src, _, dst in RELATIONS), ("a", "a"), ("b", "b")]
    h = encoded(p, s).relu()
    for depth in range(2):
        own, results = p.under(f"stack.{depth}"), []
        maps = {pair: heads(own, f"message.0.maps.{n}", h) for n, pair in enumerate(sorted(set(ends)))}
        for k in range(p.heads):
            total = weight = 0
            for r, (a, (src, dst)) in enumerate(zip(with_loops(s), ends, strict=True)):
                of_dst = maps[dst, dst][k] @ own["propagation.0.dst"][r, k]
                scores = a * leaky_relu(of_dst[:, None] + maps[src, dst][k] @ own["propagation.0.src"][r, k], 0.2).exp()
                total, weight = total + scores @ maps[src, dst][k], weight + scores.sum(1, keepdim=True)
            results.append(total / weight)
        h = h + (elu if depth == 0 else torch.clone)(torch.cat(results, 1) + own[BIAS])
    return h


@oracle(adapt=lambda s: replace(s, feat=torch.randn(len(s.src), 3).double()))
def heat(p, s):
    weights = {"edge_type_emb.weight": p["propagation.0.embedding"], "att.weight": p["propagation.0.map.weight"]}
    weights |= p.renamed(lin="message.0.out", edge_attr_emb="message.0.edge")
    weights["hetero_lin.weight"] = torch.stack([p[f"message.0.maps.{t}.weight"].T for t in range(2)])
    weights["hetero_lin.bias"] = torch.stack([p[f"message.0.maps.{t}.bias"] for t in range(2)])
    feat = s.feat
    if feat is None:  # The oracle cannot do without, so it gets zeros.
        feat = s.x.new_zeros(len(s.src), 3)
        weights["edge_attr_emb.weight"] = s.x.new_zeros(p.share, 3)
        weights |= {name: pad(weights[name], (0, p.share)) for name in ("att.weight", "lin.weight")}
    conv = pyg.HEATConv(p.width, p.share, 2, len(RELATIONS), 16, 3, p.share, p.heads, root_weight=False)
    return (call(conv, weights, s.x, s.index, s.is_b.long(), s.relation, feat) + s.x @ p[OWN].T + p[BIAS]).relu()


def attend_over_types(p, s, own, by_relation, function):
    result = {}
    for t, kind in enumerate("ab"):
        views = [own, *(view for view, key in zip(by_relation, RELATIONS, strict=True) if key[2] == kind)]
        scores = [function(torch.cat([view, own], 1) @ p["mix.vectors"][t].flatten()) for view in views]
        result[kind] = s.by_type((torch.stack(scores).softmax(0)[..., None] * torch.stack(views)).sum(0))[kind]
    return s.joined(result)


@transcription()
def iehgcn(p, s):
    own = by_own_type(s, lambda t: p.linear(f"message.0.maps.{t}", s.x))
    means = [by_rows(s.matrix(r)) @ p.linear(f"message.1.{r}.map", s.x) for r in range(len(RELATIONS))]
    return elu(attend_over_types(p, s, own, means, elu) + p[BIAS])


@transcription()
def hetgnn(p, s):
    keys = s.x @ torch.arange(1, p.width + 1).to(s.x).square().sin()  # The paper allows any order.
    lstm = torch.nn.LSTM(p.width, p.width // 2, bidirectional=True)
    by_relation = []
    for r in range(len(RELATIONS)):
        weights = {
            f"{name}_l0{suffix}": weight
            for cell, suffix in enumerate(("", "_reverse"))
            for name, weight in p.under(f"propagation.1.{r}.cells.{cell}").tensors.items()
        }
        rows = []
        for node in range(len(s)):
            sources = s.src[(s.dst == node) & (s.relation == r)]
            sequence = s.x[sources[keys[sources].argsort()]]
            rows.append(call(lstm, weights, sequence)[0].mean(0) if len(sources) else 0 * s.x[0])
        by_relation.append(torch.stack(rows))
    return attend_over_types(p, s, s.x, by_relation, lambda scores: leaky_relu(scores, 0.1))


@transcription(prepare=lambda layer: layer.propagation[0].weight.data.abs_())
def regcn(p, s):
    weighted = sum(leaky_relu(10 * w) * a for w, a in zip(p["propagation.0.weight"], with_loops(s), strict=True))
    return (by_rows(weighted) @ s.x @ p[SENT].T + p[BIAS]).relu()


@transcription()
def wgcn(p, s):
    of_x, of_y, of_z = p["propagation.0.weight"]
    weighted = of_x * (s.matrix(0) + s.matrix(1)) + of_y * s.matrix(2) + of_z * s.matrix(3) + eye(s)
    return (p.linear("update.map", weighted @ s.x) + p[BIAS]).tanh()


@transcription()
def rgin(p, s):
    return (sum(a @ p.mlp(f"message.0.{r}.map", s.x).relu() for r, a in enumerate(with_loops(s))) + p[BIAS]).relu()


@transcription()
def gnn_mlp(p, s):
    pairs = torch.cat([s.x[:, None].expand(-1, len(s), -1), s.x.expand(len(s), -1, -1)], 2)
    total = p[BIAS]
    for r, a in enumerate(with_loops(s)):
        sent = p.linear(f"message.0.{r}.rest.1.0", p.linear(f"message.0.{r}.ends.map", pairs).relu())
        total = total + (by_rows(a)[..., None] * sent).sum(1)
    return total.relu()


@transcription(of="model", settings={"layers": 1})
def gcmc(p, s):
    """The two relations from b to a are two levels of one rating."""
    side = encoded(p, s).relu()
    of_x, of_first, of_y, of_second = p["stack.0.message.0.weight"]
    levels = [of_x, of_first, of_y, of_first + of_second]
    total = sum(s.matrix(r) @ side @ weight.T for r, weight in enumerate(levels))
    hidden = (total / s.matrix().sum(1, keepdim=True).clamp(min=1) + p[f"stack.0.{BIAS}"]).relu()
    dense = p.under("stack.1")
    of_side = by_own_type(s, lambda t: dense.linear(f"ego.{t}.map", side) + dense[f"update.{t}.outer.bias"])
    return dense.linear("message.0.map", hidden) + of_side


@transcription()
def kgat(p, s):
    scores = 0
    for r in range(len(RELATIONS)):
        mapped = s.x @ p["propagation.0.weight"][r, 0].T
        scores = scores + s.matrix(r) * ((mapped + p["propagation.0.embedding"][r, 0]).tanh() @ mapped.T).exp()
    around = by_rows(scores) @ s.x
    of_sum, of_product = p.linear("update.of_sum", s.x + around), p.linear("update.of_product", s.x * around)
    return leaky_relu(of_sum, 0.2) + leaky_relu(of_product, 0.2)
