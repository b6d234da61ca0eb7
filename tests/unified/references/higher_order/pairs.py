"""The references of the networks on pairs of nodes. Ordered pairs are tensors [nodes, nodes, width]."""

from itertools import combinations

import torch

from tests.unified.references.common import BIAS, OWN, SENT, eye
from tests.unified.references.higher_order.common import encode, layers, simple, update_mlp
from tests.unified.references.registry import transcription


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
    return torch.tensor([[node in pair for pair in pairs] for node in range(len(s))]).double() @ x / (2 * len(s))


def start_pairs(s, *features):
    data = torch.zeros(len(s), len(s), 3).double().index_put((s.dst, s.src), s.feat, accumulate=True)
    features = [part.expand(len(s), len(s), -1) for part in features]
    return torch.cat([*features, eye(s)[..., None], s.matrix()[..., None], data], 2)


def read_out(x):
    return torch.cat([x.diagonal().T, (x.sum(1) - x.diagonal().T) / len(x)], 1)


@transcription(of="model", settings={"norm": "none"})
def ppgn(p, s):
    x = start_pairs(s, eye(s)[..., None] * s.x)
    for own, _ in layers(p):
        product = torch.einsum(
            "ikc,kjc->ijc", own.mlp("propagation.0.map", x).relu(), own.mlp("message.0.map", x).relu()
        )
        x = torch.cat([x, product], 2) @ torch.cat([own[OWN], own["update.map.weight"]], 1).T + own[BIAS]
    return read_out(x)


# The 15 partitions of the input's indices (a, b) and the output's (i, j). Those of one part are equal.
PARTITIONS = "ai,bj aj,bi abij abi,j abj,i aij,b ai,b,j aj,b,i bij,a bi,a,j bj,a,i ab,ij ab,i,j ij,a,b a,b,i,j".split()  # noqa: SIM905


def basis_tensor(partition, count):
    """[a, b, i, j], with a mean over each part that has only indices of the input."""
    grid = dict(zip("abij", torch.meshgrid(*[torch.arange(count)] * 4, indexing="ij"), strict=True))
    tensor = torch.ones([count] * 4).double()
    for part in partition.split(","):
        for index in part[1:]:
            tensor = tensor * (grid[index] == grid[part[0]])
        tensor = tensor / (count if set(part) <= set("ab") else 1)
    return tensor


@transcription(of="model", settings={"norm": "none"})
def ign(p, s):
    assert len({frozenset(map(frozenset, partition.split(","))) for partition in PARTITIONS}) == 15
    basis = torch.stack([basis_tensor(partition, len(s)) for partition in PARTITIONS])
    x = start_pairs(s, eye(s)[..., None] * s.x)
    for own, close in layers(p):
        mapped = torch.einsum(
            "kijc,kdc->ijd", torch.einsum("kabij,abc->kijc", basis, x), own[SENT].unflatten(0, (15, -1))
        )
        x = close(mapped + eye(s)[..., None] * own["ego.bias"] + own[BIAS])
    return read_out(x)


def gin_branches(own, s, x, *further):
    """A GIN over the neighbours of the first node, one over those of the second, and one for each further sum."""
    sums = [torch.einsum("iw,wjc->ijc", s.matrix(), x), torch.einsum("jw,iwc->ijc", s.matrix(), x), *further]
    return [own.mlp(f"before_mix.maps.{k}", (1 + own["before_mix.eps"][k]) * x + part) for k, part in enumerate(sums)]


@transcription(of="model", settings={"norm": "none"})
def delta_lgnn(p, s):
    x = encode(p, start_pairs(s, s.x[:, None], s.x)).relu()
    for own, close in layers(p):
        x = close(update_mlp(own.under("update"), torch.cat(gin_branches(own, s, x), 2).relu()))
    return read_out(x)


@transcription(of="model", settings={"norm": "none"})
def sswl(p, s):
    x = encode(p, start_pairs(s, s.x)).relu()
    for own, close in layers(p):
        x = close(sum(gin_branches(own, s, x, x.diagonal().T)) + own[BIAS])
    return read_out(x)
