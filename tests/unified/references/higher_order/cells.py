"""The references of the networks on cells without orientation. A cell is the set of its nodes."""

import networkx as nx
import torch
from torch.nn.functional import leaky_relu

from tests.unified.references.common import W
from tests.unified.references.higher_order.common import encode, layers, simple
from tests.unified.references.registry import transcription
from tests.unified.samples import HEADS


def triangles(s):
    return [clique for clique in nx.enumerate_all_cliques(simple(s)) if len(clique) == 3]


def rings(s):
    return list(nx.chordless_cycles(simple(s), 6))


def run_on_complex(p, s, top, compute):
    """`compute(weights, states, rank, cell, neighbours)` gives a cell's next state, before its activation."""
    graph = simple(s)
    ranks = [[frozenset([node]) for node in graph], list(map(frozenset, graph.edges)), list(map(frozenset, top))]
    assert len(top) > 3
    h, neighbours = {}, {}
    for rank, cells in enumerate(ranks):
        for cell in cells:
            x = s.x[list(cell)].sum(0)
            if rank == 1:
                x = torch.cat([x, s.feat[[set(edge) == cell for edge in s.index.T.tolist()]].sum(0)])
            h[cell] = encode(p, x, rank).relu()
            faces = [face for face in (ranks[rank - 1] if rank else []) if face < cell]
            cofaces = [coface for coface in (ranks[rank + 1] if rank < 2 else []) if cell < coface]
            others = [other for other in cells if other != cell]
            neighbours[cell] = {
                "boundary": faces,
                "upper": [(other, coface) for coface in cofaces for other in others if other < coface],
                "lower": [(other, face) for face in faces for other in others if face < other],
            }
    for own, close in layers(p):
        h = {
            cell: close(compute(own, h, rank, cell, neighbours[cell]))
            for rank, cells in enumerate(ranks)
            for cell in cells
        }
    zero = torch.zeros(W).double()
    return torch.stack(
        [
            torch.cat([sum((h[c] / len(c) for c in cells if node in c), zero) for cells in ranks])
            for node in range(len(s))
        ]
    )


def isomorphism_layer(*adjacencies):
    def compute(own, h, rank, cell, neighbours):
        sums = [sum(h[face] for face in neighbours["boundary"])]
        for group, name in enumerate(adjacencies, 1):
            message = own.under(f"message.{group}.{rank - (name == 'lower')}")
            sent = [
                message.linear("map", h[other]) + message.linear("coface", h[via]) for other, via in neighbours[name]
            ]
            sums.append(sum(map(torch.relu, sent)))
        branches, update = own.under(f"before_mix.{rank}"), own.under(f"update.{rank}")
        results = [branches.mlp(f"maps.{k}", (1 + branches["eps"][k]) * h[cell] + part) for k, part in enumerate(sums)]
        return update.linear("map", torch.cat(results).relu()) + update["outer.bias"]

    return compute


@transcription(of="model")
def sin(p, s):
    return run_on_complex(p, s, triangles(s), isomorphism_layer("upper"))


@transcription(of="model")
def cin(p, s):
    return run_on_complex(p, s, rings(s), isomorphism_layer("upper"))


@transcription(of="model")
def cin_pp(p, s):
    return run_on_complex(p, s, rings(s), isomorphism_layer("upper", "lower"))


@transcription(of="model")
def can(p, s):
    relations = {("upper", 0): 1, ("upper", 1): 3, ("lower", 1): 4, ("lower", 2): 5}

    def compute(own, h, rank, cell, neighbours):
        total = own.linear(f"ego.{rank}.map", h[cell]) + own[f"update.{rank}.outer.bias"]
        for group, name in enumerate(("lower", "upper")):
            if not neighbours[name]:
                continue
            states = torch.stack([h[cell], *(h[other] for other, _ in neighbours[name])])
            sent = own.linear(f"message.{group}.{rank - (name == 'lower')}.map", states).unflatten(1, (HEADS, -1))
            src, dst = (own[f"propagation.{group}.{end}"][relations[name, rank]] for end in ("src", "dst"))
            attention = leaky_relu((sent[1:] * src + sent[0] * dst).sum(2), 0.2).softmax(0)
            total = total + (attention[..., None] * sent[1:]).sum(0).flatten()
        return total

    return run_on_complex(p, s, rings(s), compute)
