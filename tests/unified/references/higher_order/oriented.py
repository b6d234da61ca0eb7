"""The references of the networks on oriented simplices.

They orient each simplex at random, so they also show that our results do not depend on the orientations.
"""

import random
from contextlib import contextmanager
from itertools import combinations

import networkx as nx
import torch
from torch.nn.functional import leaky_relu

from tests.unified.references.common import W, call
from tests.unified.references.higher_order.common import encode, layers, simple, softmax_within
from tests.unified.references.registry import import_oracle, oracle, transcription
from tests.unified.samples import HEADS

SCALE = 0.25


def boundary_matrix(faces, simplices):
    """A face has the sign (-1)^i if it leaves out node i, times that of the permutation to its own order."""
    matrix = torch.zeros(len(faces), len(simplices)).double()
    rows = {frozenset(face): row for row, face in enumerate(faces)}
    for column, simplex in enumerate(simplices):
        for i in range(len(simplex)):
            rest = simplex[:i] + simplex[i + 1 :]
            row = rows[frozenset(rest)]
            swaps = sum(faces[row].index(u) > faces[row].index(v) for u, v in combinations(rest, 2))
            matrix[row, column] = (-1) ** (i + swaps)
    return matrix


@contextmanager
def in_float64():
    """topomodelx makes its tensors in the default type."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def run_on_simplices(p, s, compute, orient=None):
    """`compute(weights, states, boundaries)` gives each rank's next states, before their activation.

    `boundaries[r]` is B_r, from rank r to rank r - 1. B_0 and B_3 are empty.
    """
    rng = random.Random(0)
    orient = orient or (lambda nodes: rng.sample(nodes, len(nodes)))
    cliques = sorted(map(sorted, nx.enumerate_all_cliques(simple(s))))
    ranks = [[orient(clique) for clique in cliques if len(clique) == size] for size in (1, 2, 3)]
    assert len(ranks[2]) > 3
    b = [torch.zeros(0, len(s)).double(), *map(boundary_matrix, ranks[:2], ranks[1:])]
    b.append(torch.zeros(len(ranks[2]), 0).double())
    h = encode(p, s.x).relu()
    states = [h, b[1].T @ h, torch.stack([(h[v] - h[u]) * (h[w] - h[u]) * (h[w] - h[v]) for u, v, w in ranks[2]])]
    for own, close in layers(p, torch.tanh):
        with in_float64():
            states = list(map(close, compute(own, states, b)))
    shares = [torch.tensor([[node in cell for cell in cells] for node in range(len(s))]).double() for cells in ranks]
    return torch.cat([states[0], shares[1] @ states[1].abs() / 2, shares[2] @ states[2].abs() / 3], 1)


def laplacians(b, rank):
    """The lower and the upper one."""
    return b[rank].T @ b[rank], b[rank + 1] @ b[rank + 1].T


def matrix_into(own, group, rank, first_rank):
    """A group's W for a rank, [in, out]. Its relations lead to two ranks from `first_rank`; the third gets zeros."""
    if rank - first_rank not in (0, 1):
        return torch.zeros(W, W).double()
    return own[f"message.{group}.{rank - first_rank}.map.weight"].T


def ego_matrix(own, rank):
    return own[f"ego.{rank}.map.weight"].T


@transcription(of="model")
def snn(p, s):
    def compute(own, states, b):
        for rank, x in enumerate(states):
            hodge = SCALE * sum(laplacians(b, rank))
            weights = [ego_matrix(own, rank), *(own[f"message.{k}.{rank}.map.weight"].T for k in range(2))]
            yield sum(hodge.matrix_power(k) @ x @ weight for k, weight in enumerate(weights))

    return run_on_simplices(p, s, compute)


@oracle(of="model", package="topomodelx")
def scnn(p, s):
    layer = import_oracle("topomodelx.nn.simplicial.scnn_layer").SCNNLayer(W, W, 2, 2)

    def compute(own, states, b):
        for rank, x in enumerate(states):
            powers = [matrix_into(own, group, rank, first) for group, first in enumerate((1, 1, 0, 0))]
            weights = {"weight": torch.stack([ego_matrix(own, rank), *powers], 2)}
            yield call(layer, weights, x, *(SCALE * laplacian for laplacian in laplacians(b, rank)))

    return run_on_simplices(p, s, compute)


@oracle(of="model", package="topomodelx")
def sccnn(p, s):
    layer = import_oracle("topomodelx.nn.simplicial.sccnn_layer").SCCNNLayer([W] * 3, [W] * 3, 1, 2)
    orders = [("ego", 3, 4, 5), (0, 1, "ego", 2, 3, 4, 5), ("ego", 2, 0, 1)]  # Our groups, as the oracle lists them.

    def compute(own, states, b):
        weights = {
            f"weight_{rank}": torch.stack(
                [ego_matrix(own, rank) if k == "ego" else matrix_into(own, k, rank, int(k < 3)) for k in order], 2
            )
            for rank, order in enumerate(orders)
        }
        operators = [laplacians(b, 0)[1], *laplacians(b, 1), laplacians(b, 2)[0]]
        return call(layer, weights, states, [SCALE * matrix for matrix in operators], [SCALE * b[1], SCALE * b[2]])

    return run_on_simplices(p, s, compute)


@oracle(of="model", package="topomodelx")
def scone(p, s):
    layer = import_oracle("topomodelx.nn.simplicial.scone_layer").SCoNeLayer(W, W, update_func=None)

    def compute(own, states, b):
        for rank, x in enumerate(states):
            matrices = matrix_into(own, 0, rank, 1), ego_matrix(own, rank), matrix_into(own, 1, rank, 0)
            yield call(layer, {f"weight_{k}": matrix for k, matrix in enumerate(matrices)}, x, b[rank], b[rank + 1])

    return run_on_simplices(p, s, compute)


@transcription(of="model")
def simplicial_attention(p, s):
    def attend(own, name, laplacian, x):
        sent = own.linear(f"message.{name}.map", x)
        src, dst = (sent @ own[f"propagation.{name}.{end}"].flatten() for end in ("src", "dst"))
        attention = softmax_within(laplacian, leaky_relu(dst[:, None] + src, 0.2))
        return sum(attention.matrix_power(k) @ part for k, part in enumerate(sent.chunk(HEADS, 1), 1))

    def compute(own, states, b):
        for rank, x in enumerate(states):
            lower, upper = laplacians(b, rank)
            harmonic = (torch.eye(len(x)) - 0.1 * (lower + upper)).matrix_power(5)
            total = harmonic @ own.linear(f"message.2.{rank}.map", x)
            total = total + (attend(own, f"0.{rank - 1}", lower, x) if rank else 0)
            yield total + (attend(own, f"1.{rank}", upper, x) if rank < 2 else 0)

    return run_on_simplices(p, s, compute, orient=sorted)
