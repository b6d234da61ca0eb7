"""The references of the spectral family."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch_geometric.nn as pyg
from scipy.interpolate import BSpline
from scipy.special import beta, eval_jacobi
from torch_geometric.data import Data
from torch_geometric.transforms import GDC

from tests.unified.references.common import BIAS, SENT, by_rows, by_term, call, eye, normalized, renormalized
from tests.unified.references.registry import import_oracle, oracle, transcription

SIGNED_DIRECTED = "torch_geometric_signed_directed"


@oracle(loops=False)
def chebnet(p, s):
    """On the symmetrised graph, which has each edge both ways at half its weight."""
    both, halves = torch.cat([s.index, s.index.flip(0)], 1), torch.full((2 * len(s.src),), 0.5).to(s.x)
    return call(pyg.ChebConv(p.width, p.width, 3), by_term(p, 3), s.x, both, halves, lambda_max=2.0).relu()


@oracle()
def sgc(p, s):
    return call(pyg.SGConv(p.width, p.width, 2), {"lin.weight": p[SENT], "lin.bias": p[BIAS]}, s.x, s.index).relu()


@oracle()
def ssgc(p, s):
    return call(
        pyg.SSGConv(p.width, p.width, 0.05, 16), {"lin.weight": p[SENT], "lin.bias": p[BIAS]}, s.x, s.index
    ).relu()


@oracle()
def appnp(p, s):
    return pyg.APPNP(10, 0.1)(s.x, s.index)


@oracle()
def tagcn(p, s):
    return call(pyg.TAGConv(p.width, p.width, 2), by_term(p, 3), s.x, s.index).relu()


@oracle(of="model", finish=lambda ours: ours.relu().unflatten(1, (2, -1)).mean(1))
def arma(p, s):
    """The oracle averages the stacks, and activates its last step too."""
    roots = torch.stack([p[f"stack.{t}.ego.map.weight"].view(2, p.width // 2, p.width).mT for t in range(2)])
    biases = torch.stack([p[f"stack.{t}.update.outer.bias"].view(2, 1, -1) for t in range(2)])
    weights = {"init_weight": p["stack.0.message.0.weight"], "weight": p["stack.1.message.0.weight"][None]}
    return call(
        pyg.ARMAConv(p.width, p.width // 2, 2, 2), weights | {"root_weight": roots, "bias": biases}, s.x, s.index
    )


def laplacian(s):
    return eye(s) - normalized((s.matrix() + s.matrix().T) / 2)


def response(s, function):
    values, vectors = torch.linalg.eigh(laplacian(s))
    return vectors @ torch.diag(torch.as_tensor(function(values.numpy()))) @ vectors.T


@transcription()
def sign(p, s):
    hops = [renormalized(s).matrix_power(k) @ s.x @ weight.T for k, weight in enumerate(p[SENT].chunk(4))]
    return (torch.cat(hops, 1) + p[BIAS]).relu()


@transcription()
def gprgnn(p, s):
    return sum(gamma * renormalized(s).matrix_power(k) for k, gamma in enumerate(p["propagation.0.theta"])) @ s.x


@transcription()
def bernnet(p, s):
    low, high = 2 * eye(s) - laplacian(s), laplacian(s)
    terms = [math.comb(10, k) / 2**10 * low.matrix_power(10 - k) @ high.matrix_power(k) for k in range(11)]
    return sum(theta.relu() * term for theta, term in zip(p["propagation.0.theta"], terms, strict=True)) @ s.x


@transcription()
def jacobiconv(p, s):
    bases = [response(s, lambda values, k=k: eval_jacobi(k, 1, 1, 1 - values)) for k in range(11)]
    return sum(
        p["propagation.0.theta"][: k + 1].tanh().prod() * p["message.0.scales"][k] * (bases[k] @ s.x) for k in range(11)
    )


@transcription()
def chebnetii(p, s):
    nodes, total = np.sort(np.cos((np.arange(11) + 0.5) * np.pi / 11)), 0
    for k in range(11):
        weight = 2 / 11 * p["propagation.0.theta"].relu() @ torch.tensor(np.cos(k * np.arccos(nodes))) / (1 if k else 2)
        total = total + weight * response(s, lambda values, k=k: np.cos(k * np.arccos((values - 1).clip(-1, 1))))
    return total @ s.x


@transcription()
def magnet(p, s):
    a = s.matrix()
    shifted = -normalized((a + a.T) / 2) * (2j * math.pi * 0.25 * (a - a.T)).exp()
    x, (own, near) = s.x * (1 + 1j), p[SENT].to(torch.cdouble).chunk(2)
    z = x @ own.T + shifted @ x @ near.T + p["update.bias"] * (1 + 1j)
    return torch.cat([z.real * (z.real >= 0), z.imag * (z.real >= 0)], 1)


@transcription()
def spectral_cnn(p, s):
    splines = [BSpline(np.arange(-3, 9) * 2 / 5, np.eye(8)[k], 3) for k in range(8)]
    return (
        sum(response(s, spline) @ s.x @ weight.T for spline, weight in zip(splines, p[SENT].chunk(8), strict=True))
        + p[BIAS]
    ).relu()


@transcription()
def dagnn(p, s):
    hops = [renormalized(s).matrix_power(k) @ s.x for k in range(11)]
    return sum((hop @ p["mix.vectors"].T + p["mix.bias"]).sigmoid() * hop for hop in hops)


def both_ways(s):
    return replace(s, src=torch.cat([s.src, s.dst]), dst=torch.cat([s.dst, s.src]), feat=None)


def encoded(p, s):
    return p.linear("encoders.0.map", s.x) + p["encoders.0.activation.bias"]


def shared_mlp(p, x):
    hidden = (p.linear("message.0.first", x) + p["message.0.inner.bias"]).relu()
    return p.linear("message.0.second", hidden) + p["message.0.outer.bias"]


@transcription(of="model", settings={"layers": 1})
def gfnn(p, s):
    return (renormalized(s) @ renormalized(s) @ s.x @ p[f"stack.0.{SENT}"].T + p[f"stack.0.{BIAS}"]).relu()


@transcription()
def dgc(p, s):
    x = s.x
    for _ in range(16):
        x = x - 5 / 16 * (eye(s) - renormalized(s)) @ x
    return (x @ p[SENT].T + p[BIAS]).relu()


@transcription()
def gnn_lf(p, s):
    alpha, mu, a = 0.1, 0.9, renormalized(s)
    scale = 1 + alpha * mu - alpha
    z = start = mu / scale * s.x + (1 - mu) / scale * a @ s.x
    for _ in range(10):
        z = (1 + alpha * mu - 2 * alpha) / scale * a @ z + alpha * start
    return z


@transcription()
def gnn_hf(p, s):
    alpha, strength, a = 0.1, 0.5, renormalized(s)
    scale = alpha * strength + 1
    z = start = s.x / scale + strength / scale * (eye(s) - a) @ s.x
    for _ in range(10):
        z = (alpha * strength - alpha + 1) / scale * a @ z + alpha * start
    return z


@oracle(of="model", loops=False, settings={"rewire": {"name": "heat", "top": 4, "epsilon": 1e-12}}, adapt=both_ways)
def gdc(p, s):
    sparse = {"method": "topk", "k": 4, "dim": 0}
    transform = GDC(1, "sym", "col", {"method": "heat", "t": 5}, sparse)
    diffused = transform(Data(edge_index=s.index, edge_attr=torch.ones(len(s.src)).double(), num_nodes=len(s)))
    x = s.x
    for depth in range(2):
        weights = {"lin.weight": p[f"stack.{depth}.{SENT}"], "bias": p[f"stack.{depth}.{BIAS}"]}
        layer = pyg.GCNConv(p.width, p.width, normalize=False)
        x = call(layer, weights, x.relu() if depth else x, diffused.edge_index, diffused.edge_attr)
    return x


@transcription(
    of="model", settings={"layers": 1, "rewire": {"name": "pagerank", "top": 4, "epsilon": 1e-10}}, adapt=both_ways
)
def pprgo(p, s):
    ranks = 0.25 * torch.linalg.inv(eye(s) - 0.75 * by_rows(s.matrix()))
    return (ranks * (ranks >= ranks.topk(4, 1).values[:, -1:])) @ encoded(p, s).relu()


@transcription(loops=False, settings={"layer": {"channels": {"name": "heads", "count": 5}}})
def cayleynet(p, s):
    """Of order 2, so that one power starts from another."""
    zoomed = p["propagation.0.zoom"] * laplacian(s)
    system = zoomed + 1j * eye(s)
    diagonal = system.diag()
    own, *parts = p[SENT].chunk(5)
    y, total = s.x + 0j, s.x @ own.T
    for real, imaginary in zip(parts[::2], parts[1::2], strict=True):
        y = b = (zoomed - 1j * eye(s)) @ y / diagonal[:, None]
        for _ in range(2):
            y = b - (system - diagonal.diag()) @ y / diagonal[:, None]
        total = total + 2 * (y @ (real - 1j * imaginary).T / 2).real
    return (total + p[BIAS]).relu()


@transcription()
def pan(p, s):
    paths = sum((-energy).exp() * s.matrix().matrix_power(n) for n, energy in enumerate(p["propagation.0.energies"]))
    return (normalized(paths) @ s.x @ p[SENT].T + p[BIAS]).relu()


@transcription(of="model", settings={"layers": 1, "hidden": 14})
def fsgnn(p, s):
    p = p.under("stack.0")
    operators = [eye(s), *(a.matrix_power(k) for a in (normalized(s.matrix()), renormalized(s)) for k in (1, 2, 3))]
    weights = torch.cat([p[f"message.{group}.map.weight"] for group in range(2)]).chunk(7)
    channels = [operator @ s.x @ weight.T for operator, weight in zip(operators, weights, strict=True)]
    shares = p["before_mix.logits"].softmax(0)
    selected = [
        share * x / x.norm(dim=1, keepdim=True).clamp(min=1e-12) for share, x in zip(shares, channels, strict=True)
    ]
    return (torch.cat(selected, 1) + p[BIAS]).relu()


@transcription(of="model", settings={"layers": 1})
def bwgnn(p, s):
    p, half = p.under("stack.0"), laplacian(s) / 2
    wavelets = [half.matrix_power(k) @ (eye(s) - half).matrix_power(2 - k) / beta(k + 1, 3 - k) for k in range(3)]
    bands = torch.cat([wavelet @ shared_mlp(p, s.x).relu() for wavelet in wavelets], 1)
    return (p.linear("update.map", bands) + p[BIAS]).relu()


@transcription(loops=False)
def acm_gcn(p, s):
    low = by_rows(s.matrix() + eye(s))
    filters = low, eye(s) - low, eye(s)
    channels = [(operator @ p.linear(f"message.{k}.map", s.x)).relu() for k, operator in enumerate(filters)]
    scores = torch.stack([h @ vector for h, vector in zip(channels, p["mix.vectors"], strict=True)], 1).sigmoid()
    shares = (scores / 3 @ p["mix.coupling"]).softmax(1)
    return 3 * sum(shares[:, k, None] * h for k, h in enumerate(channels)) + p[BIAS]


@transcription(of="model")
def adagnn(p, s):
    h = s.x
    for depth in range(3):
        h = h - (eye(s) - renormalized(s)) @ h @ p[f"stack.{depth}.message.0.scales"][0].diag()
        if depth == 0:
            h = (p.linear("stack.0.update.map", h) + p[f"stack.0.{BIAS}"]).relu()
    return h


@transcription(of="model")
def spectral_cf(p, s):
    states = [encoded(p, s)]
    for depth in range(2):
        filtered = (2 * eye(s) - by_rows(s.matrix())) @ states[-1]
        states.append((p.linear(f"stack.{depth}.update.map", filtered) + p[f"stack.{depth}.{BIAS}"]).sigmoid())
    return torch.cat(states, 1)


def run_recurrence(p, s, combine):
    """Starts from two states of zeros. `combine` takes the propagated last state, and the one before it."""
    initial = encoded(p, s).relu()
    last = before = torch.zeros_like(initial)
    for depth in range(4):
        share = p[f"stack.{depth}.ego.weight" if depth else "stack.0.propagation.0.coefficient"]
        strength = math.log(0.5 / max(depth, 1) + 1)
        mapping = (1 - strength) * torch.eye(p.width).double() + strength * p[f"stack.{depth}.update.map.weight"].T
        before, last = last, ((combine(renormalized(s) @ last, before) + share * initial) @ mapping).relu()
    return last


@transcription(of="model", settings={"layers": 3}, std=0.6)
def horner_gcn(p, s):
    return run_recurrence(p, s, lambda propagated, before: propagated)


@transcription(of="model", settings={"layers": 3}, std=0.6)
def clenshaw_gcn(p, s):
    return run_recurrence(p, s, lambda propagated, before: 2 * propagated - before)


@transcription()
def evennet(p, s):
    return sum(w * (eye(s) - laplacian(s)).matrix_power(2 * k) for k, w in enumerate(p["propagation.0.theta"])) @ s.x


def spread_roots(layer):
    """Most lie near 1, so that the terms stay of one size. One lies below the least that a root may be."""
    roots = layer.propagation[0].roots.data
    roots.abs_().add_(0.6)
    roots[0, 0] = -1


@transcription(prepare=spread_roots)
def favardgnn(p, s):
    alpha, gamma, roots = (
        p["propagation.0.weights"],
        p["propagation.0.shifts"],
        p["propagation.0.roots"].clamp(min=0.01),
    )
    x = [0, s.x / roots[0]]
    for k in range(10):
        x.append(((eye(s) - laplacian(s)) @ x[-1] - gamma[k] * x[-1] - roots[k] * x[-2]) / roots[k + 1])
    return sum(weight * term for weight, term in zip(alpha, x[1:], strict=True))


@transcription(settings={"layer": {"channels": {"name": "hops", "degree": 6}}})
def optbasisgnn(p, s):
    """Each feature's basis is the QR factor of its Krylov matrix, which no recurrence goes into."""
    columns = []
    for x, alpha in zip(s.x.T, p["propagation.0.weights"].T, strict=True):
        q, r = torch.linalg.qr(torch.stack([(eye(s) - laplacian(s)).matrix_power(k) @ x for k in range(7)], 1))
        columns.append(len(s) ** 0.5 * (q * r.diag().sign()) @ alpha)
    return torch.stack(columns, 1)


