import numpy as np
import pytest
import torch

from tests.unified.samples import needs_dgl
from unified import Graph, LayerError, ops
from unified.ops import portable
from unified.ops.activation import relu_dropout
from unified.ops.rows import Rows, row_addresses


@pytest.fixture(params=["native", "portable", pytest.param("dgl", marks=needs_dgl)])
def backend(request):
    """`portable` is what the native backend runs on a GPU."""
    torch.manual_seed(0)
    with ops.use_backend("dgl" if request.param == "dgl" else "native"):
        yield portable if request.param == "portable" else ops


def random_edges(nodes=9, count=30):
    return Graph.from_edges(torch.randint(nodes, (count,)), torch.randint(nodes - 1, (count,)), nodes).edges


@pytest.mark.parametrize("learned_scales", [False, True])
@pytest.mark.parametrize("weight_shape", [None, (30,), (30, 2)])
def test_aggregate_equals_a_loop_over_edges(backend, weight_shape, learned_scales):
    edges, x = random_edges(), torch.randn(9, 2, 3, dtype=torch.double, requires_grad=True)
    weight = weight_shape and torch.randn(weight_shape, dtype=torch.double, requires_grad=True)
    dst_scale, src_scale = (torch.randn(9, dtype=torch.double, requires_grad=learned_scales) for _ in range(2))
    expected = torch.zeros_like(x)
    for e, (j, i) in enumerate(zip(edges.sources, edges.targets, strict=True)):
        expected[i] += dst_scale[i] * src_scale[j] * x[j] * (1 if weight is None else weight[e].reshape(-1, 1))
    torch.testing.assert_close(backend.aggregate(edges, x, weight, dst_scale, src_scale), expected)
    assert torch.autograd.gradcheck(lambda *args: backend.aggregate(edges, *args), (x, weight, dst_scale, src_scale))


def test_softmax_of_scores_equals_torch_for_each_destination(backend):
    edges = random_edges()
    src, dst = (torch.randn(9, 2, dtype=torch.double, requires_grad=True) for _ in range(2))

    def attention(src, dst):
        return backend.edge_softmax(edges, backend.edge_score(edges, src, dst).sin() + 1000)

    scores = (src[edges.sources] + dst[edges.targets]).sin()
    expected = torch.cat([run.softmax(0) for run in scores.split(edges.offsets.diff().tolist())])
    torch.testing.assert_close(attention(src, dst), expected)
    assert torch.autograd.gradcheck(attention, (src, dst))


def test_dot_and_maximum_equal_loops_over_edges(backend):
    edges = random_edges()
    src, dst = (torch.randn(9, 2, 3, dtype=torch.double, requires_grad=True) for _ in range(2))
    dots = [(src[j] * dst[i]).sum(1) for j, i in zip(edges.sources, edges.targets, strict=True)]
    torch.testing.assert_close(backend.edge_dot(edges, src, dst), torch.stack(dots))
    assert torch.autograd.gradcheck(lambda *ends: backend.edge_dot(edges, *ends), (src, dst))
    x, runs = src.flatten(1), edges.sources.split(edges.offsets.diff().tolist())
    torch.testing.assert_close(
        backend.maximum(edges, x), torch.stack([x[r].amax(0) if len(r) else 0 * x[0] for r in runs])
    )
    assert torch.autograd.gradcheck(lambda x: backend.maximum(edges, x), (x,))


@needs_dgl
def test_backends_agree_on_a_graph_large_enough_for_their_blocked_kernels():
    edges, x = random_edges(200_000, 600_000), torch.randn(200_000, 64, requires_grad=True)
    results = []
    for name in ("dgl", "native"):
        with ops.use_backend(name):
            out = ops.aggregate(edges, x)
            results.append((out, *torch.autograd.grad(out, x, x.detach())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_ten_thousand_ones_sum_in_half_precision(dtype):
    edges = Graph.from_edges(torch.arange(1, 10_001), torch.zeros(10_000), 10_001).edges
    total = ops.aggregate(edges, torch.ones(10_001, 1, dtype=dtype))[0]
    assert total.dtype == dtype and total.item() == pytest.approx(10_000, rel=0.01)


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_are_summed_in_place_on_any_number_of_threads(threads):
    torch.set_num_threads(threads)
    edges, pieces = (
        random_edges(5000, 100_000),
        [np.random.default_rng(i).random((2500, 20), np.float32) for i in (0, 1)],
    )
    order = np.random.default_rng(0).permutation(5000)
    rows = Rows(np.concatenate(list(map(row_addresses, pieces)))[order], 20, np.dtype(np.float32), pieces)
    x = torch.from_numpy(np.concatenate(pieces)[order])
    assert torch.equal(rows[:], x)
    torch.testing.assert_close(ops.aggregate(edges, rows), portable.aggregate(edges, x, None, None, None))


def test_shapes_that_would_read_out_of_bounds_are_refused():
    with pytest.raises(LayerError, match="9 source nodes, but 8 rows"):
        ops.aggregate(random_edges(), torch.ones(8, 2))
    with pytest.raises(LayerError, match="weight"):
        ops.aggregate(random_edges(), torch.ones(9, 2), torch.ones(29))
    with pytest.raises(LayerError, match="outside 0 to 2"):
        Graph.from_edges(torch.tensor([3]), torch.tensor([0]), 3)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_fused_activation_equals_torch_under_its_own_mask(rate):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4000, 35), (4000, 35), (35,))]
    out, plain = relu_dropout(*inputs, rate), sum(inputs).relu()
    kept = out != 0
    expected = plain * kept / (1 - rate)
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-4)
    for share in (kept.sum(0) / (plain > 0).sum(0)).tolist():
        assert share == pytest.approx(1 - rate, abs=0.07)
    direction = torch.randn_like(out)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, direction) for y in (out, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_dropout_follows_the_seed_and_not_the_threads():
    def mask(seed, threads):
        torch.manual_seed(seed)
        torch.set_num_threads(threads)
        return relu_dropout(torch.ones(20_000, 64), None, torch.zeros(64), 0.5)

    assert torch.equal(mask(1, 1), mask(1, 3))
    assert not torch.equal(mask(1, 1), mask(2, 1))
    assert len(mask(1, 1).unique(dim=0)) == 20_000


def test_fused_activation_does_not_hide_nan():
    assert relu_dropout(torch.full((1, 40), torch.nan), None, torch.zeros(40), 0.5).isnan().all()
