"""The references of the models on the line graph. Angles are listed by plain loops, and SciPy gives the bases."""

import math
from functools import cache, partial
from itertools import permutations

import numpy as np
import torch
from scipy import optimize, special
from torch.nn.functional import silu
from torch_geometric.nn.models import dimenet

from tests.unified.references.common import call
from tests.unified.references.geometric.common import (
    added_up,
    bessel,
    distances,
    encoded,
    gaps,
    gaussians,
    polynomial_fade,
    received,
    standardized,
    units,
)
from tests.unified.references.registry import oracle, transcription


def angle_between(first, second):
    return (units(first) * units(second)).sum(-1).clamp(-1, 1).acos()


def pairs_into_one_atom(s):
    """The pairs of edges k -> i and j -> i, with k not j."""
    pairs = [(a, b) for a, b in permutations(range(len(s.src)), 2) if s.dst[a] == s.dst[b] and s.src[a] != s.src[b]]
    return torch.tensor(pairs).T


def bessel_modes(d, degrees, count):
    """[edges, degree, root]: the normalised modes of a ball of the radius 5, in which they end."""
    grid = np.arange(1.0, 40.0)
    modes = np.zeros((len(d), degrees, count))
    for degree in range(degrees):
        function = partial(special.spherical_jn, degree)
        for n, start in enumerate(grid[function(grid) * function(grid + 1) < 0][:count]):
            root = optimize.brentq(function, start, start + 1)
            modes[:, degree, n] = function(root * d.numpy() / 5) * 2**0.5 / abs(special.spherical_jn(degree + 1, root))
    return torch.from_numpy(modes) * (d < 5)[:, None, None]


def real_harmonic(degree, order, polar, azimuth):
    value = special.sph_harm_y(degree, abs(order), polar.numpy(), azimuth.numpy())
    return torch.from_numpy((-1) ** order * 2 ** (0.5 * bool(order)) * (value.imag if order < 0 else value.real))[
        :, None
    ]


def circular_basis(modes, angle):
    return torch.cat([modes[:, n] * real_harmonic(n, 0, angle, angle) for n in range(modes.shape[1])], 1)


def spherical_basis(modes, polar, azimuth):
    orders = [(n, m) for n in range(modes.shape[1]) for m in range(-n, n + 1)]
    return torch.cat([modes[:, n] * real_harmonic(n, m, polar, azimuth) for n, m in orders], 1)


def normalized_bessel(d, count, cutoff=5):
    waves = torch.sin(torch.arange(1, count + 1) * d[:, None] * math.pi / cutoff)
    return polynomial_fade(d, cutoff) * math.sqrt(2 / cutoff) * waves / d[:, None]


def two_maps(p, name, x):
    return p.linear(f"{name}.1", p.linear(f"{name}.0", x))


def embedded_bonds(p, s, radial):
    atoms = encoded(p, s.x)
    return silu(p.linear("stack.0.message.0.map.0", torch.cat([atoms[s.dst], atoms[s.src], radial], 1)))


@cache
def oracle_basis():
    return dimenet.SphericalBasisLayer(3, 6)


def run_dimenet(p, s, interact):
    """The oracle's bases and blocks. Its triplets need torch-sparse, so the sample lists them."""
    kj, ji = s.triplets
    radial = dimenet.BesselBasisLayer(6).to(s.x)
    radial.freq.data = math.pi * torch.arange(1, 7).to(s.x)
    rbf = radial(distances(s)).detach()
    sbf = oracle_basis().to(s.x)(distances(s), angle_between(gaps(s)[kj], gaps(s)[ji]), kj)
    x, total = embedded_bonds(p, s, rbf), 0
    for depth in (1, 3, 5):
        if depth > 1:
            own = p.under(f"stack.{depth - 1}")
            weights = own.renamed(lin_ji="update.own.0", lin="update.map.0")
            for b, block in enumerate(["layers_before_skip.0", "layers_after_skip.0", "layers_after_skip.1"]):
                weights |= own.renamed(
                    **{f"{block}.lin1": f"update.blocks.{b}.0", f"{block}.lin2": f"update.blocks.{b}.2"}
                )
            x = interact(own, weights, x, rbf, sbf, kj, ji)
        own = p.under(f"stack.{depth}")
        weights = own.renamed(lin_rbf="message.0.filter", lins__0="update.first", lin="update.second")
        weights["lins.0.bias"] = own["update.inner.bias"]
        output = call(dimenet.OutputBlock(6, p.width, p.width, 1, silu), weights, x, rbf, s.dst, len(s))
        total = total + output + own["update.outer.bias"]
    return total


