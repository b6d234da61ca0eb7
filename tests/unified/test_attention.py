"""What the references of the attention family do not reach: a training loss, and the ages of a store's edges."""

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch.func import functional_call

from sampling.data.time_inputs import TimeInputs
from sampling.neighbors.history import _encode_ages
from tests.unified.references.attention import supergat_weights
from tests.unified.samples import HEADS, WIDTH, Weights, randomized
from unified import Graph, LayerSpec, Schema, UnifiedLayer, collect_losses


def test_the_attention_loss_of_supergat_equals_its_oracles():
    """On a ring every node has three edges, with its loop. All six others are negatives, and so weigh twice as much."""
    torch.manual_seed(0)
    nodes = torch.arange(7)
    ring = torch.stack([nodes.repeat(2), torch.cat([nodes.roll(1), nodes.roll(-1)])])
    x = torch.randn(7, WIDTH).double()
    propagation = {"name": "supervised_attention", "negative_ratio": 2}
    layer = UnifiedLayer(
        LayerSpec.of(channels="heads", propagation=propagation, mix="concat"), WIDTH, WIDTH, heads=HEADS
    )
    with collect_losses() as losses:
        randomized(layer).train()(ring, x)
    oracle = pyg.SuperGATConv(WIDTH, WIDTH // HEADS, HEADS).double()
    other_pairs = (nodes[:, None] != nodes).nonzero().T
    functional_call(oracle, supergat_weights(Weights(layer)), (x, ring, other_pairs))
    ours, theirs = losses.total(), oracle.get_attention_loss().float()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.message[0].map.weight) for loss in (ours, theirs)))


def test_the_time_encoding_is_of_the_ages_that_a_run_gives_its_edges():
    inputs = TimeInputs(
        strict=True, span=1000, timed_types=[], timed_relations=[0], stored_edge_width=2, sees_held_out=False
    )
    ages = np.array([0, 0.01, 3, 700])
    features = np.zeros((5, inputs.edge_width), np.float32)  # The last edge has no time.
    _encode_ages(ages, inputs.span, features, inputs.stored_edge_width)
    layer = UnifiedLayer("tgat", 4, 4, schema=Schema(edge_width=inputs.edge_width, edge_recency=inputs.edge_recency))
    encoding = layer.message[0].edge_inputs
    seen = []
    encoding.register_forward_hook(lambda *call: seen.append(call[-1]))
    layer(Graph.from_edges(torch.arange(5), torch.arange(5), 5, feat=torch.from_numpy(features)), torch.ones(5, 4))
    expected = (torch.from_numpy(ages / inputs.span)[:, None] * encoding.frequencies).cos().float()
    torch.testing.assert_close(seen[0][:4, inputs.edge_width :], expected, atol=2e-3, rtol=0)
    assert not seen[0][4].any()
