"""The modules that go with any family, against torch-geometric, networkx and plain matrices."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from scipy.optimize import brentq
from scipy.special import spherical_jn
from torch_geometric.data import Data
from torch_geometric.transforms import AddRandomWalkPE

from tests.unified.samples import RELATIONS, batched, model_for, randomized, sample
from unified import Graph, LayerError, Model
from unified.operations import between, encodings, pooling, rewiring
from unified.slots.geometry import spherical_bessel


@pytest.fixture
def given():
    torch.manual_seed(0)
    return batched(sample("gcn", 6, 12), sample("gcn"))


def matrix(edges):
    return (
        torch.zeros(edges.num_dst, edges.num_src)
        .double()
        .index_put((edges.targets, edges.sources), edges.weights().double(), accumulate=True)
    )


def test_encodings():
    club = nx.karate_club_graph()
    index = torch.tensor(list(nx.disjoint_union(nx.path_graph(3), club).to_directed().edges)).T
    graph = Graph.from_edges(*index, 37, batch=torch.tensor([0] * 3 + [1] * 34))
    walks = AddRandomWalkPE(5)(Data(edge_index=index, num_nodes=37)).random_walk_pe
    torch.testing.assert_close(encodings.random_walk(graph, 5).float(), walks)
    laplacian, vectors = (
        torch.tensor(nx.normalized_laplacian_matrix(club, weight=None).toarray()),
        encodings.laplacian(graph, 4),
    )
    torch.testing.assert_close(laplacian @ vectors[3:], vectors[3:] * torch.linalg.eigvalsh(laplacian)[1:5])
    torch.testing.assert_close(vectors.square().sum(0), torch.tensor([2.0, 2, 1, 1]).double())
    assert encodings.degree(graph, 20)[3:, :10].argmax(1).tolist() == [min(degree, 9) for _, degree in club.degree]


def test_dropping_edges_keeps_their_data():
    src, dst = torch.randint(50, (2, 4000))
    edges = rewiring.drop_edges(Graph.from_edges(src, dst, 50, feat=torch.stack([src, dst], 1)), 0.25).edges
    assert 2850 < len(edges.sources) < 3150 and edges.in_degree.sum() == len(edges.sources)
    assert torch.equal(edges.data["feat"], torch.stack([edges.sources, edges.targets], 1))


def test_diffusion_is_personalised_pagerank(given):
    a = given.matrix() + torch.diag(given.matrix().diag() == 0)
    step = 0.8 * a / torch.outer(a.sum(1), a.sum(1)).sqrt()
    series = sum(step.matrix_power(k) for k in range(150))
    torch.testing.assert_close(
        matrix(rewiring.diffusion(given.graph(), 0.2).edges), series / series.sum(1, keepdim=True), atol=1e-6, rtol=0
    )
    assert rewiring.diffusion(given.graph(), top=3).edges.counts.max() == 3


@pytest.mark.parametrize(("radius", "nearest"), [(1.5, None), (torch.inf, None), (torch.inf, 7), (1.5, 2)])
def test_radius_and_nearest_neighbour_graphs(given, radius, nearest):
    apart = (
        torch.cdist(given.pos, given.pos)
        .masked_fill(given.batch != given.batch[:, None], torch.inf)
        .fill_diagonal_(torch.inf)
    )
    expected = apart.isfinite() & (apart <= radius) & (apart.argsort(1).argsort(1) < (nearest or 99))
    assert torch.equal(matrix(rewiring.nearby(given.graph(), radius, nearest).edges), expected.double())


def test_an_expander_is_regular_and_mixes_fast_inside_each_graph():
    graph = Graph.from_edges(*torch.empty(2, 0, dtype=torch.long), 405, batch=torch.tensor([0] * 5 + [1] * 400))
    a = matrix(rewiring.with_expander(graph, 3).relations["node", "expander", "node"])
    assert (a.sum(1) == 6).all() and torch.equal(a, a.T) and not a[:5, 5:].any()
    assert torch.linalg.eigvalsh(a[5:, 5:])[-2] < 2 * 5**0.5 + 0.2  # Near the Ramanujan bound.


def test_meta_paths_and_given_hyperedges(given):
    typed = sample("han")
    (found,) = rewiring.meta_paths(typed.graph(), {"aba": RELATIONS[:2]}).relations.items()
    assert found[0] == ("a", "aba", "a") and torch.equal(
        matrix(found[1]), (typed.matrix(1) @ typed.matrix(0) > 0).double()[:7, :7]
    )
    members, model = (
        torch.tensor([[0, 1, 2, 2, 3], [0, 0, 0, 1, 1]]),
        randomized(model_for("hyper_conv", given, layers=1)),
    )
    conv, (layer,) = pyg.HypergraphConv(8, 8).double(), model.layers
    conv.lin.weight, conv.bias = layer.message[0].map.weight, layer.update.outer.bias
    torch.testing.assert_close(
        model.embed(rewiring.with_hyperedges(given.graph(), *members), given.x), conv(given.x, members)
    )


def test_norms(given):
    x, graph = given.x * 3 + 1, given.graph()
    ours, theirs = randomized(between.GraphNorm(8)), pyg.GraphNorm(8).double()
    theirs.weight, theirs.bias, theirs.mean_scale = ours.weight, ours.bias, ours.share
    torch.testing.assert_close(ours(x, graph, "node"), theirs(x, given.batch))
    torch.testing.assert_close(between.PairNorm(8)(x, graph, "node"), pyg.PairNorm()(x, given.batch))
    ours, theirs = between.BatchNorm(8).double(), torch.nn.BatchNorm1d(8).double()
    for training in (True, True, False):
        torch.testing.assert_close(ours.train(training)(x, graph, "node"), theirs.train(training)(x))
    torch.testing.assert_close(ours.train()(x[:1], graph, "node"), theirs(x[:1]))  # One row has no variance.


@pytest.mark.parametrize("jumping", ["concat", "sum", "mean", "max"])
def test_skips_a_virtual_node_and_jumping_knowledge(given, jumping):
    model = randomized(model_for("gcn", given, skip=True, virtual_node=True, norm="layer", jumping=jumping))
    states = [model.encoders[0](given.x)]
    for layer, after in zip(model.layers, model.between, strict=True):
        (norm,), (virtual,), x = after.norms, after.virtual, layer(given.graph(), states[-1])
        normed = torch.nn.functional.layer_norm(x, [8], norm.weight, norm.bias)
        states.append(states[-1] + normed + virtual.map(pyg.global_mean_pool(x, given.batch))[given.batch])
    expected = {
        "concat": torch.cat(states, 1),
        "sum": sum(states),
        "mean": sum(states) / 3,
        "max": pyg.JumpingKnowledge("max")(states),
    }
    torch.testing.assert_close(given.run(model.embed), expected[jumping])


@pytest.mark.parametrize("how", ["sum", "mean", "max", "attention"])
def test_graph_pooling(given, how):
    model = randomized(model_for("gin", given, pooling=how))
    pooled, (pool, model.pool) = given.run(model.embed), (model.pool, None)
    oracle = pyg.aggr.AttentionalAggregation(pool.score) if pool.score else pyg.aggr.MultiAggregation([how])
    torch.testing.assert_close(pooled, oracle(given.run(model.embed), given.batch))
    torch.testing.assert_close(pool(given.x, replace(given, batch=None).graph().segments("node")), oracle(given.x))


def test_top_k_and_dense_assignment(given):
    ours, theirs = pooling.TopK(8).double(), pyg.TopKPooling(8, 0.5).double()
    theirs.select.weight.data = ours.direction.data[None]
    (graph, x), (expected, index, *_) = ours(given.graph(), given.x), theirs(given.x, given.index, batch=given.batch)
    torch.testing.assert_close((x, matrix(graph.edges)), (expected, matrix(Graph.from_edges(*index, 10).edges)))
    ours = pooling.DenseAssignment(8, 3).double()
    graph, x = ours(given.graph(), given.x)
    expected, a, *_ = pyg.dense_diff_pool(given.x[6:], given.matrix()[6:, 6:], ours.assign(given.x[6:]))
    torch.testing.assert_close((x[3:], matrix(graph.edges)[3:, 3:]), (expected[0], a[0]))
    assert graph.segments("node").sizes.tolist() == [3, 3] and not matrix(graph.edges)[:3, 3:].any()


@pytest.mark.parametrize(
    ("name", "limit"), [("graphormer", 4096), ("grit", 512), ("spectral_cnn", 4096), ("ppgn", 512), ("kgnn", 512)]
)
def test_dense_operators_refuse_large_graphs(name, limit):
    with pytest.raises(LayerError, match=f"at most {limit:,} nodes, and one has {limit + 1:,}"):
        Model(name, 2, 2)(torch.tensor([[0], [1]]), torch.ones(limit + 1, 2))


def test_the_second_ring_of_a_huge_star_is_refused():
    spokes = torch.stack([torch.zeros(20_000, dtype=torch.long), torch.arange(1, 20_001)])
    with pytest.raises(LayerError, match="would list 400,020,000 walks"):
        Model("h2gcn", 2, 2)(torch.cat([spokes, spokes.flip(0)], 1), torch.ones(20_001, 2))


def test_the_bessel_modes_are_scipys():
    x = torch.linspace(0, 1, 20_001, dtype=torch.double)
    modes = spherical_bessel(x, 7, 6)
    np.testing.assert_allclose(torch.trapezoid(modes**2 * x[:, None, None] ** 2, x, dim=0), 1, atol=1e-6)
    np.testing.assert_allclose(modes[-1], 0, atol=1e-9)
    root = brentq(lambda z: spherical_jn(6, z), 8, 12)
    np.testing.assert_allclose(
        modes[:, 6, 0], 2**0.5 * spherical_jn(6, root * x.numpy()) / spherical_jn(7, root), atol=1e-5
    )
