"""The results of the equation, as tools: support, Kronecker rank and frequency response."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.architectures import each_architecture
from tests.unified.samples import HEADS, WIDTH, model_for, randomized, sample
from unified import ZOO, Graph, LayerError, LayerSpec, UnifiedLayer, ops
from unified.analysis import anatomy
from unified.analysis.kronecker import Reduced, obstacle
from unified.analysis.response import responses
from unified.analysis.signals import dirichlet_energy, effective_rank, sensitivity


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@each_architecture(lambda name: ZOO[name].layer.domain["name"] in ("nodes", "typed_nodes", "points"))
def test_the_jacobian_lies_within_the_declared_support(name):
    given = sample(name, nodes=24, edges=26, width=5)
    model, reads_other_nodes = randomized(model_for(name, given)), []
    for step in {step.layer: step for step in model.steps}.values():
        layer, edge_width = step.layer, step.layer.domain.schema.edge_width
        graph = replace(given, feat=torch.randn(len(given.src), edge_width).double() if edge_width else None).graph()
        x, h0 = (torch.randn(24, width).double() for width in (layer.in_width, model.widths[step.initial]))
        out = given.joined(layer(graph, given.by_type(x.requires_grad_()), given.by_type(h0)))
        if layer.edge_state_width and given.is_b is None:  # An edge's new state counts as its destination's.
            _, edge_states = layer(graph, {graph.ntype: x}, h0).values()
            out = torch.cat([out, ops.aggregate(graph.edges.by_edge, edge_states)], 1)
        gradient = partial(torch.autograd.grad, inputs=x, retain_graph=True, materialize_grads=True)
        depends = torch.stack([gradient(row @ torch.randn_like(row))[0] for row in out]).ne(0).any(2)
        declared = anatomy.support(layer, graph)
        assert not (depends & ~declared).any()
        assert bool(declared.all()) == layer.global_support
        reads_other_nodes.append(depends.fill_diagonal_(False).any())
    assert any(reads_other_nodes)


@each_architecture()
def test_the_slots_tell_the_catalogues_family(name):
    found = [family for layer in model_for(name, sample(name)).layers for family in anatomy.families(layer)]
    # The catalogue files these by their papers, and the equation by their operators.
    by_operator = {"arma": "spatial", "mixhop": "spectral", "diffusion_conv": "spectral"}
    by_operator |= dict.fromkeys(("gdc", "pprgo"), "spatial")  # Their filter is the rewiring, and no slot.
    assert by_operator.get(name, ZOO[name].family) in found


def layer_of(**slots):
    return randomized(UnifiedLayer(LayerSpec.of(**slots), 5, 6, heads=3))


def explicit_rank(layer, graph, count):
    """Of the whole operator, rearranged so that each Kronecker product is an outer product."""
    operator = torch.autograd.functional.jacobian(lambda x: layer(graph, x), torch.zeros(count, 5).double())
    return int(torch.linalg.matrix_rank(operator.permute(0, 2, 1, 3).reshape(count * count, -1), rtol=1e-9))


RANKS = [
    ({"propagation": "mean"}, 1, 1),
    ({"propagation": "mean", "ego": "linear"}, 2, 2),
    ({"propagation": ["mean", "mean", "mean"], "ego": "linear"}, 4, 2),
    ({"propagation": "symmetric", "channels": "heads", "mix": "concat"}, 3, 1),
    ({"propagation": "gaussian", "channels": "heads", "mix": "mean"}, 3, 3),
    ({"propagation": "polynomial", "channels": "hops", "ego": "linear"}, 4, 3),
    ({"propagation": "polynomial", "channels": "hops", "message": {"name": "linear", "tied": True}}, 3, 1),
    ({"propagation": ["polynomial", "symmetric"], "channels": ["hops", "one"]}, 4, 3),
]


@pytest.mark.parametrize(("slots", "channels", "rank"), RANKS, ids=str)
def test_the_rank_is_that_of_the_explicit_operator(slots, channels, rank):
    given, layer = sample("gcn", width=5), layer_of(**slots, update="sum")
    reduced = Reduced(layer, given.graph())
    assert (reduced.channels, reduced.rank, len(reduced.weights)) == (channels, rank, rank)
    assert explicit_rank(layer, given.graph(), len(given)) == rank
    torch.testing.assert_close(reduced(given.x), layer(given.graph(), given.x))


@pytest.mark.parametrize("way", ["split", "duplicated"])
def test_splitting_or_duplicating_a_channel_changes_neither_the_rank_nor_the_result(way):
    given, layer = sample("gcn", width=5), layer_of(propagation=["mean", "adjacency"], ego="linear")
    more, weight = layer_of(propagation=["mean", "adjacency", "mean"], ego="linear"), layer.message[0].map.weight
    part = torch.randn_like(weight) if way == "split" else weight / 2
    more.load_state_dict(layer.state_dict() | {"message.0.map.weight": weight - part, "message.2.map.weight": part})
    one, other = (Reduced(own, given.graph()) for own in (layer, more))
    assert (one.channels, one.rank, other.channels, other.rank) == (3, 3, 4, 3)
    torch.testing.assert_close(other(given.x), layer(given.graph(), given.x))


def test_the_rank_depends_on_the_graph():
    ring = torch.arange(9)
    regular = Graph.from_edges(torch.cat([ring, ring.roll(1)]), torch.cat([ring.roll(1), ring]), 9)
    layer = layer_of(propagation=["mean", "adjacency"])
    assert (Reduced(layer, regular).rank, Reduced(layer, sample("gcn").graph()).rank) == (1, 2)


@each_architecture(lambda name: ZOO[name].layer.domain["name"] in ("nodes", "typed_nodes", "points"))
def test_every_layer_is_reduced_to_the_same_result_or_refused(name):
    given = sample(name)
    layer = randomized(model_for(name, given)).layers[-1]
    if obstacle(layer):
        assert name not in ("gcn", "sage", "gin", "gcnii", "chebnet", "gprgnn", "monet", "arma", "spectral_cnn")
        with pytest.raises(LayerError, match="not linear and additive"):
            Reduced(layer, given.graph())
        return
    x = torch.randn(len(given), layer.in_width).double()
    torch.testing.assert_close(Reduced(layer, given.graph())(x, given.x), layer(given.graph(), x, given.x))


@pytest.mark.parametrize("name", ["appnp", "gprgnn", "bernnet", "chebnetii", "lightgcn"])
def test_a_filter_scales_each_eigenvector_by_its_response(name):
    given = sample(name, edges=60, loops=False)
    linked = torch.arange(len(given))
    src, dst = torch.cat([given.src, linked]), torch.cat([given.dst, linked.roll(1)])
    given = replace(given, src=torch.cat([src, dst]), dst=torch.cat([dst, src]), feat=None)
    layer = randomized(UnifiedLayer(name, len(given), WIDTH, heads=HEADS))
    (about,) = responses(layer, np.zeros(1))
    matrix = given.matrix() + torch.eye(len(given)) * (about["laplacian"] == "L_ref")
    scale = matrix.sum(1) ** -0.5
    frequencies, vectors = torch.linalg.eigh(torch.eye(len(given)) - scale[:, None] * matrix * scale)
    response = torch.tensor(responses(layer, frequencies.numpy())[0]["response"], dtype=torch.double)
    torch.testing.assert_close(layer(given.graph(), vectors), vectors * response, atol=1e-6, rtol=0)


def test_energy_and_rank_of_worked_cases():
    h, ends = torch.tensor([[1.0, 0], [5, 0], [0, 2]]), (torch.tensor([0, 1]), torch.tensor([1, 2]))
    assert dirichlet_energy(h, *ends) == pytest.approx(0.5)
    assert [effective_rank(own) for own in (torch.eye(4), torch.ones(9, 3), torch.zeros(2, 2))] == pytest.approx(
        [4, 1, 0]
    )


def test_sensitivity_on_a_ring_is_binomial():
    ring = torch.arange(12)
    graph = Graph.from_edges(torch.cat([ring, ring.roll(1)]), torch.cat([ring.roll(1), ring]), 12)
    model = model_for("lightgcn", replace(sample("gcn"), feat=None), layers=4, jumping="last", encoder="auto")
    found = sensitivity(model, graph, {"node": torch.randn(12, WIDTH).double()}, 3)
    assert [row["share"] for row in found] == pytest.approx([6 / 16, 0, 8 / 16, 0, 2 / 16])
