"""The references of the architectures that follow meta-paths. They list the walks, or multiply dense matrices."""

from dataclasses import replace
from functools import reduce

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu, leaky_relu

from tests.unified.references.common import BIAS, SENT, by_rows, call, eye
from tests.unified.references.registry import oracle, transcription
from tests.unified.samples import RELATIONS

X, REV_X, Y, Z = range(4)
ROUND_TRIPS = [(REV_X, X), (X, REV_X), (Y,), (Y, Y), (X, Z)]


def end_of(path):
    return RELATIONS[path[-1]][2]


def is_of_type(s, kind):
    return s.is_b if kind == "b" else ~s.is_b


def product(matrices):
    """Of matrices that are given in the order in which they are applied."""
    return reduce(lambda earlier, later: later @ earlier, matrices)


def list_walks(s, path):
    """A row for each walk, with its nodes from first to last."""
    walks = s.index[:, s.relation == path[0]].T
    for relation in path[1:]:
        src, dst = s.index[:, s.relation == relation]
        src, order = src.sort()
        first, last = (torch.searchsorted(src, walks[:, -1].contiguous(), right=right) for right in (False, True))
        rows = torch.repeat_interleave(last - first)
        places = first[rows] + torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        walks = torch.cat([walks[rows], dst[order[places], None]], 1)
    return walks


def with_single_walks(s):
    """Leaves edges out until no two walks join the same two nodes, so that the neighbours are the paper's sets."""
    kept = torch.zeros(len(s.src), dtype=torch.bool)
    for edge in range(len(kept)):
        kept[edge] = True
        trial = replace(s, src=s.src[kept], dst=s.dst[kept], relation=s.relation[kept])
        counts = [product(map(trial.matrix, path)) * (1 - eye(s)) for path in ROUND_TRIPS]
        kept[edge] = torch.stack(counts).max() <= 1
    return replace(s, src=s.src[kept], dst=s.dst[kept], relation=s.relation[kept])


@oracle(adapt=with_single_walks)
def han(p, s, paths=ROUND_TRIPS):
    """The oracle is given a relation for each meta-path. A node is among its own neighbours."""
    own = torch.where(s.is_b, s.is_b.cumsum(0), (~s.is_b).cumsum(0)) - 1
    weights = p.renamed(k_lin="mix.key") | {"q": p["mix.query"]}
    for kind in "ab":
        weights |= {f"proj.{kind}.weight": p[SENT], f"proj.{kind}.bias": p[SENT].new_zeros(p.width)}
    edges = {}
    for number, path in enumerate(paths):
        key = (RELATIONS[path[0]][0], f"path{number}", end_of(path))
        pairs = list_walks(s, path)[:, [0, -1]]
        if key[0] == key[2]:
            pairs = torch.cat([pairs[pairs[:, 0] != pairs[:, 1]], is_of_type(s, key[0]).nonzero().expand(-1, 2)])
        edges[key] = own[pairs.T]
        weights |= {f"lin_{end}.{'__'.join(key)}": p[f"propagation.0.{end}"][number][None] for end in ("src", "dst")}
    conv = pyg.HANConv(p.width, p.width, (["a", "b"], list(edges)), p.heads)
    return s.joined(call(conv, weights, s.by_type(s.x), edges))


def fuse_semantics(s, views, score, paths=ROUND_TRIPS):
    """Weighs the views of each type's paths by a softmax of their mean scores over that type's nodes."""
    result = {}
    for t, kind in enumerate("ab"):
        own = torch.stack(
            [view[is_of_type(s, kind)] for view, path in zip(views, paths, strict=True) if end_of(path) == kind]
        )
        result[kind] = (score(t, own).mean(1).softmax(0)[:, None, None] * own).sum(0)
    return s.joined(result)


@transcription()
def magnn(p, s, paths=ROUND_TRIPS):
    states = torch.complex(*s.x.chunk(2, 1))
    rotations = torch.polar(torch.ones_like(p["message.0.angles"]), p["message.0.angles"])
    views = []
    for number, path in enumerate(paths):
        walks = list_walks(s, path)
        encoded = states[walks[:, 0]]
        for position, relation in enumerate(path, 1):
            encoded = states[walks[:, position]] + encoded * rotations[relation]
        encoded = torch.cat([encoded.real, encoded.imag], 1) / (len(path) + 1)
        ends = s.x[walks[:, -1]] @ p["propagation.0.dst"][number].T
        scores = leaky_relu(ends + encoded @ p["propagation.0.src"][number].T, 0.01)
        arrives = walks[:, -1] == torch.arange(len(s))[:, None]
        views.append(elu(torch.cat([by_rows(arrives * score.exp()) @ encoded for score in scores.T], 1)))
    fused = fuse_semantics(s, views, lambda t, own: p.linear(f"mix.keys.{t}", own).tanh() @ p["mix.queries"][t], paths)
    by_type = [p.linear(f"update.{t}.map", fused) + p[f"update.{t}.outer.bias"] for t in range(2)]
    return elu(torch.where(s.is_b[:, None], by_type[1], by_type[0]))


@transcription()
def hpn(p, s):
    views = []
    for number, path in enumerate(ROUND_TRIPS):
        walk = product(by_rows(s.matrix(relation)) for relation in path)
        z = start = p.linear(f"message.0.{number}.map", s.x).relu()
        for _ in range(2):
            z = 0.9 * walk @ z + 0.1 * start
        views.append(z)
    return fuse_semantics(s, views, lambda _, own: p.linear("mix.key", own).tanh() @ p["mix.query"][0])


