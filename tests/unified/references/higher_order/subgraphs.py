"""The references of the networks on subgraphs. Their states are tensors [roots, nodes, width], zero outside them."""

from itertools import pairwise

import networkx as nx
import torch

from tests.unified.references.common import BIAS, OWN, eye
from tests.unified.references.higher_order.common import layers, simple, update_mlp
from tests.unified.references.registry import transcription


def within(s, radius):
    """[roots, nodes, 1]: whether a path of at most this length leads from the node to the root."""
    return ((eye(s) + s.matrix()).matrix_power(radius) > 0).double()[..., None]


def start_copies(s, inside, *marks):
    return torch.cat([s.x.expand(len(s), -1, -1), *marks], 2) * inside


@transcription(of="model")
def esan(p, s):
    a, inside = s.matrix(), within(s, 2)
    x = start_copies(s, inside, eye(s)[..., None])
    for own, close in layers(p):
        shared = x.sum(0) / inside.sum(0)
        heard = (
            own.linear("message.0.map", a @ x)
            + own.linear("message.1.map", shared)
            + own.linear("message.2.map", a @ shared)
        )
        x = close(x @ own[OWN].T + heard + own[BIAS]) * inside
    return x.sum(1) / inside.sum(1)


@transcription(of="model", settings={"norm": "none"})
def sun(p, s):
    a, inside, is_root = s.matrix(), within(s, 2), eye(s)[..., None]
    x = start_copies(s, inside, is_root)
    for own, close in layers(p):
        roots, shared, subgraphs = x.diagonal().T, x.sum(0) / inside.sum(0), x.sum(1) / inside.sum(1)
        terms = [x, a @ x, roots[None], roots[:, None], subgraphs[:, None], shared[None], (a @ shared)[None]]
        of_roots, of_others = zip(*(own[f"message.{k}.map.weight"].chunk(2) for k in range(7)), strict=True)
        others = sum(term @ weight.T for term, weight in zip(terms, of_others, strict=True))
        # At a root, the first, third and fourth terms are one, which the paper gives one matrix.
        at_roots = roots @ (of_roots[0] + of_roots[2] + of_roots[3]).T + (a @ x).diagonal().T @ of_roots[1].T
        at_roots = at_roots + subgraphs @ of_roots[4].T + shared @ of_roots[5].T + a @ shared @ of_roots[6].T
        x = close(is_root * at_roots + (1 - is_root) * others + own[BIAS]) * inside
    return x.sum(1) / inside.sum(1)


@transcription(of="model", settings={"norm": "none"})
def nested_gnn(p, s):
    inside = within(s, 3)
    at_distance = [within(s, radius) - (within(s, radius - 1) if radius else 0) for radius in range(4)]
    x = start_copies(s, inside, *at_distance)
    means = []
    for own, close in layers(p):
        x = close(update_mlp(own.under("update"), (1 + own["ego.eps"]) * x + s.matrix() @ x)) * inside
        means.append(x.sum(1) / inside.sum(1))
    return torch.cat(means, 1)


@transcription(of="model", settings={"layers": 3, "norm": "none"})
def id_gnn(p, s):
    embeddings = []
    for root, inside in enumerate(within(s, 3)):
        x, is_root = s.x * inside, eye(s)[root, :, None]
        for depth in range(3):
            own = p.under(f"stack.{depth}")
            sent = is_root * own.linear("message.0.root", x) + (1 - is_root) * own.linear("message.0.map", x)
            x = (x @ own[OWN].T + s.matrix() @ sent + own[BIAS]) * inside
            x = x.relu() if depth < 2 else x
        embeddings.append(x[root])
    return torch.stack(embeddings)


@transcription(of="model", settings={"norm": "none"})
def gsn(p, s):
    counts = torch.zeros(len(s), len(s), 4).double()
    for ring in nx.chordless_cycles(simple(s), 6):
        for u, v in pairwise([*ring, ring[0]]):
            counts[[u, v], [v, u], len(ring) - 3] += 1
    assert counts.sum((0, 1)).count_nonzero() > 1
    x = s.x
    for own, close in layers(p):
        inputs = torch.cat([x[s.dst], x[s.src], s.feat, counts[s.dst, s.src]], 1)
        sent = own.linear("message.0.rest.1.0", own.linear("message.0.ends.map", inputs).relu())
        x = close(update_mlp(own.under("update"), torch.cat([x, eye(s)[s.dst].T @ sent], 1)))
    return x