@oracle(of="model", loops=False, std=0.2, settings={"layer": {"message": {"name": "directional", "spherical": 3}}})
def dimenet_(p, s):
    def interact(own, weights, *inputs):
        weights |= own.renamed(lin_rbf="message.0.by_length", lin_sbf="message.0.by_angle", lin_kj="message.0.map")
        block = dimenet.InteractionBlock(p.width, 8, 3, 6, 1, 2, silu)
        return call(block, weights | {"W": own["message.0.weight"]}, *inputs)

    return run_dimenet(p, s, interact)


@oracle(of="model", loops=False, settings={"layer": {"message": {"name": "directional_product", "spherical": 3}}})
def dimenet_pp(p, s):
    def interact(own, weights, *inputs):
        message = own.under("message.0")
        weights |= message.renamed(lin_rbf1="by_length.0", lin_rbf2="by_length.1", lin_kj="map.0", lin_down="narrow")
        weights |= message.renamed(lin_sbf1="by_angle.0", lin_sbf2="by_angle.1") | own.renamed(lin_up="update.widen.0")
        return call(dimenet.InteractionPPBlock(p.width, p.width // 2, 8, 3, 6, 1, 2, silu), weights, *inputs)

    return run_dimenet(p, s, interact)


def list_torsions(s):
    """For each walk k -> j -> i, the turn about j -> i from k to the next neighbour of j."""
    torsions = []
    for kj, ji in s.triplets.T:
        k, j, i = s.src[kj], s.src[ji], s.dst[ji]
        axis = units(s.pos[i] - s.pos[j])
        ahead = units(s.pos[k] - s.pos[j] - axis * (axis @ (s.pos[k] - s.pos[j])))
        arms = [s.pos[other] - s.pos[j] for other in s.src[s.dst == j] if other not in (i, k)]
        turns = [math.atan2(arm @ torch.linalg.cross(axis, ahead), arm @ ahead) % math.tau for arm in arms]
        torsions.append(min(turns, default=math.tau))
    return torch.tensor(torsions, dtype=torch.double)


@transcription(of="model", loops=False)
def spherenet(p, s):
    def output(own, bonds):
        hidden = own.linear("update.first", received(s, own.linear("message.0.filter", rbf) * bonds))
        return own.linear("update.second", silu(hidden + own["update.inner.bias"])) + own["update.outer.bias"]

    def residual(own, number, x):
        return x + silu(own.mlp(f"update.blocks.{number}", x, silu))

    kj, ji = s.triplets
    rbf, modes, angle = (
        bessel(distances(s), 6),
        bessel_modes(distances(s), 7, 6)[kj],
        angle_between(gaps(s)[kj], -gaps(s)[ji]),
    )
    of_angle, of_torsion = circular_basis(modes, angle), spherical_basis(modes, angle, list_torsions(s))
    bonds = embedded_bonds(p, s, rbf)
    total = output(p.under("stack.1"), bonds)
    for depth in (2, 4):
        own, message = p.under(f"stack.{depth}"), p.under(f"stack.{depth}.message.0")
        sent = silu(
            message.linear("narrow", silu(message.linear("map.0", bonds)) * two_maps(message, "by_length", rbf))
        )
        sent = sent[kj] * two_maps(message, "by_angle", of_angle) * two_maps(message, "by_torsion", of_torsion)
        x = silu(own.linear("update.own.0", bonds)) + silu(own.linear("update.widen.0", added_up(sent, ji, len(bonds))))
        bonds = residual(own, 2, residual(own, 1, bonds + silu(own.linear("update.map.0", residual(own, 0, x)))))
        total = total + output(p.under(f"stack.{depth + 1}"), bonds)
    return total


@transcription(of="model", loops=False, std=0.25)
def gemnet(p, s):
    def dense(own, name, x):
        return silu(own.linear(f"{name}.map", x)) / 0.6

    def residual(own, name, x):
        return (x + dense(own, f"{name}.1", dense(own, f"{name}.0", x))) / 2**0.5

    def update_atoms(own, atoms, bonds):
        x = dense(own, "update.map", received(s, bonds * own.linear("message.0.filter", rbf)))
        return (atoms + residual(own, "update.blocks.1", residual(own, "update.blocks.0", x))) / 2**0.5

    def narrowed(own, bonds):
        return dense(own, "narrow", dense(own, "map", bonds) * two_maps(own, "by_length", rbf))

    def bilinear(own, basis, x, rows):
        weight = own["bilinear.weight"].view(x.shape[1], -1, x.shape[1])
        return added_up(torch.einsum("obi,qb,qi->qo", weight, own.linear("by_angles", basis), x), rows, len(s.src))

    def symmetrized(own, first, x):
        return (dense(own, f"update.widen.{first}", x) + dense(own, f"update.widen.{first + 1}", reverse @ x)) / 2**0.5

    r, rbf = gaps(s), normalized_bessel(distances(s), 6)
    modes = bessel_modes(distances(s), 7, 6) * polynomial_fade(distances(s))[..., None] / 5**1.5
    reverse = ((s.src[:, None] == s.dst) & (s.dst[:, None] == s.src)).double()
    pairs = pairs_into_one_atom(s)
    of_triplets = circular_basis(modes[pairs[1]], angle_between(r[pairs[0]], r[pairs[1]]))
    db, ba, ca = torch.tensor(
        [
            (db, ba, ca)
            for ba, ca in pairs.T
            for db in range(len(r))
            if s.dst[db] == s.src[ba] and s.src[db] not in (s.dst[ca], s.src[ca])
        ]
    ).T
    axis = units(r[ba])
    dihedral = angle_between(*(arm - axis * (arm * axis).sum(1, keepdim=True) for arm in (r[ca], r[db])))
    of_far_angle = circular_basis(modes[ba], angle_between(-r[ba], r[db]))
    of_quadruplets = spherical_basis(modes[ca], angle_between(r[ca], r[ba]), dihedral)

    atoms, bonds = encoded(p, s.x), embedded_bonds(p, s, rbf)
    for depth in (1, 4):
        own = p.under(f"stack.{depth}")
        near, far = own.under("message.0"), own.under("message.1")
        one_hop = bilinear(near, of_triplets, narrowed(near, bonds)[pairs[0]], pairs[1])
        two_hops = bilinear(
            far, of_quadruplets, narrowed(far, bonds)[db] * two_maps(far, "by_far_angle", of_far_angle), ca
        )
        x = (dense(own, "update.own", bonds) + symmetrized(own, 0, one_hop) + symmetrized(own, 2, two_hops)) / 3**0.5
        bonds = residual(own, "update.after", (bonds + residual(own, "update.before", x)) / 2**0.5)
        atoms = update_atoms(p.under(f"stack.{depth + 1}"), atoms, bonds)
        own = p.under(f"stack.{depth + 2}.update")
        x = dense(own, "map", torch.cat([atoms[s.dst], atoms[s.src], bonds], 1))
        bonds = (bonds + residual(own, "blocks.0", x)) / 2**0.5
    return update_atoms(p.under("stack.7"), atoms, bonds)


def gated_layer(p, name, x):
    return silu(p.linear(f"{name}.core.0", x)) * p.linear(f"{name}.gate.0", x).sigmoid()


def gated_mlp(p, name, x):
    return silu(p.mlp(f"{name}.core", x, silu)) * p.mlp(f"{name}.gate", x, silu).sigmoid()


def smooth_bessel(d):
    """Gram-Schmidt, under the measure x^2 dx, on the sums of two sinc functions that end smoothly at the cutoff."""

    def functions(x):
        return np.stack([(-1) ** n * (np.sinc((n + 1) * x) + np.sinc((n + 2) * x)) for n in range(3)], 1)

    points, weights = special.roots_sh_legendre(40)
    overlaps = functions(points).T @ ((weights * points**2)[:, None] * functions(points))
    return torch.from_numpy(functions(d.numpy() / 5) @ np.linalg.inv(np.linalg.cholesky(overlaps)).T) * (d < 5)[:, None]


@transcription(of="model", loops=False)
def m3gnet(p, s):
    d, (ki, ji) = distances(s), pairs_into_one_atom(s)
    radial, x = smooth_bessel(d), d[:, None] / 4
    fade = (1 - 6 * x**5 + 15 * x**4 - 10 * x**3) * (x < 1)
    basis = circular_basis(bessel_modes(d, 3, 3)[ki], angle_between(gaps(s)[ki], gaps(s)[ji])) * fade[ki] * fade[ji]
    atoms, bonds = encoded(p, s.x), silu(p.linear("stack.0.message.0.map.0", radial))
    for depth in (1, 3):
        own = p.under(f"stack.{depth}")
        terms = basis * own.linear("message.0.gate", atoms[s.src[ki]]).sigmoid()
        bonds = bonds + gated_layer(own, "update.map", added_up(terms, ji, len(d)))
        own, ends = p.under(f"stack.{depth + 1}.message.0"), [atoms[s.dst], atoms[s.src]]
        bonds = bonds + gated_mlp(own, "maps.0", torch.cat([*ends, bonds], 1)) * own.linear("filters.0", radial)
        atoms = atoms + received(
            s, gated_mlp(own, "maps.1", torch.cat([*ends, bonds], 1)) * own.linear("filters.1", radial)
        )
    return atoms


@transcription(of="model", loops=False)
def alignn(p, s):
    def convolve(depth, src, dst, nodes, edges):
        own = p.under(f"stack.{depth}")
        m = own.linear("propagation.0.ends.map", torch.cat([nodes[dst], nodes[src], edges], 1))
        gates = m.sigmoid() / (added_up(m.sigmoid(), dst, len(nodes))[dst] + 1e-6)
        total = own.linear("update.map", nodes) + added_up(
            gates * own.linear("message.0.map", nodes)[src], dst, len(nodes)
        )
        return nodes + silu(own.norm("update.norm", total)), edges + silu(standardized(m))

    kj, ji = s.triplets
    cosines = angle_between(gaps(s)[kj], -gaps(s)[ji]).cos()
    atoms = encoded(p, s.x)
    bonds = silu(p.mlp("stack.0.message.0.map", gaussians(distances(s), 40, 8), silu))
    angles = silu(p.mlp("stack.1.message.0.map", gaussians(cosines, 20, 1, -1), silu))
    for depth in (2, 4):
        atoms, bonds = convolve(depth, s.src, s.dst, atoms, bonds)
        bonds, angles = convolve(depth + 1, kj, ji, bonds, angles)
    for depth in (6, 7):
        atoms, bonds = convolve(depth, s.src, s.dst, atoms, bonds)
    return atoms


@transcription(of="model", loops=False, settings={"layers": 1})
def chgnet(p, s):
    def update_atoms(own):
        sent = gated_mlp(own, "message.0.maps.0", torch.cat([atoms[s.dst], atoms[s.src], bonds], 1))
        total = received(s, sent * own.linear("message.0.filters.0", normalized_bessel(d, 9)))
        return atoms + own.linear("update.map", total) + own["update.outer.bias"]

    def around_angles():
        return torch.cat([bonds[ji], bonds[ki], angles, atoms[s.dst[ji]]], 1)

    def update_bonds(own):
        filters = own.linear("message.0.filter", normalized_bessel(d, 9, 3))
        total = added_up(gated_mlp(own, "message.0.map", around_angles()) * filters[ki] * filters[ji], ji, len(d))
        return bonds + own.linear("update.map", total) + own["update.outer.bias"]

    d, (ki, ji) = distances(s), pairs_into_one_atom(s)
    phases = angle_between(gaps(s)[ki], gaps(s)[ji])[:, None] * torch.arange(1, 5)
    atoms, bonds = encoded(p, s.x), p.linear("stack.0.message.0.map.0", normalized_bessel(d, 9))
    angles = p.linear("stack.1.message.0.map.0", torch.cat([phases.sin(), phases.cos()], 1) / math.sqrt(math.pi))
    atoms = update_atoms(p.under("stack.2"))
    bonds = update_bonds(p.under("stack.3"))
    angles = angles + gated_layer(p, "stack.4.message.0.map", around_angles())
    atoms = update_atoms(p.under("stack.5"))
    bonds = update_bonds(p.under("stack.6"))
    return update_atoms(p.under("stack.7"))