@transcription(settings={"layer": {"channels": {"name": "hops", "degree": 32}}})
def g2cn(p, s):
    """The Gaussians themselves, which the interpolation meets at this degree."""
    bands = [response(s, lambda values, centre=centre: np.exp(-8 * (values - centre) ** 2)) for centre in (0, 2)]
    filtered = sum(weight * band for weight, band in zip(p["propagation.0.theta"], bands, strict=True)) @ s.x
    return (filtered @ p[SENT].T + p[BIAS]).relu()


@oracle(loops=False, package=SIGNED_DIRECTED)
def msgnn(p, s):
    """The oracle's messages run against its edges."""
    import_oracle(f"{SIGNED_DIRECTED}.utils.general.get_magnetic_signed_Laplacian")
    layer = import_oracle(f"{SIGNED_DIRECTED}.nn.general.MSConv").MSConv(p.width, p.width // 2, 1, 0.25, False)
    weights = {"weight": p[SENT].unflatten(0, (2, -1)).mT, "bias": p["update.bias"]}
    parts = call(layer, weights, s.x, s.x, s.index.flip(0), s.feat[:, 0].sign())
    return torch.cat(import_oracle(f"{SIGNED_DIRECTED}.nn.directed.complex_relu").complex_relu_layer()(*parts), 1)


def import_aggregation(name):
    import_oracle(f"{SIGNED_DIRECTED}.nn.general.conv_base")
    return getattr(import_oracle(f"{SIGNED_DIRECTED}.nn.{name}"), name.split(".")[-1])


@oracle(of="model", settings={"layers": 1}, package=SIGNED_DIRECTED)
def dimpa(p, s):
    towers = p.under("stack.0"), p.under("stack.1")
    weights = {key: tower["propagation.0.theta"][:, None] for key, tower in zip(("_w_s", "_w_t"), towers, strict=True)}
    inputs = [shared_mlp(tower, s.x) for tower in towers]
    return call(
        import_aggregation("directed.DIMPA")(2, 0.5), weights, *inputs, s.index, torch.ones(len(s.src)).double()
    )


@oracle(of="model", settings={"layers": 1}, loops=False, package=SIGNED_DIRECTED)
def simpa(p, s):
    """The oracle's messages run against its edges."""
    towers = p.under("stack.0"), p.under("stack.1")
    weights = {
        key: tower["propagation.0.weights"][:, None] for key, tower in zip(("_w_p", "_w_n"), towers, strict=True)
    }
    edges = []
    for kept in (s.feat[:, 0] > 0, s.feat[:, 0] < 0):
        edges += [s.index.flip(0)[:, kept], torch.ones(int(kept.sum())).double()]
    inputs = [shared_mlp(tower, s.x) for tower in towers]
    return call(import_aggregation("signed.SIMPA")(2, 0.5), weights, *edges, *inputs)


_SHORT_AND_LONG = [{"name": "higher_terms", "operator": "laplacian"}, {"name": "long_diffusion", "top": 6}]


@transcription(settings={"layer": {"propagation": _SHORT_AND_LONG}})
def lanczosnet(p, s):
    affinity = eye(s) - laplacian(s)
    values, vectors = torch.linalg.eigh(affinity)
    largest = values.abs().argsort()[-6:]
    values, vectors = values[largest], vectors[:, largest]
    filters = p.mlp("propagation.1.mlp", torch.stack([values**scale for scale in (5, 10, 15)], 1))
    operators = [affinity.matrix_power(k) for k in (1, 2, 3)] + [vectors @ g.diag() @ vectors.T for g in filters.T]
    weight = torch.cat([*p[SENT].chunk(3), *p["message.1.map.weight"].chunk(3)], 1)
    return (torch.cat([operator @ s.x for operator in operators], 1) @ weight.T + p[BIAS]).relu()


@transcription()
def specformer(p, s):
    own = p.under("propagation.1")
    values, vectors = torch.linalg.eigh(laplacian(s))
    angles = torch.stack([100 * values / 10_000 ** (2 * i / 32) for i in range(16)], 1)
    z = own.linear("embed", torch.cat([values[:, None], angles.sin(), angles.cos()], 1))
    queries, keys, sent = (part.chunk(2, 1) for part in own.linear("project", own.norm("norms.0", z)).chunk(3, 1))
    heads = [(q @ k.T / 4).softmax(1) @ v for q, k, v in zip(queries, keys, sent, strict=True)]
    z = z + own.linear("out", torch.cat(heads, 1))
    z = z + own.mlp("feed", own.norm("norms.1", z), torch.nn.functional.gelu)
    bases = [eye(s), *(vectors @ g.diag() @ vectors.T for g in own.linear("decode", z).T)]
    scales = torch.cat([p["message.0.scales"], p["message.1.scales"]])
    filtered = sum(basis @ s.x * scale for basis, scale in zip(bases, scales, strict=True))
    return (p.linear("update.map", filtered) + p[BIAS]).relu()
