"""The references of the geometric family."""

import math
from functools import cache
from itertools import product

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.functional import silu, softplus
from torch_geometric.nn.models import dimenet, schnet

from tests.unified.references.common import BIAS, W, call, dgl_graph, two_layers
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import WIDTH


def distances(s):
    return (s.pos[s.src] - s.pos[s.dst]).norm(dim=1)


def smeared(s, cutoff, count):
    smearing = schnet.GaussianSmearing(0, cutoff, count)
    smearing.offset, smearing.coeff = (
        torch.linspace(0, cutoff, count, dtype=s.x.dtype),
        -0.5 * ((count - 1) / cutoff) ** 2,
    )
    return smearing(distances(s))


@oracle()
def schnet_(p, s):
    block = schnet.InteractionBlock(p.width, 50, p.width, 5.0)
    block.act.shift = block.mlp[1].shift = math.log(2)
    weights = p.renamed(
        mlp="message.0.filter", conv__lin1="message.0.map", conv__lin2="update.first", lin="update.second"
    )
    weights |= {"conv.lin2.bias": p["update.inner.bias"], "lin.bias": p["update.outer.bias"]}
    return s.x + call(block, weights, s.x, s.index, distances(s).clamp(max=5), smeared(s, 5.0, 50))


@oracle()
def cgcnn(p, s):
    weights = {
        f"lin_{half}.{part}": value
        for part in ("weight", "bias")
        for half, value in zip("fs", p[f"message.0.ends.map.{part}"].chunk(2), strict=True)
    }
    return softplus(call(pyg.CGConv(p.width, 41), weights, s.x, s.index, smeared(s, 8.0, 41)) + p[BIAS])


@oracle()
def pointnet(p, s):
    weights = p.renamed(local_nn="message.0.map", global_nn="update.map") | {"global_nn.bias": p["update.outer.bias"]}
    return call(
        pyg.PointNetConv(two_layers(p.width + 3, p.width), nn.Linear(p.width, p.width)), weights, s.x, s.pos, s.index
    ).relu()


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


@cache
def spherical_basis():
    return dimenet.SphericalBasisLayer(3, 6)


@oracle(of="model", loops=False, std=0.2, settings={"layer": {"message": {"name": "directional", "spherical": 3}}})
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


@transcription(loops=False, width=9 * WIDTH)
def tfn(p, s):
    from e3nn import o3

    states = [list(row.view(9, W).split([1, 3, 5])) for row in s.x]
    totals = [list(state) for state in states]
    paths = [path for path in product(range(3), repeat=3) if sum(path) % 2 == 0 and 2 * max(path) <= sum(path)]
    for j, i, length, direction, cutoff in edge_geometry(s):
        radial = (-0.5 * ((length - torch.linspace(0, 5, 16, dtype=torch.double)) * 3) ** 2).exp()
        for (before, by, after), weight in zip(paths, p.mlp("message.0.filter", radial, silu).split(W), strict=True):
            coupling = o3.wigner_3j(before, by, after, dtype=torch.double) * math.sqrt(2 * after + 1)
            harmonic = o3.spherical_harmonics(by, direction, True, "component")
            totals[i][after] = totals[i][after] + cutoff * weight * torch.einsum(
                "abc,aw,b->cw", coupling, states[j][before], harmonic
            )
    rows = []
    for total in totals:
        scalar, *tensors = (tensor @ weight for tensor, weight in zip(total, p["update.weight"], strict=True))
        gated = [
            t * ((t.square().sum(0) + 1e-8).sqrt() + b).sigmoid()
            for t, b in zip(tensors, p["update.bias"][1:], strict=True)
        ]
        rows.append(torch.cat([silu(scalar + p["update.bias"][0]), *gated]).flatten())
    return torch.stack(rows)
