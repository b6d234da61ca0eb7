"""Each architecture against its dense formula and its oracles, in outputs and gradients, on both backends."""

import importlib.util

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.func import functional_call
from torch_geometric.nn.attention import SGFormerAttention

from tests import dense
from unified import ZOO, Graph, LayerSpec, UnifiedLayer, ops

NODES, WIDTH, HEADS = 24, 8, 2
needs_dgl = pytest.mark.skipif(not importlib.util.find_spec("dgl"), reason="DGL is not installed")


@pytest.fixture(params=["native", pytest.param("dgl", marks=needs_dgl)], autouse=True)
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
        nn.init.normal_(parameter, std=0.4)
    return layer, torch.randn(NODES, in_width, requires_grad=True)


def assert_same(ours, theirs, layer, x):
    """`theirs` is computed from the layer's own parameters, so the gradients can be compared one for one."""
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert ours.abs().max() > 0.1
    direction, inputs = torch.randn_like(ours) / 4, [x, *layer.parameters()]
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


def gin_mlp(p):
    mlp = nn.Sequential(
        nn.Linear(p["update.first.weight"].shape[1], WIDTH), nn.LayerNorm(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
    )
    names = {"0.weight": "first.weight", "0.bias": "inner.bias", "1.weight": "inner.norm.weight"}
    names |= {"1.bias": "inner.norm.bias", "3.weight": "second.weight", "3.bias": "outer.bias"}
    return mlp, {theirs: p[f"update.{ours}"] for theirs, ours in names.items()}


def sgformer_attention(p, x):
    weights = {"q.weight": p["propagation.0.query.weight"], "k.weight": p["propagation.0.key.weight"]}
    return call(SGFormerAttention(WIDTH, HEADS, WIDTH), weights | {"v.weight": p["message.0.map.weight"]}, x[None])[0]


def pyg_oracle(name, p, x, edges):
    width, sent, bias = x.shape[1], p.get("message.0.map.weight"), p.get("update.bias")
    if name == "gcn":
        return call(pyg.GCNConv(width, WIDTH), {"lin.weight": sent, "bias": bias}, x, edges).relu()
    if name == "sage":
        weights = {"lin_l.weight": sent, "lin_l.bias": bias, "lin_r.weight": p["ego.map.weight"]}
        return call(pyg.SAGEConv(width, WIDTH), weights, x, edges).relu()
    if name == "gat":
        weights = {f"att_{end}": p[f"propagation.0.{end}"][None] for end in ("src", "dst")}
        oracle = pyg.GATConv(width, WIDTH // HEADS, HEADS)
        return nn.functional.elu(call(oracle, weights | {"lin.weight": sent, "bias": bias}, x, edges))
    if name == "gin":
        mlp, weights = gin_mlp(p)
        weights = {f"nn.{key}": value for key, value in weights.items()} | {"eps": p["ego.eps"][None]}
        return call(pyg.GINConv(mlp, train_eps=True), weights, x, edges).relu()
    local = call(pyg.GCNConv(WIDTH, WIDTH, bias=False), {"lin.weight": p["message.1.map.weight"]}, x, edges)
    norm = {key: p[f"update.norm.{key}"] for key in ("weight", "bias")}
    return call(nn.LayerNorm(WIDTH), norm, 0.2 * sgformer_attention(p, x) + 0.8 * local + x + bias).relu()


@pytest.mark.parametrize("in_width", [5, 13])
@pytest.mark.parametrize("name", dense.NAMES)
def test_equals_torch_geometric(name, in_width):
    (src, dst), (layer, x) = random_edges(), make(name, in_width)
    expected = pyg_oracle(name, dict(layer.named_parameters()), x, torch.stack([src, dst]))
    assert_same(layer(Graph.from_edges(src, dst, NODES), x), expected, layer, x)


def test_attention_alone_equals_sgformer_attention_on_zero_rows_too():
    update = {"name": "activation", "function": "none"}
    layer, x = make(
        "sgformer", WIDTH, LayerSpec.of(channels="heads", propagation="simple_attention", mix="mean", update=update)
    )
    x.data[3] = 0
    p = dict(layer.named_parameters())
    assert_same(
        layer(Graph.from_edges(*random_edges(), NODES), x), sgformer_attention(p, x) + p["update.bias"], layer, x
    )


@needs_dgl
def test_sage_equals_dgl_sageconv():
    import dgl

    (src, dst), (layer, x) = random_edges(), make("sage", 5)
    p = dict(layer.named_parameters())
    weights = {"fc_neigh.weight": p["message.0.map.weight"], "fc_self.weight": p["ego.map.weight"]}
    graph = dgl.graph((src, dst), num_nodes=NODES)
    expected = call(dgl.nn.SAGEConv(5, WIDTH, "mean"), weights | {"fc_self.bias": p["update.bias"]}, graph, x).relu()
    assert_same(layer(Graph.from_edges(src, dst, NODES), x), expected, layer, x)


@pytest.mark.parametrize("nodes", [0, 1, 3])
@pytest.mark.parametrize("name", dense.NAMES)
def test_every_parameter_gets_a_finite_gradient_without_edges(name, nodes):
    # DDP waits for every gradient, even from a rank that has no seeds.
    layer, x = make(name, 5)
    none = torch.empty(0, dtype=torch.long)
    out = layer(Graph.from_edges(none, none, nodes), x[:nodes])
    out.sum().backward()
    assert out.shape == (nodes, WIDTH) and out.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("scale", [0, 1, 30])
def test_kernelized_attention_is_finite_in_half_precision(scale):
    layer = UnifiedLayer(LayerSpec.of(channels="heads", propagation="simple_attention", mix="mean"), 8, 8).half()
    x, none = (scale * torch.randn(100_000, 8)).half().requires_grad_(), torch.empty(0, dtype=torch.long)
    out = layer(Graph.from_edges(none, none, len(x)), x)
    out.float().mean().backward()
    assert all(t.isfinite().all() for t in [out, x.grad, *(p.grad for p in layer.parameters())])
