"""The worked reductions in float32, on weighted graphs, and in both orders of sending and summing."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch_geometric.nn.attention import SGFormerAttention

from tests import dense
from tests.unified.references.transformer.large_graphs import projections
from tests.unified.samples import BACKENDS, Weights, needs_dgl
from unified import ZOO, Graph, LayerSpec, UnifiedLayer, ops

NODES, WIDTH, HEADS = 24, 8, 2


@pytest.fixture(params=BACKENDS, autouse=True)
def backend(request):
    torch.manual_seed(0)
    with ops.use_backend(request.param):
        yield


def random_edges():
    """Directed, with parallel edges, single self-loops, a node with no in-edges and an isolated one."""
    src, dst = torch.randint(NODES - 1, (80,)), torch.randint(NODES - 2, (80,))
    src, dst = src[src != dst], dst[src != dst]
    return torch.cat([src, src[:6], torch.arange(3)]), torch.cat([dst, dst[:6], torch.arange(3)])


def make(name, in_width, spec=None):
    in_width = WIDTH if name == "sgformer" else in_width
    layer = UnifiedLayer(spec or ZOO[name].layer, in_width, WIDTH, heads=HEADS)
    for parameter in layer.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.4)
    return layer, torch.randn(NODES, in_width, requires_grad=True)


def assert_same(ours, theirs, layer, x):
    """`theirs` is computed from the layer's own parameters, so the gradients can be compared one for one."""
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert ours.abs().max() > 0.1
    direction, inputs = torch.randn_like(ours) / 4, [x, *(p for p in layer.parameters() if p.requires_grad)]
    for mine, other in zip(*(torch.autograd.grad(out, inputs, direction) for out in (ours, theirs)), strict=True):
        torch.testing.assert_close(mine, other, atol=1e-5, rtol=0)
        assert mine.abs().max() > 1e-4


# A narrow input is aggregated first and a wide one transformed first.
@pytest.mark.parametrize("in_width", [5, 13])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", dense.NAMES)
def test_equals_the_dense_formula(name, weighted, in_width):
    (src, dst), (layer, x) = random_edges(), make(name, in_width)
    weight = torch.rand(len(src)) + 0.5 if weighted else None
    matrices = dense.matrix(src, dst, NODES, weight), dense.matrix(src, dst, NODES)
    expected = dense.layer(name, dict(layer.named_parameters()), x, *matrices)
    assert_same(layer(Graph.from_edges(src, dst, NODES, weight), x), expected, layer, x)


def call(oracle, weights, *inputs):
    return functional_call(oracle, weights, inputs, strict=True)


def test_attention_alone_equals_sgformer_attention_on_zero_rows_too():
    propagation = {"name": "kernelized", "features": "sgformer"}
    layer, x = make(
        "sgformer", WIDTH, LayerSpec.of(channels="heads", propagation=propagation, mix="mean", update="sum")
    )
    x.data[3] = 0
    expected = call(SGFormerAttention(WIDTH, HEADS, WIDTH), projections(Weights(layer)), x[None])[0]
    assert_same(layer(Graph.from_edges(*random_edges(), NODES), x), expected, layer, x)


@needs_dgl
def test_sage_equals_dgl_sageconv():
    import dgl

    (src, dst), (layer, x) = random_edges(), make("sage", 5)
    p = dict(layer.named_parameters())
    weights = {"fc_neigh.weight": p["message.0.map.weight"], "fc_self.weight": p["ego.map.weight"]}
    graph = dgl.graph((src, dst), num_nodes=NODES)
    expected = call(
        dgl.nn.SAGEConv(5, WIDTH, "mean"), weights | {"fc_self.bias": p["update.outer.bias"]}, graph, x
    ).relu()
    assert_same(layer(Graph.from_edges(src, dst, NODES), x), expected, layer, x)
