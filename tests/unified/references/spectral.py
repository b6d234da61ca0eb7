"""The references of the spectral family."""

import math

import numpy as np
import torch
import torch_geometric.nn as pyg
from scipy.interpolate import BSpline
from scipy.special import eval_jacobi

from tests.unified.references.common import BIAS, SENT, by_term, call, eye, normalized, renormalized
from tests.unified.references.registry import oracle, transcription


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
    hops = torch.cat([renormalized(s).matrix_power(k) @ s.x @ weight.T for k, weight in enumerate(p[SENT].chunk(4))], 1)
    return (
        p.linear("update.second", (p.linear("update.first", hops) + p["update.inner.bias"]).relu())
        + p["update.outer.bias"]
    ).relu()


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
