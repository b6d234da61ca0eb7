"""The references of the models with tensors, on e3nn's tables. A state is a list of [rows, components, width]."""

import math
from itertools import combinations_with_replacement, product

import torch
from torch.nn.functional import silu, softplus

from tests.unified.references.common import W
from tests.unified.references.geometric.common import (
    bessel,
    cosine_fade,
    distances,
    encoded,
    exponential,
    gaps,
    gaussians,
    polynomial_fade,
    received,
    scalars_of,
    softmax_by_destination,
    standardized,
    units,
    with_loops,
)
from tests.unified.references.registry import transcription

NATURAL = [(0, 1), (1, -1), (2, 1)]
BOTH = [*NATURAL, (0, -1), (1, 1), (2, -1)]
NO_PARITY = [(0, 0), (1, 0), (2, 0)]
MEAN_DEGREE = 16


def coupling(a, b, c):
    from e3nn import o3

    return o3.wigner_3j(a, b, c, dtype=torch.double) * math.sqrt(2 * c + 1)


def couple(first, second, degree):
    table = coupling(first.shape[1] // 2, second.shape[1] // 2, degree)
    return torch.einsum("abc,naw,nbw->ncw", table, first, second.expand(-1, -1, first.shape[2]))


def harmonics(s, degree=2):
    from e3nn import o3

    return [o3.spherical_harmonics(n, gaps(s), True, "component")[..., None] for n in range(degree + 1)]


def as_tensors(x, irreps=NATURAL):
    return list(x.view(len(x), -1, W).split([2 * degree + 1 for degree, _ in irreps], 1))


def as_state(tensors):
    return torch.cat(tensors, 1).flatten(1)


def all_paths(tensors, others, irreps=NATURAL):
    """For each kind of result, the features of every path to it."""
    return [
        torch.cat(
            [
                couple(tensor, other, after)
                for (tensor, (before, parity)), (by, other) in product(
                    zip(tensors, irreps, strict=True), enumerate(others)
                )
                if abs(before - by) <= after <= before + by and parity * (-1) ** by == wanted
            ],
            2,
        )
        for after, wanted in irreps
    ]


def weighted(tensors, weights):
    shares = weights[:, None].split([tensor.shape[2] for tensor in tensors], 2)
    return [tensor * share for tensor, share in zip(tensors, shares, strict=True)]


def mapped(p, name, tensors):
    return [p.linear(f"{name}.{kind}", tensor) for kind, tensor in enumerate(tensors)]


def at(rows, tensors):
    return [tensor[rows] for tensor in tensors]


def plus(tensors, others):
    return [tensor + other for tensor, other in zip(tensors, others, strict=True)]


def beside(*states):
    return [torch.cat(kind, 2) for kind in zip(*states, strict=True)]


def gated(tensors):
    scalars, first, second = tensors[0].chunk(3, 2)
    return [silu(scalars), first.sigmoid() * tensors[1], second.sigmoid() * tensors[2]]


def convolved(p, s, tensors, radial, irreps, factor=1):
    filters = p.mlp("message.0.filter", radial, silu) * factor
    sent = weighted(all_paths(at(s.src, tensors), harmonics(s), irreps), filters)
    return mapped(p, "update.paths.map", [received(s, tensor) for tensor in sent])


@transcription(loops=False, width=9 * W, std=0.2)
def tfn(p, s):
    s = with_loops(s)
    d = distances(s)
    scalars, *others = convolved(p, s, as_tensors(s.x), gaussians(d, 16), NO_PARITY, cosine_fade(d))
    bias = p["update.bias"]
    others = [
        t * (softplus(t.norm(dim=1, keepdim=True) + b) - math.log(2)) for t, b in zip(others, bias[1:], strict=True)
    ]
    return as_state([softplus(scalars + bias[0]) - math.log(2), *others])


def element_of(p, s):
    return p.linear("ego.elements", s.x.flip(1)[:, :W])


def self_connection(p, s, tensors):
    matrices = [p[f"ego.map.{kind}.weight"].unflatten(1, (-1, W)) for kind in range(len(tensors))]
    return [torch.einsum("ne,oei,nci->nco", element_of(p, s), m, t) for m, t in zip(matrices, tensors, strict=True)]


@transcription(loops=False, width=18 * W, std=0.15)
def nequip(p, s):
    tensors = as_tensors(s.x, BOTH)
    total = convolved(p, s, mapped(p, "message.0.map", tensors), bessel(distances(s), 8), BOTH, MEAN_DEGREE**-0.5)
    total = plus(total, self_connection(p, s, tensors))
    scalars, *gates = silu(total[0]).split(W, 2)
    vectors, rank_two, pseudovectors, pseudotensors = (g * total[k] for g, k in zip(gates, (1, 2, 4, 5), strict=True))
    return as_state([scalars, vectors, rank_two, total[3].tanh(), pseudovectors, pseudotensors])


@transcription(loops=False, width=9 * W, std=0.3)
def mace(p, s):
    tensors = as_tensors(s.x)
    a = convolved(p, s, mapped(p, "message.0.map", tensors), bessel(distances(s), 8), NATURAL, 1 / MEAN_DEGREE)
    weights = iter(p.linear("update.by_element", element_of(p, s))[:, None].split(W, 2))
    messages = []
    for degree in range(3):
        basis = [a[degree]]
        for first, second in combinations_with_replacement(range(3), 2):
            if second - first <= degree <= first + second and (first + second + degree) % 2 == 0:
                basis.append(couple(a[first], a[second], degree))
        for first, second, third in combinations_with_replacement(range(3), 3):
            for middle in range(second - first, first + second + 1, 2 if first == second else 1):
                if abs(middle - third) <= degree <= middle + third and (first + second + third + degree) % 2 == 0:
                    basis.append(couple(couple(a[first], a[second], middle), a[third], degree))
        messages.append(sum(next(weights) * term for term in basis))
    assert next(weights, None) is None
    return as_state(plus(mapped(p, "update.map", messages), self_connection(p, s, tensors)))


def summed_paths(first, second):
    """The paths that keep parity, each with the sign of the textbook's <a 0, b 0 | c 0>."""
    from sympy.physics.wigner import clebsch_gordan

    results = [0, 0, 0]
    for a, b, c in product(range(3), repeat=3):
        if central := float(clebsch_gordan(a, b, c, 0, 0, 0)):
            results[c] = results[c] + central / coupling(a, b, c)[a, b, c] * couple(first[a], second[b], c)
    return results


@transcription(loops=False, width=9 * W)
def so3net(p, s):
    d = distances(s)
    filters = (p.linear("message.0.filter", gaussians(d, 20)) * cosine_fade(d))[:, None].chunk(3, 2)
    filtered = [y / math.sqrt(4 * math.pi) * w for y, w in zip(harmonics(s), filters, strict=True)]
    x = [received(s, tensor) for tensor in summed_paths(filtered, at(s.src, as_tensors(s.x)))]
    x = [p.linear("update.maps.1", t) for t in plus(x, summed_paths(x, [p.linear("update.maps.0", t) for t in x]))]
    x = weighted(x, p.linear("update.gates", x[0][:, 0]).sigmoid())
    return s.x + as_state([p.linear("update.maps.2", tensor) for tensor in x])


@transcription(loops=False, width=9 * W, std=0.2)
def segnn(p, s):
    def steered(name, tensors, attributes):
        return mapped(p, f"{name}.map", all_paths(tensors, attributes))

    tensors, of_edges = as_tensors(s.x), harmonics(s)
    counts = s.matrix().sum(1).clamp(min=1)[:, None, None]
    of_nodes = [torch.ones_like(counts), *(received(s, y) / counts for y in of_edges[1:])]
    squares = [distances(s)[:, None, None] ** 2, 0 * of_edges[1], 0 * of_edges[2]]
    sent = gated(steered("message.0.first", beside(at(s.dst, tensors), at(s.src, tensors), squares), of_edges))
    sums = [received(s, tensor) for tensor in gated(steered("message.0.second", sent, of_edges))]
    hidden = gated(steered("update.first", beside(tensors, sums), of_nodes))
    return s.x + as_state(steered("update.second", hidden, of_nodes))


def attended(s, scores, values):
    shares = softmax_by_destination(s, scores).repeat_interleave(values[0].shape[2] // scores.shape[1], 1)
    return [received(s, shares[:, None] * tensor) for tensor in values]


UNSOFTENED = {"layer": {"update": {"name": "norm_nonlinearity", "softening": 1e-12}}}


@transcription(loops=False, width=9 * W, std=0.3, settings=UNSOFTENED)
def se3_transformer(p, s):
    tensors = as_tensors(s.x)
    paths = all_paths(at(s.src, tensors), harmonics(s, 4), NO_PARITY)

    def kernel(own):
        hidden = own.norm("1", own.linear("0", distances(s)[:, None])).relu()
        matrices = own.linear("6", own.norm("4", own.linear("3", hidden)).relu()).view(len(hidden), -1, W // 2)
        return [t @ m for t, m in zip(paths, matrices.split([t.shape[2] for t in paths], 1), strict=True)]

    keys = torch.cat(kernel(p.under("propagation.0.key.radial")), 1)
    queries = torch.cat(mapped(p, "propagation.0.query", tensors), 1)[s.dst]
    scores = (keys * queries).view(len(keys), 9, p.heads, -1).sum((1, 3)) / math.sqrt(9 * W // 2)
    values = attended(s, scores, kernel(p.under("message.0.kernel.radial")))
    results = []
    for kind, tensor in enumerate(mapped(p, "update.map", beside(values, tensors))):
        norm = tensor.norm(dim=1, keepdim=True)
        results.append(p.norm(f"update.norms.{kind}", norm).relu() * tensor / norm)
    return as_state(results)


def layer_norm(tensors):
    others = [t / (t.square().mean((1, 2), keepdim=True) + 1e-5).sqrt() for t in tensors[1:]]
    return [standardized(tensors[0]), *others]


@transcription(of="model", loops=False, std=0.2, settings={"layers": 3})
def equiformer(p, s):
    y, radial = harmonics(s), gaussians(distances(s), 32)
    filters = p.mlp("stack.0.message.0.filter", radial, silu)[:, None].chunk(3, 2)
    x = [received(s, harmonic * weight) for harmonic, weight in zip(y, filters, strict=True)]
    x[0] = x[0] + encoded(p, s.x)[:, None]
    for own in (p.under(f"stack.{depth}") for depth in (1, 2, 3)):
        message = own.under("message.0")
        ends = plus(at(s.src, mapped(message, "src", layer_norm(x))), at(s.dst, mapped(message, "dst", layer_norm(x))))
        f = weighted(all_paths(ends, y, NO_PARITY), message.mlp("filter", radial, silu))
        z = message.linear("score", f[0]).view(-1, p.heads, p.share)
        scores = ((0.6 * z + 0.4 * z * (2 * z.sigmoid() - 1)) * own["propagation.0.vectors"]).sum(2)
        values = mapped(message, "second", all_paths(gated(mapped(message, "first", f)), y, NO_PARITY))
        x = plus(x, mapped(own, "update.out", attended(s, scores, values)))
        x = plus(x, mapped(own, "update.second", gated(mapped(own, "update.first", layer_norm(x)))))
    return scalars_of(x[0][:, 0], *x)


@transcription(of="model", loops=False)
def tensornet(p, s):
    """With 3-by-3 matrices throughout, as [rows, width, 3, 3]."""
    identity = torch.eye(3).double()

    def parts(x):
        isotropic = torch.einsum("nwii->nw", x)[..., None, None] / 3 * identity
        return [isotropic, (x - x.mT) / 2, (x + x.mT) / 2 - isotropic]

    def norm(x):
        return x.square().sum((2, 3))

    def shrunk(x):
        return x / (norm(x) + 1)[..., None, None]

    def mixed(own, name, x):
        return sum(torch.einsum("ow,nwij->noij", own[f"{name}.{k}.weight"], part) for k, part in enumerate(parts(x)))

    def scaled(matrices, factors):
        return sum(
            matrix * factor[..., None, None] for matrix, factor in zip(matrices, factors.chunk(3, 1), strict=True)
        )

    z, s = encoded(p, s.x), with_loops(s)
    radial, fade, r = exponential(distances(s)), cosine_fade(distances(s)), units(gaps(s))
    skew = torch.linalg.cross(r[:, None], identity[None]).mT
    basis = [identity, skew[:, None], parts((r[:, :, None] * r[:, None])[:, None])[2]]
    own = p.under("stack.0")
    pairs = own.linear("message.0.ends.map", torch.cat([z[s.dst], z[s.src]], 1))
    x = received(s, scaled(basis, own.linear("message.0.filter.0", radial) * pairs.repeat(1, 3) * fade))
    x = scaled(
        parts(mixed(own, "update.map", x)), silu(own.mlp("update.scales", own.norm("update.norm", norm(x)), silu))
    )
    for own in (p.under("stack.1"), p.under("stack.2")):
        x = shrunk(x)
        y = mixed(own, "message.0.map", x)
        filters = silu(own.linear("message.0.filter.4", silu(own.mlp("message.0.filter", radial, silu)))) * fade
        m = received(s, scaled(parts(y[s.src]), filters))
        change = mixed(own, "update.map", shrunk(y @ m + m @ y))
        x = x + change + change @ change
    own = p.under("stack.3.update")
    return silu(own.linear("map.0", own.norm("norm", torch.cat([norm(part) for part in parts(x)], 1))))


@transcription(of="model", loops=False)
def allegro(p, s):
    def embedded(own, x):
        return [y * w for y, w in zip(harmonics(s), own.linear("message.0.map", x)[:, None].chunk(3, 2), strict=True)]

    fade = polynomial_fade(distances(s))
    x = fade * silu(encoded(p, torch.cat([s.x[s.dst], s.x[s.src], bessel(distances(s), 8)], 1)))
    tensors = embedded(p.under("stack.0"), x)
    same_centre = (s.dst[:, None] == s.dst).double()
    for own in (p.under("stack.1"), p.under("stack.2")):
        paths = all_paths(tensors, [torch.einsum("ek,kcw->ecw", same_centre, t) for t in embedded(own, x)])
        x = (x + 0.5 * fade * own.mlp("update.latent", torch.cat([x, paths[0][:, 0]], 1), silu)) / math.sqrt(1.25)
        tensors = mapped(own, "update.map", paths)
    return scalars_of(received(s, x), *tensors)
