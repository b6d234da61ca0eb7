"""What the references do not reach: a long or bidirectional LSTM, repeated eigenvalues, and forms for typed graphs."""

import pytest
import torch
from torch import nn

from tests.unified.references.common import call
from tests.unified.samples import WIDTH, Sample, model_for, randomized, sample
from unified import Graph, LayerSpec, Model, ModelConfig, UnifiedLayer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_bidirectional_lstm_averages_over_evenly_spaced_neighbours():
    propagation = {"name": "lstm", "bidirectional": True, "output": "mean", "longest": 3}
    layer = randomized(UnifiedLayer(LayerSpec.of(propagation=propagation, message="identity", update="sum"), 2, 2))
    # The states lie on a line, so any projection puts them in this order or its reverse.
    x = torch.linspace(-1, 1, 9).double()[:, None] * torch.tensor([1.0, 0.0])
    found = layer(Graph.from_edges(torch.randperm(9), torch.zeros(9, dtype=torch.long), 9), x)
    weights = {
        f"{name}_l0{suffix}": weight
        for cell, suffix in zip(layer.propagation[0].cells, ("", "_reverse"), strict=True)
        for name, weight in cell.named_parameters()
    }
    means = [call(nn.LSTM(2, 1, bidirectional=True), weights, x[read])[0].mean(0) for read in ([1, 4, 7], [7, 4, 1])]
    assert any(torch.allclose(found[0], mean) for mean in means)
    assert not found[1:].any()


def test_only_training_redraws_the_order_of_an_lstm():
    given = sample("sage_lstm")
    model = model_for("sage_lstm", given, dropout=0.0)
    first = given.run(model)
    model.set_step(5)
    assert torch.equal(given.run(model), first)
    assert not torch.allclose(given.run(model.train()), first)


def test_a_repeated_eigenvalue_does_not_make_directions_depend_on_the_order_of_the_nodes():
    ring = torch.arange(6)
    given = Sample(torch.randn(6, 5).double(), torch.cat([ring, ring.roll(1)]), torch.cat([ring.roll(1), ring]))
    model, order = randomized(model_for("dgn", given)), torch.tensor([3, 1, 0, 5, 2, 4])
    torch.testing.assert_close(given.relabelled(order).run(model), given.run(model)[order])


@pytest.mark.parametrize("name", ["ggnn", "film"])
def test_on_a_typed_graph_each_relation_has_its_own_message(name):
    given = sample("rgcn")
    schema = given.graph().schema
    model = Model(ModelConfig(name=name, hidden=WIDTH).for_schema(schema), WIDTH, 3, schema).double()
    given.run(model).sum().backward()
    assert len(model.layers[0].message[0]) == len(schema.relations)
    assert all(message.map.weight.grad.any() for message in model.layers[0].message[0])
