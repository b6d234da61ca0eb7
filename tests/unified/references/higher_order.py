"""The references of the higher-order family."""

from itertools import combinations

import networkx as nx
import torch
import torch_geometric.nn as pyg

from tests.unified.references.common import BIAS, OWN, SENT, W, by_rows, call, eye
from tests.unified.references.registry import oracle, transcription


@oracle(of="model")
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


def layers(p):
    """Each layer's weights, and its closing activation."""
    return [(p.under("stack.0"), torch.relu), (p.under("stack.1"), lambda x: x)]


def simple(s):
    graph = nx.Graph([(u, v) for u, v in s.index.T.tolist() if u != v])
    graph.add_nodes_from(range(len(s)))
    return graph


@transcription(of="model")
def unigin(p, s):
    members, x = ((s.matrix() + s.matrix().T + eye(s)) > 0).double(), s.x
    for own, close in layers(p):
        x = close(
            own.linear("update.map", (1 + own["ego.eps"]) * x + members.T @ by_rows(members) @ x)
            + own["update.outer.bias"]
        )
    return x


@transcription(of="model")
def kgnn(p, s):
    graph, pairs = simple(s), [set(pair) for pair in combinations(range(len(s)), 2)]
    x = torch.stack(
        [torch.cat([s.x[u] + s.x[v], s.x[u] * s.x[v], torch.tensor([graph.has_edge(u, v)])]) for u, v in pairs]
    )
    a = torch.tensor(
        [[len(one ^ other) == 2 and graph.has_edge(*one ^ other) for other in pairs] for one in pairs]
    ).double()
    for own, close in layers(p):
        x = close(x @ own[OWN].T + a @ x @ own[SENT].T + own[BIAS])
    return torch.tensor([[node in pair for pair in pairs] for node in range(len(s))]).double() @ x / 2


@transcription(of="model")
def ppgn(p, s):
    data = torch.zeros(len(s), len(s), 3).double().index_put((s.dst, s.src), s.feat, accumulate=True)
    x = torch.cat([eye(s)[..., None] * s.x, eye(s)[..., None], s.matrix()[..., None], data], 2)
    for own, close in layers(p):
        product = torch.einsum(
            "ikc,kjc->ijc", own.mlp("propagation.0.map", x).relu(), own.mlp("message.0.map", x).relu()
        )
        x = close(
            own.norm("update.outer.norm", x @ own[OWN].T + own.linear("update.map", product) + own["update.outer.bias"])
        )
    return torch.cat([x.diagonal().T, x.sum(1) - x.diagonal().T], 1)


@transcription(of="model")
def esan(p, s):
    a = s.matrix()
    inside = ((eye(s) + a).matrix_power(2) > 0).double()[..., None]  # [root, node, 1]
    x = torch.cat([s.x.expand(len(s), -1, -1), eye(s)[..., None]], 2) * inside
    for own, close in layers(p):
        shared = x.sum(0) / inside.sum(0)
        heard = (
            own.linear("message.0.map", a @ x)
            + own.linear("message.1.map", shared)
            + own.linear("message.2.map", a @ shared)
        )
        x = close(x @ own[OWN].T + heard + own[BIAS]) * inside
    return x.sum(1) / inside.sum(1)


def on_complex(p, s, top):
    graph = simple(s)
    ranks = [[frozenset([node]) for node in graph], list(map(frozenset, graph.edges)), list(map(frozenset, top))]
    assert len(top) > 3
    h = {}
    for rank, cells in enumerate(ranks):
        for cell in cells:
            x = s.x[list(cell)].sum(0)
            if rank == 1:
                x = torch.cat([x, s.feat[[set(edge) == cell for edge in s.index.T.tolist()]].sum(0)])
            h[cell] = (p.linear(f"encoders.{rank}.map", x) + p[f"encoders.{rank}.activation.bias"]).relu()
    for own, close in layers(p):
        new = {}
        for rank, cells in enumerate(ranks):
            update, upper = own.under(f"update.{rank}"), own.under(f"message.1.{min(rank, 1)}")
            for cell in cells:
                kept = (1 + own[f"ego.{rank}.eps"]) * h[cell]
                below = sum(h[face] for face in (ranks[rank - 1] if rank else []) if face < cell)
                cofaces = [coface for coface in (ranks[rank + 1] if rank < 2 else []) if cell < coface]
                pairs = [(other, coface) for coface in cofaces for other in cells if other < coface and other != cell]
                beside = sum(
                    (upper.linear("map", h[other]) + upper.linear("coface", h[coface])).relu()
                    for other, coface in pairs
                )
                branches = own.under(f"before_mix.{rank}")
                towers = [branches.mlp(f"maps.{t}", kept + heard).relu() for t, heard in enumerate((below, beside))]
                new[cell] = close(update.linear("map", torch.cat(towers)) + update["outer.bias"])
        h = new
    zero = torch.zeros(W).double()
    return torch.stack(
        [
            torch.cat([sum((h[c] / len(c) for c in cells if node in c), zero) for cells in ranks])
            for node in range(len(s))
        ]
    )


@transcription(of="model")
def sin(p, s):
    return on_complex(p, s, [clique for clique in nx.enumerate_all_cliques(simple(s)) if len(clique) == 3])


@transcription(of="model")
def cin(p, s):
    return on_complex(p, s, list(nx.chordless_cycles(simple(s), 6)))
