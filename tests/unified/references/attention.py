"""The references of the attention family."""

import math
from dataclasses import replace

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu, layer_norm, leaky_relu, softplus

from tests.unified.references.common import (
    BIAS,
    OWN,
    SENT,
    by_rows,
    call,
    dgl_graph,
    eye,
    gat_weights,
    heads,
    normalized,
    renormalized,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import Sample
from unified import Graph


def share_edge_map(layer):
    """The oracle has one map of the edge features."""
    layer.propagation[0].edge = layer.message[0].edge


@oracle()
def gat(p, s):
    return elu(call(pyg.GATConv(p.width, p.share, p.heads), gat_weights(p) | {"bias": p[BIAS]}, s.x, s.index))


@oracle()
def gatv2(p, s):
    weights = p.renamed(lin_l="message.0.map", lin_r="propagation.0.dst") | {"att": p["propagation.0.vectors"][None]}
    return elu(call(pyg.GATv2Conv(p.width, p.share, p.heads, bias=False), weights, s.x, s.index) + p[BIAS])


@oracle()
def agnn(p, s):
    return call(pyg.AGNNConv(), {"beta": p["propagation.0.beta"]}, s.x, s.index)


@oracle(prepare=share_edge_map)
def unimp(p, s):
    weights = p.renamed(lin_key="propagation.0.key", lin_query="propagation.0.query", lin_value="message.0.map")
    weights |= p.renamed(lin_edge="message.0.edge", lin_skip="ego.map", lin_beta="update.gate")
    conv = pyg.TransformerConv(p.width, p.share, p.heads, beta=True, edge_dim=3)
    out = call(conv, weights, s.x, s.index, s.feat, unused=["lin_key.bias"])  # A softmax cancels it.
    return p.norm("update.outer.norm", out + p["update.outer.bias"]).relu()


@oracle()
def fagcn(p, s):
    weights = p.renamed(att_l="propagation.0.src", att_r="propagation.0.dst")
    return call(pyg.FAConv(p.width, 0.3, add_self_loops=False), weights, s.x, s.x.flip(1), s.index)


@oracle()
def feast(p, s):
    weights = {"lin.weight": p[SENT], "u.weight": p["propagation.0.map.weight"], "c": p["propagation.0.map.bias"]}
    return call(pyg.FeaStConv(p.width, p.width, p.heads), weights | {"bias": p[BIAS]}, s.x, s.index).relu()


def allowing_no_in_edges(graph):
    """DGL refuses nodes without in-edges, to which it would give 0 as we do."""
    graph.in_degrees = lambda: torch.ones(1)
    return graph


@oracle(package="dgl", of="model")
def egat(p, s):
    dgl, graph = dgl_graph(s)
    h, e = s.x, s.feat
    for depth in range(2):
        q = p.under(f"stack.{depth}")
        weights = q.renamed(fc_node_src="message.0.map", fc_ni="propagation.0.src", fc_nj="propagation.0.dst")
        weights |= {"fc_fij.weight": q["propagation.0.edge.weight"], "bias": q["propagation.0.edge.bias"]}
        weights["attn"] = q["propagation.0.vectors"][None]
        conv = dgl.nn.EGATConv(h.shape[1], e.shape[1], p.share, p.share, p.heads)
        h, e = (states.flatten(1) for states in call(conv, weights, allowing_no_in_edges(graph), h, e))
        h = h + q[BIAS] if depth else elu(h + q[BIAS])
    return h


@oracle(package="dgl")
def dot_gat(p, s):
    dgl, graph = dgl_graph(s)
    conv = dgl.nn.DotGatConv(p.width, p.share, p.heads)
    return elu(call(conv, {"fc.weight": p[SENT]}, graph.remove_self_loop().add_self_loop(), s.x).flatten(1) + p[BIAS])


@oracle(package="dgl")
def edge_gat(p, s):
    dgl, graph = dgl_graph(s)
    weights = p.renamed(fc="message.0.map", fc_edge="message.0.edge", res_fc="ego.map") | {"bias": p[BIAS]}
    for theirs, ours in (("attn_l", "src"), ("attn_r", "dst"), ("attn_edge", "edge")):
        weights[theirs] = p[f"propagation.0.{ours}"][None]
    conv = dgl.nn.EdgeGATConv(p.width, 3, p.share, p.heads, allow_zero_in_degree=True)
    return call(conv, weights, graph, s.x, s.feat).flatten(1).relu()


def supergat_weights(p):
    vectors = {"att_l": p["propagation.0.src"][None], "att_r": p["propagation.0.dst"][None]}
    return vectors | {"lin.weight": p[SENT], "bias": p[BIAS]}


@oracle()
def supergat(p, s):
    """Its loss is compared in test_attention.py."""
    return elu(call(pyg.SuperGATConv(p.width, p.share, p.heads), supergat_weights(p), s.x, s.index))


@oracle(of="model", settings={"layers": 3}, std=0.6)
def dna(p, s):
    states = encoded(p, s).relu()[:, None]
    for depth in range(3):
        q = p.under(f"stack.{depth}")
        maps = {f"multi_head__lin_{name[0]}": f"message.0.{name}" for name in ("query", "key", "value")}
        h = call(pyg.DNAConv(p.width, p.heads, groups=4), q.renamed(**maps), states, s.index)
        states = torch.cat([states, (h + q[BIAS]).relu()[:, None]], 1)
    return states[:, -1]


@oracle(of="model", settings={"pooling": "gru_attention"})
def attentive_fp(p, s):
    first, zeros = p.under("stack.0"), s.x.new_zeros(p.width)
    weights = p.renamed(gru="stack.0.update.cell", mol_gru="pool.recurrent.cell")
    for name in ("lin1", "lin2"):  # The oracle is given our H0, and has no readout.
        weights |= {f"{name}.weight": torch.eye(p.width).double(), f"{name}.bias": zeros}
    weights |= {
        "gate_conv.lin1.weight": torch.cat([first[f"propagation.0.{end}.weight"] for end in ("src", "edge")], 1),
        "gate_conv.lin2.weight": first[SENT],
        "gate_conv.att_l": first["propagation.0.vectors"],
        "gate_conv.att_r": first["propagation.0.dst"],
        "gate_conv.bias": zeros,
        "mol_conv.lin.weight": p["pool.recurrent.map.weight"],
        "mol_conv.att_src": p["pool.recurrent.of_node.weight"][None],
        "mol_conv.att_dst": p["pool.recurrent.of_graph.weight"][None],
        "mol_conv.bias": zeros,
    }
    for index in range(2):
        later = gat_weights(p.under(f"stack.{index + 1}")) | {"bias": zeros}
        weights |= {f"atom_convs.{index}.{name}": values for name, values in later.items()}
        weights |= p.renamed(**{f"atom_grus__{index}": f"stack.{index + 1}.update.cell"})
    model = pyg.AttentiveFP(p.width, p.width, p.width, edge_dim=3, num_layers=3, num_timesteps=2)
    return call(model, weights, encoded(p, s).relu(), s.index, s.feat, torch.zeros(len(s), dtype=torch.long))


def encoded(p, s):
    """H0, before any activation."""
    return p.linear("encoders.0.map", s.x) + p["encoders.0.activation.bias"]


def with_loops(s):
    return s.matrix() + torch.diag(s.matrix().diag() == 0)


def softmax_on(counts, scores):
    """Rows without edges are zero."""
    return by_rows(counts * (scores - scores.max().detach()).exp())


@transcription()
def gaan(p, s):
    a, pooled = s.matrix(), p.linear("propagation.0.pool", s.x)
    greatest = torch.stack([pooled[row > 0].amax(0) if row.any() else pooled[0] * 0 for row in a])
    gates = p.linear("propagation.0.gate", torch.cat([s.x, greatest, by_rows(a) @ s.x], 1)).sigmoid()
    parts = zip(
        gates.T,
        *(heads(p, name, s.x) for name in ("propagation.0.query", "propagation.0.key", "message.0.map")),
        strict=True,
    )
    heard = torch.cat([gate[:, None] * (softmax_on(a, q @ k.T) @ leaky_relu(v, 0.1)) for gate, q, k, v in parts], 1)
    return leaky_relu(s.x @ p[OWN].T + p.linear("update.map", heard) + p["update.outer.bias"], 0.1)


def additive_scores(p, head, rows):
    return leaky_relu((rows @ p["propagation.0.dst"][head])[:, None] + rows @ p["propagation.0.src"][head], 0.2)


@transcription(settings={"layer": {"propagation": {"name": "hard_attention", "count": 3}}})
def hard_gat(p, s):
    outputs = []
    for x, direction in zip(heads(p, "message.0.map", s.x), p["propagation.0.direction"], strict=True):
        y = (x @ direction).abs() / direction.norm()
        rows = []
        for i, counts in enumerate(with_loops(s)):
            neighbors = torch.repeat_interleave(counts.long())
            chosen = neighbors[y[neighbors].argsort(descending=True)[:3]]
            gated = x[chosen] * y[chosen].sigmoid()[:, None]
            rows.append((gated @ x[i]).softmax(0) @ gated)
        outputs.append(torch.stack(rows))
    return elu(torch.cat(outputs, 1) + p[BIAS])


@transcription()
def lcat(p, s):
    first, second = p["propagation.0.blend"].sigmoid()
    neighbors = s.matrix() * (1 - eye(s))
    convolved = (s.x + second * neighbors @ s.x) / (1 + second * neighbors.sum(1, keepdim=True))
    pairs = enumerate(zip(heads(p, "message.0.map", convolved), heads(p, "message.0.map", s.x), strict=True))
    outputs = [softmax_on(with_loops(s), first * additive_scores(p, k, c)) @ values for k, (c, values) in pairs]
    return elu(torch.cat(outputs, 1) + p[BIAS])


AGE_SCALE = 0.25


class GraphWithAges(Graph):
    @property
    def schema(self):
        return replace(super().schema, edge_recency=(2, AGE_SCALE))


class SampleWithAges(Sample):
    """The last of an edge's features tells its age."""

    @property
    def ages(self):
        return torch.arange(len(self.src)).double() % 7 / 2

    @classmethod
    def of(cls, given):
        sample = cls(given.x, given.src, given.dst, given.feat)
        sample.feat[:, 2] = 1 / (1 + sample.ages / AGE_SCALE)
        return sample

    def graph(self):
        return GraphWithAges(**vars(super().graph()))


def share_time_encoding(layer):
    """The paper has one."""
    layer.propagation[0].edge_inputs = layer.message[0].edge_inputs


@transcription(adapt=SampleWithAges.of, prepare=share_time_encoding)
def tgat(p, s):
    """The query's encoding of the time gap 0 is a constant, and so a bias."""
    time = p.under("message.0.edge_inputs")
    z = torch.cat([s.x[s.src], s.feat, (s.ages[:, None] * time["frequencies"] + time["phases"]).cos()], 1)
    keys = z @ torch.cat([p["propagation.0.key.weight"], p["propagation.0.edge.weight"]], 1).T
    values = z @ torch.cat([p[SENT], p["message.0.edge.weight"]], 1).T
    is_in_edge = (s.dst == torch.arange(len(s))[:, None]).double()
    parts = zip(heads(p, "propagation.0.query", s.x), keys.chunk(p.heads, 1), values.chunk(p.heads, 1), strict=True)
    attended = [softmax_on(is_in_edge, q @ k.T / p.share**0.5) @ v for q, k, v in parts]
    return closed_mlp(p, torch.cat([s.x, *attended], 1))


def closed_mlp(p, x):
    hidden = (p.linear("update.first", x) + p["update.inner.bias"]).relu()
    return (p.linear("update.second", hidden) + p[BIAS]).relu()


@transcription(of="model", settings={"layers": 3}, std=0.6)
def geniepath(p, s):
    h = encoded(p, s)
    memory = torch.zeros_like(h)
    for depth in range(3):
        q = p.under(f"stack.{depth}")
        ends = q.linear("propagation.0.dst", h)[:, None] + q.linear("propagation.0.src", h)
        attention = softmax_on(with_loops(s), ends.tanh() @ q["propagation.0.vectors"][0])
        breadth = q.linear("message.0.map", attention @ h).tanh()
        i, f, candidate, o = q.linear("update.of_input", breadth).chunk(4, 1)
        memory = f.sigmoid() * memory + i.sigmoid() * candidate.tanh()
        h = o.sigmoid() * memory.tanh()
    return h


@transcription()
def magna(p, s):
    diffused = []
    for k, start in enumerate(heads(p, "message.0.map", layer_norm(s.x, [p.width]))):
        attention = softmax_on(with_loops(s), additive_scores(p, k, start.tanh()))
        z = start
        for _ in range(3):
            z = 0.85 * attention @ z + 0.15 * start
        diffused.append(z)
    h = s.x + p.linear("update.out", torch.cat(diffused, 1))
    return h + p.mlp("update.feed", p.norm("update.norms.0", h))


@transcription(of="model", settings={"layers": 3})
def grand(p, s):
    x = encoded(p, s)
    for _ in range(3):
        pairs = zip(*(heads(p, f"stack.0.propagation.0.{name}", x) for name in ("query", "key")), strict=True)
        attention = sum(softmax_on(with_loops(s), q @ k.T / p.width**0.5) for q, k in pairs) / p.heads
        x = x + 0.75 * (attention - eye(s)) @ x
    return x


@transcription(of="model")
def aero_gnn(p, s):
    sums = []
    for head, h in enumerate(encoded(p, s).chunk(p.heads, 1)):
        z = (elu(h) @ p["stack.0.update.of_hop"][head] + p["stack.0.update.bias"][head])[:, None] * h
        for k in (1, 2):
            q = p.under(f"stack.{k}")
            scaled = math.log(1 / k + 1 + 1e-6) * z
            scores = softplus(elu(scaled[:, None] + scaled) @ q["propagation.0.vectors"][head]) + 1e-6
            h = normalized(with_loops(s) * scores) @ h
            vector = torch.cat([q["update.of_hop"][head], q["update.of_sum"][head]])
            z = z + (elu(torch.cat([h, scaled], 1)) @ vector + q["update.bias"][head])[:, None] * h
        sums.append(z)
    return elu(torch.cat(sums, 1))


@transcription(of="model", settings={"layers": 3})
def ggcn(p, s):
    h = encoded(p, s).relu()
    degrees = with_loops(s).sum(1)
    for depth, decay in enumerate([1, math.log(1 / 3**3 + 1), math.log(1 / 4**3 + 1)]):
        q = p.under(f"stack.{depth}.propagation.0")
        mapped = p.linear(f"stack.{depth}.message.0.map", h)
        cosines = torch.cosine_similarity(mapped[:, None], mapped[None], dim=2) * (1 - eye(s))
        corrected = renormalized(s) * softplus(
            q["degree_slope"] * ((degrees / degrees[:, None]).sqrt() - 1) + q["degree_bias"]
        )
        own, positive, negative = q["shares"].softmax(0)
        operator = own * eye(s) + corrected * (positive * cosines.clamp(min=0) + negative * cosines.clamp(max=0))
        h = h + decay * elu(softplus(q["scale"]) * operator @ mapped)
    return h


def encode_hops(p, s, count):
    """Each hop's features, through that hop's own MLP."""
    hops = []
    for k, first in enumerate(p[SENT].chunk(count)):
        hidden = (renormalized(s).matrix_power(k) @ s.x @ first.T + p["before_mix.inner_bias"][k]).relu()
        hops.append(hidden @ p["before_mix.weight"][k] + p["before_mix.bias"][k])
    return hops


def weighted_sum(scores, hops):
    return sum(share[:, None] * hop for share, hop in zip(torch.stack(scores).softmax(0), hops, strict=True))


@transcription()
def sagn(p, s):
    hops = encode_hops(p, s, 4)
    vector = torch.cat([p["mix.first_vectors"][0], p["mix.vectors"][0]])
    scores = [leaky_relu(torch.cat([hops[0], hop], 1) @ vector, 0.1) for hop in hops]
    return closed_mlp(p, s.x @ p[OWN].T + weighted_sum(scores, hops))


@transcription()
def gamlp(p, s):
    hops = encode_hops(p, s, 5)
    scores = []
    for k, hop in enumerate(hops):
        earlier = weighted_sum(scores, hops[:k]) if k else hop
        scores.append(p.linear("mix.score", torch.cat([earlier, hop], 1))[:, 0].sigmoid())
    return closed_mlp(p, weighted_sum(scores, hops))
