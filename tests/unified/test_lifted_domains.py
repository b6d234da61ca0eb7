"""What the higher-order domains promise beyond their architectures' references."""

from dataclasses import replace

import pytest
import torch

from tests.unified.samples import batched, model_for, randomized, sample
from unified import LayerError
from unified.operations.rewiring import with_hyperedges


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["hnhn", "hyper_attention", "hypergcn"])
def test_given_hyperedges_may_come_in_any_order_and_leave_numbers_and_nodes_out(name):
    one, other = sample(name, 5, 6), sample(name, 4, 5)
    model = randomized(model_for(name, one, norm="graph"))
    nodes, hyperedges = torch.tensor([[5, 6, 8, 0, 1, 2, 2, 3], [0, 0, 0, 2, 2, 2, 5, 5]])
    both = batched(one, other)
    together = model(with_hyperedges(both.graph(), nodes, hyperedges), both.x)
    alone = model(with_hyperedges(one.graph(), nodes[3:], torch.tensor([1, 1, 1, 0, 0])), one.x)
    torch.testing.assert_close(together[:5], alone)
    assert (alone - one.run(model)).abs().max() > 1e-3


def test_a_layer_that_updates_its_types_in_turn_leaves_its_input_as_it_was():
    given = sample("hnhn")
    model = model_for("hnhn", given)
    graph, h = model.encode(given.graph(), {"node": given.x})
    before = dict(h)
    assert model.layers[0](graph, h)["hyperedge"].abs().max() > 0
    assert all(h[ntype] is before[ntype] for ntype in before)


def test_tied_farthest_pairs_do_not_depend_on_the_numbering():
    given = sample("hypergcn")
    given = replace(given, x=given.x[torch.arange(len(given)) % 3])
    model, order = randomized(model_for("hypergcn", given)), torch.randperm(len(given))
    torch.testing.assert_close(given.relabelled(order).run(model), given.run(model)[order])


@pytest.mark.parametrize(
    "slots", [{"domain": {"name": "oriented_simplices", "rank": 3}, "channels": "relations"}, {"propagation": "mean"}]
)
def test_other_layers_on_oriented_simplices_do_not_depend_on_the_numbering(slots):
    given = sample("scone", nodes=8, edges=60)
    model, order = randomized(model_for("scone", given, layer=slots), 0.3), torch.randperm(len(given))
    embeddings = given.run(model.embed)
    assert embeddings[:, -1].abs().max() > 0  # There are simplices of the highest rank.
    torch.testing.assert_close(given.relabelled(order).run(model.embed), embeddings[order])


@pytest.mark.parametrize(
    "settings",
    [{"layer": {"update": "activation"}}, {"layer": {"ego": {"name": "linear", "bias": True}}}, {"norm": "layer"}],
)
def test_what_would_read_an_orientation_is_refused(settings):
    with pytest.raises(LayerError, match="cochains"):
        model_for("scone", sample("scone"), **settings)
