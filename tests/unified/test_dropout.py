"""Dropout inside a propagation: on the entries of P, and on messages that have been scored."""

import pytest
import torch

from unified import Graph, LayerSpec, Model, ModelConfig, UnifiedLayer

NODES = 40
RATE = 0.25
ONE_HOP = {
    "symmetric": {"propagation": {"name": "symmetric", "dropout": RATE}},
    "attention": {"propagation": {"name": "attention", "dropout": RATE}},
    "polynomial": {
        "channels": {"name": "hops", "degree": 1},
        "propagation": {"name": "polynomial", "coefficients": "last", "dropout": RATE},
    },
}


@pytest.fixture
def graph():
    torch.manual_seed(0)
    src, dst = (torch.rand(NODES, NODES) < 0.5).fill_diagonal_(False).nonzero().T
    return Graph.from_edges(src, dst, NODES)


@pytest.mark.parametrize("name", ONE_HOP)
def test_an_entry_is_dropped_or_scaled_up_in_training_alone(graph, name):
    layer = UnifiedLayer(LayerSpec.of(message="identity", update="sum", **ONE_HOP[name]), NODES, NODES)
    whole = layer.eval()(graph, torch.eye(NODES))
    dropped = layer.train()(graph, torch.eye(NODES))
    is_kept = dropped != 0
    torch.testing.assert_close(dropped, is_kept * whole / (1 - RATE))
    assert is_kept.sum() / whole.count_nonzero() == pytest.approx(1 - RATE, abs=0.06)
    assert 0 < is_kept.diagonal().sum() < NODES


def test_messages_are_dropped_after_they_are_scored(graph):
    propagation = {"name": "attention", "message_dropout": RATE}
    layer = UnifiedLayer(LayerSpec.of(propagation=propagation, message="identity", update="sum"), NODES, NODES)
    whole = layer.eval()(graph, torch.eye(NODES))
    dropped = layer.train()(graph, torch.eye(NODES))
    is_sent = dropped.any(0)
    torch.testing.assert_close(dropped, is_sent * whole / (1 - RATE))
    assert 0 < is_sent.sum() < NODES


def test_a_filter_with_dropout_is_not_applied_once_and_for_all():
    assert Model("sgc", 8, 3).has_hop_features
    assert not Model(ModelConfig(name="sgc", layer=ONE_HOP["polynomial"]), 8, 3).has_hop_features