def map_each(p, name, tokens):
    weights, biases = p[f"{name}.weight"], p[f"{name}.bias"]
    return [token @ weight.T + bias for token, weight, bias in zip(tokens, weights, biases, strict=True)]


@transcription()
def sehgnn(p, s):
    """Known labels are added to the features before the layer, and so reach it as they do."""
    pairs = [(r, t) for r in range(4) for t in range(4) if RELATIONS[r][2] == RELATIONS[t][0]]
    result = {}
    for t, kind in enumerate("ab"):
        own = p.under(f"update.{t}")
        paths = [path for path in [*((r,) for r in range(4)), *pairs] if end_of(path) == kind]
        means = [product(by_rows(s.matrix(relation)) for relation in path) @ s.x for path in paths]
        tokens = torch.stack([s.x, *means])[:, is_of_type(s, kind)]
        for layer in range(2):
            joined = torch.stack(map_each(own, f"maps.{layer}", tokens), 1)
            scale, shift = own[f"norms.{layer}.weight"], own[f"norms.{layer}.bias"]
            tokens = torch.layer_norm(joined, scale.shape, scale, shift).relu().transpose(0, 1)
        queries, keys, values = (own.linear(name, tokens) for name in ("query", "key", "value"))
        fused = []
        for token, query in zip(tokens, queries, strict=True):
            shares = ((query * keys).sum(2) / keys.shape[2] ** 0.5).softmax(0)
            fused.append(token + own["beta"] * (shares[..., None] * values).sum(0))
        result[kind] = (own.linear("out", torch.cat(fused, 1)) + own["outer.bias"]).relu()
    return s.joined(result)


@transcription()
def relgnn(p, s):
    """The table a has the keys x and y, of which only x has a reverse. So y is reached through a, from b."""
    total = torch.where(s.is_b[:, None], p.linear("ego.1.map", s.x), p.linear("ego.0.map", s.x))
    for number, route in enumerate([(X,), (REV_X,), (REV_X, Y), (Z,)]):
        own = p.under(f"message.0.{number}.maps")
        fused = own.linear("0", s.x)
        if len(route) == 2:
            fused = own.linear("1", s.x) + s.matrix(route[0]) @ fused
        queries = own.linear(str(len(route)), s.x).chunk(p.heads, 1)
        heads = []
        for query, key, values in zip(queries, p[f"propagation.0.{number}.key"], fused.chunk(p.heads, 1), strict=True):
            scores = query @ (values @ key.T).T / p.share**0.5
            heads.append(by_rows(s.matrix(route[-1]) * scores.exp()) @ values)
        total = total + torch.cat(heads, 1)
    by_type = [p.norm(f"update.{t}.outer.norm", total + p[f"update.{t}.outer.bias"]) for t in range(2)]
    return torch.where(s.is_b[:, None], by_type[1], by_type[0]).relu()


def choose_softly(p, s, channel, prepare=lambda matrix: matrix):
    """For each step, the convex combination of the relations' matrices and the identity."""
    candidates = torch.stack([*(prepare(s.matrix(r)) for r in range(len(RELATIONS))), eye(s)])
    return [torch.tensordot(logits.softmax(0), candidates, 1) for logits in p["propagation.0.logits"][..., channel]]


@transcription()
def gtn(p, s):
    channels = []
    for channel in range(2):
        looped = by_rows(product(choose_softly(p, s, channel))) + eye(s)
        channels.append((by_rows(looped) @ s.x @ p[SENT].T).relu())
    return (p.linear("update.map", torch.cat(channels, 1)) + p[BIAS]).relu()


@transcription()
def fastgtn(p, s):
    channels = []
    for channel, weight in enumerate(p[SENT].chunk(2)):
        z = start = s.x @ weight.T
        for choice in choose_softly(p, s, channel, lambda matrix: by_rows(matrix + 1e-20 * eye(s))):
            z = choice @ z
        channels.append((0.1 * start + 0.9 * z).relu())
    return (p.linear("update.map", torch.cat(channels, 1)) + p[BIAS]).relu()


@transcription()
def mhnf(p, s):
    def attend(scorer, views):
        scores = [(p.linear(f"mix.keys.{scorer}", view).tanh() @ p["mix.queries"][scorer]).relu() for view in views]
        return (torch.stack(scores).softmax(0)[..., None] * torch.stack(views)).sum(0)

    paths = []
    for channel, weight in enumerate(p[SENT].chunk(2)):
        choices = choose_softly(p, s, channel)
        paths.append(attend(channel, [(by_rows(product(choices[:hop])) @ s.x @ weight.T).relu() for hop in (1, 2)]))
    return attend(2, paths)


@transcription()
def nars(p, s):
    subsets = [members.nonzero()[:, 0].tolist() for members in p["propagation.0.members"].T]
    assert len(set(map(tuple, subsets))) == 3 and all(
        subset and (X in subset) == (REV_X in subset) for subset in subsets
    )
    means = [by_rows(sum(map(s.matrix, subset))) for subset in subsets]
    hops = [s.x]
    for hop, scales in enumerate(p["update.scales"], 1):
        hops.append(sum(scale * (mean.matrix_power(hop) @ s.x) for scale, mean in zip(scales, means, strict=True)))
    for layer in range(2):
        hops = [hop.relu() for hop in map_each(p, f"update.maps.{layer}", hops)]
    return (p.linear("update.out", torch.cat(hops, 1)) + p[BIAS]).relu()
