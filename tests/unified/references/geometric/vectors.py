"""The references of the models with coordinates or vectors."""

import math

import torch
from torch.nn.functional import silu
from torch_geometric.nn.models import visnet

from tests.unified.references.common import W, call, dgl_graph
from tests.unified.references.geometric.common import (
    cosine_fade,
    distances,
    encoded,
    exponential,
    gaps,
    gaussians,
    received,
    scalars_of,
    standardized,
    units,
    with_loops,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import WIDTH


@oracle(loops=False, width=WIDTH + 3, package="dgl")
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


def edge_geometry(s):
    """Each edge's ends, length, direction and cosine cutoff."""
    for j, i in s.index.T:
        length = (gap := s.pos[j] - s.pos[i]).norm()
        yield j, i, length, gap / length, (torch.cos(math.pi * length / 5) + 1) / 2 * (length < 5)


@transcription(loops=False, width=4 * WIDTH)
def painn(p, s):
    scalars, vectors = list(s.x[:, :W]), list(s.x[:, W:].view(-1, 3, W))
    for j, i, length, direction, cutoff in edge_geometry(s):
        radial = torch.sin(torch.arange(1, 21) * length * math.pi / 5) / length
        a, b, c = (p.mlp("message.0.map", s.x[j, :W], silu) * p.linear("message.0.filter", radial) * cutoff).chunk(3)
        scalars[i], vectors[i] = scalars[i] + a, vectors[i] + b * s.x[j, W:].view(3, W) + torch.outer(direction, c)
    rows = []
    for scalar, vector in zip(scalars, vectors, strict=True):
        u, v = p.linear("update.mix", vector).chunk(2, 1)
        a, b, c = p.mlp("update.map", torch.cat([scalar, (v.square().sum(0) + 1e-8).sqrt()]), silu).chunk(3)
        rows.append(torch.cat([scalar + a + b * (u * v).sum(0), (vector + c * u).flatten()]))
    return torch.stack(rows)


def vector_perceptrons(p, count, scalars, vectors):
    for k in range(count):
        hidden = p.linear(f"{k}.hidden", vectors)
        scalars = p.linear(f"{k}.scalars", torch.cat([scalars, hidden.norm(dim=1)], 1))
        vectors = p.linear(f"{k}.vectors", hidden)
        if k < count - 1:
            scalars, vectors = scalars.relu(), vectors * vectors.norm(dim=1, keepdim=True).sigmoid()
    return scalars, vectors


@transcription(loops=False, width=4 * WIDTH, std=0.3)
def gvp(p, s):
    def add_and_norm(k, state, step):
        vectors = state[1] + step[1]
        size = vectors.norm(dim=(1, 2), keepdim=True) / math.sqrt(W)
        return p.norm(f"update.norms.{k}", state[0] + step[0]), vectors / size

    scalars, vectors = state = s.x[:, :W], s.x[:, W:].view(-1, 3, W)
    sent = vector_perceptrons(
        p.under("message.0.map"),
        3,
        torch.cat([scalars[s.src], gaussians(distances(s), 16), s.feat, scalars[s.dst]], 1),
        torch.cat([vectors[s.src], units(gaps(s))[..., None], vectors[s.dst]], 2),
    )
    counts = s.matrix().sum(1, keepdim=True).clamp(min=1)
    state = add_and_norm(0, state, (received(s, sent[0]) / counts, received(s, sent[1]) / counts[..., None]))
    scalars, vectors = add_and_norm(1, state, vector_perceptrons(p.under("update.feed"), 2, *state))
    return torch.cat([scalars, vectors.flatten(1)], 1)


@transcription(of="model", loops=False, settings={"layers": 3})
def torchmd_et(p, s):
    x, first = encoded(p, s.x), p.under("stack.0")
    filters = first.linear("message.0.filter.0", exponential(distances(s))) * cosine_fade(distances(s))
    x = first.linear("update.map", torch.cat([x, received(s, first.linear("message.0.map", x)[s.src] * filters)], 1))
    s = with_loops(s)
    radial, fade, vectors = exponential(distances(s)), cosine_fade(distances(s)), x.new_zeros(len(s), 3, W)
    for own in (p.under(f"stack.{depth}") for depth in (1, 2, 3)):
        at_source, at_destination = standardized(x)[s.src], standardized(x)[s.dst]
        products = own.linear("propagation.0.query", at_destination) * own.linear("propagation.0.key", at_source)
        products = products * silu(own.linear("propagation.0.filter.0", radial))
        attention = silu(products.view(-1, p.heads, p.share).sum(2)).repeat_interleave(p.share, 1)
        values, factors = (
            own.linear(f"message.{k}.map", at_source) * silu(own.linear(f"message.{k}.filter.0", radial)) * fade
            for k in (0, 1)
        )
        sent = factors[:, None, :W] * vectors[s.src] + factors[:, None, W:] * units(gaps(s))[..., None]
        q1, q2, q3 = own.linear("update.of_scalars", received(s, attention * values)).chunk(3, 1)
        u1, u2, u3 = own.linear("update.of_vectors", vectors).chunk(3, 2)
        x, vectors = x + q3 + q2 * (u1 * u2).sum(1), vectors + q1[:, None] * u3 + received(s, sent)
    return scalars_of(x, vectors)


@oracle(of="model", loops=False, std=0.25, settings={"layers": 3})
def visnet_(p, s):
    """The oracle's embeddings and layers. Its neighbour search needs pyg-lib, so the sample gives the edges."""
    d, x, first = distances(s), encoded(p, s.x), p.under("stack.0")
    radial = exponential(d)
    torch.testing.assert_close(visnet.ExpNormalSmearing(5.0, 32, False)(d.float()), radial.float())
    weights = first.renamed(distance_proj="message.0.filter.0", combine="update.map")
    weights["embedding.weight"] = first.linear("message.0.map", x)  # Each node is an element of its own.
    x = call(visnet.NeighborEmbedding(p.width, 32, 5.0, len(s)), weights, torch.arange(len(s)), x, s.index, d, radial)
    edges = call(visnet.EdgeEmbedding(32, p.width), p.renamed(edge_proj="stack.1.message.0.embed"), s.index, radial, x)
    vectors = x.new_zeros(len(s), 3, p.width)
    for depth in (1, 2, 3):
        own, message = p.under(f"stack.{depth}"), p.under(f"stack.{depth}.message.0")
        weights = own.renamed(vec_proj="update.of_vectors", o_proj="update.of_scalars")
        weights |= message.renamed(q_proj="query", k_proj="key", v_proj="value", s_proj="gates.0")
        weights |= message.renamed(f_proj="of_edge.0", w_src_proj="of_src", w_trg_proj="of_dst")
        for part, constant in (("weight", 1), ("bias", 0)):
            weights[f"dk_proj.{part}"], weights[f"dv_proj.{part}"] = message[f"filters.0.{part}"].chunk(2)
            weights[f"layernorm.{part}"] = x.new_full((p.width,), constant)
        layer = visnet.ViS_MP(p.heads, p.width, 5.0, None, False, last_layer=depth == 3)
        steps = call(layer, weights, x, vectors, s.index, d, edges, units(gaps(s)))
        x, vectors, edges = x + steps[0], vectors + steps[1], edges if depth == 3 else edges + steps[2]
    return scalars_of(x, vectors)
